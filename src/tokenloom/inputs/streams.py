"""A stored file as chunks of UTF-8: decompressed, transcoded and without its byte order mark."""

import bz2
import codecs
import itertools
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from isal import igzip_lib

from tokenloom.inputs.blocks import ReadOptions

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
SNIFF_BYTES = 1 << 16

_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
    # Large corpora are compressed with --long=31; pzstd starts with a skippable frame.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda: zstd.ZstdDecompressor(
        options={zstd.DecompressionParameter.window_log_max: 31}
    ),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\x00": lzma.LZMADecompressor,
}
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
# Bytes that cannot be decoded become a surrogate, so that they spoil their own record and no other.
codecs.register_error("tokenloom-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


class BrokenArchive(Exception):
    """Nothing past this point can be decompressed."""

    def __init__(self, cause: object) -> None:
        super().__init__(
            f"the archive is cut off or damaged ({cause}), and nothing from here on can be read. Fetch the file again."
        )


def decompressor_for(head: bytes) -> Callable[[], Any] | None:
    return next((make for magic, make in _DECOMPRESSORS.items() if re.match(magic, head)), None)


def detect_encoding(head: bytes, given: str | None) -> tuple[str, int]:
    """The encoding, and the length of the byte order mark, which outranks what was given."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding, len(mark)
    return codecs.lookup(given or "utf-8").name.removesuffix("-sig"), 0


def plain_chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    """The file's content, through as many members or frames as it has."""
    data = file.read(max(size, 16))
    make = decompressor_for(data)
    if make is None:
        yield from itertools.chain([data], iter(lambda: file.read(size), b""))
        return
    # The standard library's readers take a damaged later member for trailing garbage, and stop in silence.
    member = make()
    while True:
        if member.eof:
            data = member.unused_data.lstrip(b"\0")
            while not data and (more := file.read(size)):
                data = more.lstrip(b"\0")
            if not data:
                return
            member = make()
        elif member.needs_input and not data:
            data = file.read(size)
        try:
            chunk = member.decompress(data, size)
        except Exception as error:  # each library has its own type
            raise BrokenArchive(error) from error
        if chunk:
            yield chunk
        elif not data and not member.eof and member.needs_input:
            if not (data := file.read(size)):
                raise BrokenArchive("it ends early")
            continue
        data = b""


def peek(chunks: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """The first bytes, and all the chunks again. A failure among them is put off until its turn."""
    seen: list[bytes] = []
    length = 0
    failure = None
    try:
        while length < size and (chunk := next(chunks, None)) is not None:
            seen.append(chunk)
            length += len(chunk)
    except BrokenArchive as error:
        failure = error

    def again() -> Iterator[bytes]:
        yield from seen
        if failure:
            raise failure
        yield from chunks

    return b"".join(chunk[:size] for chunk in seen)[:size], again()


def utf8_chunks(file: BinaryIO, options: ReadOptions) -> Iterator[bytes]:
    head, chunks = peek(plain_chunks(file, options.block_bytes), 4)
    encoding, mark_length = detect_encoding(head, options.encoding)
    if encoding in ("utf-16", "utf-32"):  # without a mark; Windows writes them so
        encoding += "-be" if head.startswith(b"\0") else "-le"
    decoder = None if encoding == "utf-8" else codecs.getincrementaldecoder(encoding)("tokenloom-mark")
    for chunk in chunks:
        if mark_length:
            chunk, mark_length = chunk[mark_length:], max(0, mark_length - len(chunk))
        yield decoder.decode(chunk).encode(errors="surrogatepass") if decoder else chunk
    if decoder:
        yield decoder.decode(b"", final=True).encode(errors="surrogatepass")


def unix_newlines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """CRLF and CR become LF, as in Python's text files."""
    after_cr = False
    for chunk in chunks:
        if chunk:
            rest = chunk.removeprefix(b"\n") if after_cr else chunk
            after_cr = chunk.endswith(b"\r")
            yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in rest else rest

"""A stored file's content as a stream of buffers, whichever way it is compressed."""

import bz2
import itertools
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, BinaryIO, NamedTuple

from tokenloom.lazy import ImportedOnUse

igzip_lib = ImportedOnUse("isal.igzip_lib")
zstd = ImportedOnUse("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

_GZIP = b"\x1f\x8b"
_LONGEST_GZIP_HEADER = 1 << 17
_NEARLY = 1 << 20
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    _GZIP: lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
    # Large corpora are compressed with --long=31; pzstd starts with a skippable frame.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda: zstd.ZstdDecompressor(
        options={zstd.DecompressionParameter.window_log_max: 31}
    ),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\x00": lzma.LZMADecompressor,
}


class Damage(NamedTuple):
    offset: int  # where the damaged member starts in the stored file
    cause: str


class BrokenArchive(Exception):
    """Nothing past this point can be decompressed."""

    def __init__(self, cause: object, damage: Damage | None = None) -> None:
        super().__init__(
            f"the archive is cut off or damaged ({cause}), and nothing from here on can be read. Fetch the file again."
        )
        self.damage = damage  # None where the file is only cut off, so that what came out of it is sound


def decompressor_for(head: bytes) -> Callable[[], Any] | None:
    return next((make for magic, make in _DECOMPRESSORS.items() if re.match(magic, head)), None)


def unpacked(file: BinaryIO, size: int) -> Iterator[bytes]:
    """The file's content, through as many members or frames as it has."""
    data = file.read(max(size, 16))
    make = decompressor_for(data)
    if make is None:
        yield from itertools.chain([data], iter(lambda: file.read(size), b""))
        return
    # The standard library's readers take a damaged later member for trailing garbage, and stop in silence.
    while data:
        start = file.tell() - len(data)
        while _is_only_a_gzip_header(data) and (more := file.read(size)):
            data += more
        data = yield from _member(make(), data, file, size, start)
        data = data.lstrip(b"\0")
        while not data and (more := file.read(size)):
            data = more.lstrip(b"\0")


def _member(decompressor: Any, data: bytes, file: BinaryIO, size: int, start: int) -> Generator[bytes, None, bytes]:
    """One member's content. Returns the bytes that were read past its end."""
    is_gzip, unpacked_size, tail = data.startswith(_GZIP), 0, b""
    while not decompressor.eof:
        if decompressor.needs_input and not data:
            data = file.read(size)
        tail = (tail + data[-4:])[-4:]
        try:
            buffer = decompressor.decompress(data, size)
        except Exception as error:  # each library has its own type
            raise BrokenArchive(error, Damage(start, str(error))) from error
        if buffer:
            unpacked_size += len(buffer)
            yield buffer
        elif not data and not decompressor.eof and decompressor.needs_input:
            if data := file.read(size):
                continue
            # A whole gzip member ends with its content's size. If that is there, a wrong bit hid the end.
            gap = (int.from_bytes(tail, "little") - unpacked_size + _NEARLY) % 2**32
            is_whole = is_gzip and gap < 2 * _NEARLY
            raise BrokenArchive("it ends early", Damage(start, "its end is not found") if is_whole else None)
        data = b""
    rest: bytes = decompressor.unused_data
    return rest


def _is_only_a_gzip_header(data: bytes) -> bool:
    """Or a part of one. ISA-L loses its place in a header that comes in two pieces."""
    if len(data) > _LONGEST_GZIP_HEADER or not _GZIP.startswith(data[:2]):
        return False
    decompressor = zlib.decompressobj(wbits=31)
    try:
        return not decompressor.decompress(data, 1) and not decompressor.eof
    except zlib.error:
        return False


def find_damage(file: BinaryIO) -> Damage | None:
    """Unpack the whole file, to find the first member that cannot be trusted."""
    is_compressed = decompressor_for(file.read(16))
    file.seek(0)
    try:
        for _ in unpacked(file, 1 << 20) if is_compressed else ():
            pass
    except BrokenArchive as error:
        return error.damage
    return None


def peek(buffers: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """The first bytes, and all the buffers again. A failure among them is put off until its turn."""
    seen: list[bytes] = []
    length = 0
    failure = None
    try:
        while length < size and (buffer := next(buffers, None)) is not None:
            seen.append(buffer)
            length += len(buffer)
    except BrokenArchive as error:
        failure = error

    def again() -> Iterator[bytes]:
        yield from seen
        if failure:
            raise failure
        yield from buffers

    return b"".join(buffer[:size] for buffer in seen)[:size], again()

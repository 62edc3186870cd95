"""A stored file's content as a stream of buffers, whichever way it is compressed."""

import bz2
import itertools
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from isal import igzip_lib

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
    # Large corpora are compressed with --long=31; pzstd starts with a skippable frame.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda: zstd.ZstdDecompressor(
        options={zstd.DecompressionParameter.window_log_max: 31}
    ),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\x00": lzma.LZMADecompressor,
}


class BrokenArchive(Exception):
    """Nothing past this point can be decompressed."""

    def __init__(self, cause: object) -> None:
        super().__init__(
            f"the archive is cut off or damaged ({cause}), and nothing from here on can be read. Fetch the file again."
        )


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
            buffer = member.decompress(data, size)
        except Exception as error:  # each library has its own type
            raise BrokenArchive(error) from error
        if buffer:
            yield buffer
        elif not data and not member.eof and member.needs_input:
            if not (data := file.read(size)):
                raise BrokenArchive("it ends early")
            continue
        data = b""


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

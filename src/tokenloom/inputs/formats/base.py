"""What every input format offers, and the two ways in which formats take in a file."""

import contextlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from tokenloom.inputs.base import RawBlock
from tokenloom.inputs.options import ReadOptions
from tokenloom.storage import compression, text


@dataclass(slots=True)
class InputFormat(ABC):
    """One file, as its format reads it."""

    path: str
    size: int

    row_word = "line"  # what its row numbers count
    compresses_itself = False

    @abstractmethod
    def read(self, file: BinaryIO, options: ReadOptions, start: int, stop: int | None) -> Iterator[RawBlock]:
        """As `Input.read`. It may raise `BrokenArchive` before its first block."""

    def cuts(self, options: ReadOptions, count: int) -> list[int]:
        """As `Input.cuts`. A file whose name says that it is compressed is never asked."""
        return []

    def rows_before(self, start: int) -> int:
        """As `Input.rows_before`."""
        return 0


def even_cuts(length: int, count: int) -> list[int]:
    """The inner bounds of `count` even ranges, or of fewer if some would be empty."""
    return sorted({length * number // count for number in range(1, count)} - {0})


def utf8_buffers(file: BinaryIO, options: ReadOptions) -> Iterator[bytes]:
    """For formats of text: the file unpacked, and in UTF-8."""
    head, buffers = compression.peek(compression.unpacked(file, options.block_bytes), 4)
    return text.to_utf8(buffers, text.encoding_of(head, options.encoding))


@contextlib.contextmanager
def seekable(file: BinaryIO) -> Iterator[BinaryIO]:
    """For formats that seek: the file itself, or if it is compressed, a temporary copy that is not."""
    is_compressed = compression.decompressor_for(file.read(16))
    file.seek(0)
    if not is_compressed:
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        copy.writelines(compression.unpacked(file, 1 << 20))
        copy.seek(0)
        yield copy

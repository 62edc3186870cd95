"""What every input format offers, and the two ways in which formats take in a file."""

import contextlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from tokenloom.inputs import content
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
    has_types = True  # as in `Input`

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


def utf8_buffers(path: str, file: BinaryIO, options: ReadOptions) -> Iterator[bytes]:
    """For formats of text: the file unpacked, and in UTF-8."""
    head, buffers = compression.peek(compression.unpacked(file, options.block_bytes), content.HEAD_BYTES)
    content.refuse_all_but_text(path, head, options)
    return text.to_utf8(buffers, text.encoding_of(head, options.encoding))


@contextlib.contextmanager
def seekable(path: str, file: BinaryIO, input_format: str) -> Iterator[BinaryIO]:
    """For formats that seek: the file itself, or if it is compressed, a temporary copy that is not."""
    if not compression.decompressor_for(_checked_head(path, file, input_format)):
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        copy.writelines(compression.unpacked(file, 1 << 20))
        _checked_head(path, copy, input_format)
        yield copy


def _checked_head(path: str, file: BinaryIO, input_format: str) -> bytes:
    file.seek(0)
    head = file.read(content.HEAD_BYTES)
    file.seek(0)
    content.refuse_other_kinds(path, head, input_format)
    return head

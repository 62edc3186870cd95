"""What every input offers: a file, a hub dataset, or records in memory."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tokenloom.arrays import Int64s
from tokenloom.errors import TokenloomError
from tokenloom.inputs.blocks import BadRecord, Block, ValueColumn
from tokenloom.inputs.options import Field, ReadOptions

_FIRST_RECORDS = 100


class RawBlock(NamedTuple):
    """A block that has been read but not parsed: reading is sequential, while any thread may parse."""

    parse: Callable[[], Block]
    size: int  # bytes of input text
    position: int  # how much of the input's `size` has been read
    origin: "Input | None" = None  # set by an input that passes on the records of others
    checksum: str = ""  # of all the stored bytes that this read has taken in so far, where the input is a file
    split: str | None = None  # set by an input whose records keep the split that they had

    @classmethod
    def parsed(cls, block: Block, size: int, position: int, origin: "Input | None" = None) -> "RawBlock":
        """For a reader that had to parse in order to read."""
        return cls(lambda: block, size, position, origin)


class Input(ABC):
    name: str
    size: int  # stored bytes, or 0 if unknown
    version: str  # changes whenever the content does

    @property
    def has_types(self) -> bool:
        """False where every value is text, and only its spelling says that it is a number."""
        return True

    @property
    def folder_fields(self) -> list[str]:
        """The fields that the names of its folders give to its records, to be stored beside them."""
        return []

    @property
    @abstractmethod
    def row_word(self) -> str:
        """What the row numbers count: "line" or "row"."""

    @abstractmethod
    def read(self, options: ReadOptions, start: int = 0, stop: int | None = None) -> Iterator[RawBlock]:
        """The records that begin in `[start, stop)`, a range between two of `cuts`."""

    @property
    def text_size(self) -> int:
        """A guess at the bytes of text, made without reading."""
        return self.size

    def cuts(self, options: ReadOptions, count: int) -> list[int]:
        """Where the input can be cut into about `count` ranges that are read independently."""
        return []

    def rows_before(self, start: int) -> int:
        """What to add to the rows of a read from `start`. It may be slow: only error messages use it."""
        return 0

    def origins(self, rows: Int64s) -> Iterator[tuple[str, str, Int64s]]:
        """Where these records first came from: for each stretch of them, a name, a word for its rows, and the rows."""
        yield self.name, self.row_word, rows

    def has_changed(self) -> bool:
        return False

    def as_version(self, version: str) -> "Input | None":
        """The same input, going by an earlier version. None unless its blocks' checksums can show that it is one."""
        return None

    def up_to_damage(self) -> "Input":
        """An input that ends before the compressed member that is damaged. Without one, this input itself.

        A member's checksum comes last, so any of its records may have been garbled. This reads the whole file.
        """
        return self

    def pinned(self, options: ReadOptions) -> "Input":
        """An input with the same records (at least `options.enough_records`) whose `version` tells their content."""
        return self

    def error(self, bad: BadRecord, rows_before: int = 0, remedy: str = "") -> TokenloomError:
        return TokenloomError(f"{self.name}, {self.row_word} {bad.row + rows_before}: {bad.message} {remedy}".rstrip())


def numbered_blocks(input: Input, options: ReadOptions) -> Iterator[tuple[RawBlock, Block]]:
    """The whole input, parsed on this thread, with rows counted from its top."""
    lines = 0
    for raw in input.read(options):
        block = raw.parse()
        yield raw, block.after(lines)
        lines += block.advance


def first_records(input: Input, options: ReadOptions) -> list[Any]:
    """A few records with all their fields, so that an error can say what would have worked. It may find none."""
    whole = Field.whole_record()
    with contextlib.suppress(TokenloomError):
        for raw in input.read(dataclasses.replace(options, fields=(whole,), enough_records=_FIRST_RECORDS)):
            block = raw.parse()  # a pinned input has only the fields that it was first read for
            return block.column(whole.key, ValueColumn).values[:_FIRST_RECORDS] if whole.key in block.columns else []
    return []


def read_blocks(inputs: Iterable[Input], options: ReadOptions) -> Iterator[tuple[Input, Block]]:
    """Every block in order. The first bad record is an error."""
    for input in inputs:
        for raw, block in numbered_blocks(input, options):
            origin = raw.origin or input
            if block.bad:
                raise origin.error(min(block.bad))
            yield origin, block

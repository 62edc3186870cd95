"""What every source yields, and the options that every source obeys."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tokenloom.arrays import Int64s
from tokenloom.arrow_buffers import strings_of
from tokenloom.errors import TokenloomError, check_choice

# Smaller blocks pay more per call, and larger ones take more memory for little gain. A file that cannot be cut ends
# its shards at a block's end, so a change here changes those shards.
BLOCK_BYTES = 3 << 20
MAX_RECORD_BYTES = 512 << 20
INPUT_FORMATS = ("json", "parquet", "arrow", "csv", "tsv", "text")
OPTIONAL_FLAGS = ("--tools-field",)  # a record without such a field reads as if it were null


@dataclass(frozen=True)
class ReadOptions:
    text_field: str = "text"
    text_flag: str = "--text-field"  # what an error tells the user to pass
    record_fields: tuple[tuple[str, str], ...] = ()  # (field, its flag): read these as they are, in place of text
    input_format: str | None = None
    encoding: str | None = None
    document_per: str = "file"
    separator: str | None = None
    block_bytes: int = BLOCK_BYTES
    enough_records: int | None = None  # a hint that the reader may be stopped after so many

    def __post_init__(self) -> None:
        check_choice("document_per", self.document_per, ("file", "line", "paragraph"))
        if self.input_format is not None:
            check_choice("input_format", self.input_format, INPUT_FORMATS)
        if self.separator is not None and (not self.separator or self.document_per != "file"):
            raise TokenloomError("--separator must not be empty, and cannot be combined with --document-per.")
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise TokenloomError(f'Unknown encoding "{self.encoding}". Try utf-8, latin-1 or cp1252.') from None

    @property
    def fields(self) -> tuple[tuple[str, str], ...]:
        return self.record_fields or ((self.text_field, self.text_flag),)


class BadRecord(NamedTuple):
    row: int
    reason: str  # what is wrong, then the remedy if there is a specific one
    skippable: bool = True  # False where the next record cannot be found again


class RecordError(Exception):
    """Why one record cannot be used. Whoever catches it knows the row."""


@dataclass
class Block:
    """Consecutive records. `values` is valid UTF-8 in a `large_string` array, or a tuple of fields per record."""

    values: Any
    rows: Int64s  # lines or rows, from 1, not counting the `advance` of earlier blocks
    bad: list[BadRecord] = field(default_factory=list)
    advance: int = 0  # lines in this block, for readers that cannot know how many came before it
    plain_text: bool = False  # if so, each line of a record is a line of the file


class RawBlock(NamedTuple):
    """A block that has been read but not parsed: reading is sequential, while any thread may parse."""

    parse: Callable[[], Block]
    size: int  # bytes of input text
    position: int  # how much of the source's `size` has been read
    origin: "Source | None" = None  # set by a source that passes on the records of others


class Source(ABC):
    """One input: a file, a hub dataset, a list of strings."""

    name: str
    size: int  # stored bytes, or 0 if unknown
    version: str  # changes whenever the content does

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

    def cuts(self, options: ReadOptions, pieces: int) -> list[int]:
        """Where the source can be cut into about so many pieces that are read independently."""
        return []

    def rows_before(self, start: int) -> int:
        """What to add to the rows of a read from `start`. It may be slow: only error messages use it."""
        return 0

    def has_changed(self) -> bool:
        return False

    def pinned(self, options: ReadOptions) -> "Source":
        """A source with the same records (at least `options.enough_records`) whose `version` tells their content."""
        return self

    def error(self, bad: BadRecord, rows_before: int = 0, remedy: str = "") -> TokenloomError:
        return TokenloomError(f"{self.name}, {self.row_word} {bad.row + rows_before}: {bad.reason} {remedy}".rstrip())


def only_bad(bad: BadRecord, options: ReadOptions, position: int) -> RawBlock:
    block = Block([] if options.record_fields else strings_of([]), np.zeros(0, np.int64), [bad])
    return RawBlock(lambda: block, 0, position)


def too_large(row: int, skippable: bool = True) -> BadRecord:
    limit = f"{MAX_RECORD_BYTES >> 20} MiB"
    return BadRecord(row, f"the record is over the limit of {limit}. Split it into smaller documents.", skippable)


def numbered_blocks(source: Source, options: ReadOptions) -> Iterator[tuple[RawBlock, Block]]:
    """The whole source, parsed on this thread, with rows counted from its top."""
    before = 0
    for raw in source.read(options):
        block = raw.parse()
        yield raw, Block(block.values, block.rows + before, [bad._replace(row=bad.row + before) for bad in block.bad])
        before += block.advance


def read_blocks(sources: Iterable[Source], options: ReadOptions) -> Iterator[tuple[Source, Block]]:
    """Every block in order. The first bad record is an error."""
    for source in sources:
        for _, block in numbered_blocks(source, options):
            if block.bad:
                raise source.error(min(block.bad))
            yield source, block

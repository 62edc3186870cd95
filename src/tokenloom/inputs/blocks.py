"""A block is consecutive records of one input, as named columns. Every reader yields blocks."""

import dataclasses
import functools
import itertools
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Bools, Int64s, text_buffers
from tokenloom.arrow_buffers import as_arrow, as_flags
from tokenloom.errors import RecordError
from tokenloom.hazards import Hazard
from tokenloom.inputs.options import TEXT, Field
from tokenloom.lazy import lazy
from tokenloom.settings import flag_of
from tokenloom.spelling import NO_VALUE, respelled

C = TypeVar("C", bound="Column")

MAX_RECORD_BYTES = 512 << 20


class Column(Protocol):
    """A value for each record. Tokenized `Documents` can be a column too."""

    def take(self, indices: Int64s) -> "Column":
        """The values at these indices, in that order."""

    def is_filled(self) -> Bools:
        """Which values are not empty."""

    @classmethod
    def join(cls, parts: Sequence[Any]) -> "Column":
        """Columns of this type, one after another."""


@dataclass
class TextColumn:
    """Valid UTF-8 in an Arrow `large_string` array, so that no Python object is made for a text."""

    texts: pa.Array

    def take(self, indices: Int64s) -> "TextColumn":
        return TextColumn(self.texts.take(as_arrow(indices)))

    def is_filled(self) -> Bools:
        return np.diff(text_buffers(self.texts)[1]) > 0

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(pa.concat_arrays([part.texts for part in parts]))


@dataclass
class ValueColumn:
    """Python values, as JSON would give them. Nothing about them has been checked."""

    held: list[Any] | pa.Array  # an array has only strings and nulls

    @lazy
    def values(self) -> list[Any]:
        if self.is_absent:
            return [None] * len(self.held)
        values: list[Any] = self.held if isinstance(self.held, list) else self.held.to_pylist()
        return values

    @property
    def strings(self) -> pa.Array | None:
        """All the values as a `large_string` array, if the reader found them so."""
        return None if isinstance(self.held, list) or self.held.null_count else self.held

    @property
    def is_absent(self) -> bool:
        """Whether the reader knows that no record has a value."""
        return not isinstance(self.held, list) and self.held.null_count == len(self.held)

    def take(self, indices: Int64s) -> "ValueColumn":
        return ValueColumn([self.values[index] for index in indices.tolist()])

    def is_filled(self) -> Bools:
        return np.array([not hasattr(value, "__len__") or len(value) > 0 for value in self.values], np.bool_)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(list(itertools.chain.from_iterable(part.values for part in parts)))


@dataclass
class ArrowColumn:
    """Values of one Arrow type, or null, as they will be stored."""

    array: pa.Array

    def take(self, indices: Int64s) -> "ArrowColumn":
        return ArrowColumn(self.array.take(as_arrow(indices)))

    def is_filled(self) -> Bools:
        return as_flags(self.array.is_valid()) if len(self.array) else np.zeros(0, np.bool_)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(pa.concat_arrays([part.array for part in parts]))


class BadRecord(NamedTuple):
    row: int
    reason: str  # what is wrong, then the remedy if the file has to be mended
    skippable: bool = True  # False for a hazard, and where the next record cannot be found again
    flag_advice: str = ""  # as in `RecordError`
    ends_the_input: bool = False  # it stands for all that follows, which cannot be read
    is_a_hazard: bool = False

    @classmethod
    def of(cls, row: int, error: RecordError, skippable: bool = True) -> Self:
        is_a_hazard = isinstance(error, Hazard)
        return cls(row, error.reason, skippable and not is_a_hazard, error.flag_advice, is_a_hazard=is_a_hazard)

    @classmethod
    def rest_of_input(cls, row: int, cause: object) -> Self:
        return cls(row, str(cause), ends_the_input=True)

    @property
    def message(self) -> str:
        return f"{self.reason} {self.flag_advice}".rstrip()

    @property
    def stored_message(self) -> str:
        """As `skipped.jsonl` lists it and plans hash it. Those spell options as flags, whoever made them."""
        return _with_flags(self.message)


@functools.lru_cache(maxsize=64)  # most bad records of a file are bad in the same way
def _with_flags(message: str) -> str:
    def as_flag(name: str, value: object) -> str:
        return flag_of(name) if value is NO_VALUE else f"{flag_of(name)} {shlex.quote(str(value))}"

    return respelled(message, as_flag) if "`" in message else message


@dataclass
class Block:
    columns: dict[str, Column]  # by the key of their field, in the order that the fields were asked for
    rows: Int64s  # each record's line or row, from 1, not counting the `advance` of earlier blocks
    bad: list[BadRecord] = field(default_factory=list)  # the records between them that could not be read
    advance: int = 0  # lines in this block, for readers that cannot know how many came before it
    plain_text: bool = False  # if so, each line of a record is a line of the file
    counts: Counter[str] = field(default_factory=Counter)  # of the allowed hazards that its reader has met

    @classmethod
    def of_texts(cls, texts: pa.Array, rows: Int64s, plain_text: bool = False) -> Self:
        return cls({TEXT: TextColumn(texts)}, rows, plain_text=plain_text)

    @classmethod
    def join(cls, blocks: Sequence["Block"]) -> "Block":
        """The good records of blocks that were read by the same options, to be tokenized in one call."""
        if len(blocks) == 1:
            return blocks[0]
        columns = {
            role: column.join([block.columns[role] for block in blocks]) for role, column in blocks[0].columns.items()
        }
        return cls(columns, np.concatenate([block.rows for block in blocks]))

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, role: str, kind: type[C]) -> C:
        column = self.columns[role]
        assert isinstance(column, kind), "a field's declaration decides the type of its column"
        return column

    def texts(self) -> pa.Array:
        return self.column(TEXT, TextColumn).texts

    def stored(self, field: Field) -> pa.Array:
        """The values of a field that is read to be stored. Plain text has none, so there they are null."""
        return self.column(field.key, ArrowColumn).array if field.key in self.columns else pa.nulls(len(self))

    def without_stored(self) -> "Block":
        """With only the columns that a recipe reads."""
        columns = {role: column for role, column in self.columns.items() if not isinstance(column, ArrowColumn)}
        return dataclasses.replace(self, columns=columns)

    def is_filled(self) -> Bools:
        """Which records are not empty."""
        return next(iter(self.columns.values())).is_filled()

    def take(self, indices: Int64s) -> "Block":
        """Only these of the good records."""
        columns = {role: column.take(indices) for role, column in self.columns.items()}
        return dataclasses.replace(self, columns=columns, rows=self.rows[indices])

    def after(self, lines: int) -> "Block":
        """With rows counted on from so many earlier lines."""
        bad = [each._replace(row=each.row + lines) for each in self.bad]
        return dataclasses.replace(self, rows=self.rows + lines, bad=bad)

    def row_of(self, index: int, lines_before: int) -> int:
        """The line or row of a place in a record, which has so many of the record's line ends before it."""
        return int(self.rows[index]) + (lines_before if self.plain_text else 0)


def too_large(row: int, skippable: bool = True) -> BadRecord:
    limit = f"{MAX_RECORD_BYTES >> 20} MiB"
    return BadRecord(row, f"the record is over the limit of {limit}. Split it into smaller documents.", skippable)

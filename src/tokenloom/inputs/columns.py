"""The columns of a block. Tokenized `Documents` can be one too."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Bools, Int64s, text_buffers
from tokenloom.arrow_buffers import as_arrow, as_flags


class Column(Protocol):
    """A value for each record."""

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

    values: list[Any]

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

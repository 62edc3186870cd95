"""From characters or words to ids and back, for whole blocks of text."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.tokenization.vocabulary.stored import IdTable
from tokenloom.tokenization.vocabulary.units import count_points, points_of, words_of


class Lookup(PicklesLightly):
    def __init__(self, table: IdTable) -> None:
        self.table = table
        self.size = max([-1 if table.unknown_id is None else table.unknown_id, *table.ids.values()]) + 1
        self.dtype = np.min_scalar_type(max(self.size - 1, 0))

    def decode(self, ids: Sequence[int] | Array, split_on_char: bool) -> str:
        try:
            return ("" if split_on_char else " ").join(map(self._items_by_id.__getitem__, np.asarray(ids).tolist()))
        except KeyError as error:
            raise TokenloomError(f"No item has the id {error} in this vocabulary of {self.size:,}.") from None
        except TypeError:
            raise TokenloomError("decode takes one flat list or array of ids.") from None

    @lazy
    def _items_by_id(self) -> dict[int, str]:
        return {number: item for item, number in self.table.ids.items()}

    @lazy
    def _id_of_point(self) -> Array:
        """The id of each code point, or `self.size` if it has none. The last entry serves all higher ones."""
        known = {ord(item): number for item, number in self.table.ids.items() if len(item) == 1}
        table = np.full(max(known, default=0) + 2, self.size, np.min_scalar_type(self.size))
        table[list(known)] = list(known.values())
        return table

    def missing(self, texts: Any, split_on_char: bool) -> list[str]:
        """The units of an Arrow array that have no id, once each, in order of appearance."""
        if not split_on_char:
            return [word for word in words_of(texts)[0] if word not in self.table.ids]
        missing: dict[int, None] = {}
        for points in points_of(texts):
            absent = points[self._id_of_point.take(points, mode="clip") == self.size]
            missing |= dict.fromkeys(absent[np.sort(np.unique(absent, return_index=True)[1])].tolist())
        return list(map(chr, missing))

    def ids_of(self, texts: Any, split_on_char: bool) -> tuple[Array, Counter[str]]:
        """The ids of an Arrow array, back to back, and its unknowns. Without `<unk>` the caller must refuse those."""
        unknowns, unknown_id, size = Counter[str](), self.table.unknown_id or 0, self.size
        if not split_on_char:
            distinct, indices = words_of(texts)
            table = np.fromiter(map(self.table.ids.get, distinct, itertools.repeat(size)), np.int64, len(distinct))
            absent = np.flatnonzero(table == size)
            counts = np.bincount(indices)[absent].tolist()
            unknowns.update({distinct[index]: count for index, count in zip(absent.tolist(), counts, strict=True)})
            table[absent] = unknown_id
            return table.astype(self.dtype)[indices], unknowns
        parts = [np.zeros(0, self.dtype)]
        for points in points_of(texts):
            ids = self._id_of_point.take(points, mode="clip")
            if ids.max() == size:
                absent = np.flatnonzero(ids == size)
                unknowns.update(count_points(points[absent]))
                ids[absent] = unknown_id
            parts.append(ids.astype(self.dtype, copy=False))
        return np.concatenate(parts), unknowns

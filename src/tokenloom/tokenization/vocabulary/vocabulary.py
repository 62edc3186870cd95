"""`tl.Vocabulary`: characters or words, and their ids."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Array
from tokenloom.arrow_buffers import strings_of
from tokenloom.errors import TokenloomError, check_choice
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.tokenization.vocabulary import files
from tokenloom.tokenization.vocabulary.files import UNKNOWN, Entries
from tokenloom.tokenization.vocabulary.units import count_points, first_unknown, points_of, words_of


class Vocabulary(PicklesLightly):
    """The `items` get the ids 0, 1, ...; if `<unk>` is one of them, it stands for all that is missing.

    `tl.vocab` builds one from a corpus, and `Vocabulary.load` reads one.
    """

    def __init__(self, items: Iterable[str] = (UNKNOWN,)) -> None:
        ids: dict[str, int] = {}
        for item in items:
            if not isinstance(item, str) or item in ids:
                raise TokenloomError(f"The items of a vocabulary must be strings, each given once; got {item!r:.40}.")
            ids[item] = len(ids)
        self._set(files.checked("Vocabulary", ids, ids.get(UNKNOWN)))
        self.unknowns = Counter[str]()  # what this process has encoded as `<unk>`, and how often
        self.counts = Counter[str]()  # of the corpus, kept or not, if `tl.vocab` built it; never saved

    @classmethod
    def load(cls, source: storage.PathLike | Any) -> Self:
        """From our JSON, flair's pickle or a live flair `Dictionary`. A pickle that names any global is refused."""
        return cls._of(files.entries_of(source))

    def save(self, path: storage.PathLike, format: str | None = None) -> None:
        """`format` is "json" or "flair". By default a name that ends in `.pkl` or `.pickle` gets flair's pickle."""
        file = storage.absolute(path)
        format = format or ("flair" if file.lower().endswith(files.PICKLE_SUFFIXES) else "json")
        check_choice("format", format, ("json", "flair"))
        data = files.to_json(self._entries) if format == "json" else files.to_pickle(file, self._entries)
        storage.write_bytes(file, data)

    @property
    def items(self) -> list[str]:
        """In order of id."""
        return sorted(self._entries.ids, key=self._entries.ids.__getitem__)

    @property
    def unknown_id(self) -> int | None:
        return self._entries.unknown_id

    @property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest type that holds every id."""
        return np.min_scalar_type(max(len(self) - 1, 0))

    @property
    def coverage(self) -> float | None:
        """The share of `counts` that has an id of its own."""
        kept = sum(count for item, count in self.counts.items() if item in self)
        return kept / self.counts.total() if self.counts else None

    def encode(self, text: str, split_on_char: bool = True) -> Array:
        """The ids of the characters, or of the words between white space."""
        try:
            texts = strings_of([str.encode(text)])
        except (TypeError, UnicodeEncodeError) as error:
            raise TokenloomError(f"encode takes one string of valid Unicode ({error}).") from None
        ids, unknowns = self._look_up(texts, split_on_char)
        if unknowns and self.unknown_id is None and (found := first_unknown(text, unknowns, split_on_char)):
            raise TokenloomError(f"line {found[0] + 1}: {found[1]}")
        self.unknowns.update(unknowns)
        return ids

    def decode(self, ids: Sequence[int] | Array, split_on_char: bool = True) -> str:
        """Words are joined by spaces."""
        try:
            return ("" if split_on_char else " ").join(map(self._items_by_id.__getitem__, np.asarray(ids).tolist()))
        except KeyError as error:
            raise TokenloomError(f"No item has the id {error} in this vocabulary of {len(self):,}.") from None
        except TypeError:
            raise TokenloomError("decode takes one flat list or array of ids.") from None

    def __len__(self) -> int:
        """The highest id plus one: the rows that an embedding needs."""
        return self._size

    def __contains__(self, item: object) -> bool:
        return item in self._entries.ids

    def __iter__(self) -> Iterator[str]:
        return iter(self.items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self._entries == other._entries

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self):,}, {'without' if self.unknown_id is None else 'with'} {UNKNOWN}>"

    @classmethod
    def _of(cls, entries: Entries) -> Self:
        vocabulary = cls()
        vocabulary._set(entries)
        return vocabulary

    def _set(self, entries: Entries) -> None:
        self._entries = entries
        self._size = max([-1 if entries.unknown_id is None else entries.unknown_id, *entries.ids.values()]) + 1
        for stale in ("_table", "_items_by_id"):
            vars(self).pop(stale, None)

    def _add(self, items: Iterable[str]) -> None:
        new = {item: number for number, item in enumerate(items, len(self))}
        self._set(self._entries._replace(ids=self._entries.ids | new))

    @lazy
    def _items_by_id(self) -> dict[int, str]:
        return {number: item for item, number in self._entries.ids.items()}

    @lazy
    def _table(self) -> Array:
        """The id of each code point, or `len(self)` if it has none. The last entry serves all higher ones."""
        known = {ord(item): number for item, number in self._entries.ids.items() if len(item) == 1}
        table = np.full(max(known, default=0) + 2, len(self), np.min_scalar_type(len(self)))
        table[list(known)] = list(known.values())
        return table

    def _missing(self, texts: Any, split_on_char: bool) -> list[str]:
        """The units of an Arrow array that have no id, once each, in order of appearance."""
        if not split_on_char:
            return [word for word in words_of(texts)[0] if word not in self]
        missing: dict[int, None] = {}
        for points in points_of(texts):
            absent = points[self._table.take(points, mode="clip") == len(self)]
            missing |= dict.fromkeys(absent[np.sort(np.unique(absent, return_index=True)[1])].tolist())
        return list(map(chr, missing))

    def _look_up(self, texts: Any, split_on_char: bool) -> tuple[Array, Counter[str]]:
        """The ids of an Arrow array, back to back, and its unknowns. Without `<unk>` the caller must refuse those."""
        unknowns, unknown_id, size = Counter[str](), self.unknown_id or 0, len(self)
        if not split_on_char:
            distinct, indices = words_of(texts)
            table = np.fromiter(map(self._entries.ids.get, distinct, itertools.repeat(size)), np.int64, len(distinct))
            absent = np.flatnonzero(table == size)
            counts = np.bincount(indices)[absent].tolist()
            unknowns.update({distinct[index]: count for index, count in zip(absent.tolist(), counts, strict=True)})
            table[absent] = unknown_id
            return table.astype(self.dtype)[indices], unknowns
        parts = [np.zeros(0, self.dtype)]
        for points in points_of(texts):
            ids = self._table.take(points, mode="clip")
            if ids.max() == size:
                absent = np.flatnonzero(ids == size)
                unknowns.update(count_points(points[absent]))
                ids[absent] = unknown_id
            parts.append(ids.astype(self.dtype, copy=False))
        return np.concatenate(parts), unknowns

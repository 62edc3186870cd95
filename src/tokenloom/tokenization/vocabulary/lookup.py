"""From characters or words to ids and back, for whole blocks of text and without a Python object for each."""

import codecs
import itertools
import re
from collections import Counter
from collections.abc import Collection, Container, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from tokenloom.arrays import Array, text_buffers
from tokenloom.errors import RecordError, TokenloomError, warn
from tokenloom.hazards import Allowed, Hazard
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.tokenization.vocabulary.stored import IdTable

_STEP_BYTES = 1 << 16  # NumPy widens indices to eight bytes, and those should stay in the cache
_WORD = re.compile(r"\S+")

# A vocabulary that fits lacks a few rare characters, but may lack many rare words.
_USUAL_SHARE = {"characters": 0.05, "words": 0.3}
_TOO_FEW_TO_TELL = 5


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
            return [word for word in _words_of(texts)[0] if word not in self.table.ids]
        missing: dict[int, None] = {}
        for points in _points_of(texts):
            absent = points[self._id_of_point.take(points, mode="clip") == self.size]
            missing |= dict.fromkeys(absent[np.sort(np.unique(absent, return_index=True)[1])].tolist())
        return list(map(chr, missing))

    def ids_of(self, texts: Any, split_on_char: bool) -> tuple[Array, Counter[str]]:
        """The ids of an Arrow array, back to back, and its unknowns. Without `<unk>` the caller must refuse those."""
        unknowns, unknown_id, size = Counter[str](), self.table.unknown_id or 0, self.size
        if not split_on_char:
            distinct, indices = _words_of(texts)
            table = np.fromiter(map(self.table.ids.get, distinct, itertools.repeat(size)), np.int64, len(distinct))
            absent = np.flatnonzero(table == size)
            counts = np.bincount(indices)[absent].tolist()
            unknowns.update({distinct[index]: count for index, count in zip(absent.tolist(), counts, strict=True)})
            table[absent] = unknown_id
            return table.astype(self.dtype)[indices], unknowns
        parts = [np.zeros(0, self.dtype)]
        for points in _points_of(texts):
            ids = self._id_of_point.take(points, mode="clip")
            if ids.max() == size:
                absent = np.flatnonzero(ids == size)
                unknowns.update(_count_points(points[absent]))
                ids[absent] = unknown_id
            parts.append(ids.astype(self.dtype, copy=False))
        return np.concatenate(parts), unknowns


def _points_of(texts: Any) -> Iterator[Array]:
    """The code points of all the texts, some at a time."""
    data = text_buffers(texts)[0].data
    while data:
        text, used = codecs.utf_8_decode(data[:_STEP_BYTES], "strict", len(data) <= _STEP_BYTES)
        yield np.frombuffer(data[:used], np.uint8) if used == len(text) else np.array([text]).view(np.uint32)
        data = data[used:]


def _words_of(texts: Any) -> tuple[list[str], Array]:
    """The distinct words in order of appearance, and which of them each word is. They are those of `str.split`."""
    words = pc.utf8_split_whitespace(texts).flatten().dictionary_encode()
    distinct, indices = words.dictionary.to_pylist(), np.from_dlpack(words.indices)
    if "" in distinct:  # Arrow finds an empty word where a text starts or ends with white space
        empty = distinct.index("")
        del distinct[empty]
        indices = indices[indices != empty]
        indices -= indices > empty
    return distinct, indices


def _count_points(points: Array) -> dict[str, int]:
    counts = np.bincount(points)
    present = np.flatnonzero(counts)
    return dict(zip(map(chr, present.tolist()), counts[present].tolist(), strict=True))


def count_units(texts: Any, split_on_char: bool) -> Counter[str]:
    if not split_on_char:
        distinct, indices = _words_of(texts)
        return Counter(dict(zip(distinct, np.bincount(indices).tolist(), strict=True)))
    counts = Counter[str]()
    for points in _points_of(texts):
        counts.update(_count_points(points))
    return counts


def first_unknown(text: str, unknowns: Container[str], split_on_char: bool) -> RecordError | None:
    """The complaint about the first of `unknowns` in the text."""
    if split_on_char:
        found = ((text.index(each), each) for each in dict.fromkeys(text) if each in unknowns)
    else:
        found = ((word.start(), word[0]) for word in _WORD.finditer(text) if word[0] in unknowns)
    for place, unit in found:
        named = f"character {unit!r} (U+{ord(unit):04X})" if split_on_char else f"word {unit[:60]!r}"
        reason = f"the {named} is not in the vocabulary, which has no <unk>. Add it or <unk>."
        return RecordError(reason, lines_before=text.count("\n", 0, place))
    return None


def check_unknowns(
    name: str,
    unknowns: Counter[str],
    total: int,
    items: Collection[str],
    split_on_char: bool,
    allowed: Allowed | None = None,
) -> None:
    """`unknowns` are among the `total` characters or words of the text `name`. `items` are the vocabulary's.

    A vocabulary that does not fit the text gives mostly `<unk>`, and a model learns that without complaint. With
    `allowed`, the ids are for training, and a vocabulary that cannot be the right one stops it.
    """
    units, count = "characters" if split_on_char else "words", unknowns.total()
    if count < _TOO_FEW_TO_TELL or count <= _USUAL_SHARE[units] * total:
        return
    lengths = [len(item) for item in items if not (item.startswith("<") and item.endswith(">"))]
    holds_words = 2 * sum(length > 1 for length in lengths) >= len(lengths) > 0
    if is_other_kind := bool(holds_words == split_on_char and lengths):
        kind = "words" if holds_words else "characters"
        remedy = f"The vocabulary holds {kind}: pass `split_on_char={not split_on_char}`, or build one of {units}."
    else:
        remedy = "Build the vocabulary from this text with `tokenloom vocab`, and check the text's encoding."
    examples = ", ".join(f"{item!r:.30}" for item, _ in unknowns.most_common(3))
    cause = f"{name}: {count / total:.0%} of the {units} became <unk>, such as {examples}. {remedy}"
    # An item that is known in another case may come from a random flip, which must not end a run.
    foreign = sum(each for item, each in unknowns.items() if item.lower() not in items and item.upper() not in items)
    if allowed and (is_other_kind or 2 * foreign > total):
        allowed.check([Hazard("wrong-vocabulary", cause)])
    else:
        warn(cause)

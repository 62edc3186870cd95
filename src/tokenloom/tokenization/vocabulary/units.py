"""Cut a block of texts into characters or words, without a Python object for each."""

import codecs
import re
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from tokenloom.arrays import Array, text_buffers
from tokenloom.errors import RecordError

_STEP_BYTES = 1 << 16  # NumPy widens indices to eight bytes, and those should stay in the cache
_WORD = re.compile(r"\S+")


def points_of(texts: Any) -> Iterator[Array]:
    """The code points of all the texts, some at a time."""
    data = text_buffers(texts)[0].data
    while data:
        text, used = codecs.utf_8_decode(data[:_STEP_BYTES], "strict", len(data) <= _STEP_BYTES)
        yield np.frombuffer(data[:used], np.uint8) if used == len(text) else np.array([text]).view(np.uint32)
        data = data[used:]


def words_of(texts: Any) -> tuple[list[str], Array]:
    """The distinct words in order of appearance, and which of them each word is. They are those of `str.split`."""
    words = pc.utf8_split_whitespace(texts).flatten().dictionary_encode()
    distinct, indices = words.dictionary.to_pylist(), np.from_dlpack(words.indices)
    if "" in distinct:  # Arrow finds an empty word where a text starts or ends with white space
        empty = distinct.index("")
        del distinct[empty]
        indices = indices[indices != empty]
        indices -= indices > empty
    return distinct, indices


def count_points(points: Array) -> dict[str, int]:
    counts = np.bincount(points)
    present = np.flatnonzero(counts)
    return dict(zip(map(chr, present.tolist()), counts[present].tolist(), strict=True))


def count_units(texts: Any, split_on_char: bool) -> Counter[str]:
    if not split_on_char:
        distinct, indices = words_of(texts)
        return Counter(dict(zip(distinct, np.bincount(indices).tolist(), strict=True)))
    counts = Counter[str]()
    for points in points_of(texts):
        counts.update(count_points(points))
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

"""Array types, and common operations on arrays and on ragged data (a flat array plus offsets)."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash

Array = npt.NDArray[Any]
Int64s = npt.NDArray[np.int64]
Bools = npt.NDArray[np.bool_]


def offsets_of(lengths: npt.ArrayLike) -> Int64s:
    """Running totals from 0: one more entry than `lengths`."""
    lengths = np.asarray(lengths, dtype=np.int64)
    offsets = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Int64s, lengths: Int64s) -> Int64s:
    """`start, start + 1, ...` for each start and length, back to back."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def numbers_in_blocks(count: int, size: int) -> Iterator[Int64s]:
    """0 to `count - 1`, at most `size` at a time, for a pass that must not hold them all."""
    return (np.arange(first, min(first + size, count)) for first in range(0, count, size))


def groups(keys: Int64s) -> list[tuple[int, Int64s]]:
    """Each distinct key, with the places where it stands in ascending order."""
    if not len(keys):
        return []
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    edges = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(keys)]
    return [(key, order[edges[i] : edges[i + 1]]) for i, key in enumerate(ordered[edges[:-1]].tolist())]


def true_spans(flags: Bools) -> Int64s:
    """The `[begin, end)` runs of True, as an array of pairs."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def text_buffers(texts: Any) -> tuple[Array, Int64s]:
    """The bytes of an Arrow `large_string` array and their offsets from 0, without a copy of the text."""
    if not len(texts):
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def scramble(values: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """SplitMix64's output function: all our randomness comes from it, so no library's upgrade can change a sample."""
    mixed: npt.NDArray[np.uint64] = values ^ (values >> np.uint64(30))
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def digest(value: object) -> str:
    """A 64-bit hash, in hex, of plain JSON data. Stored formats and sample orders depend on it."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def firsts_in(column: Array, *more: Array) -> Bools:
    """Which rows of these sorted columns differ from the row before."""
    is_first = np.empty(len(column), np.bool_)
    is_first[:1] = True
    np.not_equal(column[1:], column[:-1], out=is_first[1:])
    for other in more:
        is_first[1:] |= other[1:] != other[:-1]
    return is_first


def distinct(values: Array) -> Array:
    """Each value once, ascending. For whole numbers it is several times quicker than `np.unique`."""
    values = np.sort(values)
    return values[firsts_in(values)]


def is_among(values: Array, ascending: Array) -> Bools:
    """Which values are in `ascending`, which must not be empty."""
    is_found: Bools = ascending.take(ascending.searchsorted(values), mode="clip") == values
    return is_found

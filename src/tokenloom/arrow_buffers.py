"""Texts as Arrow `large_string` arrays, passed to and from NumPy by their buffers.

`pa.array`, `take` with a NumPy index and `to_numpy` all import pandas if it is installed, which takes longer than
tokenizing 50 MB. These do not.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Bools, Int64s, offsets_of, text_buffers
from tokenloom.lazy import ImportedOnUse

pc = ImportedOnUse("pyarrow.compute")  # a tenth of the time of a small `prepare`, which calls none of it


def strings_over(data: Any, offsets: Int64s) -> pa.Array:
    """Bytes and their offsets as an array, without a copy and without checking that they are UTF-8."""
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def strings_of(texts: Sequence[bytes] | Sequence[str]) -> pa.Array:
    encoded = [text.encode() if isinstance(text, str) else text for text in texts]
    return strings_over(b"".join(encoded), offsets_of(list(map(len, encoded))))


def as_arrow(numbers: Array) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, buffer])


def in_one_chunk(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """As `combine_chunks`, which may import pandas."""
    if isinstance(values, pa.ChunkedArray):
        return pa.concat_arrays(values.chunks or [pa.nulls(0, values.type)])
    return values


def as_numbers(values: pa.Array | pa.ChunkedArray) -> Array:
    """A column of numbers as a NumPy array. In the place of a null there may be any number."""
    array = in_one_chunk(values)
    letter = "f" if pa.types.is_floating(array.type) else "u" if pa.types.is_unsigned_integer(array.type) else "i"
    dtype = np.dtype(f"{letter}{array.type.byte_width}")
    return np.frombuffer(array.buffers()[1] or b"", dtype)[array.offset :][: len(array)]


def as_flags(booleans: pa.Array) -> Bools:
    bits = np.unpackbits(np.frombuffer(booleans.buffers()[1], np.uint8), bitorder="little")
    return bits[booleans.offset :][: len(booleans)].view(np.bool_)


def looked_up(table: Array, ids: Array) -> Array:
    """`table[ids]` for ids that are in range, at twice the speed: NumPy would widen them first."""
    taken = pc.take(as_arrow(table.view(f"u{table.itemsize}")), as_arrow(ids), boundscheck=False)
    return np.frombuffer(taken.buffers()[1], table.dtype, len(ids))


def holds(texts: pa.Array, pattern: str) -> Bools:
    """Which texts hold a match of the RE2 `pattern`. An empty pattern matches none."""
    if not pattern or not len(texts):
        return np.zeros(len(texts), np.bool_)
    return as_flags(pc.match_substring_regex(texts, pattern))


def between(before: Sequence[int], values: Array, offsets: Int64s, after: Sequence[int]) -> Array:
    """Each run of `values` with items put before and after it. As strings of bytes, that is one copy per run."""
    first, last, glue = strings_of([np.array(each, values.dtype).tobytes() for each in (before, after, [])])
    joined = pc.binary_join_element_wise(first, strings_over(values, offsets * values.itemsize), last, glue)
    return text_buffers(joined)[0].view(values.dtype)


def take_runs(values: Array, offsets: Int64s, indices: Int64s) -> Array:
    """The runs of `values` at these indices, back to back, again with one copy per run."""
    runs = strings_over(np.ascontiguousarray(values), offsets * values.itemsize)
    return bytes_of(runs.take(as_arrow(indices))).view(values.dtype)


def bytes_of(texts: pa.Array) -> Array:
    """All the bytes of texts that are no slice of a longer array. `text_buffers` would also copy their offsets."""
    _, bounds, data = texts.buffers()
    size = np.frombuffer(bounds, np.int64)[len(texts)] if len(texts) else 0
    return np.frombuffer(data or b"", np.uint8)[:size]


def is_valid(texts: pa.Array) -> bool:
    """Whether all the texts are UTF-8. Arrow checks that faster than Python decodes, and releases the GIL."""
    try:
        texts.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def which_invalid(texts: pa.Array) -> Bools:
    """Which texts are not UTF-8. They are checked one by one only if some are not."""
    if is_valid(texts):
        return np.zeros(len(texts), np.bool_)
    return np.array([not is_valid(texts[row : row + 1]) for row in range(len(texts))])


def trimmed_runs(values: Array, offsets: Int64s, before: Int64s, after: Int64s) -> tuple[Array, Int64s]:
    """Each run without so many items at its start and at its end, and the new offsets."""
    if not before.any() and not after.any():
        return values, offsets
    bounds = np.stack([offsets[:-1] + before, offsets[1:] - after], axis=1).ravel()
    kept = take_runs(values, bounds, np.arange(0, len(bounds), 2))
    return kept, offsets_of(np.diff(offsets) - before - after)

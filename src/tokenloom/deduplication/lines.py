"""The hashes and the sizes of documents' lines, in the narrow form in which a scan keeps them."""

from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Bools, Int64s, text_buffers
from tokenloom.arrow_buffers import strings_over
from tokenloom.deduplication.places import BYTE_BITS, BYTE_MASK

_ODD_SIZE = 255  # in place of a count of tokens that is too large, or not whole
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def lines_as_table(hashes: Array, is_long: Bools, is_text: Bools, ends: Int64s, offsets: Int64s) -> pa.Table:
    """A row for each document. `offsets` says where its lines start, and `ends` are places in it.

    A line keeps 31 bits of its hash and one that says whether it is long. A long one keeps 16 more, since it may be a
    passage by itself, and must then be told from all others in the corpus. Its size mostly takes a byte.
    What is no text is a gap, whose hash is 0.
    """
    narrow = (np.maximum((hashes >> np.uint64(32)).astype(np.uint32) & ~np.uint32(1), 2) | is_long) * is_text
    long = np.flatnonzero(is_long & is_text)
    sizes, firsts = np.diff(ends, prepend=0), offsets[:-1][np.diff(offsets) > 0]
    sizes[firsts] = ends[firsts]
    is_odd = (sizes & BYTE_MASK != 0) | (sizes >= _ODD_SIZE << BYTE_BITS)
    tokens, odd = (sizes >> BYTE_BITS).astype(np.uint8), np.flatnonzero(is_odd)
    tokens[odd] = _ODD_SIZE
    return pa.table(
        {
            "hashes": _as_binary(narrow, offsets),
            "more_bits": _as_binary((hashes.take(long) >> np.uint64(16)).astype(np.uint16), long.searchsorted(offsets)),
            "tokens": _as_binary(tokens, offsets),
            "odd_sizes": _as_binary(sizes.take(odd), odd.searchsorted(offsets)),
        }
    )


class Lines:
    """Those of such a table, back to back. Each begins where the one before it ends, and a document with a gap."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self._narrow, self.offsets = _from_binary(table["hashes"], np.uint32)
        long = np.flatnonzero((self._narrow & 1).astype(np.bool_))
        # Above a line's own 32 bits stand those of the next, or more of its own.
        self._wide = np.left_shift(np.roll(self._narrow, -1), 32, dtype=np.uint64)
        self._wide[long] = np.left_shift(_from_binary(table["more_bits"], np.uint16)[0], 32, dtype=np.uint64)
        self._wide |= self._narrow

    def is_text(self) -> Bools:
        return self._narrow.astype(np.bool_)

    def pair_hashes(self) -> Array:
        """For each line, a hash of it and the next; for a long one, of it alone."""
        return self._wide * _MIXER

    def hashes_of(self, lines: Int64s) -> Array:
        narrow = self._narrow.take(lines)
        return np.where(narrow & 1, self._wide.take(lines), narrow)

    def ends(self) -> Int64s:
        """The place after each, as if the documents were one."""
        tokens = _from_binary(self._table["tokens"], np.uint8)[0]
        sizes = np.left_shift(tokens, BYTE_BITS, dtype=np.int64)
        sizes[tokens == _ODD_SIZE] = _from_binary(self._table["odd_sizes"], np.int64)[0]
        return np.cumsum(sizes, out=sizes)


def _as_binary(values: Array, offsets: Int64s) -> pa.Array:
    return strings_over(values, offsets * values.itemsize).view("large_binary")


def _from_binary(column: pa.ChunkedArray, dtype: type[np.integer[Any]]) -> tuple[Array, Int64s]:
    data, offsets = text_buffers(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
    return data.view(dtype), offsets // np.dtype(dtype).itemsize

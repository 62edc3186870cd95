"""Windows: the short runs of whole lines by whose hashes repeated passages are found.

They are the shortest run with enough tokens that begins with each line, and the shortest that ends with it. So a line
that lies in any repeated run of that many tokens lies in a repeated window.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Int64s, text_buffers
from tokenloom.deduplication.line_hashes import GAP, LINE
from tokenloom.deduplication.places import BYTE_BITS

WINDOW = np.dtype([("document", "<i8"), ("hash", "<u8"), ("begin", "<i8"), ("end", "<i8")])

_BLOCK_LINES = 1 << 16
_BASE = 0xD1342543DE82EF95  # a window's hash is the sum of its line i times BASE ** i
_INVERSE = pow(_BASE, -1, 1 << 64)


def windows_of(rows: pa.Table, first_document: int, min_tokens: int) -> Iterator[Array]:
    """In the order of the text, some at a time. `rows` are what `LineHasher` gave."""
    data, offsets = text_buffers(rows["lines"].combine_chunks())
    lines, offsets = data.view(LINE), offsets // LINE.itemsize
    documents = np.repeat(first_document + np.arange(len(rows)), np.diff(offsets))
    # A line's tokens are those that begin in it.
    sizes = np.diff(lines["end"] - 1 >> BYTE_BITS, prepend=0) * (lines["hash"] != GAP)
    tokens = np.cumsum(sizes, out=sizes)
    for first in range(1, len(lines), _BLOCK_LINES):
        low = max(int(tokens.searchsorted(tokens[first - 1] - min_tokens, "right")) - 1, 0)
        block = slice(low, first + _BLOCK_LINES)
        hashes, ends = lines["hash"][block].copy(), lines["end"][block].copy()
        before, last = _shortest_runs(tokens[block], min_tokens)
        gaps = np.cumsum(hashes == GAP)
        kept = np.flatnonzero((last >= first - low) & (gaps.take(before) == gaps.take(last)))
        before, last = before.take(kept), last.take(kept)
        sums = np.cumsum(hashes * _powers(_BASE, len(hashes)))
        windows = np.empty(len(kept), WINDOW)
        windows["document"] = documents[block].take(last)
        windows["hash"] = (sums.take(last) - sums.take(before)) * _powers(_INVERSE, len(hashes)).take(before)
        windows["begin"], windows["end"] = ends.take(before), ends.take(last)
        yield windows


def _shortest_runs(tokens: Int64s, least: int) -> tuple[Int64s, Int64s]:
    """For each, the line before it and its last line. `tokens` is the running count up to each line's end."""
    arriving = np.bincount(tokens.searchsorted(tokens + least), minlength=len(tokens))[: len(tokens)]
    # Where no run arrives, one is added that begins where the latest did: the shortest that ends there.
    last = np.repeat(np.arange(len(tokens)), np.maximum(arriving, 1))
    before = np.cumsum((arriving > 0).take(last)) - 1
    too_early = before.searchsorted(0)
    return before[too_early:], last[too_early:]


def _powers(base: int, count: int) -> Array:
    return np.cumprod(np.full(count, base, np.uint64))

"""Windows: the short runs of whole lines by whose hashes repeated passages are found.

They are the shortest run with enough tokens that begins with each line, and the shortest that ends with it. So a line
that lies in any repeated run of that many tokens lies in a repeated window.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Bools, Int64s, offsets_of, ranges, text_buffers, true_spans
from tokenloom.deduplication.line_hashes import GAP, LINE
from tokenloom.deduplication.places import BYTE_BITS

WINDOW = np.dtype([("document", "<i8"), ("hash", "<u8"), ("begin", "<i8"), ("end", "<i8")])

_BLOCK_LINES = 1 << 16
_BASE = 0xD1342543DE82EF95  # a window's hash is the sum of its line i times BASE ** i
_INVERSE = pow(_BASE, -1, 1 << 64)


def lines_of(rows: pa.Table) -> tuple[Array, Int64s]:
    """From what `LineHasher` gave: all the lines, and where those of each document start."""
    data, offsets = text_buffers(rows["lines"].combine_chunks())
    return data.view(LINE), offsets // LINE.itemsize


def windows_of(lines: Array, offsets: Int64s, is_shared: Bools, min_tokens: int) -> Iterator[Array]:
    """Those of lines that are all shared, in the order of the text and some at a time. Documents count from 0."""
    begins, stops = true_spans(is_shared & (lines["hash"] != GAP)).T
    is_long = _last_tokens(lines["end"][stops - 1]) - _last_tokens(lines["end"][begins - 1]) >= min_tokens
    # Each run of shared lines is kept with the line before it, which says where it begins and becomes a gap.
    firsts, counts = begins[is_long] - 1, (stops - begins + 1)[is_long]
    lines, openings = lines.take(ranges(firsts, counts)), offsets_of(counts)[:-1]
    lines["hash"][openings] = GAP
    documents = np.repeat(offsets.searchsorted(firsts, "right") - 1, counts)
    sizes = np.diff(_last_tokens(lines["end"]), prepend=0)
    sizes[openings] = 0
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


def _last_tokens(ends: Int64s) -> Int64s:
    """Their differences count the tokens that begin between them, which is the length of a run of lines."""
    return ends - 1 >> BYTE_BITS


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

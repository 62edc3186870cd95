"""Windows: the short runs of whole lines by whose hashes repeated passages are found.

They are the shortest run with enough tokens that begins with each line, and the shortest that ends with it. So a line
that lies in any repeated run of that many tokens lies in a repeated window.
"""

from collections.abc import Iterator

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, ranges, true_spans
from tokenloom.deduplication.lines import Lines
from tokenloom.deduplication.places import BYTE_BITS
from tokenloom.scanning.rows import rows_with

WINDOW = np.dtype([("document", "<i8"), ("hash", "<u8"), ("begin", "<i8"), ("end", "<i8")])

_BLOCK_LINES = 1 << 15
_BASE = 0xD1342543DE82EF95  # a window's hash is the sum of its line i times BASE ** i
_INVERSE = pow(_BASE, -1, 1 << 64)


def windows_of(lines: Lines, is_shared: Bools, min_tokens: int) -> Iterator[Array]:
    """The windows whose lines are all shared, in the order of the text and some at a time. Documents count from 0."""
    (begins, stops), running = true_spans(is_shared & lines.is_text()).T, lines.ends()
    is_long = _last_tokens(running[stops - 1]) - _last_tokens(running[begins - 1]) >= min_tokens
    # Each run of shared lines is taken with the line before it, which says where it begins.
    firsts, counts = begins[is_long] - 1, (stops - begins + 1)[is_long]
    chosen, runs = ranges(firsts, counts), np.repeat(np.arange(len(counts)), counts)
    hashes, ends = lines.hashes_of(chosen), running.take(chosen)
    tokens, documents = _last_tokens(ends), lines.offsets.searchsorted(firsts, "right") - 1
    openings = lines.offsets[documents]
    ends -= np.where(openings > 0, running[openings - 1], 0).take(runs)
    for first in range(1, len(chosen), _BLOCK_LINES):
        low = max(int(tokens.searchsorted(tokens[first - 1] - min_tokens, "right")) - 1, 0)
        block = slice(low, first + _BLOCK_LINES)
        before, last = _shortest_runs(tokens[block], min_tokens)
        kept = np.flatnonzero((last >= first - low) & (runs[block].take(before) == runs[block].take(last)))
        before, last = before.take(kept), last.take(kept)
        owners, bounds = documents.take(runs[block].take(last)), (ends[block].take(before), ends[block].take(last))
        yield rows_with(WINDOW, owners, _hashes_of(hashes[block], before, last), *bounds)


def _last_tokens(ends: Int64s) -> Int64s:
    """The token in which each line ends. The difference of two is the length of the run of lines between them."""
    return ends - 1 >> BYTE_BITS


def _shortest_runs(tokens: Int64s, least: int) -> tuple[Int64s, Int64s]:
    """The line before each window, and its last line. `tokens` is the running count up to each line's end."""
    arriving = np.bincount(tokens.searchsorted(tokens + least), minlength=len(tokens))[: len(tokens)]
    # Where no run arrives, one is added that begins where the latest did: the shortest that ends there.
    last = np.repeat(np.arange(len(tokens)), np.maximum(arriving, 1))
    before = np.cumsum((arriving > 0).take(last)) - 1
    too_early = before.searchsorted(0)
    return before[too_early:], last[too_early:]


def _hashes_of(hashes: Array, before: Int64s, last: Int64s) -> Array:
    """The hash of each run of lines, from the line after `before` to `last`."""
    powers, inverses = (np.cumprod(np.full(len(hashes), base, np.uint64)) for base in (_BASE, _INVERSE))
    sums = np.cumsum(hashes * powers)
    of_runs: Array = (sums.take(last) - sums.take(before)) * inverses.take(before)
    return of_runs

"""The kernel of `duplicates` for passages: where each line of a document ends, and a hash of it.

The hash is of the text, not of the ids, because a line's first and last tokens change with what stands round it. It
is the sum of byte i, scrambled, times BASE ** i, modulo 2 ** 64. Each token's sum is worked out once, so nothing is
decoded, and a line's sum is the difference of two running sums.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Bools, Int64s, offsets_of, ranges, scramble
from tokenloom.arrow_buffers import looked_up
from tokenloom.deduplication.lines import lines_as_table
from tokenloom.deduplication.places import BYTE_BITS, LINE_END, Marked
from tokenloom.deduplication.word_hashes import inverses_of
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import check_ids, dropped_at_the_start

_BASE = np.uint64(0x9E3779B97F4A7C15)
_PIECE_TOKENS = 1 << 14  # the arrays of so many stay in the processor's cache


class _Sums(NamedTuple):
    """The hashes of stretches of text, in the form in which they can be joined."""

    total: Array
    weight: Array  # of the byte that follows

    def take(self, indices: Int64s) -> "_Sums":
        return _Sums(self.total.take(indices), self.weight.take(indices))

    def followed_by(self, other: "_Sums") -> "_Sums":
        return _Sums(self.total + self.weight * other.total, self.weight * other.weight)


class LineHasher:
    """Only ordinary text that takes loss is searched.

    Any other token is a barrier, and so is a document's end. A barrier is spelled as two line ends. The first closes
    the line before it, so that a last line has the hash of the same line elsewhere. The second closes a gap.
    """

    def __init__(self, tokenizer: Tokenizer, long_bytes: int) -> None:
        """A line of `long_bytes` or more is long."""
        self._tokenizer, spelling = tokenizer, tokenizer.token_bytes
        self._barrier = len(spelling)  # an id of our own
        ids = np.arange(self._barrier + 1)
        markers = [each for each in (tokenizer.marker("bos"), tokenizer.marker("eos")) if each is not None]
        self._is_barrier = np.isin(ids, [self._barrier, *tokenizer.special_tokens.values(), *markers])
        spelled = np.where(self._is_barrier, self._barrier, ids)
        lengths = np.append(spelling.lengths, 2)[spelled]
        data = np.append(spelling.data, [LINE_END, LINE_END])[ranges(spelling.offsets[spelled], lengths)]
        in_token = ranges(np.zeros_like(lengths), lengths)

        self._offsets = offsets_of(lengths)
        self._weights = np.cumprod(np.append(np.uint64(1), np.full(lengths.max(), _BASE)))
        terms = scramble((data + 1).astype(np.uint64)) * self._weights[in_token]
        self._running = np.cumsum(np.append(np.uint64(0), terms))
        self._of_tokens = np.stack(self._of_first(lengths, ids), axis=1)  # one look-up then gives both
        # A line's weight is BASE ** its bytes, so the low 16 bits of that tell whether it is long.
        self._is_long = np.ones(1 << 16, np.bool_)
        self._is_long[np.cumprod(np.full(long_bytes - 1, _BASE)).astype(np.uint16)] = False

        # The line ends in the vocabulary. A token may hold several, and anywhere.
        ends = np.flatnonzero(data == LINE_END)
        self._first_ends = ends.searchsorted(self._offsets)
        self._end_counts = np.diff(self._first_ends)
        self._has_end = self._end_counts > 0
        holders, sizes = np.repeat(ids, self._end_counts), in_token[ends] + 1
        is_last, of_barrier = sizes == lengths[holders], self._is_barrier[holders]
        self._through_end = self._of_first(sizes, holders)
        self._place_after = np.where(is_last, 1 << BYTE_BITS, np.where(of_barrier, 0, sizes))
        self._closes_text = ~(of_barrier & is_last)

    @property
    def knows_line_ends(self) -> bool:
        return bool((self._has_end & ~self._is_barrier).any())

    def __call__(self, batch: Marked) -> pa.Table:
        ids, starts = self._between_barriers(batch)
        sums, places, closes_text = self._line_ends(ids)

        # Decoding may drop the space that a text's first token begins with. It then belongs to the opening gap.
        firsts = starts + batch.before
        openings, leading = places.searchsorted(firsts << BYTE_BITS), ids[firsts].astype(np.int64)
        dropped = dropped_at_the_start(self._tokenizer, batch.first_tokens()).clip(0) * ~self._is_barrier[leading]
        sums.total[openings], sums.weight[openings] = sums.take(openings).followed_by(self._of_first(dropped, leading))
        is_whole = (dropped > 0) & (dropped == self._offsets[leading + 1] - self._offsets[leading])
        places[openings] += np.where(is_whole, 1 << BYTE_BITS, dropped)

        is_text = closes_text[1:] & (places[1:] > places[:-1])
        kept = np.flatnonzero(is_text | np.append(is_text[1:], False))  # of gaps in a row, the last is enough
        inverses = inverses_of(sums.weight[:-1])
        hashes = (np.diff(sums.total) * inverses).take(kept)
        is_long = self._is_long.take((sums.weight[1:] * inverses).take(kept).view(np.int64) & 0xFFFF)
        places = places[1:].take(kept)
        offsets = np.append(places.searchsorted(starts << BYTE_BITS), len(kept))
        places -= np.repeat(starts << BYTE_BITS, np.diff(offsets))
        return lines_as_table(hashes, is_long, is_text.take(kept), places, offsets)

    def _between_barriers(self, batch: Marked) -> tuple[Array, Int64s]:
        """The ids with a barrier before and after each document, and where among them each begins."""
        check_ids(batch.documents.tokens, self._barrier, self._tokenizer.name)
        framed = batch.documents.framed([self._barrier], [self._barrier], np.min_scalar_type(self._barrier))
        ids, starts, stops = framed.tokens, framed.offsets[:-1] + 1, framed.offsets[1:] - 1
        ids[ranges(starts, batch.before)] = ids[ranges(stops - batch.after, batch.after)] = self._barrier
        if framed.loss_mask is not None:
            ids[~framed.loss_mask] = self._barrier
        return ids, starts

    def _line_ends(self, ids: Array) -> tuple[_Sums, Int64s, Bools]:
        """For each line end: the sums of all up to it, the place after it, and whether it closes text."""
        tokens = np.flatnonzero(looked_up(self._has_end, ids))
        holders = ids.take(tokens).astype(np.int64)
        counts = self._end_counts.take(holders)
        which = np.repeat(np.arange(len(counts)), counts)
        ends = (self._first_ends.take(holders) - offsets_of(counts)[:-1]).take(which) + np.arange(len(which))
        sums = self._sums_before(tokens, ids).take(which).followed_by(self._through_end.take(ends))
        return sums, (tokens << BYTE_BITS).take(which) + self._place_after.take(ends), self._closes_text.take(ends)

    def _sums_before(self, tokens: Int64s, ids: Array) -> _Sums:
        """The sums of all the ids that come before each of these ascending tokens."""
        found = _Sums(*np.empty((2, len(tokens)), np.uint64))
        # Row k + 1 has the sums of a piece's token k, and row 0 those of all pieces before it.
        sums = np.full((_PIECE_TOKENS + 1, 2), [0, 1], np.uint64)
        for first in range(0, len(ids), _PIECE_TOKENS):
            piece, own = ids[first : first + _PIECE_TOKENS], slice(*tokens.searchsorted([first, first + _PIECE_TOKENS]))
            self._of_tokens.take(piece, axis=0, out=sums[1 : len(piece) + 1], mode="wrap")  # "raise" would copy
            terms, steps = sums[: len(piece) + 1].T
            weights, at = np.multiply.accumulate(steps), tokens[own] - first
            terms[1:] *= weights[:-1]
            totals = np.add.reduceat(terms, np.concatenate([[0], at + 1])).cumsum()
            found.total[own], found.weight[own] = totals[:-1], weights.take(at)
            sums[0] = totals[-1], weights[-1]
        return found

    def _of_first(self, sizes: Int64s, ids: Array) -> _Sums:
        """The sums of so many bytes at the start of each token."""
        starts = self._offsets[ids]
        return _Sums(self._running[starts + sizes] - self._running[starts], self._weights[sizes])

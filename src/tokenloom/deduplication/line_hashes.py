"""The kernel of `duplicates` for passages: where each line of a document ends, and a hash of it.

The hash is of the text, not of the ids, because a line's first and last tokens change with what stands round it. It
is the sum of byte i times BASE ** i, modulo 2 ** 64. Each token's sum is worked out once, so nothing is decoded, and a
line's sum is the difference of two running sums.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Int64s, offsets_of, ranges
from tokenloom.arrow_buffers import strings_over
from tokenloom.deduplication.places import BYTE_BITS, LINE_END, Unmarked
from tokenloom.documents import Documents
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import check_ids, dropped_at_the_start

# A line begins at the place where the one before it ends. What is not searched, and the start of a document, is a gap.
LINE = np.dtype([("hash", "<u8"), ("end", "<i8")])
GAP = 0  # in place of a hash

_BASE = np.uint64(0x9E3779B97F4A7C15)
_PIECE_TOKENS = 1 << 14  # the arrays of so many stay in the processor's cache


class _Sums(NamedTuple):
    """Of stretches of text."""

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

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, spelling = tokenizer, tokenizer.token_bytes
        self._barrier = len(spelling)  # an id of our own
        ids = np.arange(self._barrier + 1)
        self._is_barrier = np.isin(ids, [self._barrier, *tokenizer.special_tokens.values()])
        spelled = np.where(self._is_barrier, self._barrier, ids)
        lengths = np.append(spelling.lengths, 2)[spelled]
        data = np.append(spelling.data, [LINE_END, LINE_END])[ranges(spelling.offsets[spelled], lengths)]
        in_token = ranges(np.zeros_like(lengths), lengths)

        self._offsets = offsets_of(lengths)
        self._weights = np.cumprod(np.append(np.uint64(1), np.full(lengths.max(), _BASE)))
        self._running = np.cumsum(np.append(np.uint64(0), (data + 1).astype(np.uint64) * self._weights[in_token]))
        self._of_tokens = np.stack(self._of_first(lengths, ids), axis=1)  # one look-up then gives both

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

    def __call__(self, batch: Unmarked) -> pa.Table:
        """For each document, the bytes of its array of `LINE`."""
        ids, firsts = self._between_barriers(batch.documents)
        tokens, before = self._tokens_with_ends(ids)
        holders = ids.take(tokens).astype(np.int64)
        counts = self._end_counts.take(holders)
        which, ends = np.repeat(np.arange(len(counts)), counts), ranges(self._first_ends.take(holders), counts)
        sums = before.take(which).followed_by(self._through_end.take(ends))
        places = (tokens << BYTE_BITS).take(which) + self._place_after.take(ends)

        # Decoding may drop the space that a text's first token begins with. It then belongs to the opening gap.
        openings, leading = places.searchsorted(firsts << BYTE_BITS), ids[firsts].astype(np.int64)
        dropped = np.maximum(dropped_at_the_start(self._tokenizer, batch.documents), 0) * ~self._is_barrier[leading]
        sums.total[openings], sums.weight[openings] = sums.take(openings).followed_by(self._of_first(dropped, leading))
        is_whole = (dropped > 0) & (dropped == self._offsets[leading + 1] - self._offsets[leading])
        places[openings] += np.where(is_whole, 1 << BYTE_BITS, dropped)

        is_text = self._closes_text.take(ends[1:]) & (places[1:] > places[:-1])
        hashes = np.diff(sums.total) * _inverse(sums.weight[:-1])
        hashes[~is_text] = GAP
        kept = np.flatnonzero(is_text | np.append(is_text[1:], False))  # of gaps in a row, the last is enough
        places = places[1:].take(kept)
        offsets = np.append(places.searchsorted(firsts << BYTE_BITS), len(kept))
        lines = np.empty(len(kept), LINE)
        lines["hash"] = hashes.take(kept)
        lines["end"] = places - np.repeat(firsts - batch.skipped << BYTE_BITS, np.diff(offsets))
        return pa.table({"lines": strings_over(lines.view(np.uint8), offsets * LINE.itemsize).view("large_binary")})

    def _between_barriers(self, documents: Documents) -> tuple[Array, Int64s]:
        """The ids with a barrier before and after each document, and where among them each begins."""
        check_ids(documents.tokens, self._barrier, self._tokenizer.name)
        framed = documents.framed([], [self._barrier], np.min_scalar_type(self._barrier))
        ids = np.concatenate([framed.tokens[-1:], framed.tokens])
        if framed.loss_mask is not None:
            ids[1:][~framed.loss_mask] = self._barrier
        return ids, framed.offsets[:-1] + 1

    def _tokens_with_ends(self, ids: Array) -> tuple[Int64s, _Sums]:
        """Where they are, and the sums of all that comes before each."""
        found = []
        # Row k + 1 has the sums of a piece's token k, and row 0 those of all pieces before it.
        sums = np.full((_PIECE_TOKENS + 1, 2), [0, 1], np.uint64)
        for first in range(0, len(ids), _PIECE_TOKENS):
            piece = ids[first : first + _PIECE_TOKENS].astype(np.intp)
            self._of_tokens.take(piece, axis=0, out=sums[1 : len(piece) + 1], mode="wrap")  # "raise" would copy
            terms, steps = sums[: len(piece) + 1].T
            weights = np.multiply.accumulate(steps)
            terms[1:] *= weights[:-1]
            (at,) = self._has_end.take(piece).nonzero()
            totals = np.add.reduceat(terms, np.concatenate([[0], at + 1])).cumsum()
            found.append((first + at, totals[:-1], weights.take(at)))
            sums[0] = totals[-1], weights[-1]
        tokens, totals, following = map(np.concatenate, zip(*found, strict=True))
        return tokens, _Sums(totals, following)

    def _of_first(self, sizes: Int64s, ids: Array) -> _Sums:
        """Of so many bytes at the start of each token."""
        starts = self._offsets[ids]
        return _Sums(self._running[starts + sizes] - self._running[starts], self._weights[sizes])


def _inverse(odd: Array) -> Array:
    """Modulo 2 ** 64. The first guess is right in five bits, and each of Newton's steps doubles that."""
    inverse: Array = (odd * np.uint64(3)) ^ np.uint64(2)
    for _ in range(4):
        inverse *= np.uint64(2) - odd * inverse
    return inverse

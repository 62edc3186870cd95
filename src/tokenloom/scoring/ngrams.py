"""What a learned model sees of a document: its tokens and pairs of tokens, without markers and templates.

Stored models depend on the hashes here, so they can never change.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, offsets_of, scramble, true_spans
from tokenloom.documents import Documents

_MULTIPLIERS = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)
_BOUNDARY = np.uint64(2**32 - 1)  # stands for any special token, and for what lies beyond a document's ends


def buckets_of(tokens: Array, bits: int) -> tuple[Array, Array]:
    """Among `2 ** bits`, the bucket of each token in the lower half, and that of it and the next in the upper half."""
    wide, half = tokens.astype(np.uint32), np.uint32(1 << (bits - 1))
    pairs = wide[:-1] * _MULTIPLIERS[0]
    pairs += wide[1:]
    pairs *= _MULTIPLIERS[1]
    pairs >>= np.uint32(33 - bits)
    pairs += half
    wide &= half - np.uint32(1)
    return wide, pairs


@dataclass(frozen=True)
class Ignored:
    """What is taken out of every document alike, before a model learns from it or scores it."""

    ids: list[int]  # markers and other special tokens
    vocab_size: int  # ids from here on were appended to the tokenizer after the model was learned
    template: list[int]  # hashes of three tokens in a row
    line_break: int | None  # the id that takes the place of what is taken from mid-text, so that turns read as lines

    def taken_from(self, documents: Documents) -> Documents:
        tokens, plain = documents.tokens, self._plain_ids
        if not len(tokens) or (not self.template and int(tokens.min()) in plain and int(tokens.max()) in plain):
            return documents
        is_ignored = self._is_special(tokens)
        if self.template:
            is_middle = np.isin(self.triples_in(documents), np.array(self.template, np.uint64))
            is_ignored |= is_middle
            has_next = ~_is_last(documents)[:-1]
            is_ignored[1:] |= is_middle[:-1] & has_next
            is_ignored[:-1] |= is_middle[1:] & has_next
        if self.line_break is not None and len(gaps := _inner_gaps(is_ignored, documents)):
            tokens = tokens.astype(np.uint32)
            tokens[gaps], is_ignored[gaps] = self.line_break, False
        before = np.flatnonzero(is_ignored).searchsorted(documents.offsets)
        return Documents(tokens[~is_ignored], offsets_of(documents.lengths - np.diff(before)))

    def triples_in(self, documents: Documents) -> Array:
        """For each token, a hash of it and its two neighbours. It has 53 bits, which any reader of JSON keeps."""
        middle = np.where(self._is_special(documents.tokens), _BOUNDARY, documents.tokens.astype(np.uint64))
        is_last = _is_last(documents)
        after = np.where(is_last, _BOUNDARY, np.roll(middle, -1))
        before = np.roll(np.where(is_last, _BOUNDARY, middle), 1)
        return scramble(scramble(before << np.uint64(32) | middle) + after) >> np.uint64(11)

    def _is_special(self, tokens: Array) -> Bools:
        is_special: Bools = self._table.take(tokens, mode="clip")
        return is_special

    @cached_property
    def _table(self) -> Bools:
        table = np.zeros(self.vocab_size + 1, np.bool_)
        table[[*self.ids, self.vocab_size]] = True
        return table

    @cached_property
    def _plain_ids(self) -> range:
        """The longest range in which none is special. Most text keeps within it, and is spared the look-up."""
        special = [-1, *np.flatnonzero(self._table).tolist()]
        return max((range(low + 1, high) for low, high in itertools.pairwise(special)), key=len)


def _inner_gaps(is_ignored: Bools, documents: Documents) -> Int64s:
    """The first token of each ignored stretch that has text of one document on both sides."""
    begins, ends = true_spans(is_ignored).T
    is_inner = documents.offsets.searchsorted(begins) == documents.offsets.searchsorted(ends, "right")
    gaps: Int64s = begins[is_inner]
    return gaps


def _is_last(documents: Documents) -> Bools:
    is_last = np.zeros(len(documents.tokens), np.bool_)
    is_last[documents.offsets[1:][documents.is_filled()] - 1] = True
    return is_last

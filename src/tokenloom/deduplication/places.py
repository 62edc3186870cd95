"""Places in documents, which may lie inside a token as a line's start does, and the text between and before them.

A place is `token << BYTE_BITS | byte`. Tokens count from the start of the stored document, markers included.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenloom.arrays import Array, Bools, Int64s, distinct, offsets_of, text_buffers
from tokenloom.arrow_buffers import as_flags, is_valid, looked_up, strings_over, trimmed_runs
from tokenloom.corpus.stream import Stream
from tokenloom.corpus.texts import marker_counts
from tokenloom.documents import Documents
from tokenloom.spans import Spans
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import dropped_at_the_start
from tokenloom.tokenization.text_map import TextMap
from tokenloom.tokenization.token_bytes import Decoding

BYTE_BITS = 16
BYTE_MASK = (1 << BYTE_BITS) - 1
LINE_END = ord("\n")

_PIECE_TOKENS = 1 << 16


class Marked(NamedTuple):
    """Documents as they are stored, and how many tokens at the start of each and at its end are markers."""

    documents: Documents
    before: Int64s
    after: Int64s

    def first_tokens(self) -> Documents:
        """The first token of each text, if it has any."""
        is_filled = self.documents.lengths > self.before + self.after
        firsts = self.documents.offsets[:-1] + self.before
        return Documents(self.documents.tokens[firsts[is_filled]], offsets_of(is_filled))


class Stretches(NamedTuple):
    """Each is the text between two places of a document."""

    documents: Int64s
    begins: Int64s
    ends: Int64s


def read_marked(tokenizer: Tokenizer, stream: Stream, numbers: Int64s) -> Marked:
    stored = stream.take(numbers, masks=True)
    return Marked(stored, *marker_counts(stream, numbers, stored, tokenizer))


class Places:
    """Compares and measures the text between places in the documents of one stream."""

    def __init__(self, stream: Stream, tokenizer: Tokenizer) -> None:
        self._stream, self._tokenizer, self._spelling = stream, tokenizer, tokenizer.token_bytes
        data, offsets = self._spelling.data, self._spelling.offsets
        self._running_characters = offsets_of(data & 0xC0 != 0x80)
        self._characters = np.diff(self._running_characters[offsets]).astype(np.int32)

    def compare(self, ours: Stretches, theirs: Stretches) -> tuple[Bools, Bools]:
        """Which have the same text, but for a line end at the close; and which of ours have one that theirs lack."""
        both, count = Stretches(*map(np.append, ours, theirs)), len(ours.documents)
        tokens = self._tokens_of(both)
        ids = strings_over(np.ascontiguousarray(tokens.tokens), tokens.offsets * tokens.tokens.itemsize)
        is_cut_alike = ((ours.begins ^ theirs.begins) | (ours.ends ^ theirs.ends)) & BYTE_MASK == 0
        is_equal, lacks_end = as_flags(pc.equal(ids[:count], ids[count:])) & is_cut_alike, np.zeros(count, np.bool_)
        if len(unlike := np.flatnonzero(~is_equal)):  # other tokens may still spell the same
            (our_text, we_close), (their_text, they_close) = (
                self._spelled(tokens.take(at), both.begins[at], both.ends[at]) for at in (unlike, unlike + count)
            )
            is_equal[unlike], lacks_end[unlike] = as_flags(pc.equal(our_text, their_text)), we_close & ~they_close
        return is_equal, lacks_end

    def text(self, document: int, begin: int, end: int) -> str:
        one = Stretches(np.array([document]), np.array([begin]), np.array([end]))
        spelled, _ = self._spelled(self._tokens_of(one), one.begins, one.ends)
        return text_buffers(spelled)[0].tobytes().decode(errors="ignore")

    def _tokens_of(self, stretches: Stretches) -> Documents:
        starts = self._stream.offsets(stretches.documents)
        firsts, lasts = stretches.begins >> BYTE_BITS, stretches.ends - 1 >> BYTE_BITS
        return self._stream.take_parts(stretches.documents, starts + firsts, starts + lasts + 1)

    def _spelled(self, tokens: Documents, begins: Int64s, ends: Int64s) -> tuple[pa.Array, Bools]:
        """The bytes between places, less a line end that they close with; and which of them had one."""
        data, offsets = text_buffers(self._spelling.spell(tokens))
        in_last = ends & BYTE_MASK
        beyond = np.where(in_last, self._spelling.lengths[tokens.tokens[tokens.offsets[1:] - 1]] - in_last, 0)
        is_closed = data[offsets[1:] - beyond - 1] == LINE_END
        return strings_over(*trimmed_runs(data, offsets, begins & BYTE_MASK, beyond + is_closed)), is_closed

    def characters_before(self, documents: Int64s, places: Int64s) -> Int64s:
        """How many characters of its document's text come before each place."""
        numbers, rows = np.unique(documents, return_inverse=True)
        marked = stored, before, after = read_marked(self._tokenizer, self._stream, numbers)
        dropped = dropped_at_the_start(self._tokenizer, marked.first_tokens())
        tokens, firsts = (places >> BYTE_BITS) - before[rows], (stored.offsets[:-1] + before)[rows]
        if self._spelling.decoding is Decoding.OTHER or (dropped < 0).any() or not self._are_whole(stored):
            # Half a character is decoded in each tokenizer's own way, so only the text itself can tell.
            order, counts = np.argsort(rows, kind="stable"), np.empty_like(tokens)
            heads = Spans.of(rows, np.zeros_like(tokens), tokens, len(stored))
            counts[order] = TextMap(self._tokenizer, stored.trimmed(before, after)).tokens_to_characters(heads).ends
            counts -= np.where(tokens == 0, np.maximum(dropped[rows], 0), 0)
        else:
            own, first = self._running_count(stored.tokens, np.stack([firsts + tokens, firsts]))
            counts = own - first - dropped[rows]
        holders = self._spelling.offsets[stored.tokens.take(firsts + tokens, mode="clip")]
        counts += self._running_characters[holders + (places & BYTE_MASK)] - self._running_characters[holders]
        return counts

    def _running_count(self, ids: Array, tokens: Int64s) -> Int64s:
        """The characters of these ids before each of these tokens."""
        cuts = distinct(np.append(tokens, np.arange(0, len(ids), _PIECE_TOKENS)))
        counts = []
        for first in range(0, len(ids), _PIECE_TOKENS):
            piece = looked_up(self._characters, ids[first : first + _PIECE_TOKENS])
            own = cuts[cuts.searchsorted(first) : cuts.searchsorted(first + len(piece))]
            counts.append(np.add.reduceat(piece, own - first, dtype=piece.dtype))
        return offsets_of(np.concatenate(counts))[cuts.searchsorted(tokens)]

    def _are_whole(self, documents: Documents) -> bool:
        """Whether all are valid UTF-8. That rests on the runs of tokens that hold parts of characters."""
        at = np.flatnonzero(looked_up(self._spelling.is_partial, documents.tokens))
        is_first = np.diff(at, prepend=-2, append=-2) != 1
        is_first[at.searchsorted(documents.offsets)] = True
        runs = Documents(documents.tokens.take(at), np.flatnonzero(is_first))
        return is_valid(self._spelling.spell(runs).view("large_string"))

"""Where a character of a decoded text lies among its tokens, told from the ids alone.

Edits use this in place of a `TextMap`, which decodes every document. Here only the rare irregular ones are decoded.
A position is a token's number in the batch and a byte within that token, packed into one number that keeps their order.
"""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, offsets_of, ranges
from tokenloom.arrow_buffers import as_arrow, looked_up, strings_over, which_invalid
from tokenloom.documents import Documents
from tokenloom.spans import Spans
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import check_ids, dropped_at_the_start
from tokenloom.tokenization.text_map import TextMap
from tokenloom.tokenization.token_bytes import Decoding, TokenBytes

BYTE_BITS = 24  # of a position


class SpelledSpans(NamedTuple):
    """`[begin, end)` as positions, each within the text of its row."""

    row: Int64s
    begin: Int64s
    end: Int64s

    def pick(self, places: Array) -> "SpelledSpans":
        return SpelledSpans(*(field[places] for field in self))

    @property
    def tokens(self) -> tuple[Int64s, Int64s]:
        """The `[begin, end)` of the tokens that hold any of their bytes."""
        return self.begin >> BYTE_BITS, -(-self.end >> BYTE_BITS)


class Spelled:
    """Documents without their markers. Token i gives the bytes `spellings[keys[i]]` of what `Dataset.texts` gives.

    A key is the token's id, unless the token decodes otherwise where it stands. Then it has a key of its own.
    """

    def __init__(self, tokenizer: Tokenizer, documents: Documents) -> None:
        self.tokenizer, self.documents = tokenizer, documents
        self.keys, self.spellings = documents.tokens, tokenizer.token_bytes
        check_ids(self.keys, len(self.spellings), tokenizer.name)
        if self.spellings.decoding is Decoding.OTHER:
            dropped = np.full(len(documents), -1)
        else:
            dropped = np.where(_has_broken_characters(self.spellings, documents), -1, 0)
            dropped |= dropped_at_the_start(tokenizer, documents)
        if len(shortened := np.flatnonzero(dropped > 0)):
            firsts = documents.offsets[shortened]
            sizes = self.spellings.lengths[self.keys[firsts]] - dropped[shortened]
            starts = self.spellings.offsets[self.keys[firsts]] + dropped[shortened]
            self._respell(firsts, self.spellings.data[ranges(starts, sizes)], offsets_of(sizes))
        if len(odd := np.flatnonzero(dropped < 0)):
            decoded = TextMap(tokenizer, documents.take(odd))
            self._respell(ranges(documents.offsets[odd], documents.lengths[odd]), decoded.data, decoded.token_starts)

    @property
    def lengths(self) -> Int64s:
        """Of the texts, in characters."""
        return np.diff(self.characters_before[self.documents.offsets]).astype(np.int64)

    def stretches(self, spans: Spans) -> SpelledSpans:
        """`spans` are in characters, with a row for each document."""
        before, offsets, rows = self.characters_before, self.documents.offsets, spans.rows
        leads, first_leads = _leads_of(self.spellings)

        def positions(in_text: Int64s) -> Int64s:
            characters = (in_text + before[offsets[rows]]).astype(before.dtype)
            tokens = np.minimum(before.searchsorted(characters, "right") - 1, offsets[rows + 1])
            inner = np.flatnonzero(tokens < offsets[rows + 1])
            keys, found = self.keys[tokens[inner]], tokens << BYTE_BITS
            found[inner] += (
                leads[first_leads[keys] + (characters - before[tokens])[inner]] - self.spellings.offsets[keys]
            )
            return found

        return SpelledSpans(rows, positions(spans.begins), positions(spans.ends))

    def starts_with_a_space(self, tokens: Int64s) -> Bools:
        keys = self.keys[tokens]
        is_space: Bools = self.spellings.data.take(self.spellings.offsets[keys], mode="clip") == ord(" ")
        return is_space & (self.spellings.lengths[keys] > 0)

    @cached_property
    def characters_before(self) -> Array:
        """For each token and for the end, how many characters have begun before it."""
        counts = np.diff(_leads_of(self.spellings)[1])
        dtype = np.int32 if int(counts.max()) * len(self.keys) < 1 << 31 else np.int64
        before = np.zeros(len(self.keys) + 1, dtype)
        np.cumsum(looked_up(counts.astype(dtype), self.keys), out=before[1:])
        return before

    def _respell(self, tokens: Int64s, data: Array, offsets: Int64s) -> None:
        known = self.spellings
        self.keys = self.keys.astype(np.int32)
        self.keys[tokens] = len(known) + np.arange(len(tokens))
        offsets = np.append(known.offsets, known.offsets[-1] + offsets[1:])
        self.spellings = TokenBytes(np.append(known.data, data), offsets, known.decoding)


@lru_cache(maxsize=2)
def _leads_of(spellings: TokenBytes) -> tuple[Int64s, Int64s]:
    """The places in its data of the bytes that begin a character; and how many of those stand before each token."""
    leads = np.flatnonzero(spellings.data.view(np.int8) >= -0x40)
    return leads, leads.searchsorted(spellings.offsets)


def _has_broken_characters(spellings: TokenBytes, documents: Documents) -> Bools:
    """Which documents do not spell UTF-8. Only the tokens with a part of a character, and the next, are looked at."""
    is_wanted = looked_up(_is_partial(spellings), documents.tokens)
    is_wanted = np.append(is_wanted[:1], is_wanted[1:] | is_wanted[:-1])
    wanted = np.flatnonzero(is_wanted)
    texts = spellings.spell(Documents(documents.tokens[wanted], wanted.searchsorted(documents.offsets)))
    return which_invalid(texts.view("large_string"))


@lru_cache(maxsize=2)
def _is_partial(spellings: TokenBytes) -> Bools:
    """For each id, whether its bytes are not whole characters, or none at all."""
    is_partial: Bools = spellings.lengths == 0
    wide = np.unique(spellings.offsets.searchsorted(np.flatnonzero(spellings.data >= 0x80), "right") - 1)
    is_partial[wide] = which_invalid(strings_over(spellings.data, spellings.offsets).take(as_arrow(wide)))
    return is_partial

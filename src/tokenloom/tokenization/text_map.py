"""Where the tokens of a batch lie in its decoded texts, and the way between tokens, bytes and characters.

Nearly every text is its tokens' bytes back to back, less some spaces at the start, so running sums of their lengths
place them. The others hold half a character or have a rare decoder, and are followed token by token.
"""

from functools import cached_property

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Int64s, offsets_of, text_buffers
from tokenloom.documents import Documents
from tokenloom.spans import Spans
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import decode_with_exceptions

_REPLACEMENT = "\ufffd".encode()


class Texts:
    """A `large_string` array, whose text k is `data[offsets[k]:offsets[k + 1]]`. Spans have a row for each text."""

    def __init__(self, texts: pa.Array) -> None:
        self.texts = texts
        self.data, self.offsets = text_buffers(texts)

    @property
    def lengths(self) -> Int64s:
        """In characters."""
        return np.diff(self._character_offsets)

    def bytes_to_characters(self, spans: Spans) -> Spans:
        """The characters that hold any of these bytes."""
        begins, ends = spans.begins + self.offsets[spans.rows], spans.ends + self.offsets[spans.rows]
        begins -= self._later_bytes.searchsorted(begins, "right")
        ends -= self._later_bytes.searchsorted(ends)
        firsts = self._character_offsets[spans.rows]
        return Spans(begins - firsts, ends - firsts, spans.offsets)

    def characters_to_bytes(self, spans: Spans) -> Spans:
        characters_begun = self._later_bytes - np.arange(len(self._later_bytes))
        places = np.stack([spans.begins, spans.ends]) + self._character_offsets[spans.rows]
        begins, ends = places + characters_begun.searchsorted(places, "right") - self.offsets[spans.rows]
        return Spans(begins, ends, spans.offsets)

    @cached_property
    def _later_bytes(self) -> Int64s:
        """The places of the bytes that do not begin a character: 0x80 to 0xBF."""
        return np.flatnonzero(self.data.view(np.int8) < -0x40)

    @cached_property
    def _character_offsets(self) -> Int64s:
        return self.offsets - self._later_bytes.searchsorted(self.offsets)


class TextMap(Texts):
    """The texts of documents that are without their markers, as `Dataset.texts` gives them."""

    def __init__(self, tokenizer: Tokenizer, documents: Documents) -> None:
        texts, self._is_irregular = decode_with_exceptions(tokenizer, documents)
        super().__init__(texts)
        self.tokenizer, self.documents = tokenizer, documents

    @cached_property
    def token_starts(self) -> Int64s:
        """Token i of the batch is `data[token_starts[i]:token_starts[i + 1]]`: maybe nothing, or half a character."""
        documents = self.documents
        sizes = self.tokenizer.token_bytes.lengths.take(documents.tokens)
        for row in np.flatnonzero(self._is_irregular & documents.is_filled()).tolist():
            sizes[documents.offsets[row] : documents.offsets[row + 1]] = self._followed(row)
        firsts = documents.offsets[:-1][documents.is_filled()]
        if len(firsts):  # spaces that decoding dropped come off each text's first token
            sizes[firsts] -= np.add.reduceat(sizes, firsts) - np.diff(self.offsets)[documents.is_filled()]
        return offsets_of(sizes)

    def tokens_to_bytes(self, spans: Spans) -> Spans:
        tokens = np.stack([spans.begins, spans.ends]) + self.documents.offsets[spans.rows]
        begins, ends = self.token_starts[tokens] - self.offsets[spans.rows]
        return Spans(begins, ends, spans.offsets)

    def bytes_to_tokens(self, spans: Spans) -> Spans:
        """The tokens that hold any of these bytes. No span may be empty."""
        starts, firsts = self.offsets[spans.rows], self.documents.offsets[spans.rows]
        begins = self.token_starts.searchsorted(spans.begins + starts, "right") - 1
        return Spans(begins - firsts, self.token_starts.searchsorted(spans.ends + starts) - firsts, spans.offsets)

    def tokens_to_characters(self, spans: Spans) -> Spans:
        return self.bytes_to_characters(self.tokens_to_bytes(spans))

    def _followed(self, row: int) -> Int64s:
        """How many bytes of a text each of its tokens gave."""
        text, ids = self.data[self.offsets[row] : self.offsets[row + 1]].tobytes(), self.documents[row].tolist()
        spellings = [self.tokenizer.token_bytes[each] for each in ids]
        if (opening := self.tokenizer.decode(ids[:1]).encode()) and text.startswith(opening):
            spellings[0] = spellings[0] if _REPLACEMENT in opening else opening
        places = [0]
        for spelling in spellings[:-1]:
            places.append(_place_after(spelling, text, places[-1]))
        return np.diff([*places, len(text)])


def _place_after(spelling: bytes, text: bytes, place: int) -> int:
    """Where a token that starts at `place` ends. A decoder keeps each byte, drops it, or writes U+FFFD or a space."""
    if text.startswith(spelling, place) and not text.startswith(_REPLACEMENT, place):
        return place + len(spelling)
    for byte in spelling.replace(_REPLACEMENT, b"?"):
        if text.startswith(_REPLACEMENT, place):
            place += len(_REPLACEMENT)
        elif text.startswith((bytes([byte]), b" " if byte < 0x80 else bytes([byte])), place):
            place += 1
    return place

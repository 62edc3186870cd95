"""Turn documents of tokens into documents of words, each word a 32-bit hash, without spelling the text.

Letters are folded as in `words.py`, and spacing is left out. The symbols between two words are a word too, unless
they are mere punctuation: so `2 + 2` is not `2 - 2`, and a maze has words.

A word's hash is a polynomial in its letters, so it follows from the hashes of its tokens, however it was cut into them.
Only a token that holds several words or a part of a character is spelled, and replaced by a token for each byte.
Spelling all of the text would take several times as long.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, Int64s, offsets_of, ranges, scramble, text_buffers
from tokenloom.arrow_buffers import looked_up, strings_of, take_runs
from tokenloom.documents import Documents
from tokenloom.scanning.words import Folding, spliced
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import check_ids

SINGLE_LETTER = 1  # this bit is set in the hash of a word of one letter or digit, and in no other

_PIECE_TOKENS = 1 << 20
_CACHED_TOKENS = 1 << 16  # the arrays for so many stay in the processor's cache
_BASE = 0x9E3779B5
_PUNCTUATION = b".,;:!?'\""
_SYMBOL_LENGTH = 4  # of any other symbol. Symbols that are shorter than that together are left out
_LONG_WORD, _WORD_LENGTH = 256, 16  # a long word counts as words of this length, or a page of DNA would weigh as one

# The low bits of a token's kind say how it begins, and the high bits how it ends. A word ends where the two differ.
_SYMBOLS, _LETTERS, _NEW_WORD, _END, _CLOSED = range(5)
_END_KIND, _TO_BE_SPELLED = _END | _CLOSED << 4, 255
_ONE_WORD = re.compile(rb"( *)[0-9a-z\x80-\xff]+( *)|[^0-9a-z\x80-\xff]*")
_IS_LETTER = np.array([byte > 127 or chr(byte).isalnum() for byte in range(256)])
_DOCUMENT_END, _LINE_END = b"\0\n"  # plain text has neither


class _HashedTexts(NamedTuple):
    """Stretches of plain text, as much of each as it takes to join them."""

    sums: Array  # the hash in the high 32 bits, and the length in the low ones
    factors: Array  # the base to the power of the length, which the hash of what follows is multiplied by

    def take(self, places: Array) -> "_HashedTexts":
        return _HashedTexts(self.sums.take(places), self.factors.take(places))

    def joined(self, bounds: Int64s) -> "_HashedTexts":
        """Each `[bounds[k], bounds[k + 1])` as one text."""
        scales, totals = np.ones(len(self.sums) + 1, np.uint32), np.zeros(len(self.sums) + 1, np.uint64)
        np.cumprod(self.factors, dtype=np.uint32, out=scales[1:])
        totals[1:] = self.sums
        _hashes_in(totals)[1:] *= scales[:-1]
        sums, scales = np.diff(np.cumsum(totals, out=totals).take(bounds)), scales.take(bounds)
        inverses = inverses_of(scales[:-1])
        _hashes_in(sums)[:] *= inverses
        return _HashedTexts(sums, scales[1:] * inverses)


def _hashes_in(sums: Array) -> Array:
    return sums.view(np.uint32)[1::2]


def inverses_of(odd: Array) -> Array:
    """Modulo 2**32 or 2**64, as their type has it. Each of Newton's steps doubles the bits that are right, from 5."""
    inverses: Array = (odd * 3) ^ 2
    for _ in range(3 if odd.dtype == np.uint32 else 4):
        inverses *= 2 - odd * inverses
    return inverses


def _of_symbol(symbol: str) -> str:
    category = unicodedata.category(symbol)
    if category[0] in "ZC" or symbol == "\ufffd":
        return " "
    if (usual := unicodedata.normalize("NFKC", symbol)).isascii():
        return usual.lower()
    return "-" if category == "Pd" else "." if category[0] == "P" else f" {symbol} "


def _kind_of(plain: bytes) -> int:
    if not (found := _ONE_WORD.fullmatch(plain)):
        return _TO_BE_SPELLED
    if found[1] is None:
        return _SYMBOLS
    return (_NEW_WORD if found[1] else _LETTERS) | (_CLOSED if found[2] else _LETTERS) << 4


def _texts_of_bytes() -> _HashedTexts:
    lengths = [1 if _IS_LETTER[byte] or byte in _PUNCTUATION else _SYMBOL_LENGTH for byte in range(256)]
    lengths[ord(" ")] = lengths[_DOCUMENT_END] = 0
    hashes = scramble(np.arange(1, 257, dtype=np.uint64)) << np.uint64(32)
    sums = np.where(lengths, hashes + np.array(lengths, np.uint64), np.uint64(0))
    return _HashedTexts(sums, np.array([pow(_BASE, length, 1 << 32) for length in lengths], np.uint32))


def _rough_values(data: Array, offsets: Int64s, kinds: Array) -> Array:
    """Each token's bits: how it begins (2), whether its word may go on (1), its letters' count (5) and their sum."""
    of_bytes = (scramble(np.arange(1, 257, dtype=np.uint64)).astype(np.uint32) << 5 | 1) * _IS_LETTER
    sums = np.diff(offsets_of(of_bytes[data])[offsets]).astype(np.uint32)
    values: Array = sums << 3 | (kinds >> 4 == _LETTERS).astype(np.uint32) << 2 | kinds & 3
    return values


class WordHasher:
    """Gives the words of one tokenizer's documents."""

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[int]) -> None:
        """`markers` are ids that stand for no text."""
        self._name, self._folding = tokenizer.name, Folding(_of_symbol)
        tokens = self._folding.of_ascii_in(tokenizer)
        for marker in markers:
            tokens[marker] = b" "
        # After the tokenizer's ids come one for each byte of plain text. The first of them ends a document.
        self._first_byte = self._end = len(tokens)
        self._id_type = np.min_scalar_type(self._first_byte + 255)
        spellings = [*tokens, bytes([_DOCUMENT_END])]
        self._spellings = text_buffers(strings_of(spellings + [each + b"\n" for each in spellings]))
        self._is_inside_character = np.array([b"\x80" <= token[:1] < b"\xc0" for token in tokens])
        is_whole = [token.isascii() or token.decode(errors="ignore").encode() == token for token in tokens]
        text = b"\n".join(token if whole else b"" for token, whole in zip(tokens, is_whole, strict=True))
        plain = self._folding.beyond_ascii(np.frombuffer(text, np.uint8)).tobytes().split(b"\n")
        # An accent folds to nothing, and must not part the tokens round it.
        kinds = [_kind_of(token) if token else _TO_BE_SPELLED for token in plain]
        single_bytes = [bytes([byte]) for byte in range(256)]
        self._kinds = np.array([*kinds, _END_KIND, *map(_kind_of, single_bytes[1:])], np.uint8)
        data, offsets = text_buffers(strings_of([*plain, *single_bytes]))
        self._texts = _texts_of_bytes().take(data).joined(offsets)
        self._rough = _rough_values(data, offsets, self._kinds)

    def __call__(self, documents: Documents) -> Documents:
        words, ends, count = bytearray(), [np.zeros(1, np.int64)], 0
        # The last word so far may go on. It is held back, and takes the place of the token that it ended with.
        held, held_kind = self._texts.take(np.array([self._end])), _SYMBOLS
        for piece in self._pieces(documents):
            for first in range(0, len(piece) - 1, _CACHED_TOKENS):
                ids = piece[first : first + _CACHED_TOKENS + 1].astype(np.int64)
                texts, kinds = self._texts.take(ids), self._kinds.take(ids)
                texts.sums[0], texts.factors[0], kinds[0] = held.sums[-1], held.factors[-1], held_kind
                is_bound = np.ones(len(ids) + 1, np.bool_)
                np.not_equal(kinds[1:] & 15, kinds[:-1] >> 4, out=is_bound[1:-1])
                bounds = is_bound.nonzero()[0]
                held, beginnings = texts.joined(bounds), kinds.take(bounds[:-1]) & 15
                held_kind = beginnings[-1] | kinds[-1] & 0xF0
                hashes, more_ends = _counted(held.sums[:-1], beginnings[:-1])
                words += hashes.data  # it grows in place, where joining arrays would hold all twice
                ends.append(count + more_ends)
                count += len(hashes)
        return Documents(np.frombuffer(words, np.uint32), np.concatenate(ends))

    def roughly(self, documents: Documents) -> Documents:
        """Several times as fast, and enough to choose what to compare: a word is only the sum of its letters.

        Symbols are left out, and each document begins with an empty word.
        """
        words, ends, count = bytearray(), [np.zeros(1, np.int64)], 1
        last_id, open_word = self._end, np.uint32(0)
        for piece in self._pieces(documents):
            for first in range(0, len(piece) - 1, _CACHED_TOKENS):
                ids = piece[first : first + _CACHED_TOKENS + 1].astype(np.int64)
                ids[0], last_id = last_id, ids[-1]
                values = self._rough.take(ids, mode="wrap")  # the quickest mode
                marks = values.astype(np.uint8)
                beginnings = marks[1:] & 3
                is_last = np.ones(len(ids), np.bool_)  # of its word. The very last word may go on
                np.greater(beginnings, marks[:-1] >> 2 & 1, out=is_last[:-1])
                values >>= 3
                values[0], lasts = open_word, is_last.nonzero()[0]
                sums = np.cumsum(values, dtype=np.uint32).take(lasts, mode="wrap")
                sums[1:] -= sums[:-1].copy()
                open_word, closed = sums[-1], sums[:-1]
                is_single = closed & 31 == 1
                closed <<= 3
                closed |= is_single
                words += closed.data
                ends.append(count + lasts.searchsorted((beginnings == _END).nonzero()[0]))
                count += len(closed)
        offsets = np.concatenate(ends)[: len(documents) + 1]
        return Documents(np.frombuffer(words, np.uint32)[: offsets[-1]], offsets)

    def _pieces(self, documents: Documents) -> Iterator[Array]:
        """Ids that need no spelling, cut between characters. Each piece begins with a spare place."""
        tokens, ends, first = documents.tokens, documents.offsets[1:], 0
        check_ids(tokens, self._first_byte, self._name)
        while first <= len(tokens):
            end = first + _PIECE_TOKENS
            end += int(np.append(self._is_inside_character[tokens[end : end + 256]], False).argmin())
            places = ends[ends.searchsorted(first) : ends.searchsorted(end)] - first
            # One more end follows the last document's, which would otherwise be held back.
            places = np.concatenate([[0], places, places[-1:] if end > len(tokens) else places[:0]])
            yield self._spelled_out(tokens[first:end].astype(self._id_type, copy=False), places)
            first = end

    def _spelled_out(self, ids: Array, ends: Int64s) -> Array:
        """The ends of documents are put in as if they were spelled too, so that the ids are copied only once."""
        places = np.flatnonzero(looked_up(self._kinds, ids) == _TO_BE_SPELLED)
        among = places.searchsorted(ends)
        spelled = np.insert(ids[places].astype(np.int64), among, self._end)
        begins = np.insert(places, among, ends)
        stops = begins + (spelled != self._end)
        is_last = np.append(begins[1:] > stops[:-1], True)  # of a stretch of them: it is spelled with a line end
        plain = self._folding.beyond_ascii(take_runs(*self._spellings, spelled + is_last * (self._end + 1)))
        is_line_end = plain == _LINE_END
        new_ends = np.flatnonzero(is_line_end)
        new = plain.compress(~is_line_end).astype(self._id_type) + self._id_type.type(self._first_byte)
        return spliced(ids, begins[np.roll(is_last, 1)], stops[is_last], new, new_ends - np.arange(len(new_ends)))


def _counted(sums: Array, beginnings: Array) -> tuple[Array, Int64s]:
    """The hashes of the words that count, and the places among them at which documents end."""
    is_word = (beginnings == _LETTERS) | (beginnings == _NEW_WORD) | (sums.astype(np.uint32) >= _SYMBOL_LENGTH)
    places = np.flatnonzero(is_word)
    sums, ends = sums.take(places), places.searchsorted(np.flatnonzero(beginnings == _END))
    lengths = sums.astype(np.uint32)
    hashes = _hashes_in(sums) << np.uint32(1) | (lengths == 1)
    if len(long := np.flatnonzero(lengths >= _LONG_WORD)):
        extra = (lengths[long] // _WORD_LENGTH).astype(np.int64)
        more = hashes[long].repeat(extra) + 2 * ranges(np.ones_like(extra), extra).astype(np.uint32)
        hashes = np.insert(hashes, long.repeat(extra), more)
        ends += offsets_of(extra)[long.searchsorted(ends)]
    return hashes, ends


class IdsAsWords:
    """Stands in for a `WordHasher` where the tokenizer is not known."""

    def __call__(self, documents: Documents) -> Documents:
        return Documents((documents.tokens.astype(np.uint32) + 1) << 1, documents.offsets)

    roughly = __call__

"""`stats=True`: four cheap signs of junk, worked out from the ids. All are null for a document without tokens."""

import functools
import unicodedata
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Bools, Int64s, scramble, text_buffers
from tokenloom.arrow_buffers import as_arrow
from tokenloom.curation.scan import Pace, units_of
from tokenloom.datasets.texts import bare_documents
from tokenloom.documents import Documents
from tokenloom.sampling.stream import Stream
from tokenloom.scoring.scorer import Batch, ScoreKernel, Scorer, column_name
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import check_ids

STATS = ("bytes_per_token", "letter_share", "repeated_share", "token_prior")
COUNTED_TOKENS = 1 << 28  # of a larger corpus, about so many give the frequencies
_COUNTED_AT_ONCE = 1 << 20
_NGRAM = 8
# An n-gram's hash is made of those of its halves. For each doubling: their length, and an odd number to mix them by.
_DOUBLINGS = {1: 0x9E3779B97F4A7C15, 2: 0xC2B2AE3D27D4EB4F, 4: 0xD6E8FEB86659FD93}
_MIXER = 0xBF58476D1CE4E5B9
_PLANES_IN_USE = range(0x40000), range(0xE0000, 0xE1000)  # all the rest of Unicode is empty or private


class Stats(Scorer):
    pace = Pace(batch_tokens=1 << 17)  # so that what is worked out for each token stays in the processor's cache

    def __init__(self, stream: Stream, tokenizer: Tokenizer, name: str) -> None:
        self._stream, self._tokenizer = stream, tokenizer
        self.columns = [column_name(name, each) for each in STATS]
        self.question = ["stats", self.columns]

    def fit(self) -> bytes:
        """How often each id occurs."""
        counts = np.zeros(self._tokenizer.vocab_size, "<i8")
        stride = max(-(-self._stream.num_tokens // COUNTED_TOKENS), 1)
        for unit in units_of(self._stream, "", _COUNTED_AT_ONCE)[::stride]:
            tokens = bare_documents(self._stream, np.arange(unit.first, unit.end), self._tokenizer).tokens
            check_ids(tokens, len(counts), self._tokenizer.name)
            counts += np.bincount(tokens, minlength=len(counts))
        return counts.tobytes()

    def kernel(self, fitted: bytes) -> ScoreKernel:
        counts = np.frombuffer(fitted, "<i8")
        log_frequencies = np.log(np.maximum(counts, 1) / max(counts.sum(), 1))
        return _Kernel(list(self.columns), self._tokenizer, _Characters(self._tokenizer), log_frequencies)


@dataclass(frozen=True, eq=False)
class _Kernel:
    columns: list[str]
    tokenizer: Tokenizer
    characters: "_Characters"
    log_frequencies: Array

    def __call__(self, batch: Batch) -> pa.Table:
        check_ids(batch.documents.tokens, len(self.log_frequencies), self.tokenizer.name)
        ids, offsets = batch.documents.tokens.astype(np.intp), batch.documents.offsets
        lengths = np.diff(offsets)
        letters, characters = self.characters.count(ids, offsets)
        with np.errstate(invalid="ignore"):  # 0 / 0 is NaN, which is stored as null
            values = [
                _sums(self.tokenizer.token_bytes.lengths.take(ids), offsets) / lengths,
                letters / characters,
                _sums(_is_repeated(ids, offsets), offsets) / lengths,
                _sums(self.log_frequencies.take(ids), offsets) / lengths,
            ]
        return pa.Table.from_arrays([as_arrow(each.astype(np.float32)) for each in values], self.columns)


def _sums(values: Array, offsets: Int64s) -> Array:
    """Of each run. `reduceat` would give an empty one the value that follows it."""
    is_filled = offsets[:-1] < offsets[1:]
    sums = np.zeros(len(is_filled), np.result_type(values, np.int64))
    sums[is_filled] = np.add.reduceat(values, offsets[:-1][is_filled], dtype=sums.dtype)
    return sums


def _is_repeated(ids: Int64s, offsets: Int64s) -> Bools:
    """Which tokens lie inside an n-gram that also begins earlier in their document."""
    repeated = np.zeros(len(ids), np.bool_)
    if len(ids) <= _NGRAM:
        return repeated
    hashes = ids.view(np.uint64)
    for half, multiplier in _DOUBLINGS.items():
        hashes, second_halves = hashes[:-half] * np.uint64(multiplier), hashes[half:]
        hashes += second_halves
    hashes += np.repeat(scramble(np.arange(len(offsets) - 1, dtype=np.uint64)), np.diff(offsets))[: len(hashes)]
    # With its place in the low bits of each hash, one plain sort puts equal n-grams together, the earliest first.
    places = np.uint64((1 << len(ids).bit_length()) - 1)
    hashes *= np.uint64(_MIXER)  # which carries the last id, too, into the high bits
    hashes &= ~places
    hashes |= np.arange(len(hashes), dtype=np.uint64)
    hashes.sort()
    later = hashes[1:].take(np.flatnonzero(hashes[1:] ^ hashes[:-1] <= places))
    repeated[(later & places).view(np.int64)] = True
    repeated[np.maximum(offsets[1:, None] - np.arange(1, _NGRAM), 0)] = False  # these run past their document's end
    for half in _DOUBLINGS:
        repeated[half:] |= repeated[:-half].copy()
    return repeated


class _Characters:
    """Counts letters, with their accents and vowel signs, and all characters."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._spelling = spelling = tokenizer.token_bytes
        self._is_letter = _letter_table()
        self._is_split = np.array([not _is_text(spelling[number]) for number in range(len(spelling))])
        self._letters = self._letters_in(spelling.data, spelling.offsets) * ~self._is_split
        self._characters = _sums(spelling.data & 0xC0 != 0x80, spelling.offsets)

    def count(self, ids: Int64s, offsets: Int64s) -> tuple[Int64s, Int64s]:
        # Tokens that hold a part of a character come in runs, which are whole text when spelled without the others.
        split = np.flatnonzero(self._is_split.take(ids))
        spelled = self._spelling.spell(Documents(ids.take(split), split.searchsorted(offsets)))
        letters = _sums(self._letters.take(ids), offsets) + self._letters_in(*text_buffers(spelled))
        return letters, _sums(self._characters.take(ids), offsets)

    def _letters_in(self, data: Array, offsets: Int64s) -> Int64s:
        """In each run of UTF-8, which need not be valid."""
        starts = np.flatnonzero(data & 0xC0 != 0x80)
        padded = np.concatenate([data, np.zeros(3, np.uint8)])
        first = padded.take(starts)
        points = _FIRST_BITS.take(first)
        for step in (1, 2, 3):
            points <<= 6
            points |= padded[step:].take(starts) & 0x3F
        points >>= _SPARE_BITS.take(first)
        return _sums(self._is_letter.take(points, mode="clip"), starts.searchsorted(offsets))


# For each first byte of a character: the bytes that follow it, its own bits, and those that reading four adds.
_FOLLOWING = np.searchsorted([0xC0, 0xE0, 0xF0], np.arange(256), "right")
_FIRST_BITS = (np.arange(256) & np.array([0x7F, 0x1F, 0x0F, 0x07])[_FOLLOWING]).astype(np.int32)
_SPARE_BITS = (6 * (3 - _FOLLOWING)).astype(np.int32)


def _is_text(token: bytes) -> bool:
    return token.isascii() or token.decode(errors="ignore").encode() == token


@functools.cache
def _letter_table() -> Bools:
    is_letter = np.zeros(_PLANES_IN_USE[-1].stop, np.bool_)
    for points in _PLANES_IN_USE:
        is_letter[points.start : points.stop] = [unicodedata.category(chr(point))[0] in "LM" for point in points]
    return is_letter

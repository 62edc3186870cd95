"""`stats=True`: four cheap signs of junk, worked out from the ids. All are null for a document without tokens."""

import functools
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Bools, Int64s, scramble, text_buffers
from tokenloom.arrow_buffers import as_arrow, looked_up
from tokenloom.corpus.stream import Stream
from tokenloom.corpus.texts import bare_documents
from tokenloom.documents import Documents
from tokenloom.scanning.scan import Pace, units_of
from tokenloom.scanning.stored_tokens import batches_of
from tokenloom.scoring.scorer import DocumentsToScore, ScoreKernel, Scorer, column_name
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import check_ids
from tokenloom.tokenization.token_bytes import TokenBytes

STATS = ("bytes_per_token", "letter_share", "repeated_share", "token_prior")
COUNTED_TOKENS = 1 << 25  # of a larger corpus, about so many give the frequencies
TOKENS_FOR_PROCESSES = 1 << 30  # many threads would wait for the GIL between the many short calls of NumPy
_COUNTED_AT_ONCE, _BATCH_TOKENS = 1 << 20, 1 << 19
_CACHED_TOKENS = 3 << 14  # the hash table for so many stays in the processor's cache
_NGRAM = 8
# An n-gram's hash is made of those of its halves. For each doubling: their length, and an odd number to mix them by.
_DOUBLINGS = {1: 0x9E3779B97F4A7C15, 2: 0xC2B2AE3D27D4EB4F, 4: 0xD6E8FEB86659FD93}
_FIELD, _FIELD_SHIFTS = (1 << 21) - 1, np.array([[0], [21], [42], [63]])
_PLANES_IN_USE = range(0x40000), range(0xE0000, 0xE1000)  # all the rest of Unicode is empty or private


class Stats(Scorer):
    def __init__(self, stream: Stream, tokenizer: Tokenizer, name: str) -> None:
        self._stream, self._tokenizer = stream, tokenizer
        self.columns = [column_name(name, each) for each in STATS]
        self.question = ["stats", self.columns]
        self.pace = Pace(batch_tokens=_BATCH_TOKENS, in_processes=stream.num_tokens > TOKENS_FOR_PROCESSES)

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
        sizes = _TextSizes(self._tokenizer.token_bytes)
        return _Kernel(list(self.columns), self._tokenizer.name, sizes, _log_frequencies(fitted))

    def update(self, fitted: bytes) -> Callable[[DocumentsToScore, pa.Table], pa.Table]:
        return functools.partial(_with_new_prior, _log_frequencies(fitted))


def _log_frequencies(fitted: bytes) -> Array:
    counts = np.frombuffer(fitted, "<i8")
    logs: Array = np.log(np.maximum(counts, 1) / max(counts.sum(), 1))
    return logs


def _with_new_prior(log_frequencies: Array, batch: DocumentsToScore, rows: pa.Table) -> pa.Table:
    documents, place = batch.documents, STATS.index("token_prior")
    with np.errstate(invalid="ignore"):
        prior = _sums(looked_up(log_frequencies, documents.tokens), documents.offsets) / documents.lengths
    return rows.set_column(place, rows.column_names[place], as_arrow(prior.astype(np.float32)))


@dataclass(frozen=True, eq=False)
class _Kernel:
    columns: list[str]
    tokenizer_name: str
    text_sizes: "_TextSizes"
    log_frequencies: Array

    def __call__(self, batch: DocumentsToScore) -> pa.Table:
        tokens, offsets, lengths = batch.documents.tokens, batch.documents.offsets, batch.documents.lengths
        check_ids(tokens, len(self.log_frequencies), self.tokenizer_name)
        ids = tokens.astype(np.int64)
        size, characters, letters = self.text_sizes.count(ids, offsets)
        bounds = (offsets[some.start : some.stop + 1] for some in batches_of(lengths, _CACHED_TOKENS))
        is_repeated = np.concatenate([_is_repeated(tokens[each[0] : each[-1]], each - each[0]) for each in bounds])
        repeated, prior = _sums(is_repeated, offsets), _sums(self.log_frequencies.take(ids), offsets)
        with np.errstate(invalid="ignore"):  # 0 / 0 is NaN, which is stored as null
            values = [size / lengths, letters / characters, repeated / lengths, prior / lengths]
        return pa.Table.from_arrays([as_arrow(each.astype(np.float32)) for each in values], self.columns)


def _sums(values: Array, offsets: Int64s) -> Array:
    """Of each run. `reduceat` would give an empty one the value that follows it."""
    is_filled = offsets[:-1] < offsets[1:]
    sums = np.zeros(len(is_filled), np.result_type(values, np.int64))
    sums[is_filled] = np.add.reduceat(values, offsets[:-1][is_filled], dtype=sums.dtype)
    return sums


def _is_repeated(ids: Array, offsets: Int64s) -> Bools:
    """Which tokens lie inside an n-gram that also begins earlier in their document."""
    repeated = np.zeros(len(ids), np.bool_)
    if len(ids) <= _NGRAM:
        return repeated
    hashes = ids.astype(np.uint64)
    hashes += np.uint64(1)  # no factor would change a hash of 0
    for half, multiplier in _DOUBLINGS.items():
        hashes, second_halves = hashes[:-half] * np.uint64(multiplier), hashes[half:]
        hashes += second_halves
    # A factor for each document keeps them apart, and carries the last id too into the high bits.
    factors = scramble(np.arange(1, len(offsets), dtype=np.uint64)) | np.uint64(1)
    backwards = np.repeat(factors, np.diff(offsets)[::-1])[_NGRAM - 1 :]
    backwards *= hashes[::-1]
    repeated[: len(hashes)] = _comes_again(backwards)[::-1]
    repeated[np.maximum(offsets[1:, None] - np.arange(1, _NGRAM), 0)] = False  # these run past their document's end
    for half in _DOUBLINGS:
        repeated[half:] |= repeated[:-half].copy()
    return repeated


def _comes_again(hashes: Array) -> Bools:
    """By a hash table without chains, which is faster than a sort. Those whose slot is taken try again."""
    bits = max(len(hashes), _CACHED_TOKENS).bit_length() + 2
    slots = (hashes >> np.uint64(64 - bits)).view(np.int64)
    places = np.arange(len(hashes), dtype=np.min_scalar_type(len(hashes)))
    table = np.empty(1 << bits, places.dtype)
    table[slots] = places  # the last to be assigned stays
    lasts = table.take(slots)
    comes_again: Bools = lasts != places
    (crowded_out,) = (hashes.take(lasts) != hashes).nonzero()
    if len(crowded_out):
        comes_again[crowded_out] = _comes_again(hashes.take(crowded_out) * np.uint64(_DOUBLINGS[1]))
    return comes_again


class _TextSizes:
    """Counts bytes, characters, and letters with their accents and vowel signs.

    An id's three counts are fields of one integer, so that one look-up and one sum serve for all. Its sign says that
    the token holds a part of a character, whose letters only its neighbours tell.
    """

    def __init__(self, spelling: TokenBytes) -> None:
        self._spelling, self._is_letter = spelling, _letter_table()
        characters = _sums(spelling.data & 0xC0 != 0x80, spelling.offsets)
        letters = self._letters_in(spelling.data, spelling.offsets) * ~spelling.is_partial
        fields = np.stack([spelling.lengths, characters, letters, spelling.is_partial])
        self._packed = np.bitwise_or.reduce(fields << _FIELD_SHIFTS)
        self._most_summed = max(_FIELD // int(spelling.lengths.max(initial=1)), 1)  # so that no field overflows

    def count(self, ids: Int64s, offsets: Int64s) -> tuple[Int64s, Int64s, Int64s]:
        packed, cuts = self._packed.take(ids), np.union1d(offsets, np.arange(0, len(ids), self._most_summed))
        fields, first_cuts = (_sums(packed, cuts) >> _FIELD_SHIFTS[:3]) & _FIELD, cuts.searchsorted(offsets)
        size, characters, letters = (_sums(field, first_cuts) for field in fields)
        # Split tokens come in runs, which are whole text when they are spelled without the others.
        split = np.flatnonzero(packed < 0)
        spelled = self._spelling.spell(Documents(ids.take(split), split.searchsorted(offsets)))
        return size, characters, letters + self._letters_in(*text_buffers(spelled))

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


@functools.cache
def _letter_table() -> Bools:
    is_letter = np.zeros(_PLANES_IN_USE[-1].stop, np.bool_)
    for points in _PLANES_IN_USE:
        is_letter[points.start : points.stop] = [unicodedata.category(chr(point))[0] in "LM" for point in points]
    return is_letter

"""An index of runs of words, and the way to find them in much other text.

A run is known by the hash of its letters alone, so "don't", "don t" and "dont" are one. At the start of each word of
the text, the next 8 letters are looked up in a table of how runs begin; for the few that pass, 16, and then 32.
Only what passes all of those is hashed at the lengths of the runs that begin so.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np

from tokenloom.arrays import Array, Int64s, firsts_in, offsets_of, ranges, scramble
from tokenloom.scanning.words import Words

MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_FOUR_BITS = scramble(np.arange(4096, dtype=np.uint64)).reshape(4, -1) % np.uint64(32)
_MASKS = np.bitwise_or.reduce(np.uint64(1) << _FOUR_BITS).astype(np.uint32)
_WIDTHS = (1, 2, 4, 8, 16, 32)
_BITS_PER_HASH = 8  # at least
_CACHED_WORDS = 1 << 15  # up to this size a sieve is as quick as a smaller one
_TRIED_AT_ONCE = 1 << 18
AT_ONCE = 1 << 16  # work on all runs is done in blocks, whose arrays stay in the processor's cache


def _eights(letters: Array) -> Array:
    """The eight letters from each place on, as one number."""
    return np.ndarray(len(letters) - 7, "<u8", letters, strides=(1,))


def _in_blocks(function: Callable[..., Array], *columns: Array) -> Array:
    """Hashes by `function(*columns)`, without its temporary arrays at full size."""
    hashes = np.empty(len(columns[0]), np.uint64)
    for first in range(0, len(hashes), AT_ONCE):
        hashes[first : first + AT_ONCE] = function(*(column[first : first + AT_ONCE] for column in columns))
    return hashes


def hashes_of_ranges(letters: Array, starts: Array, lengths: Array) -> Array:
    """A 64-bit hash of each range of letters."""
    return _in_blocks(functools.partial(_hashes_of_ranges, letters), starts, lengths)


def _hashes_of_ranges(letters: Array, starts: Array, lengths: Array) -> Array:
    eights, hashes = _eights(letters), np.zeros(len(starts), np.uint64)
    going, left, mixed = np.arange(len(starts)), lengths, hashes
    while len(going):
        mixed = (mixed ^ (eights[starts] & _LOW_BYTES.take(left, mode="clip"))) * MULTIPLIER
        mixed ^= mixed >> np.uint64(32)
        mixed *= MULTIPLIER
        mixed ^= mixed >> np.uint64(29)
        starts, left = starts + 8, left - 8
        if left.min() <= 0:
            hashes[going] = mixed
            more = np.flatnonzero(left > 0)
            going, starts, left, mixed = going[more], starts[more], left[more], mixed[more]
    return hashes


def _extended(letters: Array, done: int, width: int, hashes: Array, starts: Array) -> Array:
    """From quick hashes of `done` letters at each start, those of `width` letters. Only the high bits are mixed."""
    for place in range(done, width, 8):
        eight = _eights(letters[place:])[starts]
        if width - place < 8:
            eight &= _LOW_BYTES[width - place]
        if place:
            eight ^= hashes ^ (hashes >> np.uint64(32))
        eight *= MULTIPLIER
        hashes = eight
    return hashes


class Sieve:
    """A set of about `count` hashes that answers quickly, and now and then wrongly says yes.

    A hash's high bits choose a word, and about four of its bits, so an answer costs one access to memory.
    """

    def __init__(self, count: int) -> None:
        bits = max(_BITS_PER_HASH * int(count) // 32, min(4 * int(count), _CACHED_WORDS), 1).bit_length()
        self._shift, self._words = np.uint64(64 - 10 - bits), np.zeros(1 << bits, np.uint32)

    def add(self, hashes: Array) -> Self:
        for first in range(0, len(hashes), AT_ONCE):
            places, masks = self._slots(hashes[first : first + AT_ONCE])
            while len(places):  # of those that share a word, only the last is written
                self._words[places] |= masks
                is_lost = self._words.take(places) & masks != masks
                places, masks = places[is_lost], masks[is_lost]
        return self

    def passing(self, hashes: Array) -> Int64s:
        places, masks = self._slots(hashes)
        return np.flatnonzero(self._words.take(places) & masks == masks)

    def _slots(self, hashes: Array) -> tuple[Int64s, Array]:
        slots = (hashes >> self._shift).view(np.int64)
        return slots >> 10, _MASKS.take(slots & 1023)


class _Level(NamedTuple):
    """What is known from the first `width` letters of runs."""

    width: int
    any_run: Sieve  # of all runs that are at least so long
    own_run: Sieve  # of this level's own runs: those that are too short for the next level
    beginnings: Array  # the ascending hashes of the first `width` letters of those
    lengths: Array  # for each of the beginnings, the length of a run that has it


def _level_of(width: int, any_run: Sieve, beginnings: Array, lengths: Array) -> _Level:
    """`beginnings` and `lengths` are those of its own runs. The first is sorted in place."""
    lengths = lengths[np.argsort(beginnings)]
    beginnings.sort()
    # Few runs begin alike, so only those are sorted by their lengths too, to drop the pairs that come again.
    is_first = firsts_in(beginnings)
    alike = np.flatnonzero(~is_first | ~np.roll(is_first, -1))
    lengths[alike] = lengths[alike][np.lexsort((lengths[alike], beginnings[alike]))]
    own_run = Sieve(len(beginnings)).add(beginnings * MULTIPLIER)  # mixed again, so that the two err independently
    is_kept = firsts_in(beginnings, lengths)
    return _Level(width, any_run, own_run, beginnings[is_kept], lengths[is_kept])


class RunIndex:
    """An index of runs, which are given as ranges of letters and numbered in that order. Equal runs are one entry."""

    def __init__(self, letters: Array, starts: Array, lengths: Array) -> None:
        self.longest = int(lengths.max(initial=0))
        self._levels = list(_levels_of(letters, starts, lengths))
        self._hashes = hashes_of_ranges(letters, starts, lengths)
        self._runs = np.argsort(self._hashes).astype(np.int32)  # an entry is the place of its first run among these
        self._hashes.sort()

    def __len__(self) -> int:
        return len(self._runs)

    def runs_of(self, entries: Int64s) -> tuple[Int64s, Int64s]:
        """All runs of these entries, as two arrays: the place in `entries`, and the run's number."""
        counts = self._hashes.searchsorted(self._hashes[entries], "right") - entries
        return np.repeat(np.arange(len(entries)), counts), self._runs[ranges(entries, counts)].astype(np.int64)

    def found_in(self, words: Words) -> Iterator[tuple[Int64s, Int64s, Int64s, Int64s]]:
        """Runs that are whole words of one document: that document within `words`, the entry, and their letters."""
        for starts, lengths in self.candidates(words.letters, words.bounds):
            ends = starts + lengths
            documents = words.document_ends.searchsorted(starts, "right")
            is_whole = words.bounds.take(words.bounds.searchsorted(ends), mode="clip") == ends
            whole = np.flatnonzero(is_whole & (words.document_ends.searchsorted(ends) == documents))
            entries = self.entries_at(words.letters, starts[whole], lengths[whole])
            found = whole[entries >= 0]
            yield documents[found], entries[entries >= 0], starts[found], ends[found]

    def candidates(self, letters: Array, starts: Int64s) -> Iterator[tuple[Int64s, Int64s]]:
        """Those of the `starts` at which the letters begin as some run does, with the length of each such run."""
        hashes, done = np.zeros(0, np.uint64), 0
        for level in self._levels:
            hashes, done = _extended(letters, done, level.width, hashes, starts), level.width
            passing = level.any_run.passing(hashes)
            starts, hashes = starts.take(passing), hashes.take(passing)
            if not len(level.beginnings):
                continue
            own = level.own_run.passing(hashes * MULTIPLIER)
            firsts = level.beginnings.searchsorted(hashes[own])
            is_known = level.beginnings.take(firsts, mode="clip") == hashes[own]
            own, firsts = own[is_known], firsts[is_known]
            if not len(own):
                continue
            counts = level.beginnings.searchsorted(hashes[own], "right") - firsts
            cuts = np.flatnonzero(np.diff(offsets_of(counts)[:-1] // _TRIED_AT_ONCE)) + 1
            for part in np.split(np.arange(len(own)), cuts):
                yield np.repeat(starts[own[part]], counts[part]), level.lengths[ranges(firsts[part], counts[part])]

    def entries_at(self, letters: Array, starts: Array, lengths: Array) -> Int64s:
        """The entry that each range of letters is, or -1."""
        hashes = hashes_of_ranges(letters, starts, lengths)
        entries = self._hashes.searchsorted(hashes)
        return np.where(self._hashes.take(entries, mode="clip") == hashes, entries, -1)


def _levels_of(letters: Array, starts: Array, lengths: Array) -> Iterator[_Level]:
    beginnings, done = np.zeros(len(starts), np.uint64), 0
    for width in _WIDTHS:
        if not (is_long := lengths >= width).all():
            starts, lengths, beginnings = starts[is_long], lengths[is_long], beginnings[is_long]
        is_own = (lengths < 2 * width) | (width == _WIDTHS[-1])
        # Eight letters are read in one step, so that level is worth having even where all runs are longer.
        if is_own.any() or (width == 8 and len(starts)):
            beginnings, done = _in_blocks(functools.partial(_extended, letters, done, width), beginnings, starts), width
            yield _level_of(width, Sieve(len(starts)).add(beginnings), beginnings[is_own], lengths[is_own])

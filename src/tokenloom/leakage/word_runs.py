"""An index of runs of words, and the way to find them in much other text.

A run is known by the hash of its letters alone, so "don't", "don t" and "dont" are one. At the start of each word of
the text, the next 8 letters are looked up in a table of how runs begin; for the few that pass, 16, and then 32.
Only what passes all of those is hashed at the lengths of the runs that begin so.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, Int64s, distinct, firsts_in, offsets_of, ranges
from tokenloom.scanning.words import Words

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_WIDEST = 32
_SLOTS_PER_RUN = 16
_TRIED_AT_ONCE = 1 << 18


def _eights(letters: Array) -> Array:
    """The eight letters from each place on, as one number."""
    return np.ndarray(len(letters) - 7, "<u8", letters, strides=(1,))


def hashes_of_ranges(letters: Array, starts: Int64s, lengths: Int64s) -> Array:
    """A 64-bit hash of each range of letters."""
    eights, hashes = _eights(letters), np.zeros(len(starts), np.uint64)
    going, left, mixed = np.arange(len(starts)), lengths, hashes
    while len(going):
        mixed = (mixed ^ (eights[starts] & _LOW_BYTES.take(left, mode="clip"))) * _MULTIPLIER
        mixed ^= mixed >> np.uint64(32)
        mixed *= _MULTIPLIER
        mixed ^= mixed >> np.uint64(29)
        starts, left = starts + 8, left - 8
        if left.min() <= 0:
            hashes[going] = mixed
            more = np.flatnonzero(left > 0)
            going, starts, left, mixed = going[more], starts[more], left[more], mixed[more]
    return hashes


def _extended(hashes: Array, letters: Array, starts: Int64s, done: int, width: int) -> Array:
    """From quick hashes of `done` letters at each start, those of `width` letters. Use their high bits."""
    for place in range(done, width, 8):
        eight = _eights(letters[place:])[starts]
        if width - place < 8:
            eight &= _LOW_BYTES[width - place]
        if place:
            eight ^= hashes ^ (hashes >> np.uint64(32))
        eight *= _MULTIPLIER
        hashes = eight
    return hashes


class _Sieve:
    """A set of hashes that answers quickly, and now and then wrongly says yes."""

    def __init__(self, hashes: Array) -> None:
        bits = (_SLOTS_PER_RUN * len(hashes) + 1024).bit_length() - 1
        self._shift, slots = np.uint64(64 - bits), np.zeros(1 << bits, np.bool_)
        slots[(hashes >> self._shift).view(np.int64)] = True
        self._bits = np.packbits(slots, bitorder="little")  # so that it stays in the processor's cache

    def passing(self, hashes: Array) -> Int64s:
        slots = (hashes >> self._shift).view(np.int64)
        bits = self._bits.take(slots >> 3) >> (slots.astype(np.uint8) & 7)
        return np.flatnonzero((bits & 1).view(np.bool_))


class _Level(NamedTuple):
    """What is known from the first `width` letters of runs."""

    width: int
    any_run: _Sieve  # of all runs that are at least so long
    own_run: _Sieve  # of those that the next level is too wide for, whose
    beginnings: Array  # distinct hashes, ascending,
    lengths: Int64s  # and the length of a run that begins so


class RunIndex:
    """Of runs that are given as ranges of letters, and numbered in that order. Equal runs are one entry."""

    def __init__(self, letters: Array, starts: Int64s, lengths: Int64s) -> None:
        hashes = hashes_of_ranges(letters, starts, lengths)
        self._runs = np.argsort(hashes)
        self._entry_bounds = np.append(np.flatnonzero(firsts_in(hashes[self._runs])), len(hashes))
        firsts = np.sort(self._runs[self._entry_bounds[:-1]])
        self._hashes = np.sort(hashes[firsts])
        self.longest = int(lengths.max(initial=0))
        starts, lengths = starts[firsts], lengths[firsts]
        widths = np.minimum(1 << np.log2(lengths).astype(np.int64), _WIDEST)
        self._levels = []
        beginnings, done = np.zeros(len(starts), np.uint64), 0
        # Eight letters are read in one step, so that level is worth having even where all runs are longer.
        for width in distinct(np.append(widths, np.minimum(widths, 8))).tolist():
            is_long = widths >= width
            starts, lengths, widths = starts[is_long], lengths[is_long], widths[is_long]
            beginnings, done = _extended(beginnings[is_long], letters, starts, done, width), width
            own, own_lengths = beginnings[widths == width], lengths[widths == width]
            order = np.argsort(own)
            # Sorted by beginning first, the lengths of one beginning are few, and one more sort finds the distinct.
            groups = np.cumsum(firsts_in(own[order])) - 1
            kept, kept_lengths = np.divmod(distinct(groups * (self.longest + 1) + own_lengths[order]), self.longest + 1)
            sieves = _Sieve(beginnings), _Sieve(own * _MULTIPLIER)  # mixed again, so that they err independently
            self._levels.append(_Level(width, *sieves, distinct(own)[kept], kept_lengths))

    def __len__(self) -> int:
        return len(self._runs)

    def entries_of(self, runs: Int64s) -> Int64s:
        places = np.empty_like(self._runs)
        places[self._runs] = np.arange(len(self))
        return self._entry_bounds.searchsorted(places[runs], "right") - 1

    def runs_of(self, entries: Int64s) -> tuple[Int64s, Int64s]:
        """Each run of these entries, after its entry's place among them."""
        firsts = self._entry_bounds[entries]
        counts = self._entry_bounds[entries + 1] - firsts
        return np.repeat(np.arange(len(entries)), counts), self._runs[ranges(firsts, counts)]

    def found_in(self, words: Words) -> Iterator[tuple[Int64s, Int64s, Int64s]]:
        """Runs that are whole words of one document: that document within `words`, the entry, the first letter."""
        starts, hashes, done = words.bounds, np.zeros(0, np.uint64), 0
        for level in self._levels:
            hashes, done = _extended(hashes, words.letters, starts, done, level.width), level.width
            passing = level.any_run.passing(hashes)
            starts, hashes = starts.take(passing), hashes.take(passing)
            if not len(level.beginnings):
                continue
            own = level.own_run.passing(hashes * _MULTIPLIER)
            firsts = level.beginnings.searchsorted(hashes[own])
            is_known = level.beginnings.take(firsts, mode="clip") == hashes[own]
            own, firsts = own[is_known], firsts[is_known]
            if not len(own):
                continue
            counts = level.beginnings.searchsorted(hashes[own], "right") - firsts
            cuts = np.flatnonzero(np.diff(offsets_of(counts)[:-1] // _TRIED_AT_ONCE)) + 1
            for part in np.split(np.arange(len(own)), cuts):
                lengths = level.lengths[ranges(firsts[part], counts[part])]
                yield self._confirmed(words, np.repeat(starts[own[part]], counts[part]), lengths)

    def _confirmed(self, words: Words, starts: Int64s, lengths: Int64s) -> tuple[Int64s, Int64s, Int64s]:
        ends = starts + lengths
        documents = words.document_ends.searchsorted(starts, "right")
        is_whole = words.bounds.take(words.bounds.searchsorted(ends), mode="clip") == ends
        is_whole &= words.document_ends.searchsorted(ends) == documents
        hashes = hashes_of_ranges(words.letters, starts[is_whole], lengths[is_whole])
        entries = self._hashes.searchsorted(hashes).clip(max=len(self._hashes) - 1)
        is_known = self._hashes[entries] == hashes
        return documents[is_whole][is_known], entries[is_known], starts[is_whole][is_known]

"""A quick first look for runs of words, which spares most documents the work of finding where their words begin.

Documents are spelled as letters alone. Wherever a run of 39 letters or more stands, it then covers 24 letters that
begin at a multiple of 16, and a shorter run covers a smaller window. So only those windows are looked up, and runs are
sought only just before the few that pass.
"""

from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, numbers_in_blocks
from tokenloom.arrow_buffers import holds, strings_over
from tokenloom.documents import Documents
from tokenloom.leakage.word_runs import AT_ONCE, MULTIPLIER, RunIndex, Sieve
from tokenloom.scanning.words import DOCUMENT_END, PADDING, Speller

_BLOCK_LETTERS = 1 << 18  # the hashes of so many stay in the processor's cache. Each step divides it
_MOST_SHORT_RUNS = 2000  # those that are too short for any window are the alternatives of one regular expression
_MOST_TRIED = 0.2  # of the letters in a document. To seek runs at more would cost as much as the look saves


class _Windows(NamedTuple):
    """The `width` letters that begin at each multiple of `step`. Both are multiples of eight."""

    width: int
    step: int

    def hashes(self, letters: Array, first: int) -> Array:
        """Of the windows in the block that begins at `first`. Only their high bits are well mixed."""
        block = letters[first:][: _BLOCK_LETTERS + self.width - 8]
        eights = block[: len(block) // 8 * 8].view("<u8")
        count = max(len(eights) - self.width // 8 + 1, 0)
        hashes: Array = eights[: count : self.step // 8] * MULTIPLIER
        for later in range(1, self.width // 8):
            hashes += eights[later:][: count : self.step // 8]
            hashes *= MULTIPLIER
        return hashes

    def sieve_of(self, letters: Array, starts: Array) -> Sieve:
        """A sieve of the windows that begin at each of the first `step` letters of these runs."""
        is_wanted = np.zeros(len(letters), np.bool_)
        for runs in numbers_in_blocks(len(starts), AT_ONCE):
            is_wanted[starts[runs, None] + np.arange(self.step)] = True
        sieve = Sieve(2 * int(np.count_nonzero(is_wanted)))  # roomy, since a wrong yes costs `step` more look-ups
        for block in range(0, len(letters), _BLOCK_LETTERS):
            for first in range(block, block + self.step):
                chosen = np.flatnonzero(is_wanted[first : block + _BLOCK_LETTERS : self.step])
                if len(chosen):
                    sieve.add(self.hashes(letters, first).take(chosen))
        return sieve

    def passing(self, letters: Array, sieve: Sieve) -> Int64s:
        """Where the windows begin that pass."""
        blocks = range(0, len(letters) + 1, _BLOCK_LETTERS)
        return np.concatenate([first + self.step * sieve.passing(self.hashes(letters, first)) for first in blocks])


_WINDOWS = [_Windows(8, 8), _Windows(16, 8), _Windows(24, 16)]
LEAST_LETTERS = [each.width + each.step - 1 for each in _WINDOWS]  # of a run that is sure to cover one


class Suspects:
    """Tells which documents have the letters of some runs of `index`. Those are `lengths` letters from `starts` on.

    It may also name one that has another run of `index`, or that is full of parts of runs.
    """

    def __init__(self, index: RunIndex, letters: Array, starts: Array, lengths: Array, speller: Speller) -> None:
        """`speller` writes no spaces."""
        self._index, self._speller = index, speller
        kinds = np.sum([lengths >= least for least in LEAST_LETTERS], axis=0, dtype=np.int8) - 1
        short = np.flatnonzero(kinds < 0)
        self._is_useful = len(short) <= _MOST_SHORT_RUNS
        self._short_runs, self._sieves = "", dict[_Windows, Sieve]()
        if self._is_useful:
            spelled = {letters[starts[run] :][: lengths[run]].tobytes().decode() for run in short.tolist()}
            self._short_runs = "|".join(sorted(spelled))  # letters and digits, which need no escaping
            for kind, windows in enumerate(_WINDOWS):
                if (kinds == kind).any():
                    self._sieves[windows] = windows.sieve_of(letters, starts[kinds == kind])

    def among(self, documents: Documents) -> Int64s:
        if not self._is_useful:
            return np.arange(len(documents))
        is_suspect = np.zeros(len(documents) + 1, np.bool_)  # the last piece has an empty rest after its last end
        ended, carried = 0, np.zeros(0, np.uint8)
        for piece in self._speller.pieces(documents):
            letters = np.concatenate([carried, piece, np.zeros(PADDING, np.uint8)])
            ends = np.flatnonzero(letters == DOCUMENT_END)
            size = len(letters) - PADDING
            is_suspect[ended:][: len(ends) + 1] |= self._in_piece(letters, np.concatenate([[0], ends, [size]]))
            ended += len(ends)
            first = max([size - self._index.longest, 0, *(ends[-1:] + 1).tolist()])
            while first and first < size and letters[first] >> 6 == 0b10:  # back to the start of a character
                first -= 1
            carried = letters[first:size]
        return np.flatnonzero(is_suspect[:-1])

    def _in_piece(self, letters: Array, bounds: Int64s) -> Bools:
        is_suspect = holds(strings_over(letters, bounds), self._short_runs).copy()
        tried, most_tried = [np.zeros(0, np.int64)], _MOST_TRIED * np.diff(bounds)
        for windows, sieve in self._sieves.items():
            places = windows.passing(letters[: bounds[-1]], sieve)
            documents = bounds.searchsorted(places, "right") - 1
            is_suspect |= np.bincount(documents, minlength=len(is_suspect)) * windows.step > most_tried
            tried.append((places[~is_suspect[documents], None] - np.arange(windows.step)).ravel().clip(min=0))
        for starts, lengths in self._index.candidates(letters, np.concatenate(tried)):
            fits = starts + lengths <= bounds[-1]
            found = starts[fits][self._index.entries_at(letters, starts[fits], lengths[fits]) >= 0]
            is_suspect[bounds.searchsorted(found, "right") - 1] = True
        return is_suspect

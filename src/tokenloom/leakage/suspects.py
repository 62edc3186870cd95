"""A quick first look for runs of words, which spares most documents the work of finding where their words begin.

Documents are spelled as letters alone. A long run then covers some 8, 16 or 32 letters that begin at a multiple of
eight, wherever it stands. So only those are looked up, and runs are sought only round the few that pass.
"""

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, distinct, numbers_in_blocks
from tokenloom.arrow_buffers import holds, strings_over
from tokenloom.documents import Documents
from tokenloom.leakage.word_runs import AT_ONCE, MULTIPLIER, RunIndex, Sieve
from tokenloom.scanning.words import DOCUMENT_END, PADDING, Speller

_STEP = 8
_WIDTHS = np.array([8, 16, 32])
_MOST_SHORT_RUNS = 2000  # those that are too short for any width are the alternatives of one regular expression
_MOST_PASSING = 0.2  # of the places in a piece. To seek runs round more would cost as much as the look saves


def _hashes_by_width(letters: Array) -> list[Array]:
    """Hashes of the 8, 16 and 32 letters that begin at every eighth place. Only their high bits are well mixed."""
    eights = letters[: len(letters) // _STEP * _STEP].view("<u8")
    hashes = [eights * MULTIPLIER]
    for half in (1, 2):
        doubled = hashes[-1][:-half] >> np.uint64(32)
        doubled ^= hashes[-1][:-half]
        doubled *= MULTIPLIER
        doubled += hashes[-1][half:]
        hashes.append(doubled)
    return hashes


class Suspects:
    """Tells which documents have the letters of any run of `index`. Those are `lengths` letters from `starts` on."""

    def __init__(self, index: RunIndex, letters: Array, starts: Array, lengths: Array, speller: Speller) -> None:
        """`speller` writes no spaces."""
        self._index, self._speller = index, speller
        widths = np.sum([lengths >= width + _STEP - 1 for width in _WIDTHS.tolist()], axis=0, dtype=np.int8) - 1
        short = np.flatnonzero(widths < 0)
        self._is_useful = len(short) <= _MOST_SHORT_RUNS
        self._short_runs, self._sieves = "", dict[int, Sieve]()
        if self._is_useful:
            spelled = {letters[starts[run] :][: lengths[run]].tobytes().decode() for run in short.tolist()}
            self._short_runs = "|".join(sorted(spelled))  # letters and digits, which need no escaping
            kinds = [kind for kind in range(len(_WIDTHS)) if (widths == kind).any()]
            self._sieves = {kind: _sieve_of(letters, starts[widths == kind], kind) for kind in kinds}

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
        hashes = _hashes_by_width(letters)
        passing = [sieve.passing(hashes[kind]) for kind, sieve in self._sieves.items()]
        places = _STEP * distinct(np.concatenate([np.zeros(0, np.int64), *passing]))
        places = places[places < bounds[-1]]
        if len(places) > _MOST_PASSING * len(hashes[0]):
            is_suspect[bounds.searchsorted(places, "right") - 1] = True
            return is_suspect
        tried = (places[:, None] - np.arange(_STEP)[::-1]).ravel().clip(min=0)
        for starts, lengths in self._index.candidates(letters, tried):
            fits = starts + lengths <= bounds[-1]
            found = starts[fits][self._index.entries_at(letters, starts[fits], lengths[fits]) >= 0]
            is_suspect[bounds.searchsorted(found, "right") - 1] = True
        return is_suspect


def _sieve_of(letters: Array, starts: Array, kind: int) -> Sieve:
    """A sieve of the `_WIDTHS[kind]` letters that begin at each of the first eight letters of these runs."""
    is_wanted = np.zeros(len(letters), np.bool_)
    for runs in numbers_in_blocks(len(starts), AT_ONCE):
        is_wanted[starts[runs, None] + np.arange(_STEP)] = True
    sieve = Sieve(int(np.count_nonzero(is_wanted)))
    for block in range(0, len(letters), _STEP * AT_ONCE):
        for first in range(block, block + _STEP):
            chosen = np.flatnonzero(is_wanted[first : block + _STEP * AT_ONCE : _STEP])
            if len(chosen):
                sieve.add(_hashes_by_width(letters[first:][: _STEP * AT_ONCE + PADDING])[kind].take(chosen))
    return sieve

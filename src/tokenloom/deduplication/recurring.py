"""A quick round between the units of a scan, which tells each of them which of its hashes occur more than once.

Most occur once. They cost 8 bytes and two sorts here, and no later stage has to carry them with their documents.
"""

import math

import numpy as np

from tokenloom.arrays import Array, Bools, firsts_in
from tokenloom.scanning.stages import Exchange, Stage, StageUnit, partition_of

_HASH = np.dtype("<u8")
_FEWEST_SLOTS = 1 << 19
_BLOCK = 1 << 16  # the arrays for so many hashes stay in the processor's cache


class Recurring:
    """The `units` of one stage `deal`, `stage` follows, and in any later one they can ask what `may_recur`."""

    def __init__(self, name: str, units: int, partitions: int) -> None:
        self.dealt, self._found = Exchange(name, _HASH, partitions), Exchange(f"recurring {name}", _HASH, units)
        self._unit_bits = np.uint64((1 << units.bit_length()) - 1)

    @property
    def stage(self) -> Stage:
        return Stage(self.dealt.partitions, self._find, [self._found])

    def deal(self, unit: StageUnit, hashes: Array) -> None:
        """The unit's number takes the place of each hash's low bits. At worst, a few more then seem to recur."""
        hashes = (hashes & ~self._unit_bits).ravel()
        hashes |= np.uint64(unit.number)
        hashes.sort()
        for first in range(0, len(hashes), _BLOCK):
            block = hashes[first : first + _BLOCK]
            block = np.append(block[:2], block[2:][block[2:] != block[:-2]])  # two of a hash are enough
            unit.send(self.dealt, block, partition_of(block, self.dealt.partitions))

    def _find(self, unit: StageUnit) -> None:
        found = alike_but_for(self._unit_bits, unit.read(self.dealt))
        found = found.compress(firsts_in(found))
        unit.send(self._found, found, (found & self._unit_bits).view(np.int64))

    def may_recur(self, unit: StageUnit, hashes: Array) -> Bools:
        """True for each of the unit's hashes that recurs, and for at most one in 16 of the others."""
        found = unit.read(self._found)
        # A table by the high bits is far quicker than a search.
        bits = max(16 * len(found), _FEWEST_SLOTS).bit_length()
        is_found, shift = np.zeros(1 << bits, np.bool_), np.uint64(64 - bits)
        is_found[(found >> shift).view(np.int64)] = True
        recurs = np.empty(hashes.shape, np.bool_)
        step = _BLOCK // math.prod(hashes.shape[1:])
        for first in range(0, len(hashes), step):
            recurs[first : first + step] = is_found.take((hashes[first : first + step] >> shift).view(np.int64))
        return recurs


def alike_but_for(low_bits: np.uint64, values: Array) -> Array:
    """The values that differ from some other value only in their `low_bits`, ascending. It sorts `values`."""
    values.sort()
    is_like_last = np.zeros(len(values) + 1, np.bool_)
    for first in range(0, len(values), _BLOCK):
        block = values[first : first + _BLOCK + 1]
        is_like_last[first + 1 : first + len(block)] = block[:-1] ^ block[1:] <= low_bits
    return values.compress(is_like_last[:-1] | is_like_last[1:])


def rows_that_may_recur(hashes: Array) -> Array:
    """The places of all that occur more than once in this array, and of a few others. Equal ones keep their order."""
    # Sorting values is several times quicker than `argsort`, so each row's number takes the place of its low bits.
    low_bits = np.uint64((1 << len(hashes).bit_length()) - 1)
    packed = hashes & ~low_bits | np.arange(len(hashes), dtype=np.uint64)
    return (alike_but_for(low_bits, packed) & low_bits).view(np.int64)

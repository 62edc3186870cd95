"""A fresh order of all documents for each epoch, with no pass over the documents per epoch.

The documents are dealt once into groups of 128, each of which has one document from every 128th of the source, and each
group's tokens are summed. An epoch puts the groups in an order of its own, and the documents within each group too. So
an epoch costs one sort of the groups, and finding a token costs a search among them and a running sum within one.

Two documents that are neighbours in one epoch are so in another with a chance of 2 in 128. What is held is a length
for each document, in at most 4 bytes unless a document has 2^32 tokens.
"""

import functools

import numpy as np

from tokenloom.arrays import Array, Int64s, offsets_of
from tokenloom.order.permutation import subkeys
from tokenloom.order.runs import Runs

_GROUP = 128  # a power of two, so that XOR permutes its slots
_ARRANGEMENTS = 1024
_SALT = 0x646F63756D656E74  # sets these keys apart from those that shuffle the rows
_AT_ONCE = 2048  # groups laid out in one step, so that the work stays in the processor's cache


@functools.cache
def _arrangements() -> Array:
    """Fixed random orders of a group's slots. Picking one is far quicker than computing one."""
    noise = subkeys(_SALT, np.arange(_ARRANGEMENTS * _GROUP)).reshape(_ARRANGEMENTS, _GROUP)
    return np.argsort(noise, axis=1).astype(np.uint8)


class DocumentShuffle:
    """Slot s of group g holds document `s * groups + (g + turns[s]) % groups`, or nothing past the last document.

    The turns keep documents at a fixed distance, such as the copies in a selection, from always sharing a group.
    """

    def __init__(self, lengths: Array, key: int) -> None:
        self._groups = -(-len(lengths) // _GROUP)
        self._turns = (subkeys(key ^ _SALT, np.arange(_GROUP)) % np.uint64(self._groups)).astype(np.int64)
        self._lengths = np.zeros((self._groups, _GROUP), lengths.dtype)
        for first in range(0, self._groups, _AT_ONCE):
            groups = np.arange(first, min(first + _AT_ONCE, self._groups))
            documents = self._documents(groups[:, None], np.arange(_GROUP))
            self._lengths[groups] = np.where(documents < len(lengths), lengths.take(documents, mode="clip"), 0)
        self._totals = self._lengths.sum(axis=1, dtype=np.int64)
        self._epochs: dict[int, tuple[Int64s, Int64s]] = {}

    def pieces(self, runs: Runs, epoch_key: int) -> tuple[Runs, Int64s]:
        """Cut runs of the epoch's joined documents at their bounds. Each then counts from the start of its document."""
        order, bounds = self._epoch(epoch_key)
        runs, places = runs.cut_at(bounds)
        runs = runs._replace(start=runs.start - bounds[places])
        parts, documents = [], []
        for first in range(0, len(places), _AT_ONCE):
            block = np.arange(first, min(first + _AT_ONCE, len(places)))
            groups, owners = np.unique(order[places[block]], return_inverse=True)
            slots, starts = self._laid_out(groups, epoch_key)
            part = runs.pick(block)
            part, cells = part._replace(start=part.start + starts[owners * _GROUP]).cut_at(starts)
            parts.append(part._replace(start=part.start - starts[cells]))
            documents.append(self._documents(groups[cells // _GROUP], slots.ravel()[cells].astype(np.int64)))
        return Runs.join(parts), np.concatenate(documents)

    def positions(self, documents: Int64s, epoch_key: int) -> Int64s:
        """The first token of each document among the epoch's joined documents."""
        order, bounds = self._epoch(epoch_key)
        group_starts = np.empty_like(order)
        group_starts[order] = bounds[:-1]
        wanted_slots, turned = np.divmod(documents, self._groups)
        groups = (turned - self._turns[wanted_slots]) % self._groups
        positions = group_starts[groups]
        for first in range(0, len(documents), _AT_ONCE):
            block = slice(first, first + _AT_ONCE)
            slots, starts = self._laid_out(groups[block], epoch_key)
            cells = np.flatnonzero(slots == wanted_slots[block, None])
            positions[block] += starts[cells] - starts[:-1:_GROUP]
        return positions

    def _documents(self, groups: Int64s, slots: Int64s) -> Int64s:
        return slots * self._groups + (groups + self._turns[slots]) % self._groups

    def _epoch(self, key: int) -> tuple[Int64s, Int64s]:
        """The groups in an epoch's order, and their running token counts. The latest two are remembered."""
        known = self._epochs  # replaced whole and never changed, so threads need no lock
        if key not in known:
            order = np.argsort(subkeys(key ^ _SALT, np.arange(self._groups)))  # no two keys are equal
            known = self._epochs = dict([*list(known.items())[-1:], (key, (order, offsets_of(self._totals[order])))])
        return known[key]

    def _laid_out(self, groups: Int64s, epoch_key: int) -> tuple[Array, Int64s]:
        """Each group's slots in the epoch's order, and the running token counts of all those slots back to back."""
        noise = subkeys(epoch_key ^ _SALT, groups + self._groups)
        arrangements, masks = np.divmod(noise % np.uint64(_ARRANGEMENTS * _GROUP), np.uint64(_GROUP))
        slots = _arrangements()[arrangements] ^ masks.astype(np.uint8)[:, None]
        return slots, offsets_of(self._lengths.ravel().take((groups[:, None] * _GROUP + slots).ravel()))

"""A fresh order of all documents for each epoch, with no pass over the documents per epoch.

The documents are dealt once into hands of 32, each with one document from every 32nd of the source, and each hand's
tokens are summed. An epoch shuffles the hands, takes them four at a time as a group, and shuffles each group's 128
documents. So an epoch costs one sort of the hands, and finding a token costs a search among the groups and a running
sum within one.

In a large source, about 0.4% of an epoch's neighbours are neighbours in any other. What is held is a length for each
document, in at most 4 bytes unless one has 2^32 tokens, and under 1 byte more.
"""

import functools

import numpy as np

from tokenloom.arrays import Array, Int64s, offsets_of
from tokenloom.order.permutation import subkeys
from tokenloom.order.runs import Runs

_HAND, _HANDS_PER_GROUP = 32, 4
_GROUP = _HAND * _HANDS_PER_GROUP  # a power of two, so that XOR permutes its cells
_ARRANGEMENTS = 1024
_SALT = 0x646F63756D656E74  # sets these keys apart from those that shuffle the rows
_AT_ONCE = 1024  # groups laid out in one step, so that the work stays in the processor's cache


@functools.cache
def _arrangements() -> Array:
    """Fixed random orders of a group's cells. Picking one is far quicker than computing one."""
    noise = subkeys(_SALT, np.arange(_ARRANGEMENTS * _GROUP)).reshape(_ARRANGEMENTS, _GROUP)
    return np.argsort(noise, axis=1).astype(np.uint8)


class DocumentShuffle:
    """Slot s of hand h holds document `s * hands + (h + turns[s]) % hands`, or nothing past the last document.

    The turns keep documents at a fixed distance, such as the copies in a selection, from always sharing a hand.
    A group's cells are the slots of its hands, one hand after another.
    """

    def __init__(self, lengths: Array, key: int) -> None:
        self._hands = -(-len(lengths) // _GROUP) * _HANDS_PER_GROUP
        self._turns = (subkeys(key ^ _SALT, np.arange(_HAND)) % np.uint64(self._hands)).astype(np.int64)
        self._lengths = np.zeros((self._hands, _HAND), lengths.dtype)
        for first in range(0, self._hands, _AT_ONCE):
            hands = np.arange(first, min(first + _AT_ONCE, self._hands))
            documents = self._documents(hands[:, None], np.arange(_HAND))
            self._lengths[hands] = np.where(documents < len(lengths), lengths.take(documents, mode="clip"), 0)
        self._totals = self._lengths.sum(axis=1, dtype=np.int64)
        self._epochs: dict[int, tuple[Int64s, Int64s]] = {}

    def pieces(self, runs: Runs, epoch_key: int) -> tuple[Runs, Int64s]:
        """Cut runs of the epoch's joined documents at their bounds. Each then counts from the start of its document."""
        hands, bounds = self._epoch(epoch_key)
        runs, groups = runs.cut_at(bounds)
        runs = runs._replace(start=runs.start - bounds[groups])
        parts, documents = [], []
        for first in range(0, len(groups), _AT_ONCE):
            block = np.arange(first, min(first + _AT_ONCE, len(groups)))
            distinct, owners = np.unique(groups[block], return_inverse=True)
            cells, starts = self._laid_out(distinct, hands, epoch_key)
            part = runs.pick(block)
            part, places = part._replace(start=part.start + starts[owners * _GROUP]).cut_at(starts)
            parts.append(part._replace(start=part.start - starts[places]))
            hand_in_group, slots = np.divmod(cells.ravel()[places].astype(np.int64), _HAND)
            documents.append(self._documents(hands[distinct[places // _GROUP], hand_in_group], slots))
        return Runs.join(parts), np.concatenate(documents)

    def positions(self, documents: Int64s, epoch_key: int) -> Int64s:
        """The first token of each document among the epoch's joined documents."""
        hands, bounds = self._epoch(epoch_key)
        rank_of_hand = np.empty(self._hands, np.int64)
        rank_of_hand[hands.ravel()] = np.arange(self._hands)
        slots, turned = np.divmod(documents, self._hands)
        groups, wanted = np.divmod(rank_of_hand[(turned - self._turns[slots]) % self._hands] * _HAND + slots, _GROUP)
        positions: Int64s = bounds[groups]
        for first in range(0, len(documents), _AT_ONCE):
            block = slice(first, first + _AT_ONCE)
            cells, starts = self._laid_out(groups[block], hands, epoch_key)
            positions[block] += starts[np.flatnonzero(cells == wanted[block, None])] - starts[:-1:_GROUP]
        return positions

    def _documents(self, hands: Int64s, slots: Int64s) -> Int64s:
        return slots * self._hands + (hands + self._turns[slots]) % self._hands

    def _epoch(self, key: int) -> tuple[Int64s, Int64s]:
        """The hands of each of an epoch's groups, and the groups' running token counts. The latest two are kept."""
        known = self._epochs  # replaced whole and never changed, so threads need no lock
        if key not in known:
            noise = subkeys(key ^ _SALT, np.arange(self._hands))  # no two are equal, so any sort gives one order
            hands = np.argsort(noise).reshape(-1, _HANDS_PER_GROUP)
            epoch = hands, offsets_of(self._totals[hands].sum(axis=1))
            known = self._epochs = dict([*list(known.items())[-1:], (key, epoch)])
        return known[key]

    def _laid_out(self, groups: Int64s, hands: Int64s, epoch_key: int) -> tuple[Array, Int64s]:
        """Each group's cells in the epoch's order, and the running token counts of all those cells back to back."""
        noise = subkeys(epoch_key ^ _SALT, groups + self._hands)
        arrangements, masks = np.divmod(noise % np.uint64(_ARRANGEMENTS * _GROUP), np.uint64(_GROUP))
        cells = _arrangements()[arrangements] ^ masks.astype(np.uint8)[:, None]
        lengths = self._lengths.take(hands[groups], axis=0).ravel()
        return cells, offsets_of(lengths.take((np.arange(0, len(lengths), _GROUP)[:, None] + cells).ravel()))

"""A source that is too large to pack at once: which documents are packed together, and the order of their rows.

Stretches of consecutive documents are dealt to groups, so that each group has some from every part of the source. An
epoch takes the groups in an order of its own, and shuffles the rows within each. So a run needs one group at a time.
To find a place in an epoch takes the row counts of the groups before it, which are worked out when they are needed.

The four sizes here decide the order of samples, so they are never tuned.
"""

from collections.abc import Callable

import numpy as np

from tokenloom.arrays import Int64s, offsets_of
from tokenloom.order.permutation import permute, subkeys, unpermute

MOST_DOCUMENTS_AT_ONCE = 1 << 24  # a source with more is packed in groups
STRETCH_DOCUMENTS = 1 << 11
GROUP_STRETCHES = 1 << 8
FEWEST_GROUP_ROWS = 1 << 8  # a group has more stretches if that takes more, as its last row may be nearly all padding

GROUP_ROWS = 1 << 40  # row r of group g is row `g * GROUP_ROWS + r` of the source
_SALT = 0x67726F757073  # sets these keys apart from those that shuffle whole epochs


class DocumentGroups:
    """The stretches are dealt in rounds, one to each group. Each round begins at another group."""

    def __init__(self, num_documents: int, num_rows: int) -> None:
        """`num_rows` is how many the tokens would fill."""
        stretches = -(-num_documents // STRETCH_DOCUMENTS)
        self._num_documents = num_documents
        self.count = max(min(-(-stretches // GROUP_STRETCHES), num_rows // FEWEST_GROUP_ROWS), 1)
        rounds = np.arange(-(-stretches // self.count))
        self._turns = (subkeys(_SALT, rounds) % np.uint64(self.count)).astype(np.int64)

    def stretches_of(self, group: int) -> tuple[Int64s, Int64s]:
        """The first document of each, ascending, and its end."""
        stretches = np.arange(len(self._turns)) * self.count + (group + self._turns) % self.count
        firsts = stretches * STRETCH_DOCUMENTS
        firsts = firsts[firsts < self._num_documents]
        return firsts, np.minimum(firsts + STRETCH_DOCUMENTS, self._num_documents)

    def locate(self, documents: Int64s) -> tuple[Int64s, Int64s]:
        """Each document's group, and its number there."""
        stretches, within = np.divmod(documents, STRETCH_DOCUMENTS)
        rounds, places = np.divmod(stretches, self.count)
        return (places - self._turns[rounds]) % self.count, rounds * STRETCH_DOCUMENTS + within


class GroupedRows:
    """The order of the groups' rows in an epoch. `key` is the epoch's, or None if it is not shuffled."""

    def __init__(self, num_groups: int, rows_in: Callable[[int], int]) -> None:
        self._num_groups, self._rows_in = num_groups, rows_in
        self._counts = np.full(num_groups, -1)  # until a group's rows have been counted

    def rows_beyond(self, key: int | None, turn: int) -> int:
        """The rows of an epoch, or of as many of its groups as reach beyond this turn."""
        return int(self._bounds(self._groups(key), turn)[-1])

    def rows_at(self, key: int | None, turns: Int64s) -> Int64s:
        """The row that an epoch gives after each of these numbers of others."""
        in_order = self._groups(key)
        bounds = self._bounds(in_order, int(turns.max()))
        ranks = bounds.searchsorted(turns, "right") - 1
        groups, rows = in_order[ranks], turns - bounds[ranks]
        if key is not None:
            rows = permute(rows, self._counts[groups], subkeys(key ^ _SALT, groups))
        return groups * GROUP_ROWS + rows

    def turns_of(self, key: int | None, rows: Int64s) -> Int64s:
        """The inverse of `rows_at`. It counts the rows of all groups."""
        in_order = self._groups(key)
        bounds = self._bounds(in_order, np.iinfo(np.int64).max)
        groups, rows = np.divmod(rows, GROUP_ROWS)
        if key is not None:
            rows = unpermute(rows, self._counts[groups], subkeys(key ^ _SALT, groups))
        turns: Int64s = bounds[np.argsort(in_order)[groups]] + rows
        return turns

    def _groups(self, key: int | None) -> Int64s:
        groups = np.arange(self._num_groups)
        return groups if key is None else np.argsort(subkeys(key, groups))  # no two are equal, so any sort will do

    def _bounds(self, groups: Int64s, turn: int) -> Int64s:
        """The running row counts of these groups, at least as far as the one that holds `turn`."""
        counts = self._counts[groups]
        known = int(np.argmax(np.append(counts, -1) < 0))
        rows = int(counts[:known].sum())
        while rows <= turn and known < len(groups):
            if counts[known] < 0:
                counts[known] = self._counts[groups[known]] = self._rows_in(int(groups[known]))
            rows, known = rows + int(counts[known]), known + 1
        return offsets_of(counts[:known])

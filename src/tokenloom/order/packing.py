"""Best-fit decreasing: each item, longest first, goes into the fullest row that still has room.

Done item by item this is a Python loop per document. But items of one length are interchangeable, and so are rows
with the same room, so whole classes of them are matched at once and the loop runs per distinct length.

Every rank of a job packs all documents, so each array here has the narrowest type that holds its numbers, and what
NumPy would widen to 8 bytes an item is done in blocks. `next_fit` is the packing that keeps the items' order.
"""

import bisect
from collections.abc import Iterator

import numpy as np

from tokenloom.arrays import Array, Int64s, offsets_of
from tokenloom.order.permutation import Keys, permute, subkeys, unpermute

_AT_ONCE = 1 << 16
_SALT = np.uint64(0x747261646573)  # sets these keys apart from those that shuffle the rows


def compact_offsets(counts: Array) -> Array:
    """`offsets_of`, in the narrowest unsigned type that holds the total."""
    offsets = np.zeros(len(counts) + 1, np.min_scalar_type(int(counts.sum(dtype=np.int64))))
    for block in _blocks(len(counts)):
        offsets[1:][block] = np.cumsum(counts[block], dtype=np.int64) + int(offsets[block.start])
    return offsets


def best_fit(lengths: Array, capacity: int) -> tuple[Array, Array]:
    """Row r holds the items `items[bounds[r]:bounds[r + 1]]`. Lengths go up to `capacity`; those of 0 are left out."""
    histogram = _histogram(lengths)
    bounds, places = _places_by_rank(histogram, capacity)
    items = np.empty(len(places), np.min_scalar_type(len(lengths)))
    for some, ranks in _ranks(lengths, histogram):
        items[places[ranks]] = some
    return bounds, items


def best_fit_rows(lengths: Array, capacity: int) -> int:
    """How many rows `best_fit` gives. It need only know how many rows have each room, and not which."""
    histogram = _histogram(lengths)
    open_rows, rooms, num_rows = {capacity: len(lengths)}, [capacity], 0
    for length in np.flatnonzero(histogram)[::-1].tolist():
        left = int(histogram[length])
        while left:
            room = rooms[tightest := bisect.bisect_left(rooms, length)]
            each = min(room // length, left)
            rows = min(open_rows[room], left // each)
            num_rows += rows if room == capacity else 0
            open_rows[room] -= rows
            if not open_rows[room]:
                del open_rows[room], rooms[tightest]
            left, room = left - rows * each, room - each * length
            if room not in open_rows:
                bisect.insort(rooms, room)
            open_rows[room] = open_rows.get(room, 0) + rows
    return num_rows


def next_fit(lengths: Array, capacity: int) -> tuple[Array, Array]:
    """As `best_fit` gives them, the rows of items that keep their order: one that does not fit starts a new row.

    Lengths may pass `capacity`. Such an item first fills rows that are not listed, and its rest then starts a row.
    """
    ends = compact_offsets(lengths)[1:]
    rests = lengths % capacity
    items = np.flatnonzero(rests).astype(np.min_scalar_type(len(lengths)))
    ends = ends[items]
    is_first, item = np.zeros(len(items) + 1, np.bool_), 0
    for block in _blocks(len(items)):
        # For each item, the first of the next row if this one were the first of a row.
        limits = np.minimum(ends[block].astype(np.int64) - rests[items[block]] + capacity, int(ends[-1]))
        following, firsts = ends.searchsorted(limits.astype(ends.dtype), "right").tolist(), []
        while item < block.start + len(following):
            firsts.append(item)
            item = following[item - block.start]
        is_first[firsts] = True
    is_first[-1] = True
    return np.flatnonzero(is_first).astype(items.dtype), items


def _places_by_rank(histogram: Int64s, capacity: int) -> tuple[Array, Array]:
    """The bounds of the rows, and the place among their items of the longest item, the second longest, and so on."""
    count = int(histogram.sum())
    number, slot = np.min_scalar_type(count), np.min_scalar_type(min(capacity, count))
    row_of, slot_of = np.empty(count, number), np.empty(count, slot)
    held = np.zeros(count, slot)  # items in each row
    open_rows: dict[int, list[Array]] = {}  # by their room
    rooms: list[int] = []
    placed = num_rows = 0
    for length in np.flatnonzero(histogram)[::-1].tolist():
        left = int(histogram[length])
        while left:
            tightest = bisect.bisect_left(rooms, length)
            room = rooms[tightest] if tightest < len(rooms) else capacity
            each = min(room // length, left)  # a row that takes one item is then the tightest fit for the next
            if room == capacity:
                rows = np.arange(num_rows, num_rows + left // each, dtype=number)
                num_rows += len(rows)
            else:
                waiting = open_rows[room].pop()
                rows, rest = waiting[: left // each], waiting[left // each :]
                if len(rest):
                    open_rows[room].append(rest)
                elif not open_rows[room]:
                    del open_rows[room], rooms[tightest]
            taken = slice(placed, placed + len(rows) * each)
            row_of[taken].reshape(-1, each)[:] = rows[:, None]
            np.add(held[rows][:, None], np.arange(each, dtype=slot), out=slot_of[taken].reshape(-1, each))
            held[rows] += each
            placed, left, room = taken.stop, left - len(rows) * each, room - each * length
            if room:
                if room not in open_rows:
                    bisect.insort(rooms, room)
                open_rows.setdefault(room, []).append(rows)
    open_rows.clear()
    bounds, places = compact_offsets(held[:num_rows]), row_of  # its memory serves again
    for block in _blocks(count):
        places[block] = bounds[row_of[block]] + slot_of[block]
    return bounds, places


class Trades:
    """Lets items of one length trade places, which gives each epoch other rows with the same lengths in them."""

    def __init__(self, lengths: Array) -> None:
        self._counts = _histogram(lengths)
        self.num_without_a_partner = int(np.count_nonzero(self._counts == 1))
        self._firsts = _first_ranks(self._counts)
        number = np.min_scalar_type(len(lengths))
        self._rank_of, self._by_rank = np.zeros(len(lengths), number), np.empty(self._counts.sum(), number)
        for items, ranks in _ranks(lengths, self._counts):
            self._rank_of[items], self._by_rank[ranks] = ranks, items

    def partners(self, items: Int64s, lengths: Int64s, epoch_keys: Keys, backwards: bool = False) -> Int64s:
        """The item that takes the place of each, or with `backwards`, whose place each takes."""
        firsts, keys = self._firsts[lengths], subkeys(epoch_keys ^ _SALT, lengths)
        shuffle = unpermute if backwards else permute
        within = shuffle(self._rank_of[items].astype(np.int64) - firsts, self._counts[lengths], keys)
        partners: Int64s = self._by_rank[firsts + within].astype(np.int64)
        return partners


def _histogram(lengths: Array) -> Int64s:
    """How many items have each length, with none counted at 0."""
    histogram = np.zeros(int(lengths.max(initial=0)) + 1, np.int64)
    for block in _blocks(len(lengths)):
        np.add.at(histogram, lengths[block], 1)
    histogram[0] = 0
    return histogram


def _first_ranks(histogram: Int64s) -> Int64s:
    """For each length, how many items are longer."""
    return offsets_of(histogram[::-1])[-2::-1].copy()


def _ranks(lengths: Array, histogram: Int64s) -> Iterator[tuple[Int64s, Int64s]]:
    """Block by block, items and their ranks when sorted longest first, equal ones in their order: a counting sort."""
    next_rank, narrow = _first_ranks(histogram), np.min_scalar_type(len(histogram))
    for block in _blocks(len(lengths)):
        items = np.flatnonzero(lengths[block]) + block.start
        items = items[np.argsort(lengths[items].astype(narrow), kind="stable")]  # narrow keys get a radix sort
        ordered = lengths[items].astype(np.int64)
        firsts = np.flatnonzero(np.diff(ordered, prepend=0))
        counts = np.diff(firsts, append=len(items))
        yield items, np.repeat(next_rank[ordered[firsts]] - firsts, counts) + np.arange(len(items))
        next_rank[ordered[firsts]] += counts


def _blocks(count: int) -> Iterator[slice]:
    return (slice(first, first + _AT_ONCE) for first in range(0, count, _AT_ONCE))

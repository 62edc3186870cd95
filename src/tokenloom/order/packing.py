"""Best-fit decreasing: each item, longest first, goes into the fullest row that still has room.

Done item by item this is a Python loop per document. But items of one length are interchangeable, and so are rows
with the same room, so whole classes of them are matched at once and the loop runs per distinct length.
"""

import bisect

import numpy as np

from tokenloom.arrays import Int64s, offsets_of


def best_fit(lengths: Int64s, capacity: int) -> tuple[Int64s, Int64s]:
    """Row r holds the items `items[bounds[r]:bounds[r + 1]]`. Lengths are from 1 to `capacity`."""
    spare = (capacity - lengths).astype(np.min_scalar_type(capacity))  # narrow keys get a radix sort
    longest_first = np.argsort(spare, kind="stable")
    histogram = np.bincount(spare)
    row_of, slot_of = np.empty(len(lengths), np.int64), np.empty(len(lengths), spare.dtype)
    held = np.zeros(len(lengths), spare.dtype)  # items in each row
    open_rows: dict[int, list[Int64s]] = {}  # by their room
    rooms: list[int] = []
    placed = num_rows = 0
    for gap in np.flatnonzero(histogram).tolist():
        length, left = capacity - gap, int(histogram[gap])
        while left:
            tightest = bisect.bisect_left(rooms, length)
            room = rooms[tightest] if tightest < len(rooms) else capacity
            each = min(room // length, left)  # a row that takes one item is then the tightest fit for the next
            if room == capacity:
                rows = np.arange(num_rows, num_rows + left // each)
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
            slot_of[taken].reshape(-1, each)[:] = held[rows][:, None] + np.arange(each)
            held[rows] += each
            placed, left, room = taken.stop, left - len(rows) * each, room - each * length
            if room:
                if room not in open_rows:
                    bisect.insort(rooms, room)
                open_rows.setdefault(room, []).append(rows)
    bounds = offsets_of(held[:num_rows])
    places = bounds[row_of]
    places += slot_of
    items = row_of  # its memory serves again
    items[places] = longest_first
    return bounds, items

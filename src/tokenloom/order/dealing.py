"""Deal the rows of a step to ranks, so that each gets as many, and about the same cost."""

import numpy as np

from tokenloom.arrays import Int64s

_FULL = np.iinfo(np.int64).max  # the load of a rank that has all its rows


def dealt(costs: Int64s, ranks: int) -> Int64s:
    """For `costs` of shape (steps, rows), the rank that gets each row.

    The dearest row that is left goes to the rank with the least cost among those that have room. That is a Python
    loop over rows, which all the steps share. Ties go to the first, so every rank works out the same deal.
    """
    steps, rows = costs.shape
    dearest_first = np.argsort(-costs, axis=1, kind="stable")
    loads, held = np.zeros((2, steps * ranks), np.int64)
    first_hands, owners = np.arange(steps) * ranks, np.empty((rows, steps), np.int64)
    for owner, cost in zip(owners, np.take_along_axis(costs, dearest_first, axis=1).T, strict=True):
        hands = first_hands + loads.reshape(steps, ranks).argmin(axis=1, out=owner)
        held[hands] = count = held[hands] + 1
        loads[hands] = np.where(count < rows // ranks, loads[hands] + cost, _FULL)
    by_row = np.empty_like(costs)
    np.put_along_axis(by_row, dearest_first, owners.T, axis=1)
    return by_row

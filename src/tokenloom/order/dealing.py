"""Deal the rows of a step to ranks, so that each gets as many, and about the same cost."""

import numpy as np

from tokenloom.arrays import Int64s


def dealt(costs: Int64s, ranks: int) -> Int64s:
    """For `costs` of shape (steps, rows), the rank that gets each row.

    The dearest row that is left goes to the rank with the least cost among those that have room. That is a Python
    loop over rows, which all the steps share. Ties go to the first, so every rank works out the same deal.
    """
    steps, rows = np.arange(len(costs)), costs.shape[1]
    dearest_first = np.argsort(-costs, axis=1, kind="stable")
    loads, held = np.zeros((2, len(costs), ranks), np.int64)
    owners = np.empty_like(costs)
    for row in dearest_first.T:
        owner = loads.argmin(axis=1)
        owners[steps, row] = owner
        held[steps, owner] += 1
        has_room = held[steps, owner] < rows // ranks
        loads[steps, owner] = np.where(has_room, loads[steps, owner] + costs[steps, row], np.iinfo(np.int64).max)
    return owners

"""Grouping by sorting, which for whole numbers is several times quicker than `np.unique`."""

import numpy as np

from tokenloom.arrays import Array, Bools


def firsts_in(column: Array, *more: Array) -> Bools:
    """Which rows of these sorted columns differ from the row before."""
    is_first = np.empty(len(column), np.bool_)
    is_first[:1] = True
    np.not_equal(column[1:], column[:-1], out=is_first[1:])
    for other in more:
        is_first[1:] |= other[1:] != other[:-1]
    return is_first


def distinct(values: Array) -> Array:
    """Each value once, ascending."""
    values = np.sort(values)
    return values[firsts_in(values)]


def is_among(values: Array, ascending: Array) -> Bools:
    """Which values are in `ascending`, which must not be empty."""
    is_found: Bools = ascending.take(ascending.searchsorted(values), mode="clip") == values
    return is_found

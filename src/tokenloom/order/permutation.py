"""A shuffle that is computed, not stored: where does item i of n go?

A Feistel network permutes the cells of a grid just larger than n, and an item that lands past n goes round again.
A near-square grid wastes far fewer cells than a power of two would, so hardly any item needs a second round.
"""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from tokenloom.arrays import Int64s, digest, scramble

Keys = npt.NDArray[np.uint64]
Network = Callable[[Keys, Keys, Keys, Keys], Keys]

_ROUNDS = 12  # with sides of at least 4, enough to make even the shuffle of a handful uniform
_MIN_SIDE = 4
_AT_ONCE = 1 << 13  # each number has a key per round, so memory is bounded by taking them in blocks
_GOLDEN = 0x9E3779B97F4A7C15


def key_of(*parts: object) -> int:
    """A 64-bit key from plain JSON data, such as a seed and a fingerprint."""
    return int(digest(parts), 16)


def subkeys(keys: npt.ArrayLike, numbers: npt.ArrayLike) -> Keys:
    """An independent key, or uniform 64-bit number, for each key and number."""
    steps = np.atleast_1d(numbers).astype(np.uint64) + 1
    return scramble(np.asarray(keys, np.uint64) + steps * _GOLDEN)


def permute(indices: npt.ArrayLike, sizes: npt.ArrayLike, keys: npt.ArrayLike) -> Int64s:
    """The place of each index in the permutation of `[0, size)` that its key picks. Sizes and keys broadcast."""
    return _walk(_forwards, indices, sizes, keys)


def unpermute(places: npt.ArrayLike, sizes: npt.ArrayLike, keys: npt.ArrayLike) -> Int64s:
    """The index that `permute` sends to each place."""
    return _walk(_backwards, places, sizes, keys)


def _walk(network: Network, starts: npt.ArrayLike, sizes: npt.ArrayLike, keys: npt.ArrayLike) -> Int64s:
    """Send each number through the network until it lands below its size."""
    places = np.array(starts, np.uint64, ndmin=1)
    size, key = (np.broadcast_to(np.asarray(each, np.uint64), places.shape) for each in (sizes, keys))
    # An even side lets the network reach odd permutations too.
    width = np.maximum(np.sqrt(size).astype(np.uint64) // 2 * 2 + 2, _MIN_SIDE)
    height = np.maximum((size + width - 1) // width, _MIN_SIDE)
    for first in range(0, len(places), _AT_ONCE):
        pending = np.arange(first, min(first + _AT_ONCE, len(places)))
        while len(pending):
            is_new = np.append(True, key[pending[1:]] != key[pending[:-1]])  # most share the key of the one before
            round_keys = subkeys(key[pending[is_new]], np.arange(_ROUNDS)[:, None])
            if round_keys.shape[1] > 1:
                round_keys = round_keys.take(np.cumsum(is_new) - 1, axis=1)
            places[pending] = network(places[pending], width[pending], height[pending], round_keys)
            pending = pending[places[pending] >= size[pending]]
    return places.astype(np.int64)


def _forwards(cells: Keys, width: Keys, height: Keys, round_keys: Keys) -> Keys:
    row, column = np.divmod(cells, width)
    for first, second in zip(round_keys[::2], round_keys[1::2], strict=True):
        column = (column + (scramble(row + first) >> 1)) % width
        row = (row + (scramble(column + second) >> 1)) % height
    cells = row * width + column
    return cells


def _backwards(cells: Keys, width: Keys, height: Keys, round_keys: Keys) -> Keys:
    row, column = np.divmod(cells, width)
    for first, second in zip(round_keys[-2::-2], round_keys[::-2], strict=True):
        row = (row + height - (scramble(column + second) >> 1) % height) % height
        column = (column + width - (scramble(row + first) >> 1) % width) % width
    cells = row * width + column
    return cells

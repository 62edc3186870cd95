"""Read documents that lie here and there in shards, in few reads and without holding much else."""

import itertools

import numpy as np

from tokenloom.arrays import Int64s, groups
from tokenloom.documents import Documents
from tokenloom.shards.base import Shard
from tokenloom.storage import overlapped

_GAP_TOKENS = 1 << 14  # reading across a gap of this size costs less than another read
_READ_TOKENS = 1 << 21


def read_scattered(shards: list[Shard], places: Int64s, numbers: Int64s, is_remote: bool) -> Documents:
    """Document `numbers[k]` of `shards[places[k]]`, for each k. There must be at least one."""
    order = np.lexsort((numbers, places))
    in_file_order = numbers[order]

    def reads_of(group: tuple[int, Int64s]) -> list[tuple[Shard, Int64s]]:
        shard, wanted = shards[group[0]], in_file_order[group[1]]
        begins, ends = shard.offsets(np.stack([wanted, wanted + 1]))
        is_far = (begins[1:] - ends[:-1] > _GAP_TOKENS) | (np.diff(begins // _READ_TOKENS) > 0)
        return [(shard, neighbours) for neighbours in np.split(wanted, np.flatnonzero(is_far) + 1)]

    def read(each: tuple[Shard, Int64s]) -> Documents:
        shard, wanted = each
        first = int(wanted[0])
        return shard.read(first, int(wanted[-1]) + 1).take(wanted - first)

    reads = itertools.chain(*overlapped(reads_of, groups(places[order]), is_remote))
    return Documents.join(overlapped(read, reads, is_remote)).take(np.argsort(order))

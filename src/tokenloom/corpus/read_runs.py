"""Read runs that lie here and there in shards, in few reads and without holding much else.

Every page that is read through a memory map counts against the process for as long as the map lasts. A scan or an
export reads each page of the corpus once, so this uses plain calls.
"""

import itertools

import numpy as np

from tokenloom.arrays import Array, Int64s, groups, offsets_of
from tokenloom.documents import Documents
from tokenloom.order.runs import Runs
from tokenloom.shards.base import Shard
from tokenloom.storage import overlapped

_GAP_TOKENS, _REMOTE_GAP_TOKENS = 1 << 13, 1 << 18  # reading across such a gap costs less than another read
_READ_TOKENS = 1 << 22
_MAPPED_TOKENS = 1 << 25  # a shard without an index is one document, which need not fit in memory


def read_runs(shards: list[Shard], runs: Runs, places: Int64s, *, is_remote: bool, masks: bool) -> Documents:
    """Each run as a document, in the order of their rows and columns. There must be at least one.

    `places` says which of the shards each run is in.
    """
    in_file_order = np.lexsort((runs.start, places))
    gap = _REMOTE_GAP_TOKENS if is_remote else _GAP_TOKENS
    reads: list[tuple[Shard, Int64s, Int64s]] = []
    for place, at in groups(places[in_file_order]):
        begins = runs.start[in_file_order[at]]
        ends = begins + runs.length[in_file_order[at]]
        is_far = (begins[1:] - ends[:-1] > gap) | (np.diff((begins - begins[0]) // _READ_TOKENS) > 0)
        cuts = [0, *(np.flatnonzero(is_far) + 1).tolist(), len(at)]
        reads += [(shards[place], begins[low:high], ends[low:high]) for low, high in itertools.pairwise(cuts)]
    parts = overlapped(lambda read: _read_together(*read, masks), reads, is_remote)
    found = parts[0] if len(parts) == 1 else Documents.join(parts)
    return found.take(np.lexsort((runs.column[in_file_order], runs.row[in_file_order])))


def _read_together(shard: Shard, begins: Int64s, ends: Int64s, masks: bool) -> Documents:
    """Runs that lie near one another, in one read."""
    first, end = int(begins[0]), int(ends.max())

    def without_gaps(values: Array) -> Array:
        if np.array_equal(begins[1:], ends[:-1]):
            return values
        bounds = zip((begins - first).tolist(), (ends - first).tolist(), strict=True)
        return np.concatenate([values[low:high] for low, high in bounds])

    mask = without_gaps(shard.loss_mask(first, end)) if masks and shard.has_loss_mask else None
    return Documents(without_gaps(_tokens(shard, first, end)), offsets_of(ends - begins), mask)


def _tokens(shard: Shard, first: int, end: int) -> Array:
    stored, width = shard.tokens, shard.tokens.dtype.itemsize
    if not stored.file.size:  # random ids, which are in no file
        return stored.slice(first, end)
    if end - first > _MAPPED_TOKENS and stored.view is not None:
        return stored.view[first:end]
    return np.frombuffer(stored.file.read(stored.offset + first * width, (end - first) * width), stored.dtype)

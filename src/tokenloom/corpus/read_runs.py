"""Read runs that lie here and there in shards, in few reads and without holding much else.

Every page that is read through a memory map counts against the process for as long as the map lasts. A scan or an
export reads each page of the corpus once, so this uses plain calls.
"""

import itertools

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, groups, offsets_of
from tokenloom.documents import Documents
from tokenloom.order.runs import Runs
from tokenloom.shards.base import Shard
from tokenloom.storage import overlapped

_GAP_TOKENS, _REMOTE_GAP_TOKENS = 1 << 11, 1 << 18  # reading across such a gap costs less than another read
_READ_TOKENS = 1 << 22
_MAPPED_TOKENS = 1 << 25  # a shard without an index is one document, which need not fit in memory


def read_runs(shards: list[Shard], runs: Runs, places: Int64s, *, is_remote: bool, masks: bool) -> Documents:
    """Each run as a document, in the order of their rows and columns. There must be at least one.

    `places` says which of the shards each run is in.
    """
    in_file_order = np.lexsort((runs.start, places))
    gap = _REMOTE_GAP_TOKENS if is_remote else _GAP_TOKENS
    reads: list[tuple[Shard, Int64s, Int64s, Bools]] = []
    for place, at in groups(places[in_file_order]):
        begins = runs.start[in_file_order[at]]
        ends = begins + runs.length[in_file_order[at]]
        gaps = np.append(gap + 1, begins[1:] - ends[:-1])
        is_far = gaps > gap
        so_far = offsets_of(ends - begins + np.where(is_far, 0, gaps))[:-1]  # about the tokens that are read
        is_new = (is_far & is_remote) | (np.diff(so_far // _READ_TOKENS, prepend=-1) != 0)
        for low, high in itertools.pairwise([*np.flatnonzero(is_new).tolist(), len(at)]):
            reads.append((shards[place], begins[low:high], ends[low:high], is_far[low:high] | is_new[low:high]))
    parts = overlapped(lambda read: _read_together(*read, masks), reads, is_remote)
    found = parts[0] if len(parts) == 1 else Documents.join(parts)
    return found.take(np.lexsort((runs.column[in_file_order], runs.row[in_file_order])))


def _read_together(shard: Shard, begins: Int64s, ends: Int64s, is_far: Bools, masks: bool) -> Documents:
    """Runs that lie near one another are read as one stretch. `is_far` marks the first of each."""
    firsts, lasts = begins[is_far], np.maximum.reduceat(ends, np.flatnonzero(is_far))
    shifts = (offsets_of(lasts - firsts)[:-1] - firsts)[np.cumsum(is_far) - 1]
    begins, ends = begins + shifts, ends + shifts

    def without_gaps(values: Array) -> Array:
        if np.array_equal(begins[1:], ends[:-1]):
            return values
        view = values.data  # whose slices cost a fraction of an array's
        pieces = [view[low:high] for low, high in zip(begins.tolist(), ends.tolist(), strict=True)]
        return np.frombuffer(bytearray().join(pieces), values.dtype)

    mask = None
    if masks and shard.has_loss_mask:
        mask = without_gaps(np.concatenate(list(map(shard.loss_mask, firsts.tolist(), lasts.tolist()))))
    return Documents(without_gaps(_tokens(shard, firsts, lasts)), offsets_of(ends - begins), mask)


def _tokens(shard: Shard, firsts: Int64s, ends: Int64s) -> Array:
    stored, width = shard.tokens, shard.tokens.dtype.itemsize
    if not stored.file.size:  # random ids, which are in no file
        return np.concatenate(list(map(stored.slice, firsts.tolist(), ends.tolist())))
    if len(firsts) == 1 and ends[0] - firsts[0] > _MAPPED_TOKENS and stored.view is not None:
        return stored.view[firsts[0] : ends[0]]
    offsets, lengths = stored.offset + firsts * width, (ends - firsts) * width
    return np.frombuffer(stored.file.read_each(offsets.tolist(), lengths.tolist()), stored.dtype)

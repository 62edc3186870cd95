"""From windows that have the hash of an earlier one, to the passages whose text really is there earlier."""

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s
from tokenloom.deduplication.places import BYTE_BITS, Places, Stretches
from tokenloom.scanning.stored_tokens import batches_of

# A stretch of a document and one of its source, each between two places.
COPY = np.dtype([(name, "<i8") for name in ("document", "begin", "end", "source", "source_begin", "source_end")])
_JOINED_BITS = BYTE_BITS + 20  # no passage goes on past each 2 ** 20th token, which bounds what is compared at once


def verified_passages(places: Places, windows: Array, is_inward: Bools) -> tuple[Array, Bools]:
    """Passages that cover all true copies among the windows, which must be in order; and which of them close with a
    line end that their source lacks.

    `is_inward` marks the windows whose source is in the same stored document.
    """
    is_before = ~is_inward | (windows["source_end"] <= windows["begin"])
    windows, is_inward = windows[is_before], is_inward[is_before]
    is_first = ~_goes_on(windows)
    # For each window that begins a passage which proved equal: where that ends, and what `Places.compare` said of it.
    proved_to, lacks_end = np.zeros(len(windows), np.int64), np.zeros(len(windows), np.bool_)
    while len(windows):
        firsts = np.flatnonzero(is_first)
        lasts = np.append(firsts[1:], len(windows)) - 1
        passages = windows.take(firsts)
        passages["end"], passages["source_end"] = windows["end"][lasts], windows["source_end"][lasts]
        wrong = np.flatnonzero(is_inward[firsts] & (passages["source_end"] > passages["begin"]))
        if not len(wrong):
            needed = _fewest_that_cover(passages)
            new = needed[proved_to[firsts[needed]] != passages["end"][needed]]
            is_equal, lacks_end[firsts[new]] = _compared(places, passages.take(new))
            proved_to[firsts[new]] = np.where(is_equal, passages["end"][new], 0)
            if is_equal.all():
                return passages.take(needed), lacks_end[firsts[needed]]
            wrong = new[~is_equal]
        # A passage that runs into its source or differs from it is halved, and one of a single window is given up.
        is_first[(firsts[wrong] + lasts[wrong] + 1) // 2] = True
        if len(false := firsts[wrong[firsts[wrong] == lasts[wrong]]]):
            columns: list[Array] = [windows, is_inward, is_first, proved_to, lacks_end]
            windows, is_inward, is_first, proved_to, lacks_end = (np.delete(each, false) for each in columns)
    return windows, lacks_end


def _goes_on(windows: Array) -> Bools:
    """Which overlap or meet the window before them, and do so in the same way in the source."""
    this, before = windows[1:], windows[:-1]
    shift, overlap = this["begin"] - this["source_begin"], before["end"] - this["begin"]
    goes_on = np.zeros(len(windows), np.bool_)
    goes_on[1:] = (
        (this["document"] == before["document"])
        & (this["source"] == before["source"])
        & (overlap >= 0)
        & (np.sign(overlap) == np.sign(before["source_end"] - this["source_begin"]))
        & (this["begin"] >> _JOINED_BITS == before["begin"] >> _JOINED_BITS)
        # The first and the last line of a copy may be cut into other tokens than in the source.
        & ((shift == before["begin"] - before["source_begin"]) | (shift == before["end"] - before["source_end"]))
    )
    return goes_on


def _fewest_that_cover(passages: Array) -> Int64s:
    """Where one line is repeated over and over, each window is a passage, and all but a few are needless."""
    shifts = np.cumsum(np.append(0, np.diff(passages["document"]) > 0)) * (int(passages["end"].max()) + 1)
    begins, ends = passages["begin"] + shifts, passages["end"] + shifts
    following = np.maximum(begins.searchsorted(ends, "right") - 1, np.arange(1, len(begins) + 1))
    following = np.append(0, following)
    # Of those that begin together the last is the longest.
    following = np.append(begins.searchsorted(begins, "right") - 1, len(begins))[following].data
    chosen = [following[0]]
    while chosen[-1] < len(begins):
        chosen.append(following[chosen[-1] + 1])
    needed = np.array(chosen[:-1], np.int64)
    return needed.compress(np.diff(ends[needed], prepend=-1) > 0)


def _compared(places: Places, passages: Array) -> tuple[Bools, Bools]:
    is_equal, lacks_end = np.zeros((2, len(passages)), np.bool_)
    for batch in batches_of(passages["end"] - passages["begin"] >> BYTE_BITS):
        some = passages[batch]
        ours = Stretches(some["document"], some["begin"], some["end"])
        theirs = Stretches(some["source"], some["source_begin"], some["source_end"])
        is_equal[batch], lacks_end[batch] = places.compare(ours, theirs)
    return is_equal, lacks_end

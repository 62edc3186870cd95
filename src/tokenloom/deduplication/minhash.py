"""The shingles of documents of words, and the bands of their MinHash.

A shingle is the hash of a run of five words. The MinHash takes one hash per word: each shingle falls into one of 128
bins by its hash, and a bin keeps its least. Two documents agree in a bin with a probability of their Jaccard
similarity. A band is the hash of several bins, and documents that share a band are worth comparing.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, firsts_in, offsets_of, ranges, scramble
from tokenloom.deduplication.word_hashes import SINGLE_LETTER
from tokenloom.documents import Documents

SHINGLE, LONG_SHINGLE = 5, 30
NO_SHINGLE = np.uint64(2**64 - 1)
NO_BAND = 0  # of a document that has no shingle

_BIN_BITS = 7
_BINS = 1 << _BIN_BITS
_NO_BIN = 0xFF  # all ones
_MULTIPLIER = 0x9E3779B97F4A7C15
_CACHED_WORDS, _CACHED_DOCUMENTS = 1 << 15, 1000  # the arrays for so many stay in the processor's cache
_CHANCE_AT_THRESHOLD = 0.9  # that a pair which only just counts shares a band
# For each round of filling, the bin that each empty bin copies. They are enough to fill all from any one.
_DONORS = np.argsort(scramble(np.arange(1, 24 * _BINS + 1, dtype=np.uint64)).reshape(-1, _BINS), axis=1)


class Shingles(NamedTuple):
    """Those that begin at some consecutive words."""

    hashes: Array  # one for each word, or `NO_SHINGLE`
    documents: Int64s  # that the words belong to, ascending
    counts: Int64s  # of the words of each


def shingles_of(words: Documents, width: int = SHINGLE) -> Iterator[Shingles]:
    """A document of fewer words than `width` is one shingle.

    Five single letters or digits say too little, as every grid has them all. There the shingle is a long one.
    """
    offsets, tails = words.offsets, np.clip(words.lengths - 1, 0, width - 1)
    too_late = ranges(offsets[1:] - tails, tails)
    too_few = offsets[:-1][(words.lengths > 0) & (words.lengths < width)]
    powers, inverses = _powers(_MULTIPLIER, _CACHED_WORDS), _powers(pow(_MULTIPLIER, -1, 2**64), _CACHED_WORDS)
    for first in range(0, len(words.tokens), _CACHED_WORDS):
        count = min(_CACHED_WORDS, len(words.tokens) - first)
        ahead = words.tokens[first : first + count + LONG_SHINGLE]
        if len(ahead) < count + LONG_SHINGLE:
            ahead = np.append(ahead, np.zeros(LONG_SHINGLE, ahead.dtype))[: count + LONG_SHINGLE]
        letters, sums = ahead.astype(np.uint8) & SINGLE_LETTER, np.empty(len(ahead) + 1, np.uint64)
        sums[0], sums[1:] = 0, ahead
        sums[1:] *= powers[: len(ahead)]
        np.cumsum(sums, out=sums)
        hashes = sums[width : width + count] - sums[:count]

        all_single = functools.reduce(np.bitwise_and, (letters[skip : skip + count] for skip in range(SHINGLE)))
        others = np.append(all_single.view(np.bool_).nonzero()[0], _within(too_few, first, count))
        document_ends = offsets[offsets.searchsorted(first + others, "right")] - first
        hashes[others] = sums[np.minimum(others + LONG_SHINGLE, document_ends)] - sums[others]

        hashes *= inverses[:count]
        # So far it is linear in the words, and similar shingles would fall into bins by a pattern.
        hashes ^= hashes >> np.uint64(29)
        hashes *= np.uint64(0xBF58476D1CE4E5B9)
        hashes[_within(too_late, first, count)] = NO_SHINGLE
        low, high = int(offsets.searchsorted(first, "right")) - 1, int(offsets.searchsorted(first + count))
        bounds = offsets[low : high + 1] - first
        bounds[0], bounds[-1] = 0, count
        yield Shingles(hashes, np.arange(low, high), bounds[1:] - bounds[:-1])


def gathered(shingles: Iterable[Shingles], num_words: int) -> Array:
    """All their hashes, which are never in memory twice."""
    hashes, done = np.empty(num_words, np.uint64), 0
    for each in shingles:
        hashes[done : done + len(each.hashes)] = each.hashes
        done += len(each.hashes)
    return hashes


@functools.cache
def _powers(base: int, words: int) -> Array:
    return np.cumprod(np.full(words + LONG_SHINGLE, base, np.uint64))


def _within(places: Int64s, first: int, count: int) -> Int64s:
    return places[places.searchsorted(first) : places.searchsorted(first + count)] - first


def bins_per_band(threshold: float) -> int:
    """As many as still let pairs at the threshold meet: with more, fewer pairs are compared in vain."""
    enough = (bins for bins in range(16, 1, -1) if 1 - (1 - threshold**bins) ** (_BINS // bins) >= _CHANCE_AT_THRESHOLD)
    return next(enough, 1)


def bands_of(shingles: Iterable[Shingles], num_documents: int, threshold: float) -> Array:
    """A row for each document."""
    width = bins_per_band(threshold)
    count = _BINS // width
    weights = (scramble(np.arange(1, count * width + 1, dtype=np.uint64)) | np.uint64(1)).reshape(count, width)
    bands = np.full((num_documents, count), NO_BAND, np.uint64)
    for first, bins in _bins_of(shingles, num_documents):
        sources, has_shingles = _sources((bins == NO_SHINGLE).reshape(-1, _BINS))
        filled = bins.take(sources[: count * width] + np.arange(0, len(bins), _BINS), mode="clip")
        sums = np.einsum("bwd,bw->bd", filled.reshape(count, width, -1), weights)
        bands[first : first + _CACHED_DOCUMENTS] = np.where(has_shingles, sums, np.uint64(NO_BAND)).T
    return bands


def _bins_of(shingles: Iterable[Shingles], num_documents: int) -> Iterator[tuple[int, Array]]:
    """The first of each block of documents that has words, and the least shingle in each of the block's bins."""
    for first, pieces in itertools.groupby(_cut_at_blocks(shingles), operator.itemgetter(0)):
        least = np.full(min(_CACHED_DOCUMENTS, num_documents - first) * _BINS, NO_SHINGLE)
        for _, (hashes, documents, counts) in pieces:
            places = np.repeat((documents - first) * _BINS, counts)
            places += (hashes >> np.uint64(64 - _BIN_BITS)).view(np.int64)
            np.minimum.at(least, places, hashes)
        yield first, least


def _cut_at_blocks(shingles: Iterable[Shingles]) -> Iterator[tuple[int, Shingles]]:
    for hashes, documents, counts in shingles:
        firsts, offsets = documents - documents % _CACHED_DOCUMENTS, offsets_of(counts)
        for low, high in itertools.pairwise([*np.flatnonzero(firsts_in(firsts)).tolist(), len(firsts)]):
            yield (
                int(firsts[low]),
                Shingles(hashes[offsets[low] : offsets[high]], documents[low:high], counts[low:high]),
            )


def _sources(is_empty: Bools) -> tuple[Array, Bools]:
    """Short documents leave bins empty, in which they would all agree. Each copies another, chosen alike for all.

    `is_empty` has a row for each document. Returns a row for each bin, which tells for each document whose value it
    takes; and which documents have any.
    """
    sources = np.ascontiguousarray(is_empty.T).view(np.uint8) * np.uint8(_NO_BIN)
    sources |= np.arange(_BINS, dtype=np.uint8)[:, None]
    has_any = sources.min(axis=0) != _NO_BIN
    sources *= has_any
    for donors in _DONORS:
        if sources.max() < _NO_BIN:
            break
        kept = np.equal(sources, _NO_BIN).view(np.uint8)  # this is `np.where` without its branches
        kept -= 1
        kept |= sources.take(donors, axis=0)
        sources &= kept
    return sources, has_any

"""What a document is reduced to, so that its copies can be found by sorting: a hash, and the bands of a MinHash.

The MinHash takes one hash per token. Each run of five tokens, a shingle, falls into one of 128 bins by its hash, and a
bin keeps its least. Two documents agree in a bin with a probability of their Jaccard similarity. A band is the hash of
several bins, and documents that share a band are worth comparing.
"""

from dataclasses import dataclass

import numpy as np
import xxhash

from tokenloom.arrays import Array, Int64s, ranges, scramble
from tokenloom.documents import Documents

SHINGLE = 5
NO_BAND = 0  # of a document that is too short to have a shingle

_BIN_BITS = 7
_BINS = 1 << _BIN_BITS
_EMPTY = np.uint64(2**64 - 1)
_MULTIPLIER = 0x9E3779B97F4A7C15
_CACHED_TOKENS = 1 << 15  # the arrays for so many stay in the processor's cache
_CHANCE_AT_THRESHOLD = 0.9  # that a pair which only just counts shares a band
# For each round of filling, the bin that each empty bin copies.
_DONORS = np.argsort(scramble(np.arange(1, 24 * _BINS + 1, dtype=np.uint64)).reshape(-1, _BINS), axis=1)


def shingles_of(tokens: Array) -> Array:
    """A 64-bit hash of each run of five tokens."""
    wide = tokens.astype(np.uint64)
    twos = wide[:-1] * np.uint64(_MULTIPLIER)
    twos += wide[1:]
    hashes = twos[:-3] * np.uint64(_MULTIPLIER**2 % 2**64)
    hashes += twos[2:-1]
    hashes *= np.uint64(_MULTIPLIER)
    hashes += wide[4:]
    # So far it is linear in the ids, and similar shingles would fall into bins by a pattern.
    hashes ^= hashes >> np.uint64(29)
    hashes *= np.uint64(0xBF58476D1CE4E5B9)
    return hashes


def bins_per_band(threshold: float) -> int:
    """As many as still let pairs at the threshold meet: with more, fewer pairs are compared in vain."""
    enough = (bins for bins in range(16, 1, -1) if 1 - (1 - threshold**bins) ** (_BINS // bins) >= _CHANCE_AT_THRESHOLD)
    return next(enough, 1)


@dataclass(frozen=True)
class Signer:
    """Gives a row for each document: its number in the batch, the two halves of its hash, and its bands."""

    id_type: str  # shards may store the same ids in different widths, so all are hashed in this one
    threshold: float | None  # None for no bands

    def __call__(self, documents: Documents) -> Array:
        bands = np.zeros((len(documents), 0)) if self.threshold is None else _bands(documents, self.threshold)
        columns = [("document", "<i8"), ("hash", "<u8", (2,)), ("bands", "<u8", bands.shape[1:])]
        rows = np.empty(len(documents), columns)
        rows["document"], rows["hash"], rows["bands"] = np.arange(len(documents)), self._hashes(documents), bands
        return rows

    def _hashes(self, documents: Documents) -> Array:
        tokens = np.ascontiguousarray(documents.tokens, self.id_type)
        data, bounds = tokens.view(np.uint8).data, (documents.offsets * tokens.itemsize).tolist()
        digests = map(xxhash.xxh3_128_digest, map(data.__getitem__, map(slice, bounds, bounds[1:])))
        return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


def _bands(documents: Documents, threshold: float) -> Array:
    width = bins_per_band(threshold)
    count, has_shingles = _BINS // width, documents.lengths >= SHINGLE
    bins = _filled(_least_per_bin(documents)[has_shingles])
    weights = scramble(np.arange(1, count * width + 1, dtype=np.uint64)) | np.uint64(1)
    bands = np.full((len(documents), count), NO_BAND, np.uint64)
    bands[has_shingles] = (bins[:, : count * width] * weights).reshape(-1, count, width).sum(axis=2)
    return bands


def _least_per_bin(documents: Documents) -> Array:
    least, offsets = np.full(len(documents) * _BINS, _EMPTY), documents.offsets
    # The last four tokens of a document begin no shingle of its own.
    tails = np.minimum(documents.lengths, SHINGLE - 1)
    crossing: Int64s = ranges(offsets[1:] - tails, tails)
    for first in range(0, len(documents.tokens) - SHINGLE + 1, _CACHED_TOKENS):
        hashes = shingles_of(documents.tokens[first : first + _CACHED_TOKENS + SHINGLE - 1])
        end = first + len(hashes)
        hashes[crossing[crossing.searchsorted(first) : crossing.searchsorted(end)] - first] = _EMPTY
        low, high = int(offsets.searchsorted(first, "right")) - 1, int(offsets.searchsorted(end))
        places = np.repeat(np.arange(low, high) * _BINS, np.diff(offsets[low : high + 1].clip(first, end)))
        places += (hashes >> np.uint64(64 - _BIN_BITS)).view(np.int64)
        np.minimum.at(least, places, hashes)
    return least.reshape(-1, _BINS)


def _filled(bins: Array) -> Array:
    """Short documents leave bins empty, in which they would all agree. Each copies another, chosen alike for all."""
    unfilled = np.flatnonzero((bins == _EMPTY).any(axis=1))
    by_bin = np.ascontiguousarray(bins[unfilled].T)
    for donors in _DONORS:
        is_empty = by_bin == _EMPTY
        if not is_empty.any():
            break
        by_bin = np.where(is_empty, by_bin[donors], by_bin)
    bins[unfilled] = by_bin.T
    return bins

"""Decide, from the most preferred document to the least, which are near copies of one that stays.

A bucket is the documents that share a band. It remembers only documents that stay, and only a few, so a document is
compared with a bounded number of others, and never with one that is itself a copy. No chain of small changes can then
lead from a document to one that is unlike it.
"""

import functools
import itertools
import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
import numpy.typing as npt

from tokenloom.arrays import Array, Int64s, firsts_in, offsets_of
from tokenloom.corpus.stream import Stream
from tokenloom.deduplication.same_document import are_of_one_record
from tokenloom.deduplication.signatures import Compared
from tokenloom.deduplication.similarity import Part, parts_of, similarity
from tokenloom.scanning.stored_tokens import batches_of
from tokenloom.storage.files import naming_failures

# A document in a bucket, and how many bands have just the documents of that bucket.
CANDIDATE = np.dtype([("document", "<i8"), ("rank", "<i8"), ("bucket", "<u8"), ("bands", "<u2")])
NEAR_COPY = np.dtype([("document", "<i8"), ("duplicate_of", "<i8"), ("similarity", "<f8")])

_REMEMBERED = 8  # per bucket: the first seven that stay, and the latest
_TRIED = 8  # per document, of all that its buckets remember
_ZEROS_AT_ONCE = 1 << 20
_CACHED, _CACHED_BYTES = 256, 1 << 16  # so many documents that are each no larger, as a few are compared with most
_PART_HEAD = struct.Struct("4q")  # the role, and the length of each array

_Buckets = list[tuple[list[int], int]]  # of one document: what each remembers, and its bands


def mapped(path: str, blocks: Iterable[Array], dtype: npt.DTypeLike) -> Array:
    """These blocks as one array in a file, of which the system keeps in memory only what it has room for."""
    with naming_failures(path):
        with open(path, "wb") as file:
            size = sum(file.write(block.view(np.uint8).data) for block in blocks)
        return np.asarray(np.memmap(path, dtype, "r+")) if size else np.zeros(0, dtype)


def mapped_zeros(path: str, shape: tuple[int, ...], dtype: type[np.generic] = np.int64) -> Array:
    """They are written out in full: with holes, a full disk would kill the process on a write."""
    count = math.prod(shape)
    blocks = (np.zeros(min(_ZEROS_AT_ONCE, count - first), dtype) for first in range(0, count, _ZEROS_AT_ONCE))
    return mapped(path, blocks, dtype).reshape(shape)


class NearCopies:
    """Compares candidates. Each is read once, and the parts of those that stay are kept in files, to spare memory."""

    def __init__(
        self, stream: Stream, compared: Compared, threshold: float, count: int, buckets: Array, file: BinaryIO
    ) -> None:
        """`count` documents will come, in these ascending `buckets`. `file` is scratch, in a folder of its own."""
        self._stream, self._compared, self._threshold = stream, compared, threshold
        self._buckets, self._file, self._file_size = buckets, file, 0
        # A row for each that stays, in order of rank: its document, and the offset and size of its parts.
        self._staying, self._num_staying = mapped_zeros(f"{file.name}-staying", (count, 3)), 0
        # Places among those are stored plus one, so that zeros are free.
        self._remembered = mapped_zeros(f"{file.name}-remembered", (len(buckets), _REMEMBERED))

    def among(self, candidates: Array) -> Iterator[Array]:
        """The near copies among `candidates`: all rows of some documents, in order of rank from call to call."""
        bounds = np.append(np.flatnonzero(firsts_in(candidates["document"])), len(candidates))
        for batch in batches_of(self._stream.lengths_of(candidates["document"][bounds[:-1]])):
            rows = candidates[bounds[batch.start] : bounds[batch.stop]]
            used, places = np.unique(self._buckets.searchsorted(rows["bucket"]), return_inverse=True)
            staying = _as_lists(self._remembered[used] - 1)
            buckets = list(zip(map(staying.__getitem__, places.tolist()), rows["bands"].tolist(), strict=True))
            ends = (bounds[batch.start : batch.stop + 1] - bounds[batch.start]).tolist()
            own_buckets = (buckets[first:end] for first, end in itertools.pairwise(ends))
            copies = list(self._decide(rows["document"][ends[:-1]], own_buckets))
            self._remembered[used] = _as_rows(staying) + 1
            yield np.array(copies, NEAR_COPY)

    def _decide(self, documents: Int64s, own_buckets: Iterator[_Buckets]) -> Iterator[tuple[int, int, float]]:
        """Gives the copies. A document that stays is added to what its buckets remember."""
        words = self._compared.words(self._compared.tokens(self._stream.whole(documents)))
        cached = functools.lru_cache(_CACHED)(self._stored_parts)
        all_parts = parts_of(self._compared, words)
        for document, parts, buckets in zip(documents.tolist(), all_parts, own_buckets, strict=True):
            for other in _likeliest(buckets):
                stored = cached if self._staying[other, 2] <= _CACHED_BYTES else self._stored_parts
                found = similarity(parts, stored(other), self._threshold)
                if found >= self._threshold and not self._goes_on_from(document, self._staying[other, 0]):
                    yield document, self._staying[other, 0], found
                    break
            else:
                place = self._store(document, parts)
                for bucket, _ in buckets:
                    bucket[_REMEMBERED - 1 :] = [place]

    def _store(self, document: int, parts: list[Part]) -> int:
        """Returns its place among those that stay."""
        offset = self._file.seek(self._file_size)
        for role, words, shingles, in_order in parts:
            arrays = words, shingles, in_order
            self._file_size += self._file.write(_PART_HEAD.pack(role, *map(len, arrays)))
            self._file_size += sum(self._file.write(each.data) for each in arrays)
        self._staying[self._num_staying] = document, offset, self._file_size - offset
        self._num_staying += 1
        return self._num_staying - 1

    def _stored_parts(self, place: int) -> list[Part]:
        _, offset, size = self._staying[place].tolist()
        self._file.seek(offset)
        parts = []
        while size:
            role, words, shingles, in_order = _PART_HEAD.unpack(self._file.read(_PART_HEAD.size))
            wide_size, narrow_size = 8 * (shingles + in_order), 4 * words
            narrow, wide = (
                np.frombuffer(self._file.read(narrow_size), "u4"),
                np.frombuffer(self._file.read(wide_size), "u8"),
            )
            parts.append(Part(role, narrow, wide[:shingles], wide[shingles:]))
            size -= _PART_HEAD.size + narrow_size + wide_size
        return parts

    def _goes_on_from(self, document: int, other: int) -> bool:
        """Whether both are turns of one conversation, so that the prompt of one holds that of the other."""
        if self._compared.on == "trained" or not self._compared.is_masked:
            return False
        return bool(are_of_one_record(self._stream, np.array([document]), np.array([other]))[0])


def _as_lists(rows: Array) -> list[list[int]]:
    """Each row as a list, without the -1 that pads it."""
    values, bounds = rows[rows >= 0].tolist(), offsets_of((rows >= 0).sum(axis=1)).tolist()
    return [values[first:end] for first, end in itertools.pairwise(bounds)]


def _as_rows(lists: list[list[int]]) -> Array:
    rows = np.full((len(lists), _REMEMBERED), -1)
    rows[np.arange(_REMEMBERED) < np.c_[list(map(len, lists))]] = list(itertools.chain.from_iterable(lists))
    return rows


def _likeliest(buckets: _Buckets) -> list[int]:
    """The documents most worth comparing with. Pages of one template fill their buckets, so a full one says little."""
    weights: dict[int, int] = defaultdict(int)
    for bucket, bands in buckets:
        weight = 64 * bands if len(bucket) < _REMEMBERED else bands
        for other in bucket:
            weights[other] += weight
    return sorted(sorted(weights), key=weights.__getitem__, reverse=True)[:_TRIED]

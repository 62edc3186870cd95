"""Decide, from the most preferred document to the least, which are near copies of one that stays.

A bucket is the documents that share a band. It remembers only documents that stay, and only a few, so a document is
compared with a bounded number of others, and never with one that is itself a copy. No chain of small changes can then
lead from a document to one that is unlike it.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, groups
from tokenloom.corpus.stream import Stream
from tokenloom.deduplication.similarity import Similarities
from tokenloom.deduplication.turns import Compared, has_prompts
from tokenloom.scanning.sorted_rows import distinct, firsts_in
from tokenloom.scanning.stored_tokens import BATCH_TOKENS
from tokenloom.shards.description import UNKNOWN_ROW
from tokenloom.shards.origins import origins_of
from tokenloom.storage.files import naming_failures

NEAR_COPY = np.dtype([("document", "<i8"), ("duplicate_of", "<i8"), ("similarity", "<f8")])

_REMEMBERED = 8  # per bucket: the first seven that stay, and the latest
_TRIED = 8  # per document, of all that its buckets remember
_ZEROS_AT_ONCE = 1 << 20


def mapped_zeros(path: str, shape: tuple[int, ...], dtype: type[np.generic] = np.int64) -> Array:
    """They are written out first: in a file with holes, a full disk would kill the process when a page is touched."""
    count = math.prod(shape)
    with naming_failures(path):
        with open(path, "wb") as file:
            for first in range(0, count, _ZEROS_AT_ONCE):
                file.write(bytes(np.dtype(dtype).itemsize * min(_ZEROS_AT_ONCE, count - first)))
        return np.memmap(path, dtype, "r+", shape=shape)


class NearCopies:
    def __init__(self, stream: Stream, compared: Compared, threshold: float, num_buckets: int, path: str) -> None:
        """What the buckets remember is kept in a new file at `path`, as there may be more than memory holds."""
        self._stream, self._compared, self._threshold = stream, compared, threshold
        self._has_prompts = any(map(has_prompts, stream.shards))
        # Documents are stored plus one, so that zeros are free places.
        self._remembered = mapped_zeros(path, (max(num_buckets, 1), _REMEMBERED))

    def among(self, members: Iterable[tuple[Int64s, Int64s]]) -> Iterator[Array]:
        """`members` are blocks of documents and their buckets, a pair to a row, and the preferred documents first."""
        documents = buckets = np.zeros(0, np.int64)
        for more_documents, more_buckets in members:
            documents, buckets = np.append(documents, more_documents), np.append(buckets, more_buckets)
            whole = (documents == documents[-1]).argmax()  # the last document's rows may go on in the next block
            yield from self._decide(documents[:whole], buckets[:whole])
            documents, buckets = documents[whole:], buckets[whole:]
        yield from self._decide(documents, buckets)

    def _decide(self, documents: Int64s, buckets: Int64s) -> Iterator[Array]:
        """Take as many documents at once as can be read together with all that they may be compared with."""
        if not len(documents):
            return
        firsts, used = np.flatnonzero(firsts_in(documents)), distinct(buckets)
        remembered = np.array(self._remembered[used]) - 1
        needed = distinct(np.append(documents[firsts], remembered[remembered >= 0]))
        if len(firsts) > 1 and self._stream.lengths_of(needed).sum() > 2 * BATCH_TOKENS:
            middle = firsts[len(firsts) // 2]
            yield from self._decide(documents[:middle], buckets[:middle])
            yield from self._decide(documents[middle:], buckets[middle:])
            return
        staying = [[each for each in row if each >= 0] for row in remembered.tolist()]
        if len(firsts) == 1:  # all that its buckets remember may be too much to read
            needed = distinct(np.array([documents[0], *_likeliest(staying)]))
        places, bounds = used.searchsorted(buckets).tolist(), [*firsts.tolist(), len(documents)]
        own_buckets = ([staying[place] for place in places[low:high]] for low, high in itertools.pairwise(bounds))
        copies = self._compare(zip(documents[firsts].tolist(), own_buckets, strict=True), needed)
        self._remembered[used] = np.array([row + [-1] * (_REMEMBERED - len(row)) for row in staying]) + 1
        yield np.array(copies, NEAR_COPY)

    def _compare(
        self, documents: Iterable[tuple[int, list[list[int]]]], needed: Int64s
    ) -> list[tuple[int, int, float]]:
        """Each document comes with what its buckets remember. One that stays is added to those."""
        places = {document: place for place, document in enumerate(needed.tolist())}
        similarities = Similarities(self._compared, self._compared.read_words(self._stream, needed))
        copies = []
        for document, buckets in documents:
            for other in _likeliest(buckets):
                found = similarities.between(places[document], places[other], self._threshold)
                if found >= self._threshold and not self._goes_on_from(document, other):
                    copies.append((document, other, found))
                    break
            else:
                for bucket in buckets:
                    bucket[_REMEMBERED - 1 :] = [document]
        return copies

    def _goes_on_from(self, document: int, other: int) -> bool:
        """Whether both are turns of one conversation, so that the prompt of one holds that of the other."""
        if self._compared.on == "trained" or not self._has_prompts:
            return False
        return bool(are_of_one_record(self._stream, np.array([document]), np.array([other]))[0])


def are_of_one_record(stream: Stream, documents: Int64s, others: Int64s) -> Bools:
    """Such documents are always in one shard."""
    (places, numbers), (other_places, other_numbers) = stream.locate(documents), stream.locate(others)
    are_one: Bools = places == other_places
    together = np.flatnonzero(are_one)
    for place, at in groups(places[together]):
        pairs, origins = together[at], origins_of(stream.shards[place])
        if origins is None:
            are_one[pairs] = False
            continue
        _, inputs, rows = origins.take(numbers[pairs])
        _, other_inputs, other_rows = origins.take(other_numbers[pairs])
        are_one[pairs] = (inputs == other_inputs) & (rows == other_rows) & (rows != UNKNOWN_ROW)
    return are_one


def _likeliest(buckets: list[list[int]]) -> list[int]:
    """Pages of one template fill their buckets, so to share a full one says little."""
    weights = defaultdict[int, float](float)
    for bucket in buckets:
        weight = 1 if len(bucket) < _REMEMBERED else 1 / 64
        for other in bucket:
            weights[other] += weight
    return sorted(sorted(weights), key=weights.__getitem__, reverse=True)[:_TRIED]

"""Decide, in the order of the documents, which are near copies of one that stays.

A bucket is the documents that share a band. It remembers only documents that stay, and only a few, so a document is
compared with a bounded number of others, and never with one that is itself a copy. No chain of small changes can then
lead from a document to one that is unlike it.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from tokenloom.arrays import Array, Int64s
from tokenloom.curation.minhash import SHINGLE, shingles_of
from tokenloom.curation.sorted_rows import distinct, firsts_in
from tokenloom.curation.stored_tokens import BATCH_TOKENS, tokens_of
from tokenloom.sampling.stream import Stream

NEAR_COPY = np.dtype([("document", "<i8"), ("duplicate_of", "<i8"), ("similarity", "<f8")])

_REMEMBERED = 8  # per bucket: the first seven that stay, and the latest


def similarity(one: Array, other: Array) -> float:
    """Jaccard's, of two arrays of distinct values."""
    both = np.concatenate([one, other])
    both.sort()
    shared = int(np.count_nonzero(both[1:] == both[:-1]))
    return shared / (len(both) - shared)


class NearCopies:
    def __init__(self, stream: Stream, threshold: float, num_buckets: int, path: str) -> None:
        """What the buckets remember is kept in a new file at `path`, as there may be more than memory holds."""
        self._stream, self._threshold = stream, threshold
        # Documents are stored plus one, so that the zeros of a new file are free places.
        self._remembered = np.memmap(path, np.int64, "w+", shape=(max(num_buckets, 1), _REMEMBERED))

    def among(self, members: Iterable[tuple[Int64s, Int64s]]) -> Iterator[tuple[int, Array]]:
        """`members` are blocks of documents and their buckets, a pair to a row, in the order of the documents.

        Yields how far the work has come, and the near copies up to there.
        """
        documents = buckets = np.zeros(0, np.int64)
        for more_documents, more_buckets in members:
            documents, buckets = np.append(documents, more_documents), np.append(buckets, more_buckets)
            whole = documents.searchsorted(documents[-1])  # the last document's rows may go on in the next block
            yield from self._decide(documents[:whole], buckets[:whole])
            documents, buckets = documents[whole:], buckets[whole:]
        yield from self._decide(documents, buckets)

    def _decide(self, documents: Int64s, buckets: Int64s) -> Iterator[tuple[int, Array]]:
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
        places, bounds = used.searchsorted(buckets).tolist(), [*firsts.tolist(), len(documents)]
        own_buckets = ([staying[place] for place in places[low:high]] for low, high in itertools.pairwise(bounds))
        copies = self._compare(zip(documents[firsts].tolist(), own_buckets, strict=True), needed)
        self._remembered[used] = np.array([row + [-1] * (_REMEMBERED - len(row)) for row in staying]) + 1
        yield int(documents[-1]), np.array(copies, NEAR_COPY)

    def _compare(
        self, documents: Iterable[tuple[int, list[list[int]]]], needed: Int64s
    ) -> list[tuple[int, int, float]]:
        """Each document comes with what its buckets remember. One that stays is added to those."""
        read = tokens_of(self._stream, needed)
        hashes, offsets = shingles_of(read.tokens), read.offsets.tolist()
        places = {document: place for place, document in enumerate(needed.tolist())}

        @functools.cache
        def shingles(document: int) -> Array:
            return distinct(hashes[offsets[places[document]] : offsets[places[document] + 1] - SHINGLE + 1])

        copies = []
        for document, buckets in documents:
            shared_bands = Counter(itertools.chain(*buckets))
            for other in sorted(shared_bands, key=lambda other: (-shared_bands[other], other)):
                if (found := similarity(shingles(document), shingles(other))) >= self._threshold:
                    copies.append((document, other, found))
                    break
            else:
                for bucket in buckets:
                    bucket[_REMEMBERED - 1 :] = [document]
        return copies

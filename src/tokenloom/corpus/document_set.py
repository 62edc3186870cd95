"""Which documents two datasets have in common, whichever selections, blends or copies each reaches them through."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Array, Bools, Int64s, numbers_in_blocks, offsets_of
from tokenloom.corpus.stream import Stream
from tokenloom.shards.base import Shard

_BLOCK_DOCUMENTS = 1 << 16


class DocumentSet:
    """Documents of some shards, as a bit for each, whichever dataset each was reached through. Empty at first."""

    def __init__(self, shards: list[Shard]) -> None:
        self._shards = shards
        self._first_bytes = offsets_of([-(-shard.num_documents // 8) for shard in shards])
        self._bits = np.zeros(self._first_bytes[-1], np.uint8)

    def add(self, places: Int64s, numbers: Int64s) -> None:
        """`places` says which of the shards each document is in, and `numbers` where."""
        np.bitwise_or.at(self._bits, self._first_bytes[places] + numbers // 8, (1 << numbers % 8).astype(np.uint8))

    def holds(self, places: Int64s, numbers: Int64s) -> Bools:
        held: Bools = (self._bits[self._first_bytes[places] + numbers // 8] >> numbers % 8) & 1 == 1
        return held

    def within(self, shards: list[Shard]) -> "DocumentSet":
        """The same documents, as far as these other shards have them."""
        found = DocumentSet(shards)
        for place, twins in enumerate(stand_ins(shards, self._shards)):
            bits = found._bits_of(place)
            for twin in twins:
                bits |= self._bits_of(twin)
        return found

    def _bits_of(self, place: int) -> Array:
        return self._bits[self._first_bytes[place] : self._first_bytes[place + 1]]


def overlap_test(stream: Stream, other: Stream) -> Callable[[Int64s], Bools]:
    """A test of whether documents of `stream` are also in `other`, however either has edited them.

    A joined document is, if any of its parts is.
    """
    shared = shared_documents(stream, other)

    def any_part(documents: Int64s) -> Bools:
        parts = stream.parts_of(documents)
        return np.bincount(parts.owner[shared.holds(parts.place, parts.number)], minlength=len(documents)) > 0

    return any_part if stream.has_parts else lambda documents: shared.holds(*stream.locate(documents))


def shared_documents(stream: Stream, other: Stream) -> DocumentSet:
    """The documents in the shards of `stream` that `other` holds too."""
    theirs = DocumentSet(other.shards)
    for block in numbers_in_blocks(other.num_documents, _BLOCK_DOCUMENTS):
        theirs.add(*(other.parts_of(block)[-2:] if other.has_parts else other.locate(block)))
    is_remote = stream.is_remote or other.is_remote
    storage.overlapped(lambda shard: shard.content_key, [*stream.shards, *other.shards], is_remote)  # each remembers it
    return theirs.within(stream.shards)


def stand_ins(shards: list[Shard], known: list[Shard]) -> Iterator[list[int]]:
    """For each shard, the places in `known` of those that stand for it.

    Shards with the same data stand for each other, so a set still applies to a corpus that was copied. But of
    identical shards it may hold the second and not the first, as a set of duplicates does. So where several are known,
    only the very file counts, or else those whose paths end most alike.
    """
    twins = defaultdict(list)
    for place, shard in enumerate(known):
        twins[shard.content_key].append(place)
    for shard in shards:
        likeness = {twin: _likeness(known[twin], shard) for twin in twins.get(shard.content_key, [])}
        most = max(likeness.values(), default=0)
        yield [twin for twin in likeness if likeness[twin] == most]


def _likeness(one: Shard, other: Shard) -> float:
    """How many names their paths share at the end; infinite for one file."""
    paths = one.tokens.file.path, other.tokens.file.path
    if storage.file_id(paths[0]) == storage.file_id(paths[1]):
        return math.inf
    from_the_end = zip(*(reversed(path.split("/")) for path in paths), strict=False)
    return len(list(itertools.takewhile(lambda names: names[0] == names[1], from_the_end)))

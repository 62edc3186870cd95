"""Whether a document is one of a set, whichever dataset each was reached through."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Array, Bools, Int64s, offsets_of
from tokenloom.shards.base import Shard


class DocumentSet:
    """Documents of some shards, as a bit for each. An empty set at first."""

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


def stand_ins(shards: list[Shard], known: list[Shard]) -> Iterator[list[int]]:
    """For each shard, the places in `known` of those that stand for it.

    Shards with the same data stand for each other, so a set still applies to a corpus that was copied. But of
    identical shards it may hold the second and not the first, as a set of duplicates does. So where several are known,
    only the very file counts, or else those whose paths end most alike.
    """
    twins = defaultdict(list)
    for place, shard in enumerate(known):
        twins[shard.identity].append(place)
    for shard in shards:
        likeness = {twin: _likeness(known[twin], shard) for twin in twins.get(shard.identity, [])}
        most = max(likeness.values(), default=0)
        yield [twin for twin in likeness if likeness[twin] == most]


def _likeness(one: Shard, other: Shard) -> float:
    """How many names their paths share at the end; infinite for one file."""
    paths = one.tokens.file.path, other.tokens.file.path
    if storage.file_id(paths[0]) == storage.file_id(paths[1]):
        return math.inf
    from_the_end = zip(*(reversed(path.split("/")) for path in paths), strict=False)
    return len(list(itertools.takewhile(lambda names: names[0] == names[1], from_the_end)))

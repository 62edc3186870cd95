"""Whether a document is one of a set, whichever dataset each was reached through."""

from collections import defaultdict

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
        """The same documents, as far as these other shards have them.

        Shards with the same data stand for each other, so a set still applies to a corpus that was copied. But where
        the set knows the very file, only what it says of that file counts. Of two identical shards it can then hold
        the second and not the first, as a set of duplicates does.
        """
        twins = defaultdict(list)
        for place, shard in enumerate(self._shards):
            twins[shard.identity].append(place)
        found = DocumentSet(shards)
        for place, shard in enumerate(shards):
            same_data = twins.get(shard.identity, [])
            same_file = [twin for twin in same_data if _file_of(self._shards[twin]) == _file_of(shard)]
            bits = found._bits_of(place)
            for twin in same_file or same_data:
                bits |= self._bits_of(twin)
        return found

    def _bits_of(self, place: int) -> Array:
        return self._bits[self._first_bytes[place] : self._first_bytes[place + 1]]


def _file_of(shard: Shard) -> object:
    return storage.file_id(shard.tokens.file.path)

"""Some of the documents of other data, by their numbers alone: as a selection's list, or as a set to test against."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.arrays import Array, Bools, Int64s, digest, offsets_of
from tokenloom.corpus.edits import IN_SEAMS, Edits, interval_at
from tokenloom.errors import TokenloomError
from tokenloom.order.runs import Runs
from tokenloom.shards.base import Shard
from tokenloom.storage.random_access import StoredArray


class _Indexed(Protocol):
    """What a list needs of the stream that it points into."""

    @property
    def num_documents(self) -> int: ...

    @property
    def num_tokens(self) -> int: ...

    def offsets(self, documents: Int64s) -> Int64s: ...


Parent = TypeVar("Parent", bound=_Indexed)


class ListFingerprint:
    """Keys a selection's shuffle. It depends on the parent and the numbers, and not on the blocks that they come in."""

    def __init__(self, parent_fingerprint: str) -> None:
        self._parent, self._numbers = parent_fingerprint, xxhash.xxh3_64()

    def add(self, documents: Int64s) -> None:
        self._numbers.update(np.ascontiguousarray(documents, "<i8").data)

    @property
    def value(self) -> str:
        return digest(["selection", self._parent, self._numbers.hexdigest()])


class ArrayInMemory:
    """What `DocumentList` needs of a `StoredArray`, for a selection that is not stored."""

    def __init__(self, numbers: Int64s) -> None:
        self.view, self.count = numbers, len(numbers)

    def take(self, indices: Int64s) -> Array:
        return self.view[indices]

    def read(self, begin: int, end: int) -> Array:
        return self.view[begin:end].copy()


@dataclass(eq=False)
class DocumentList(Generic[Parent]):
    """Document k of the list is document `documents[k]` of the parent. A stored list is never read whole.

    It answers as a shard's index does, so a stream can be made of either. With `edits`, those say what its tokens are,
    and `documents[k]` is only what document k was made from: of several that were joined, the first.
    """

    parent: Parent
    documents: StoredArray | ArrayInMemory
    token_bounds: StoredArray | ArrayInMemory  # running token counts, from 0
    fingerprint: str
    edits: Edits | None = None
    first_token: int = 0  # among those of the `edits`

    @property
    def num_documents(self) -> int:
        return self.documents.count

    def in_parent(self, documents: Int64s) -> Int64s:
        """The parent's number for each document."""
        numbers = self.documents.take(documents)
        if len(numbers) and (numbers.min() < 0 or numbers.max() >= self.parent.num_documents):
            raise self.damaged("it lists a document that its parent does not have")
        return numbers

    def runs_in_parent(self, runs: Runs, documents: Int64s | None) -> tuple[Runs, Int64s]:
        """Runs of the list's tokens as runs of the parent's, with the parent's document that holds each.

        `documents` are those of the list that hold the runs, if that is known.
        """
        if documents is None:
            runs, documents = runs.cut(self.document_at, self.offsets)
        numbers = self.in_parent(documents)
        ours = self.offsets(np.stack([documents, documents + 1]))
        at_begin, at_end = self.parent.offsets(np.stack([numbers, numbers + 1])) - ours
        if (at_begin != at_end).any():
            raise self.damaged("its token counts are not those of its parent's documents")
        return runs._replace(start=runs.start + at_begin), numbers

    def edited_runs(self, runs: Runs) -> tuple[Runs, Int64s]:
        """Runs of an edited list's tokens as runs of the parent's or of the seams, with the kind of each."""
        assert self.edits is not None
        runs, kinds = self.edits.resolved(runs._replace(start=runs.start + self.first_token))
        limits = np.where(kinds & IN_SEAMS, self.edits.seams.num_tokens, self.parent.num_tokens)
        if ((runs.start < 0) | (runs.start + runs.length > limits)).any():
            raise self.edits.damaged("a run lies outside the tokens that it is taken from")
        return runs, kinds

    def offsets(self, documents: Int64s) -> Int64s:
        """The first token of each document; `num_documents` stands for the end."""
        return self.token_bounds.take(documents.ravel()).reshape(documents.shape)

    def offset_range(self, first: int, end: int) -> Int64s:
        """The bounds of documents `[first, end)`."""
        offsets = self.token_bounds.read(first, end + 1)
        if (offsets[1:] < offsets[:-1]).any():
            raise self.damaged("its token counts run backwards")
        return offsets

    def document_at(self, positions: Int64s) -> Int64s:
        """The document that holds each token."""
        return interval_at(self.token_bounds, positions)

    def damaged(self, what: str) -> TokenloomError:
        where = self.documents.file.path if isinstance(self.documents, StoredArray) else "A selection in memory"
        return TokenloomError(f"{where}: damaged ({what}). Copy the selection again, or make it again.")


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

"""A stream is documents from shards, back to back. A mix is streams with weights."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s, digest, offsets_of
from tokenloom.documents import Documents
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.shards.base import Shard
from tokenloom.storage import overlapped


class Segment(NamedTuple):
    """Consecutive documents of one shard."""

    shard: Shard
    first_document: int
    end_document: int
    first_token: int
    end_token: int
    label: str = ""  # the name of the innermost named dataset round it

    @classmethod
    def whole(cls, shard: Shard) -> "Segment":
        return cls(shard, 0, shard.num_documents, 0, shard.num_tokens)


class Stream(PicklesLightly):
    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments

    @lazy
    def token_bounds(self) -> Int64s:
        return offsets_of([each.end_token - each.first_token for each in self.segments])

    @lazy
    def document_bounds(self) -> Int64s:
        return offsets_of([each.end_document - each.first_document for each in self.segments])

    @lazy
    def is_remote(self) -> bool:
        return any(storage.is_url(each.shard.path) for each in self.segments)

    @property
    def num_tokens(self) -> int:
        return int(self.token_bounds[-1])

    @property
    def num_documents(self) -> int:
        return int(self.document_bounds[-1])

    @lazy
    def fingerprint(self) -> str:
        def identity(segment: Segment) -> list[object]:
            return [segment.shard.fingerprint, segment.first_document, segment.end_document]

        return digest(overlapped(identity, self.segments, self.is_remote))

    @lazy
    def shards(self) -> list[Shard]:
        """Each once, in order."""
        return list(dict.fromkeys(segment.shard for segment in self.segments))

    @lazy
    def identity(self) -> object:
        """Equal for streams of the same documents of the same data, in the same order."""
        overlapped(lambda shard: shard.identity, self.shards, self.is_remote)  # each remembers its own
        return tuple((each.shard.identity, each.first_document, each.end_document) for each in self.segments)

    def locate(self, documents: Int64s) -> tuple[Int64s, Int64s]:
        """For each document, its shard's place in `shards`, and its number in that shard."""
        segments = np.searchsorted(self.document_bounds, documents, "right") - 1
        shards, firsts = self._segment_starts
        return shards[segments], firsts[segments] + documents - self.document_bounds[segments]

    @lazy
    def _segment_starts(self) -> tuple[Int64s, Int64s]:
        places = {shard: place for place, shard in enumerate(self.shards)}
        shards = np.array([places[each.shard] for each in self.segments], np.int64)
        return shards, np.array([each.first_document for each in self.segments], np.int64)

    def read(self, first: int, end: int) -> Documents:
        """Documents `[first, end)`, with their masks and spans. There must be at least one."""
        segments = self.slice(first, end).segments
        return Documents.join([each.shard.read(each.first_document, each.end_document) for each in segments])

    def find(self, document: int) -> tuple[Shard, int]:
        """The shard that holds a document, and its number there."""
        number = int(np.searchsorted(self.document_bounds, document, "right")) - 1
        segment = self.segments[number]
        return segment.shard, segment.first_document + document - int(self.document_bounds[number])

    def slice(self, first: int, end: int) -> "Stream":
        segments = []
        for segment, before in zip(self.segments, self.document_bounds.tolist(), strict=False):
            shift = segment.first_document - before
            documents = max(first + shift, segment.first_document), min(end + shift, segment.end_document)
            if documents == segment[1:3]:
                segments.append(segment)
            elif documents[0] < documents[1]:
                tokens = segment.shard.offsets(np.array(documents)).tolist()
                segments.append(Segment(segment.shard, *documents, tokens[0], tokens[1], segment.label))
        return Stream(segments)

    def document_lengths(self) -> Int64s:
        """One pass over every index."""

        def lengths(segment: Segment) -> Int64s:
            return np.diff(segment.shard.offset_range(segment.first_document, segment.end_document))

        return np.concatenate([np.zeros(0, np.int64), *overlapped(lengths, self.segments, self.is_remote)])


@dataclass(frozen=True)
class Source:
    name: str
    stream: Stream
    seed: int | None = None  # a config may override the caller's seed,
    first_shuffled_epoch: float | None = None  # and the caller's `shuffle`: 0, 1, or infinity for never


@dataclass(frozen=True)
class Mix:
    sources: list[Source]
    stages: list[tuple[int, list[Fraction]]]  # each one's first token, ascending from 0, and shares that sum to 1

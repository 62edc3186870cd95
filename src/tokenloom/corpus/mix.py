"""A mix is streams with weights: all that sampling needs to know of a dataset."""

from dataclasses import dataclass, field
from fractions import Fraction

from tokenloom.corpus.stream import Stream


@dataclass(frozen=True)
class Source:
    name: str
    stream: Stream
    seed: int | None = None  # a config may override the caller's seed,
    first_shuffled_epoch: float | None = None  # the caller's `shuffle`: 0, 1, or infinity for never,
    overlong: str | None = None  # and the caller's `overlong`
    first_documents: tuple[int, ...] = (0,)  # where it starts in `Mix.documents`, for each time that it is listed


@dataclass(frozen=True)
class Mix:
    sources: list[Source]
    stages: list[tuple[int, list[Fraction]]]  # each one's first token, ascending from 0, and shares that sum to 1
    documents: Stream = field(default_factory=lambda: Stream([]))  # all, numbered as `Dataset.document` does
    exclusions: list[tuple[int, Stream]] = field(default_factory=list)  # documents shut out from a token on

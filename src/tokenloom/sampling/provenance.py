"""Where the tokens of a sample came from."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokenloom import storage
from tokenloom.corpus.address_space import AddressSpace
from tokenloom.corpus.mix import Source
from tokenloom.corpus.stream import Stream
from tokenloom.sampling.rows import Rows
from tokenloom.shards.base import Shard
from tokenloom.shards.columns import has_columns, read_columns
from tokenloom.shards.description import Origin
from tokenloom.shards.origins import origins_of


@dataclass(frozen=True)
class Piece:
    """The part of a sample that comes from one document. Made by `Samples.locate`.

    Of documents that `select` has joined into one, each gives its own pieces.

    Attributes:
        dataset: the name of the innermost named dataset round the document.
        shard, document: the path of its shard, and its number within that shard.
        begin, end: the piece is tokens `[begin, end)` of the document `index`, as the dataset has it.
        position: where the piece starts in the sample.
        source, row: the input file, and the line or row in it from 1. None for other tools' shards.
        index: the document's number in the dataset that was sampled, from 0.
        columns: the fields that `prepare --keep` stored for the document.
    """

    dataset: str
    shard: str
    document: int
    begin: int
    end: int
    position: int
    source: str | None
    row: int | None
    # These two follow from the rest and from the dataset that was sampled, so comparisons leave them out.
    index: int = field(default=-1, compare=False)
    columns: dict[str, Any] = field(default_factory=dict, compare=False)


_SHARDS_WITH_COLUMNS_HELD = 8


def origin_of(shard: Shard, document: int) -> Origin | None:
    origins = origins_of(shard)
    return origins[document] if origins else None


def place_of(stream: Stream, document: int) -> str:
    """The file and row that a document came from; or its shard, where that is not recorded."""
    shard, number = stream.find(document)
    origin = origin_of(shard, number)
    if origin is None:
        return f"{storage.name(shard.path)}, document {number:,}"
    file = storage.without_credentials(origin.file)
    return file if origin.row is None else f"{file}, {origin.row_word} {origin.row}"


class Provenance:
    """Describes the pieces of rows."""

    def __init__(self, space: AddressSpace, sources: list[Source]) -> None:
        self._space, self._sources = space, sources
        self._columns = functools.lru_cache(maxsize=_SHARDS_WITH_COLUMNS_HELD)(read_columns)

    def pieces_of(self, rows: Rows) -> list[list[Piece]]:
        """The pieces of each row, in order."""
        stream = self._space.stream
        runs, documents, parts = stream.by_part(*rows.pieces)
        sources = np.searchsorted(self._space.first_documents, documents, "right") - 1
        in_source, begins = documents - self._space.first_documents[sources], runs.start - stream.offsets(documents)
        table = np.stack([runs.row, runs.column, begins, runs.length, sources, in_source, parts.place, parts.number], 1)
        pieces: list[list[Piece]] = [[] for _ in rows.sources]
        for numbers, label in zip(table.tolist(), stream.labels_of_parts(documents, parts.place), strict=True):
            row, column, begin, length, source_number, number_in_source, place, document = numbers
            source, shard = self._sources[source_number], stream.shards[place]
            file, _, line = origin_of(shard, document) or (None, None, None)
            piece = Piece(
                dataset=label or source.name,
                shard=shard.path,
                document=document,
                begin=begin,
                end=begin + length,
                position=column,
                source=file,
                row=line,
                index=source.first_documents[0] + number_in_source,
                columns=self._columns(shard).slice(document, 1).to_pylist()[0] if has_columns(shard) else {},
            )
            pieces[row].append(piece)
        return [sorted(row, key=lambda piece: piece.position) for row in pieces]

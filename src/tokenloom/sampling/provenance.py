"""Where the tokens of a sample came from."""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokenloom import storage
from tokenloom.sampling.address_space import AddressSpace
from tokenloom.sampling.rows import Rows
from tokenloom.sampling.stream import Source
from tokenloom.shards import folder
from tokenloom.shards.base import Shard
from tokenloom.shards.columns import has_columns, read_columns
from tokenloom.shards.description import ORIGINS, Origin, Origins


@dataclass(frozen=True)
class Piece:
    """The part of a sample that comes from one document."""

    dataset: str
    shard: str
    document: int  # its number in the shard
    begin: int  # the piece is tokens `[begin, end)` of that document,
    end: int
    position: int  # and starts here in the sample
    source: str | None  # the input file, for shards that tokenloom wrote,
    row: int | None  # and the line or row in it, from 1
    # These two follow from the rest and from the dataset that was sampled, so comparisons leave them out.
    index: int = field(default=-1, compare=False)  # the document's number in that dataset, for `dataset.document`
    columns: dict[str, Any] = field(default_factory=dict, compare=False)  # the fields that `prepare --keep` stored


_SHARDS_WITH_COLUMNS_HELD = 8
_ORIGINS: weakref.WeakKeyDictionary[Shard, Origins | None] = weakref.WeakKeyDictionary()  # it keeps no shard open


@functools.lru_cache(maxsize=8)
def _rows_before(path: str, version: str) -> dict[str, int]:
    rows: dict[str, int] = (folder.read_manifest(path) or {}).get("rows_before", {})
    return rows


def _read_origins(shard: Shard) -> Origins | None:
    path = shard.stem + ORIGINS
    if not shard.description or not storage.exists(path):
        return None
    manifest = storage.stat(f"{storage.parent(path)}/{folder.MANIFEST}")
    return Origins(path, _rows_before(storage.parent(path), manifest.version) if manifest else {})


def origin_of(shard: Shard, document: int) -> Origin | None:
    if shard not in _ORIGINS:
        _ORIGINS[shard] = _read_origins(shard)
    origins = _ORIGINS[shard]
    return origins[document] if origins else None


class Provenance:
    """Describes the pieces of rows."""

    def __init__(self, space: AddressSpace, sources: list[Source]) -> None:
        self._space, self._sources = space, sources
        self._columns = functools.lru_cache(maxsize=_SHARDS_WITH_COLUMNS_HELD)(read_columns)

    def pieces_of(self, rows: Rows) -> list[list[Piece]]:
        """The pieces of each row, in order."""
        stream, (runs, documents) = self._space.stream, rows.pieces
        sources = np.searchsorted(self._space.first_documents, documents, "right") - 1
        in_source, begins = documents - self._space.first_documents[sources], runs.start - stream.offsets(documents)
        table = np.stack([runs.row, runs.column, begins, runs.length, sources, in_source, *stream.locate(documents)], 1)
        pieces: list[list[Piece]] = [[] for _ in rows.sources]
        for numbers, label in zip(table.tolist(), stream.labels_of(documents), strict=True):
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

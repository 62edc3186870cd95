"""Where the tokens of a sample came from."""

import functools
from dataclasses import dataclass

import numpy as np

from tokenloom import storage
from tokenloom.sampling.rows import Rows
from tokenloom.shards import folder
from tokenloom.shards.base import Shard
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


@functools.lru_cache(maxsize=8)
def _rows_before(path: str, version: str) -> dict[str, int]:
    rows: dict[str, int] = (folder.read_manifest(path) or {}).get("rows_before", {})
    return rows


@functools.lru_cache(maxsize=1024)
def _origins(shard: Shard) -> Origins | None:
    path = shard.stem + ORIGINS
    if not shard.description or not storage.exists(path):
        return None
    manifest = storage.stat(f"{storage.parent(path)}/{folder.MANIFEST}")
    return Origins(path, _rows_before(storage.parent(path), manifest.version) if manifest else {})


def origin_of(shard: Shard, document: int) -> Origin | None:
    origins = _origins(shard)
    return origins[document] if origins else None


def pieces_of(rows: Rows, names: list[str]) -> list[list[Piece]]:
    """The pieces of each row, in order. `names` stands in where a row's dataset has no name of its own."""
    pieces: list[list[Piece]] = [[] for _ in names]
    runs, segments, documents = rows.pieces
    for row, column, start, length, number, document in np.stack([*runs, segments, documents], 1).tolist():
        shard, label = rows.space.stream.segments[number].shard, rows.space.stream.segments[number].label
        begin = start - int(shard.offsets(np.array([document]))[0])
        source, _, line = origin_of(shard, document) or (None, None, None)
        pieces[row].append(
            Piece(label or names[row], shard.path, document, begin, begin + length, column, source, line)
        )
    return [sorted(row, key=lambda piece: piece.position) for row in pieces]

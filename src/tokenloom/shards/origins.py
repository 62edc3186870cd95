"""The input file and row of each document of a shard that we wrote."""

import functools

import xxhash

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.shards import folder
from tokenloom.shards.base import Shard
from tokenloom.shards.description import ORIGINS, Origins


def origins_of(shard: Shard) -> Origins | None:
    """None for another tool's shard, and for one of ours that was copied without its origins."""
    if shard.description is None or ORIGINS not in shard.description.files:
        return None
    return _origins(shard.stem + ORIGINS, shard.description.files[ORIGINS]["xxh3"])


# By path and not by shard: a shard that is held here would keep its files open after its dataset is dropped.
@functools.lru_cache(maxsize=1024)
def _origins(path: str, checksum: str) -> Origins | None:
    if not storage.exists(path):
        return None
    data = storage.read_bytes(path)
    if xxhash.xxh3_64_hexdigest(data) != checksum:
        raise TokenloomError(
            f"{path}: damaged, or replaced after its shard was opened. Load the dataset again; if that does not help, "
            "restore the file from a copy."
        )
    manifest = storage.stat(f"{storage.parent(path)}/{folder.MANIFEST}")
    return Origins(path, _rows_before(storage.parent(path), manifest.version) if manifest else {}, data)


@functools.lru_cache(maxsize=8)
def _rows_before(path: str, version: str) -> dict[str, int]:
    rows: dict[str, int] = (folder.read_manifest(path) or {}).get("rows_before", {})
    return rows

"""The input file and row of each document of a shard that we wrote."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.jobs.ledger import MANIFEST
from tokenloom.shards import folder
from tokenloom.shards.base import Shard
from tokenloom.shards.description import ORIGINS, Origins

# What `datasets` reads has no file's name: it is a repository or a local folder, and then the split in brackets.
_READ_BY_DATASETS = re.compile(r"hf://(?:.*?/)??((?:(?<=hf://)[^/]+/)?[^/]+ \([^()]+\))")


def origins_of(shard: Shard) -> Origins | None:
    """None for another tool's shard, and for one of ours that was copied without its origins."""
    if shard.description is None or ORIGINS not in shard.description.files:
        return None
    return _origins(shard.stem + ORIGINS, shard.description.files[ORIGINS]["xxh3"])


def named_input(given: storage.Paths) -> str | None:
    """For a manifest: what the paths that the user named have in common. None for a hub name, or records in memory."""
    if not given or any(path.startswith("hf://") for path in given):
        return None
    return _shared_start(map(storage.absolute, given))


def source_names(shard: Shard, files: Sequence[str]) -> list[str]:
    """The shard's input files, each as seen from the folder that the user named, or that holds all that they named."""
    path = storage.parent(shard.stem)
    manifest = storage.stat(f"{path}/{MANIFEST}")
    root = (manifest and _root_of(path, manifest.version)) or _shared_start(files)
    return [_seen_from(root, file) for file in files]


def _seen_from(root: str, file: str) -> str:
    if dataset := _READ_BY_DATASETS.fullmatch(file):
        return dataset[1]
    return file.removeprefix(_shared_start([root, storage.parent(file)]) + "/")


@functools.lru_cache(maxsize=8)
def _root_of(path: str, version: str) -> str:
    """Where the manifest does not say what was named, the first and the last input stand for all."""
    manifest = folder.read_manifest(path) or {}
    if root := manifest.get("named_input"):
        return str(root)
    in_order = sorted(manifest.get("shards", ()), key=lambda name: name.rsplit("-", 2)[1:])
    ends = filter(storage.exists, (f"{path}/{name}{ORIGINS}" for name in in_order[:1] + in_order[-1:]))
    return _shared_start(name for end in ends for name in Origins(end, {}).take(np.zeros(0, np.int64))[0])


def _shared_start(paths: Iterable[str]) -> str:
    levels = zip(*(path.split("/") for path in paths), strict=False)
    return "/".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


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
    manifest = storage.stat(f"{storage.parent(path)}/{MANIFEST}")
    return Origins(path, _rows_before(storage.parent(path), manifest.version) if manifest else {}, data)


@functools.lru_cache(maxsize=8)
def _rows_before(path: str, version: str) -> dict[str, int]:
    rows: dict[str, int] = (folder.read_manifest(path) or {}).get("rows_before", {})
    return rows

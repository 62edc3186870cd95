"""A prepared folder's manifest knows what was written. Its configs and descriptions are held against that."""

import re
from typing import Any

import xxhash

from tokenloom import storage
from tokenloom.config.blend_file import ShardTree, config_bytes
from tokenloom.errors import TokenloomError, warn
from tokenloom.jobs.ledger import SELECTION, refuse_unfinished
from tokenloom.loading.selection_files import OWN_NAME, STEPS
from tokenloom.shards import folder
from tokenloom.shards.base import Shard
from tokenloom.shards.description import DESCRIPTION, OUR_NAME
from tokenloom.shards.writer import layout_of
from tokenloom.tree.names import FAST_LLM_CONFIG

_REMEDY = "Copy it again, or delete it and run the same `tokenloom prepare` again."


class Manifests:
    """Reads each folder's manifest once."""

    def __init__(self) -> None:
        self._read: dict[str, dict[str, Any] | None] = {}

    def of(self, path: str) -> dict[str, Any] | None:
        if path not in self._read:
            self._read[path] = folder.read_manifest(path)
        return self._read[path]

    def check_shard(self, shard: Shard) -> None:
        manifest = self.of(storage.parent(shard.stem)) if shard.description else None
        name = storage.name(shard.stem)
        if manifest is None or name not in manifest["shards"]:
            return
        if manifest["shards"][name] != shard.fingerprint:
            raise TokenloomError(f"{shard.path} is not the shard that was prepared here. See `tokenloom verify`.")
        if manifest["files"][name + DESCRIPTION]["xxh3"] != shard.description_checksum:
            raise TokenloomError(f"{shard.stem}{DESCRIPTION}: damaged (the manifest has another checksum). {_REMEDY}")

    def split_of(self, path: str) -> str | None:
        """The split, if this is the config that `prepare` wrote for one."""
        split, _, suffix = storage.name(path).rpartition(".")
        manifest = self.of(storage.parent(path)) if suffix == "yaml" else None
        return split if manifest and split in manifest["splits"] else None

    def shard_paths(self, path: str, split: str) -> list[str]:
        """The shards of a prepared folder's split, as its config names them."""
        manifest = self.of(path) or {}
        suffix = layout_of(manifest["settings"]["format"]).named_by
        return [f"{path}/{name}{suffix}" for name in _shards_of(manifest, split)]

    def is_edited(self, path: str, split: str) -> bool:
        """Whether a split's config differs from what was written. One that only stops short is an error."""
        manifest, content = self.of(storage.parent(path)) or {}, storage.read_bytes(path)
        if manifest["files"][storage.name(path)]["xxh3"] == xxhash.xxh3_64_hexdigest(content):
            return False
        shards = [ShardTree(1, 1, shard) for shard in self.shard_paths(storage.parent(path), split)]
        if _stops_short(content.rstrip(), config_bytes(ShardTree.blend(shards), path)):
            raise TokenloomError(f"{path}: cut off, as it ends inside its list of {len(shards):,} shards. {_REMEDY}")
        return True

    def warn_of_missing(self, path: str, split: str, shards: list[Shard]) -> None:
        listed = {storage.relative(shard.stem, storage.parent(path)) for shard in shards}
        prepared = _shards_of(self.of(storage.parent(path)) or {}, split)
        if missing := [name for name in prepared if name not in listed]:
            warn(
                f"{path} was edited, and leaves out {len(missing):,} of the {len(prepared):,} shards that were "
                f"prepared, such as {missing[0]}. If that is meant, save it under another name."
            )


def configs_of_other_folder(path: str) -> dict[str, str]:
    """By split, the configs that Fast-LLM wrote in a folder."""
    refuse_unfinished(path)
    names = storage.list_folder(path)
    if configs := {match["split"] or "train": match[0] for match in map(FAST_LLM_CONFIG.fullmatch, names) if match}:
        return configs
    if any(map(OWN_NAME.fullmatch, names)):
        raise TokenloomError(f"{path} is an unfinished selection: it has no {SELECTION}. Make it, or copy it, again.")
    if STEPS in names and all(name == STEPS or name.startswith(".") for name in names):
        raise TokenloomError(f"{path} is an unfinished rebuild. Run the same `tokenloom rebuild` again.")
    raise TokenloomError(
        f"{path} is not a prepared folder. For a tree of shards, run `tokenloom discover`; for text, "
        "`tokenloom prepare`."
    )


def _shards_of(manifest: dict[str, Any], split: str) -> list[str]:
    return [name for name in manifest["shards"] if (match := OUR_NAME.fullmatch(name)) and match["split"] == split]


def _stops_short(content: bytes, written: bytes) -> bool:
    """Whether it is a start of the written config that ends among the shards or their weights.

    The numbers in `written` need not be right. What comes after the weights changes no data, so it may be missing.
    """
    shards = re.split(rb"\n  weights:|\nmetadata:", written)[0]
    if not content.startswith(shards):
        return shards.startswith(content)
    return re.fullmatch(rb"\n  w[a-z]*(: \[[\d, ]*|:)?", content.removeprefix(shards)) is not None

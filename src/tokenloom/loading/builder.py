"""Build the dataset that a path stands for.

Importing the parser and the models of configs takes longer than all else that a short command does. So the files that
we wrote ourselves, and that still have their checksums, are read without them.
"""

import dataclasses
import os
from typing import TYPE_CHECKING, Any

from tokenloom import storage
from tokenloom.config.blend_file import ShardTree, config_bytes
from tokenloom.errors import TokenloomError, suggest
from tokenloom.jobs.ledger import SELECTION, refuse_unfinished
from tokenloom.lazy import lazy
from tokenloom.loading.opened import Opened
from tokenloom.loading.place import Place, placing_errors
from tokenloom.loading.prepared_folder import configs_of_other_folder
from tokenloom.loading.recognize import refuse_raw_text
from tokenloom.loading.selection_files import SelectionRecord, open_selection, split_records
from tokenloom.shards.base import OpenOptions
from tokenloom.shards.lookup import shard_at
from tokenloom.tree.names import FAST_LLM_CONFIG, Name, is_all_splits, is_training, pick_split, refuse_split
from tokenloom.tree.node import Location, Node

if TYPE_CHECKING:
    from tokenloom.loading.entries import Entries


class Builder:
    """Has a method for each kind of path. It reads each file once."""

    def __init__(self, options: OpenOptions) -> None:
        self.opened = Opened(options)
        self._manifests = self.opened.manifests
        self._files: dict[object, tuple[Node, int]] = {}  # with the number of entries in each

    @lazy
    def entries(self) -> "Entries":
        from tokenloom.loading.entries import Entries

        return Entries(self.opened, self.from_path)

    def from_path(self, path: str, place: Place) -> Node:
        entry = storage.stat(path)
        if entry and entry.is_folder:
            return self._from_folder(path, place)
        if entry is None or shard_at(path):
            if entry is None and path.lower().endswith((".yaml", ".yml", ".json", ".txt")):
                hint = suggest(storage.name(path), storage.list_folder(storage.parent(path)))
                refuse_unfinished(storage.parent(path))
                raise TokenloomError(f"{path}: no such file. Check the path.{hint}")
            refuse_split(path, place.split)
            return self.opened.node(storage.name(path), path, self.opened.options)
        key, inside = (path, place.split, place.ignores_exclusions), place.inside(path)
        if key in self._files:  # built once, so that includes which multiply are refused by count and not by time
            self.opened.count(place, self._files[key][1])
        else:
            before = self.opened.nodes
            read = self._from_selection if storage.name(path) == SELECTION else self._from_file
            self._files[key] = read(path, inside), self.opened.nodes - before
        return self._files[key][0]

    def _from_folder(self, path: str, place: Place) -> Node:
        if manifest := self._manifests.of(path):
            configs = {split: f"{split}.yaml" for split in manifest["splits"]}
        elif storage.exists(f"{path}/{SELECTION}"):
            configs = {} if is_training(place.split) else split_records(path, str(place.split))
            if not configs:
                return self.from_path(f"{path}/{SELECTION}", place)
        else:
            configs = configs_of_other_folder(path)
        if is_all_splits(place.split) and not any(map(is_all_splits, configs)):
            return self._all_splits(path, list(configs), place)
        try:
            split = pick_split(list(configs), place.split)
        except TokenloomError as error:
            raise TokenloomError(f"{path}: {error}") from None
        return self.from_path(f"{path}/{configs[split]}", place.with_split(None))

    def _all_splits(self, path: str, splits: list[str], place: Place) -> Node:
        """The training split comes last, since of copies the first stays."""
        members = [{"type": "file", "path": path, "split": split} for split in sorted(splits, key=is_training)]
        whole = self.entries.from_entry({"type": "blended", "datasets": members}, place.with_split(None))
        return whole.named(Name(storage.name(path), path))

    def _from_file(self, path: str, place: Place) -> Node:
        refuse_raw_text(path)
        split = self._manifests.split_of(path)
        is_edited = split is not None and self._manifests.is_edited(path, split)
        name = _name_of_file(path, is_a_split=split is not None)
        dataset = self._as_prepared(path, split, place, name) if split and not is_edited else None
        if dataset is None:
            dataset = self.entries.from_file(path, dataclasses.replace(place, within=name.full), name)
        if split and is_edited:
            self._manifests.warn_of_missing(path, split, dataset.shards)
        elif split:  # the folder is one dataset, and its shards are no members of their own
            entry = {"type": "file", "path": Location(place.folder), "split": split}
            dataset = dataclasses.replace(dataset, entry=entry, members=[])
        return dataset

    def _as_prepared(self, path: str, split: str, place: Place, name: Name) -> Node | None:
        """A prepared split, built without parsing its config. None if they disagree: the parser names the fault."""

        def node(shard: str) -> Node:
            return self.opened.node(storage.name(shard), shard, self.opened.options)

        paths = self._manifests.shard_paths(place.folder, split)
        try:
            nodes = list(storage.overlapped(node, paths, storage.is_url(path)))
        except TokenloomError:
            return None
        trees = [ShardTree(each.num_tokens, each.num_documents, at) for each, at in zip(nodes, paths, strict=True)]
        if place.split or not nodes or config_bytes(ShardTree.blend(trees), path) != storage.read_bytes(path):
            return None
        self.opened.count(place, len(nodes))
        return (nodes[0] if len(nodes) == 1 else Node.of(name.short, nodes, {}, None)).named(name)

    def _from_selection(self, path: str, place: Place) -> Node:
        record = SelectionRecord.read(place.folder)
        assert record is not None
        inside = dataclasses.replace(place, split=None, within="", ignores_exclusions=True)
        try:
            parent = self._from_recorded(record.parent, inside.at("parent"))
        except TokenloomError as error:
            raise TokenloomError(f"{error} A selection holds no tokens: keep it together with its parent.") from None
        refuse_split(f"the selection {place.folder}", place.split, parent.shards)
        if not place.ignores_exclusions:
            apart = inside.at("exclusions").for_exclusion()
            exclusions = [
                (each["from_tokens"], self._from_recorded(each["dataset"], apart)) for each in record.exclusions
            ]
            parent = dataclasses.replace(parent, exclusions=exclusions)
        return open_selection(place.folder, record, parent, self.opened.options.access)

    def _from_recorded(self, entry: dict[str, Any], place: Place) -> Node:
        """An entry of a selection's record. Most only name a folder."""
        keys = {"type", "path", "split"}
        if entry["type"] != "file" or entry.keys() - keys:
            return self.entries.from_entry(entry, place)
        with placing_errors(place, keys):
            self.opened.count(place)
            return self.from_path(place.path(entry["path"]), place.with_split(entry.get("split")))


def _name_of_file(path: str, is_a_split: bool) -> Name:
    """A file whose own name says nothing, or only the split, goes by its folder's."""
    stem = os.path.splitext(path)[0]
    is_generic = storage.name(stem) in ("train", "index", "fast_llm_dataset")
    named = storage.parent(path) if is_a_split or is_generic or FAST_LLM_CONFIG.fullmatch(storage.name(path)) else stem
    return Name(storage.name(named), named)

"""Build the dataset that a path or a config stands for."""

import contextlib
import dataclasses
import itertools
import math
import os
from typing import Any

from tokenloom import storage
from tokenloom.config import models, reading
from tokenloom.config.models import Loaded
from tokenloom.corpus.stream import Stream
from tokenloom.errors import TokenloomError, suggest, warn
from tokenloom.jobs.ledger import refuse_unfinished
from tokenloom.loading.place import Place, already_placed, placing_errors
from tokenloom.loading.prepared_folder import Manifests, configs_of_other_folder
from tokenloom.loading.recognize import refuse_raw_text
from tokenloom.loading.selection_files import SELECTION, SelectionRecord, open_selection
from tokenloom.quantities import exact
from tokenloom.shards.base import OpenOptions, Shard
from tokenloom.shards.lookup import open_shard, shard_at
from tokenloom.shards.synthetic import RandomShard
from tokenloom.storage import overlapped
from tokenloom.tree.exclusions import why_not_subtractable
from tokenloom.tree.names import (
    FAST_LLM_CONFIG,
    Name,
    is_training,
    narrowed_split,
    pick_split,
    refuse_split,
    weights_in_order,
)
from tokenloom.tree.node import Location, Node, blend, overriding

MAX_NODES = 1_000_000
_MAX_LEVELS = 64
_TEXT_PATHS = ("source", "tokenizer", "chat_template")  # each may also be something else, such as a hub name
_FIRST_SHUFFLED_EPOCH = {None: None, "disabled": math.inf, "skip_first_epoch": 1}


class Builder:
    """Has a method for each type of config entry. It opens each shard, and reads each file, once."""

    def __init__(self, options: OpenOptions) -> None:
        self._options = options
        self._manifests = Manifests()
        self._shards: dict[object, Shard] = {}
        self._files: dict[object, tuple[Node, int]] = {}  # with the number of entries in each
        self._nodes = 0
        self._to_check: list[tuple[Place, Node]] = []

    def check_exclusions(self, whole: Node) -> None:
        """Once all is built, since a stage shuts documents out of the whole run, whichever entry it stands in."""
        for place, excluded in self._to_check:
            if fault := why_not_subtractable(excluded, whole):
                raise TokenloomError(
                    f"{place}: {fault} Take it out of the config, find the documents again, and exclude those. To go "
                    'on as it is, or to resume a run that had it, add "allow_unmatched: true" to the stage.'
                )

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
            return self._shard_node(storage.name(path), path, self._options)
        key, inside = (path, place.split, place.ignores_exclusions), place.inside(path)
        if key in self._files:  # built once, so that includes which multiply are refused by count and not by time
            self._count(self._files[key][1])
        else:
            before = self._nodes
            read = self._from_selection if storage.name(path) == SELECTION else self._from_file
            self._files[key] = read(path, inside), self._nodes - before
        return self._files[key][0]

    def from_content(self, content: Any, place: Place, name: Name) -> Node:
        is_megatrons_per_split = isinstance(content, dict) and content and set(content) <= {"train", "valid", "test"}
        if is_megatrons_per_split:
            content = content[pick_split([key for key in content if content[key]], place.split)]
            place = place.with_split(None)
        if isinstance(content, str | list | tuple):
            items = content.split() if isinstance(content, str) else content
            content = reading.data_path_as_blend([_as_megatron_finds(item, place) for item in items])
        with already_placed():
            config = reading.validated(content, place.file)
        is_wrapped = "type" not in content and "config" in content
        dataset = self.build(config, dataclasses.replace(place, key="config" if is_wrapped else ""))
        return dataset if _given_name(config) else dataset.named(name)

    def build(self, config: models.Config, place: Place) -> Node:
        if name := _given_name(config):
            place = dataclasses.replace(place, within=f"{place.within}/{name}" if place.within else name)
        with placing_errors(place, type(config).model_fields):
            self._count(1)
            if place.level > _MAX_LEVELS:
                raise TokenloomError(f"datasets and includes are nested more than {_MAX_LEVELS} deep. Flatten them.")
            if isinstance(config, models.Memmap | models.Random | models.Text | models.ConcatenatedMemmap):
                refuse_split(f"this {config.type} dataset", place.split)
            dataset: Node = getattr(self, f"_{config.type}")(config, place)
        if name:
            dataset = dataset.named(Name(name, place.within), replace=True)
        if config.overlong:
            entry = {"type": "sampled", "overlong": config.overlong, "dataset": dataset}
            dataset = overriding(dataset, entry, overlong=config.overlong)
        if config.stages and not place.ignores_exclusions:
            dataset = self._with_exclusions(dataset, config.stages, place)
        return dataset

    def _count(self, nodes: int) -> None:
        self._nodes += nodes
        if self._nodes > MAX_NODES:
            raise TokenloomError(f"the config and its includes come to more than {MAX_NODES:,} datasets. Use fewer.")

    def _shard_node(self, name: str, path: str, options: OpenOptions) -> Node:
        if (path, options) not in self._shards:
            opened = open_shard(path, options)
            self._manifests.check_shard(opened)
            self._shards[path, options] = opened
        shard = self._shards[path, options]
        entry: dict[str, Any] = {"type": "memmap", "path": Location(path)}
        if options.dtype:
            entry["dtype"] = options.dtype
        if options.loss_mask_path:
            entry["loss_mask_path"] = Location(options.loss_mask_path)
        return Node(name, Stream.of(shard), entry)

    def _from_folder(self, path: str, place: Place) -> Node:
        if manifest := self._manifests.of(path):
            configs = {split: f"{split}.yaml" for split in manifest["splits"]}
        elif storage.exists(f"{path}/{SELECTION}"):
            return self.from_path(f"{path}/{SELECTION}", place)
        else:
            configs = configs_of_other_folder(path)
        try:
            split = pick_split(list(configs), place.split)
        except TokenloomError as error:
            raise TokenloomError(f"{path}: {error}") from None
        return self.from_path(f"{path}/{configs[split]}", place.with_split(None))

    def _from_file(self, path: str, place: Place) -> Node:
        refuse_raw_text(path)
        split = self._manifests.split_of(path)
        is_edited = split is not None and self._manifests.is_edited(path, split)
        text = reading.read_text(path)
        with already_placed():
            content = reading.parse(text, path) if path.lower().endswith((".yaml", ".yml", ".json")) else text.split()
        name = _name_of_file(path, is_a_split=split is not None)
        dataset = self.from_content(content, dataclasses.replace(place, within=name.full), name)
        if split and is_edited:
            self._manifests.warn_of_missing(path, split, dataset.shards)
        elif split:  # the folder is one dataset, and its shards are no members of their own
            entry = {"type": "file", "path": Location(place.folder), "split": split}
            dataset = dataclasses.replace(dataset, entry=entry, members=[])
        return dataset

    def _from_selection(self, path: str, place: Place) -> Node:
        record = SelectionRecord.read(place.folder)
        assert record is not None
        inside = dataclasses.replace(place, split=None, within="", ignores_exclusions=True)
        try:
            parent = self.build(reading.validated(record.parent, path), inside.at("parent"))
        except TokenloomError as error:
            raise TokenloomError(f"{error} A selection holds no tokens: keep it together with its parent.") from None
        refuse_split(f"the selection {place.folder}", place.split, parent.shards)
        if not place.ignores_exclusions:
            apart = _for_exclusion(inside.at("exclusions"))
            configs = [(each["from_tokens"], reading.validated(each["dataset"], path)) for each in record.exclusions]
            parent = dataclasses.replace(parent, exclusions=[(at, self.build(each, apart)) for at, each in configs])
        return open_selection(place.folder, record, parent, self._options.access)

    def _with_exclusions(self, dataset: Node, stages: list[models.Stage], place: Place) -> Node:
        exclusions = list(dataset.exclusions)
        for number, stage in enumerate(stages):
            for path in stage.exclude:
                at = place.at(f"stages[{number}].exclude")
                excluded = self.build(models.File(type="file", path=path), _for_exclusion(at))
                if is_training(place.split) and not stage.allow_unmatched:
                    self._to_check.append((at, excluded))
                exclusions.append((stage.from_tokens, excluded))
        return dataclasses.replace(dataset, exclusions=exclusions)

    def _members(self, configs: list[models.Config], place: Place) -> list[Node]:
        remote = [each for each in configs if isinstance(each, models.Memmap) and storage.is_url(place.path(each.path))]

        def open_early(config: models.Memmap) -> None:
            with contextlib.suppress(TokenloomError):  # it is raised again below, with its place
                self._memmap(config, place)

        overlapped(open_early, remote, True)
        return [self.build(config, place.at(f"datasets[{number}]")) for number, config in enumerate(configs)]

    def _memmap(self, config: models.Memmap, place: Place) -> Node:
        options = self._options
        if config.dtype or config.loss_mask_path:
            mask = place.path(config.loss_mask_path) if config.loss_mask_path else None
            options = OpenOptions(options.access, config.dtype or options.dtype, mask)
        path = place.path(config.path)
        dataset, shard = self._shard_node(config.path, path, options), self._shards[path, options]
        for key in ("num_documents", "num_tokens"):
            if getattr(config, key) not in (None, getattr(shard, key)):
                raise TokenloomError(
                    f"{key} is recorded as {getattr(config, key):,}, but {shard.path} has "
                    f"{getattr(shard, key):,}. The shard was replaced, or the config is out of date."
                )
        return dataset

    def _file(self, config: models.File, place: Place) -> Node:
        path: str | Loaded = config.path
        split = narrowed_split(config.split, place.split)
        if isinstance(path, Loaded):
            loaded: Node = path.node
            refuse_split(f'the dataset "{loaded.name}"', split, loaded.shards)
            return loaded
        return self.from_path(place.path(path), place.with_split(split))

    def _concatenated(self, config: models.Concatenated, place: Place) -> Node:
        members = list(map(_one_stream, self._members(config.datasets, place)))
        return Node.of(_joint_name(members), members, {"type": "concatenated", "datasets": members}, None)

    def _slice(self, config: models.Slice, place: Place) -> Node:
        whole = _one_stream(self.build(config.dataset, place.at("dataset")))
        first, end = round(config.begin * whole.num_documents), round(config.end * whole.num_documents)
        if first >= end:
            raise TokenloomError(
                f"{config.begin} to {config.end} of {whole.num_documents:,} documents is none. Widen it."
            )
        entry = {"type": "slice", "begin": config.begin, "end": config.end, "dataset": whole}
        name, full_name, _ = whole.naming.with_suffix(f"[{first}:{end}]")
        stream = whole.stream.slice(first, end)
        return Node(name, stream, entry, exclusions=whole.exclusions, sliced=(whole, first), full_name=full_name)

    def _blended(self, config: models.Blended, place: Place) -> Node:
        members = self._members(config.datasets, place)
        given = weights_in_order(config.all_weights, len(members), lambda: [member.naming for member in members])
        lists = given or [[member.num_tokens for member in members]]
        if not any(lists[0]):
            raise TokenloomError("its datasets hold no tokens.")
        starts = [0, *(stage.from_tokens for stage in config.weighted_stages)]
        later = [{"from_tokens": start, "weights": each} for start, each in zip(starts[1:], lists[1:], strict=True)]
        entry = {"type": "blended", "datasets": members, "weights": lists[0], "join": config.join, "stages": later}
        stages = [(start, list(map(exact, weights))) for start, weights in zip(starts, lists, strict=True)]
        return blend(_joint_name(members), members, stages, config.join, entry)

    def _sampled(self, config: models.Sampled, place: Place) -> Node:
        inner = self.build(config.dataset, place.at("dataset"))
        entry = {"type": "sampled", "sampling": config.sampling.model_dump(exclude_none=True), "dataset": inner}
        first_epoch = _FIRST_SHUFFLED_EPOCH.get(config.sampling.shuffle, 0)
        return overriding(inner, entry, seed=config.sampling.seed, first_shuffled_epoch=first_epoch)

    def _random(self, config: models.Random, place: Place) -> Node:
        shard = RandomShard(config.name or "random", config.num_tokens, config.vocab_size)
        entry = config.model_dump(include={"type", "name", "num_tokens", "vocab_size"})
        return Node("random", Stream.of(shard), entry)

    def _text(self, config: models.Text, place: Place) -> Node:
        from tokenloom.preparation.cache import prepare_cached  # it loads Arrow, which nothing else here needs

        name = config.source if isinstance(config.source, str) else ", ".join(config.source)
        paths = {key: reading.beside(getattr(config, key), place.folder) for key in _TEXT_PATHS if getattr(config, key)}
        source = paths.get("source", config.source)
        dataset = self.from_path(f"{prepare_cached(source, config.model_copy(update=paths))}/train.yaml", place)
        dataset = dataset.named(Name(name, source if isinstance(source, str) else name), replace=True)
        if isinstance(config.tokenizer, str):  # then it can be prepared again, should the cache be cleared
            settings = config.model_dump(mode="json", exclude_unset=True, exclude=set(models.Entry.model_fields))
            dataset.entry = settings | {key: _located(value) for key, value in paths.items()}
        return dataset

    def _concatenated_memmap(self, config: models.ConcatenatedMemmap, place: Place) -> Node:
        dataset = self.build(_as_concatenation(config, place), place)
        return dataset.named(Name(config.path, place.path(config.path)))

    def _legacy(self, config: models.Legacy, place: Place) -> Node:
        return self.build(*_as_blend_of_slices(config, place))


def _name_of_file(path: str, is_a_split: bool) -> Name:
    """A file whose own name says nothing, or only the split, goes by its folder's."""
    stem = os.path.splitext(path)[0]
    is_generic = storage.name(stem) in ("train", "index", "fast_llm_dataset")
    named = storage.parent(path) if is_a_split or is_generic or FAST_LLM_CONFIG.fullmatch(storage.name(path)) else stem
    return Name(storage.name(named), named)


def _for_exclusion(place: Place) -> Place:
    """What a config excludes was often found in that very config, which is no cycle."""
    return dataclasses.replace(place, split=None, including=(), ignores_exclusions=True)


def _located(value: Any) -> Any:
    """Paths marked as such, and hub names as they are."""
    if isinstance(value, list):
        return list(map(_located, value))
    return Location(value) if os.path.isabs(value) else value


def _as_megatron_finds(item: object, place: Place) -> object:
    """Megatron reads a list's prefixes from the working directory. That serves where the list's own folder fails."""
    if isinstance(item, dict):
        return item
    here, beside = storage.absolute(str(item)), place.path(str(item))
    return here if here != beside and not shard_at(beside) and shard_at(here) else str(item)


def _joint_name(members: list[Node]) -> str:
    return f"{members[0].name} and more" if len(members) > 1 else members[0].name


def _given_name(config: models.Config) -> str | None:
    return None if config.name == config.type else config.name  # Fast-LLM writes "name: blended" for no name


def _one_stream(dataset: Node) -> Node:
    if dataset.interleaved:
        raise TokenloomError(
            f'"{dataset.name}" has weights or sampling settings, which slicing or concatenating it would lose. '
            "Slice or concatenate its members instead."
        )
    return dataset


def _as_concatenation(config: models.ConcatenatedMemmap, place: Place) -> models.Config:
    """A type that Fast-LLM has retired, as an entry of a current one."""
    warn(f'{place}: the type "concatenated_memmap" is deprecated. `tokenloom discover` writes a current config.')
    path = place.path(config.path)
    names = storage.list_folder(path)
    prefixes = [name.removesuffix(".idx") for name in names if name.endswith(".idx")]
    if "index.txt" in names:
        prefixes = [line.strip() for line in reading.read_text(f"{path}/index.txt").splitlines() if line.strip()]
    if not prefixes:
        raise TokenloomError(f"{path} holds no shards. Check the path.")
    shards = [{"type": "memmap", "path": storage.join(path, prefix)} for prefix in prefixes]
    return reading.validated({"type": "concatenated", "datasets": shards}, str(place))


def _as_blend_of_slices(config: models.Legacy, place: Place) -> tuple[models.Config, Place]:
    """Likewise, with the place to build the entry in."""
    warn(f'{place}: the type "legacy" is deprecated. Use "blended" and "slice".')
    if config.fim.get("rate"):
        raise TokenloomError(reading.NOT_SUPPORTED["fim"])
    if config.format == "random":
        return models.Random(type="random"), place.with_split(None)
    items = [config.path] if isinstance(config.path, str) else config.path
    content = reading.data_path_as_blend(items)
    if config.format == "file":
        path = place.path(items[0]) if len(items) == 1 else ""
        listing = reading.parse(reading.read_text(path), path) if path else None
        if not listing or not reading.is_legacy_json(listing):
            raise TokenloomError('with "format: file", path must be one fast_llm_dataset.json.')
        content = reading.legacy_json_as_blend(listing, path)
        place = dataclasses.replace(place, folder=storage.parent(path))
    splits = {name: n for n, name in enumerate(["train", "validation", "test"]) if any(config.split[n : n + 1])}
    number = splits[pick_split(list(splits), place.split)]
    bounds = [0, *itertools.accumulate(config.split)]
    part = {"type": "slice", "begin": bounds[number] / bounds[-1], "end": bounds[number + 1] / bounds[-1]}
    content["datasets"] = [part | {"dataset": member} for member in content["datasets"]]
    return reading.validated(content, str(place)), place.with_split(None)

"""Build the dataset that a config stands for."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from tokenloom import storage
from tokenloom.config import models, reading
from tokenloom.config.models import Loaded
from tokenloom.corpus.stream import Stream
from tokenloom.datasets.dataset import Dataset, node_of
from tokenloom.errors import TokenloomError, warn
from tokenloom.loading.opened import Opened
from tokenloom.loading.place import Place, already_placed, placing_errors
from tokenloom.quantities import exact
from tokenloom.shards.base import OpenOptions
from tokenloom.shards.lookup import shard_at
from tokenloom.shards.synthetic import RandomShard
from tokenloom.storage import overlapped
from tokenloom.tree.names import (
    Name,
    is_all_splits,
    is_training,
    narrowed_split,
    pick_split,
    refuse_split,
    splits_in,
    weights_in_order,
)
from tokenloom.tree.node import Location, Node, blend, overriding

_TEXT_PATHS = ("source", "tokenizer", "chat_template")  # each may also be something else, such as a hub name
_FIRST_SHUFFLED_EPOCH = {None: None, "disabled": math.inf, "skip_first_epoch": 1}


class Entries:
    """Has a method for each type of config entry. `from_path` builds what an entry names by its path."""

    def __init__(self, opened: Opened, from_path: Callable[[str, Place], Node]) -> None:
        self._opened, self._from_path = opened, from_path

    def from_python(self, content: Any, place: Place) -> Node:
        return self._from_content(_plain(reading.checked(content, place.file)), place, Name("dataset", "dataset"))

    def from_file(self, path: str, place: Place, name: Name) -> Node:
        text = reading.read_text(path)
        with already_placed():
            content = reading.parse(text, path) if path.lower().endswith((".yaml", ".yml", ".json")) else text.split()
        return self._from_content(content, place, name)

    def from_entry(self, entry: dict[str, Any], place: Place) -> Node:
        return self.build(reading.validated(entry, place.file), place)

    def _from_content(self, content: Any, place: Place, name: Name) -> Node:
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
            self._opened.count(place)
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

    def _with_exclusions(self, dataset: Node, stages: list[models.Stage], place: Place) -> Node:
        exclusions = list(dataset.exclusions)
        for number, stage in enumerate(stages):
            for path in stage.exclude:
                at = place.at(f"stages[{number}].exclude")
                excluded = self.build(models.File(type="file", path=path), at.for_exclusion())
                if is_training(place.split) and not stage.allow_unmatched:
                    self._opened.exclusions.append((at, excluded))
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
        options = self._opened.options
        if config.dtype or config.loss_mask_path:
            mask = place.path(config.loss_mask_path) if config.loss_mask_path else None
            options = OpenOptions(options.access, config.dtype or options.dtype, mask)
        path = place.path(config.path)
        dataset, shard = self._opened.node(config.path, path, options), self._opened.shard(path, options)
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
        return self._from_path(place.path(path), place.with_split(split))

    def _concatenated(self, config: models.Concatenated, place: Place) -> Node:
        members = list(map(_one_stream, self._members(config.datasets, place)))
        return Node.of(_joint_name(members), members, {"type": "concatenated", "datasets": members}, None)

    def _slice(self, config: models.Slice, place: Place) -> Node:
        whole = _one_stream(self.build(config.dataset, place.at("dataset")))
        if is_all_splits(place.split) and len(splits_in(whole.shards)) > 1:
            raise TokenloomError('`split="all"` cannot pass through a slice. Name the prepared folder itself.')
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
        dataset = self._from_path(f"{prepare_cached(source, config.model_copy(update=paths))}/train.yaml", place)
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
    """Fast-LLM's retired type "legacy" as a current entry, with the place to build it in."""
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


def _plain(content: Any, key: object = None) -> Any:
    """A config written in Python, as a file would hold it. `key` is the one under which `content` stands."""
    if isinstance(content, Dataset):
        loaded = Loaded(node_of(content))
        return loaded if key in ("path", "exclude") else {"type": "file", "path": loaded}
    if isinstance(content, Mapping):
        return {each: _plain(value, each) for each, value in content.items()}
    if isinstance(content, list | tuple):
        return [_plain(value, key) for value in content]
    return os.fspath(content) if isinstance(content, os.PathLike) else content

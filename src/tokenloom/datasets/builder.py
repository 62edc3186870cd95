"""Build the dataset that a path or a config stands for."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from tokenloom import storage
from tokenloom.config import models, syntax, validation
from tokenloom.datasets.node import Interleaved, Node, blend, concatenation
from tokenloom.datasets.splits import FAST_LLM_CONFIG, canonical_split
from tokenloom.errors import TokenloomError, suggest, warn
from tokenloom.quantities import exact
from tokenloom.sampling.stream import Segment, Stream
from tokenloom.shards import folder
from tokenloom.shards.base import OpenOptions, Shard
from tokenloom.shards.lookup import open_shard, shard_at
from tokenloom.shards.synthetic import RandomShard
from tokenloom.storage import overlapped

MAX_NODES = 1_000_000
_MAX_LEVELS = 64
_FIRST_SHUFFLED_EPOCH = {None: None, "disabled": math.inf, "skip_first_epoch": 1}


class _Placed(TokenloomError):
    """An error that already says where in a config it arose."""


@dataclass(frozen=True)
class Place:
    """Where an entry of a config stands."""

    folder: str
    file: str = "the config"
    key: str = ""
    split: str | None = None
    including: tuple[str, ...] = ()
    level: int = 0

    def at(self, key: str) -> "Place":
        return dataclasses.replace(self, key=f"{self.key}.{key}".lstrip("."), level=self.level + 1)

    def path(self, path: str) -> str:
        return storage.join(self.folder, os.path.expanduser(path))

    def __str__(self) -> str:
        return f"{self.file}, {self.key}" if self.key else self.file


class Builder:
    def __init__(self, options: OpenOptions) -> None:
        self._options = options
        self._shards: dict[object, Shard] = {}
        self._files: dict[object, tuple[Node, int]] = {}  # with the number of entries in each
        self._nodes = 0

    def from_path(self, path: str, place: Place) -> Node:
        entry = storage.stat(path)
        if (entry is None or not entry.is_folder) and (entry is None or shard_at(path)):
            if entry is None and path.lower().endswith((".yaml", ".yml", ".json", ".txt")):
                hint = suggest(storage.name(path), storage.list_folder(storage.parent(path)))
                folder.refuse_unfinished(storage.parent(path))
                raise TokenloomError(f"{path}: no such file. Check the path.{hint}")
            refuse_split(path, place.split)
            return Node(storage.name(path), Stream([Segment.whole(self._shard(path, self._options))]))
        if entry and entry.is_folder:
            return self._from_folder(path, place)
        key = path, place.split
        if path in place.including:
            raise TokenloomError(f"it includes itself: {' -> '.join([*place.including, path])}. Break the cycle.")
        if key in self._files:  # built once, so that includes which multiply are refused by count and not by time
            self._count(self._files[key][1])
        else:
            before = self._nodes
            inside = Place(storage.parent(path), path, "", place.split, (*place.including, path), place.level)
            self._files[key] = self._from_file(path, inside), self._nodes - before
        return self._files[key][0]

    def from_content(self, content: Any, place: Place, name: str) -> Node:
        if (
            isinstance(content, dict) and content and set(content) <= {"train", "valid", "test"}
        ):  # Megatron's, per split
            content = content[self._pick_split([key for key in content if content[key]], place)]
            place = dataclasses.replace(place, split=None)
        if isinstance(content, str | list | tuple):
            items = content.split() if isinstance(content, str) else content
            content = validation.data_path_as_blend([_as_megatron_finds(str(item), place) for item in items])
        with _already_placed():
            config = validation.validated(content, place.file)
        is_wrapped = "type" not in content and "config" in content
        dataset = self.build(config, dataclasses.replace(place, key="config" if is_wrapped else ""))
        return dataset if _given_name(config) else _renamed(dataset, name)

    def build(self, config: models.Config, place: Place) -> Node:
        try:
            self._count(1)
            if place.level > _MAX_LEVELS:
                raise TokenloomError(f"datasets and includes are nested more than {_MAX_LEVELS} deep. Flatten them.")
            if isinstance(config, models.Memmap | models.Random | models.Text | models.ConcatenatedMemmap):
                refuse_split(f"this {config.type} dataset", place.split)
            dataset: Node = getattr(self, f"_{config.type}")(config, place)
        except _Placed:
            raise
        except TokenloomError as error:
            raise _Placed(f"{place}: {error}") from error
        return _renamed(dataset, name, replace=True) if (name := _given_name(config)) else dataset

    def _count(self, nodes: int) -> None:
        self._nodes += nodes
        if self._nodes > MAX_NODES:
            raise TokenloomError(f"the config and its includes come to more than {MAX_NODES:,} datasets. Use fewer.")

    def _shard(self, path: str, options: OpenOptions) -> Shard:
        if (path, options) not in self._shards:
            self._shards[path, options] = open_shard(path, options)
        return self._shards[path, options]

    def _pick_split(self, splits: list[str], place: Place) -> str:
        wanted = place.split or "train"
        for split in [*filter(wanted.__eq__, splits), *splits]:
            if canonical_split(split) == canonical_split(wanted):
                return split
        raise TokenloomError(
            f'there is no split "{wanted}". Pick one of: {", ".join(splits)}.{suggest(wanted, splits)}'
        )

    def _from_folder(self, path: str, place: Place) -> Node:
        manifest = folder.read_manifest(path)
        if manifest is None:
            folder.refuse_unfinished(path)
            found = filter(None, map(FAST_LLM_CONFIG.fullmatch, storage.list_folder(path)))
            configs = {match["split"] or "train": match[0] for match in found}
            if not configs:
                raise TokenloomError(
                    f"{path} is not a prepared folder. For a tree of shards, run `tokenloom discover`."
                )
        else:
            configs = {split: f"{split}.yaml" for split in manifest["splits"]}
        try:
            split = self._pick_split(list(configs), place)
        except TokenloomError as error:
            raise TokenloomError(f"{path}: {error}") from None
        dataset = self.from_path(f"{path}/{configs[split]}", dataclasses.replace(place, split=None))
        for segment in dataset.stream.segments if manifest else ():
            recorded = (manifest or {})["shards"].get(storage.relative(segment.shard.stem, path))
            if recorded and recorded != segment.shard.fingerprint:
                raise TokenloomError(
                    f"{segment.shard.path} is not the shard that was prepared here. See `tokenloom verify`."
                )
        return dataset

    def _from_file(self, path: str, place: Place) -> Node:
        stem, suffix = os.path.splitext(storage.name(path))
        text = syntax.read_text(path)
        with _already_placed():
            content = syntax.parse(text, path) if suffix.lower() in (".yaml", ".yml", ".json") else text.split()
        is_generic = stem in ("train", "index", "fast_llm_dataset") or FAST_LLM_CONFIG.fullmatch(stem + suffix)
        return self.from_content(content, place, storage.name(place.folder) if is_generic else stem)

    def _members(self, configs: list[models.Config], place: Place) -> list[Node]:
        remote = [
            config
            for config in configs
            if isinstance(config, models.Memmap) and storage.is_url(place.path(config.path))
        ]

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
        shard = self._shard(place.path(config.path), options)
        for key in ("num_documents", "num_tokens"):
            if getattr(config, key) not in (None, getattr(shard, key)):
                raise TokenloomError(
                    f"{key} is recorded as {getattr(config, key):,}, but {shard.path} has {getattr(shard, key):,}. "
                    "The shard was replaced, or the config is out of date."
                )
        return Node(config.path, Stream([Segment.whole(shard)]))

    def _file(self, config: models.File, place: Place) -> Node:
        return self.from_path(place.path(config.path), dataclasses.replace(place, split=config.split or place.split))

    def _concatenated(self, config: models.Concatenated, place: Place) -> Node:
        members = self._members(config.datasets, place)
        return concatenation(_joint_name(members), list(map(_one_stream, members)))

    def _slice(self, config: models.Slice, place: Place) -> Node:
        whole = _one_stream(self.build(config.dataset, place.at("dataset")))
        first, end = round(config.begin * whole.num_documents), round(config.end * whole.num_documents)
        if first >= end:
            raise TokenloomError(
                f"{config.begin} to {config.end} of {whole.num_documents:,} documents is none. Widen it."
            )
        return Node(f"{whole.name}[{first}:{end}]", whole.stream.slice(first, end))

    def _blended(self, config: models.Blended, place: Place) -> Node:
        members = self._members(config.datasets, place)
        first = [member.num_tokens for member in members] if config.weights is None else config.weights
        if not any(first):
            raise TokenloomError("its datasets hold no tokens.")
        stages = [
            (start, [*map(exact, weights), *[Fraction(0)] * (len(members) - len(weights))])
            for start, weights in [(0, first), *((stage.from_tokens, stage.weights) for stage in config.stages)]
        ]
        return blend(_joint_name(members), members, stages, config.join)

    def _sampled(self, config: models.Sampled, place: Place) -> Node:
        inner = self.build(config.dataset, place.at("dataset"))
        first_epoch = _FIRST_SHUFFLED_EPOCH.get(config.sampling.shuffle, 0)
        overrides = {"seed": config.sampling.seed, "first_shuffled_epoch": first_epoch}
        return Node(inner.name, inner.stream, Interleaved([inner], [(0, [Fraction(1)])], overrides))

    def _random(self, config: models.Random, place: Place) -> Node:
        shard = RandomShard(config.name or "random", config.num_tokens, config.vocab_size)
        return Node("random", Stream([Segment.whole(shard)]))

    def _text(self, config: models.Text, place: Place) -> Node:
        from tokenloom.preparation.cache import prepare_cached  # it loads Arrow, which nothing else here needs

        names = [config.source] if isinstance(config.source, str) else config.source
        settings = config.model_copy(update={"tokenizer": syntax.beside(config.tokenizer, place.folder)})
        cached = prepare_cached(syntax.beside(config.source, place.folder), settings)
        dataset = self.from_path(f"{cached}/train.yaml", place)
        return _renamed(dataset, ", ".join(names), replace=True)

    def _concatenated_memmap(self, config: models.ConcatenatedMemmap, place: Place) -> Node:
        warn(f'{place}: the type "concatenated_memmap" is deprecated. `tokenloom discover` writes a current config.')
        path = place.path(config.path)
        names = storage.list_folder(path)
        prefixes = [name[:-4] for name in names if name.endswith(".idx")]
        if "index.txt" in names:
            prefixes = [line.strip() for line in syntax.read_text(f"{path}/index.txt").splitlines() if line.strip()]
        if not prefixes:
            raise TokenloomError(f"{path} holds no shards. Check the path.")
        shards = [self._shard(storage.join(path, prefix), self._options) for prefix in prefixes]
        return Node(config.path, Stream(list(map(Segment.whole, shards))))

    def _legacy(self, config: models.Legacy, place: Place) -> Node:
        warn(f'{place}: the type "legacy" is deprecated. Use "blended" and "slice".')
        if config.fim.get("rate"):
            raise TokenloomError(validation.NOT_SUPPORTED["fim"])
        if config.format == "random":
            return self.build(models.Random(type="random"), dataclasses.replace(place, split=None))
        items = [config.path] if isinstance(config.path, str) else config.path
        content = validation.data_path_as_blend(items)
        if config.format == "file":
            path = place.path(items[0]) if len(items) == 1 else ""
            listing = syntax.parse(syntax.read_text(path), path) if path else None
            if not listing or not validation.is_legacy_json(listing):
                raise TokenloomError('with "format: file", path must be one fast_llm_dataset.json.')
            content = validation.legacy_json_as_blend(listing, path)
            place = dataclasses.replace(place, folder=storage.parent(path))
        splits = {name: n for n, name in enumerate(["train", "validation", "test"]) if any(config.split[n : n + 1])}
        number = splits[self._pick_split(list(splits), place)]
        bounds = [0, *itertools.accumulate(config.split)]
        part = {"type": "slice", "begin": bounds[number] / bounds[-1], "end": bounds[number + 1] / bounds[-1]}
        content["datasets"] = [part | {"dataset": member} for member in content["datasets"]]
        return self.build(validation.validated(content, str(place)), dataclasses.replace(place, split=None))


@contextlib.contextmanager
def _already_placed() -> Iterator[None]:
    try:
        yield
    except TokenloomError as error:
        raise _Placed(str(error)) from None


def refuse_split(name: str, split: str | None) -> None:
    """Serving it anyway would pass training data off as held out."""
    if split is not None and canonical_split(split) != "train":
        raise TokenloomError(f'{name} has no splits, so "{split}" cannot be picked from it. Name a prepared folder.')


def _as_megatron_finds(item: str, place: Place) -> str:
    """Megatron reads a list's prefixes from the working directory. That serves where the list's own folder fails."""
    here = storage.absolute(item)
    elsewhere = here != place.path(item) and not shard_at(place.path(item)) and shard_at(here)
    return here if elsewhere else item


def _joint_name(members: list[Node]) -> str:
    return f"{members[0].name} and more" if len(members) > 1 else members[0].name


def _given_name(config: models.Config) -> str | None:
    return None if config.name == config.type else config.name  # Fast-LLM writes "name: blended" for no name


def _renamed(dataset: Node, name: str, replace: bool = False) -> Node:
    """Segments keep the labels that tell them apart. With `replace`, one that they all share gives way to `name`."""
    if dataset.interleaved:
        return Node(name, dataset.stream, dataset.interleaved)
    segments = dataset.stream.segments
    replace = replace and len({each.label for each in segments}) == 1
    labelled = [each if each.label and not replace else each._replace(label=name) for each in segments]
    return Node(name, Stream(labelled))


def _one_stream(dataset: Node) -> Node:
    if dataset.interleaved:
        raise TokenloomError(
            f'"{dataset.name}" has weights or sampling settings, which slicing or concatenating it would lose. '
            "Slice or concatenate its members instead."
        )
    return dataset

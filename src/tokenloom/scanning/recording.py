"""From a command's settings to the step that its result keeps.

No option has code of its own here. Its type says whether it names data, and `About.stays` whether that data is made
again by `rebuild`.
"""

import dataclasses
import json
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.arrays import digest
from tokenloom.datasets.dataset import Dataset, node_of
from tokenloom.jobs.ledger import MANIFEST, SELECTION
from tokenloom.loading.load import folder_of, load_node
from tokenloom.loading.selection_files import SelectionRecord
from tokenloom.settings.datasets import LoadedDataset
from tokenloom.settings.declare import about_of, in_order
from tokenloom.settings.output import RunSettings
from tokenloom.shards.lookup import shard_at
from tokenloom.tree.names import is_training
from tokenloom.tree.node import Node
from tokenloom.tree.steps import Step, StepInput

_WHERE_TO_WRITE = ("out", "overwrite")
_PARTS = ("documents", "sampling", "columns", "exclusions")  # of a dataset's identity
_WHOLE_BYTES, _END_BYTES = 1 << 28, 1 << 16
_NOT_READ_AGAIN = ("hf://", "http://", "https://")  # it would be a second download


def recorded_fields(settings_class: type) -> dict[str, dataclasses.Field[Any]]:
    """The settings that decide a result."""
    fields = (field for field in in_order(settings_class) if field.name not in _WHERE_TO_WRITE)
    return {
        field.name: field for field in fields if about_of(field).is_recorded and not hasattr(RunSettings, field.name)
    }


def step_of(command: str, settings: Any, data: Node) -> Step:
    """The record of one call of a command, with the arguments that are not defaults. `data` is its loaded input."""
    given, split = settings.data, settings.split
    if isinstance(given, Dataset) and not is_training(data.entry.get("split")):
        given, split = data.entry["path"], data.entry["split"]
    # A selection is one result, whichever of its splits is read.
    is_part_of_a_result = not is_training(split) and (folder := folder_of(given)) and SelectionRecord.read(folder)
    arguments: dict[str, Any] = {"data": _derived_input(given) if is_part_of_a_result else dataset_input(data, given)}
    for name, field in recorded_fields(type(settings)).items():
        value = getattr(settings, name)
        if name != "data" and value is not None and (recorded := _recorded(field, value)) != _plain(field.default):
            arguments[name] = recorded
    if split is not None:
        arguments["split"] = split
    return Step(command, arguments, data.num_documents, data.num_tokens)


def step_behind(node: Node) -> Step | None:
    """The step that made a selection. None for any other node, or if a config has added exclusions to it."""
    selection = node.selection
    if selection is None or node.exclusions != selection.parent.exclusions:
        return None
    if selection.step:
        return selection.step
    parent = selection.parent
    return Step(
        selection.command, {"data": dataset_input(parent)}, parent.num_documents, parent.num_tokens, is_recorded=False
    )


def dataset_input(node: Node, given: Any = None) -> StepInput:
    """How a step records a dataset that it read. `given` is the argument that `node` was loaded from."""
    step, path = step_behind(node), None
    if step and node.selection:
        path = node.selection.folder and node.entry.get("path")  # that of the whole selection, for a held-out split
    elif isinstance(given, str | os.PathLike) and _names_something(storage.absolute(given)):
        path = storage.absolute(given)
    elif node.entry.keys() <= {"type", "path", "split"} and not node.exclusions:
        path = node.entry.get("path")
    name = storage.without_credentials(node.name)
    return StepInput("dataset", name, path, node.identity.parts(_PARTS), node.num_documents, node.num_tokens, step)


def identity_of_files(path: str) -> dict[str, str]:
    """A digest of the content of a file, a folder, a glob or a shard's prefix. Empty if there is no such thing."""
    from tokenloom.inputs.file_search import files_named  # it loads Arrow

    # These two hold the checksums of all that lies beside them.
    records = (f"{path}/{name}" for name in (SELECTION, MANIFEST) if storage.is_folder(path))
    paths = list(filter(storage.exists, records))
    paths = paths or files_named(path) or (files_named(f"{path}.*") if shard_at(path) else [])
    return {"content": digest(storage.overlapped(_content_of, paths, storage.is_url(path)))} if paths else {}


def _content_of(path: str) -> object:
    """A tokenizer's folder may also hold a model's weights, so a very large file is known by its size and its ends."""
    size, head, tail = storage.read_ends(path, _END_BYTES, _END_BYTES)
    return storage.checksum_of(path) if size <= _WHOLE_BYTES else [size, xxhash.xxh3_64_hexdigest(head + tail)]


def _recorded(field: dataclasses.Field[Any], value: Any) -> Any:
    types, about = list(_types_in(field.type)), about_of(field)
    is_several = about.repeatable and isinstance(value, list | tuple)
    if about.stays or (LoadedDataset not in types and os.PathLike in types):
        if is_several and all(map(_is_a_source, value)) and not _are_texts(value):
            return [_fixed_input(each, about.stays) for each in value]
        return _fixed_input(value, about.stays)
    if LoadedDataset not in types:
        return _plain(value)
    if tuple in types:  # a dataset, and values that go with it
        return [[_derived_input(dataset), *map(_plain, rest)] for dataset, *rest in value]
    return list(map(_derived_input, value)) if is_several else _derived_input(value)


def _types_in(annotation: Any) -> Iterator[Any]:
    yield get_origin(annotation) or annotation
    for each in get_args(annotation):
        yield from _types_in(each)


def _derived_input(given: Any) -> StepInput:
    """A dataset with the steps that made it, which `rebuild` runs again."""
    return dataset_input(load_node(given, mmap=False), given)


def _fixed_input(given: Any, may_be_data: bool) -> Any:
    """A file, dataset or value that `rebuild` reads as it is, so any steps that made it are left out."""
    if isinstance(given, Dataset):
        node = node_of(given)
        found = dataclasses.replace(dataset_input(node), step=None)
        split = found.path and node.entry.get("split")
        return found if is_training(split) else dataclasses.replace(found, path=f"{found.path}/{split}.yaml")
    if not isinstance(given, str | os.PathLike):
        return _plain(given) if isinstance(given, Mapping) and not may_be_data else _in_memory(given)
    if os.fspath(given).startswith(_NOT_READ_AGAIN):
        url = storage.without_credentials(os.fspath(given))
        return url if url == given else StepInput("object", f"{url} with its credentials")
    path = storage.absolute(given)
    if not (identity := identity_of_files(path)):  # as a tokenizer's name on the hub
        return os.fspath(given)
    return StepInput("file", storage.name(path), path, identity, first_path=storage.without_credentials(path))


def _is_a_source(item: Any) -> bool:
    return isinstance(item, str | os.PathLike | Dataset)


def _are_texts(items: list[Any] | tuple[Any, ...]) -> bool:
    from tokenloom.inputs.resolve import as_paths_or_records  # it loads Arrow

    has_datasets = any(isinstance(each, Dataset) for each in items)
    return not has_datasets and not isinstance(as_paths_or_records(items), storage.Paths)


def _names_something(path: str) -> bool:
    """Whether this is one path, and not Megatron's list of weights and prefixes with spaces between them."""
    return len(path.split()) == 1 or storage.exists(path) or shard_at(path) is not None


def _plain(value: Any) -> Any:
    """The value as plain JSON data. One that JSON cannot hold is recorded only by its name or type."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, list | tuple | set | frozenset | range):
        return list(map(_plain, value))
    if isinstance(value, Mapping):
        try:
            return json.loads(json.dumps(dict(value)))
        except (TypeError, ValueError):
            return _in_memory(value)
    if callable(value):
        return StepInput("function", getattr(value, "__name__", type(value).__name__))
    return _in_memory(value)


def _in_memory(value: Any) -> StepInput:
    return StepInput("object", f"a {type(value).__name__} in memory")

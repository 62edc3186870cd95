"""From a config's text to validated entries.

Parsing YAML or JSON refuses what would take unbounded time, memory or stack. Errors give the file and the key's path.
"""

import functools
import json
import os
import re
import typing
from typing import Any

import yaml
from pydantic import BaseModel, TypeAdapter, ValidationError

from tokenloom import storage
from tokenloom.config import models
from tokenloom.config.blend_file import VERSION, VERSION_KEY
from tokenloom.errors import TokenloomError, check_version, suggest, warn

MAX_DEPTH = 100
MAX_VALUES = 5_000_000
_MAX_BYTES = 64 << 20
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep. Flatten it."
_TOO_MANY = f"it has more than {MAX_VALUES:,} values once its aliases are expanded. Use fewer."


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Numbers as in YAML 1.2: `1e9` is one, and `010`, `1:30` and `2024-01-01` are not read as something else."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, rule) for tag, rule in rules if not tag.endswith((":int", ":float", ":timestamp"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"[-+]?(0|[1-9][0-9_]{0,40})$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)$"),
    list("-+.0123456789"),
)


def read_text(path: str) -> str:
    return storage.read_text(path, _MAX_BYTES, "A config must be saved as UTF-8.")


def parse(text: str, path: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            raise TokenloomError(f'{path}: the key "{max(keys, key=keys.count)}" stands twice. Keep one.')
        return dict(pairs)

    try:
        return checked(json.loads(text, object_pairs_hook=unique), path)
    except RecursionError:
        raise TokenloomError(f"{path}: {_TOO_DEEP}") from None
    except ValueError as error:
        if path.lower().endswith(".json"):
            line = getattr(error, "lineno", 1)
            raise TokenloomError(f"{path}, line {line}: malformed JSON ({getattr(error, 'msg', error)}).") from None
    try:
        _scan(text, path)
        return checked(yaml.load(text, _Loader), path)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise TokenloomError(f"{place}: malformed YAML ({getattr(error, 'problem', error)}). Mend it.") from None


def _scan(text: str, path: str) -> None:
    """Measure the document from its events, before anything is built from it."""
    sizes: dict[str, int] = {}
    total = 0
    # For each open collection: its anchor, the total at its start, and for a mapping what stands in it so far.
    stack: list[tuple[str | None, int, set[str] | None]] = []
    counts: list[int] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before, _ = stack.pop()
            counts.pop()
            if anchor:
                sizes[anchor] = total - before
        elif isinstance(event, yaml.NodeEvent):
            fault = None
            if stack:
                keys = stack[-1][2]
                if keys is not None and counts[-1] % 2 == 0 and isinstance(event, yaml.ScalarEvent):
                    fault = f'the key "{event.value}" stands twice. Keep one.' if event.value in keys else None
                    keys.add(event.value)
                counts[-1] += 1
            if isinstance(event, yaml.CollectionStartEvent):
                stack.append((event.anchor, total, set() if isinstance(event, yaml.MappingStartEvent) else None))
                counts.append(0)
            total += sizes.get(event.anchor or "", 1) if isinstance(event, yaml.AliasEvent) else 1
            fault = _TOO_DEEP if len(stack) > MAX_DEPTH else _TOO_MANY if total > MAX_VALUES else fault
            if fault:
                raise TokenloomError(f"{path}, line {event.start_mark.line + 1}: {fault}")  # type: ignore[union-attr]


def checked(content: Any, path: str) -> Any:
    """The same limits for data that is already built, and that may share parts or hold itself."""
    known: dict[int, tuple[int, int]] = {}

    def measure(value: Any, depth: int) -> tuple[int, int]:
        """Its number of values, and its height."""
        if not isinstance(value, dict | list | tuple):
            return 1, 0
        if depth < MAX_DEPTH and id(value) not in known:
            parts = [measure(part, depth + 1) for part in (value.values() if isinstance(value, dict) else value)]
            known[id(value)] = 1 + sum(size for size, _ in parts), 1 + max((height for _, height in parts), default=0)
        if depth + known.get(id(value), (0, 1))[1] > MAX_DEPTH:
            raise TokenloomError(f"{path}: {_TOO_DEEP}")
        return known[id(value)]

    if measure(content, 0)[0] > MAX_VALUES:
        raise TokenloomError(f"{path}: {_TOO_MANY}")
    return content


def beside(value: Any, folder: str) -> Any:
    """A name from a file in `folder` as the path that it is there. A hub name, being no such path, stays as it is.

    A list is always paths.
    """
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        paths = (each if storage.is_url(each) else storage.join(folder, os.path.expanduser(each)) for each in value)
        return storage.Paths(paths)
    if not isinstance(value, str) or value == "bytes" or storage.is_url(value) or len(value) > 4096:
        return value
    if "{%" in value or "{{" in value:  # a chat template itself
        return value
    path = storage.join(folder, value)
    return path if "*" in value or storage.exists(path) else value


_TYPES: dict[str, type[BaseModel]] = {
    typing.get_args(model.model_fields["type"].annotation)[0]: model
    for model in typing.get_args(typing.get_args(models.Config)[0])
}
_INNER: dict[str, type[BaseModel]] = {"stages": models.Stage, "sampling": models.SamplingOverrides}
NOT_SUPPORTED = {
    "fim": "Fill-in-the-middle is not supported. Transform the text before `prepare`, or use the dataset inside it.",
    "streaming": "Streaming datasets are not supported, as their order cannot be repeated. Prepare the text instead.",
}


@functools.cache
def _adapter() -> TypeAdapter[models.Config]:
    return TypeAdapter(models.Config)


def validated(content: Any, place: str) -> models.Config:
    """A config as a file holds it: an entry, or `config` beside `metadata`."""
    if not isinstance(content, dict):
        raise TokenloomError(f'{place}: not a dataset config, which is a mapping with a "type".')
    key = ""
    if "config" in content and "type" not in content:
        if extra := [each for each in content if each not in ("config", "metadata")]:
            raise TokenloomError(f'{place}: unknown key "{extra[0]}" beside "config".{suggest(extra[0], ["metadata"])}')
        metadata = content["metadata"] if isinstance(content.get("metadata"), dict) else {}
        check_version(place, metadata.get(VERSION_KEY, 1), VERSION)
        content, key = content["config"], "config"
        if isinstance(content, dict) and content.get("type") == "memmap" and "num_tokens" in metadata:
            content = {"num_tokens": metadata["num_tokens"]} | content
    elif is_legacy_json(content):
        warn(f"{place}: this list of prefixes is deprecated. `tokenloom discover` writes a current config.")
        content = legacy_json_as_blend(content, place)
    try:
        return _adapter().validate_python(content)
    except ValidationError as error:
        raise explain(error, place, key=key) from None


def is_legacy_json(content: Any) -> bool:
    entries = content.get("datasets") if isinstance(content, dict) and "type" not in content else None
    return isinstance(entries, list) and any(isinstance(entry, dict) and "prefix" in entry for entry in entries)


def legacy_json_as_blend(content: dict[str, Any], place: str) -> dict[str, Any]:
    members, weights = [], []
    for number, entry in enumerate(content["datasets"]):
        if not isinstance(entry, dict) or not {"prefix", "weight"} <= set(entry):
            raise TokenloomError(f'{place}, datasets[{number}]: it needs "prefix" and "weight".')
        counts = {key: entry[key] for key in ("num_documents", "num_tokens") if key in entry}
        members.append({"type": "memmap", "path": entry["prefix"], **counts})
        weights.append(entry["weight"])
    return {"type": "blended", "datasets": members, "weights": weights}


def data_path_as_blend(items: list[Any]) -> dict[str, Any]:
    """Megatron's `--data-path`: weight and prefix pairs, or else prefixes weighted by their size.

    A config entry may stand in the place of a prefix.
    """
    try:
        weights = [float(item) for item in items[::2]] if len(items) % 2 == 0 else None
    except (ValueError, TypeError):
        weights = None
    prefixes = items[1::2] if weights else items
    members = [each if isinstance(each, dict) else {"type": "memmap", "path": str(each)} for each in prefixes]
    return {"type": "blended", "datasets": members, "weights": weights}


def explain(error: ValidationError, place: str, model: type[BaseModel] | None = None, key: str = "") -> TokenloomError:
    """The most telling of pydantic's complaints, in our words."""
    # A misspelt key also leaves one missing, and the misspelling is the thing to report.
    fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    expects_type = model is None
    for number, step in enumerate(fault["loc"], start=1):
        if isinstance(step, int):
            key += f"[{step}]"
        elif expects_type:
            model, expects_type = _TYPES[step], False
        elif (model and step in model.model_fields) or (
            number == len(fault["loc"]) and fault["type"] == "extra_forbidden"
        ):
            key += f".{step}" if key else step
            expects_type = step in ("dataset", "datasets")
            model = _INNER.get(step, model) if model and step in model.model_fields else model
    if fault["type"] == "extra_forbidden":
        known = list(model.model_fields) if model else []
        message = f"unknown key.{suggest(fault['loc'][-1], known) or ' Known: ' + ', '.join(known) + '.'}"
    elif fault["type"] == "union_tag_invalid":
        tag = fault["ctx"]["tag"]
        message = NOT_SUPPORTED.get(tag) or f'unknown type "{tag}".{suggest(tag, _TYPES)} Known: {", ".join(_TYPES)}.'
    elif fault["type"] == "union_tag_not_found":
        message = f'"type" is missing. Add one of: {", ".join(_TYPES)}.'
    elif fault["type"] == "missing":
        message = "this key is missing. Add it."
    elif fault["type"] == "value_error":
        message = fault["msg"].removeprefix("Value error, ").rstrip(".") + "."
    else:
        message = f"{fault['msg']}; got {fault['input']!r:.60}."
    return TokenloomError(f"{place}, {key}: {message}" if key else f"{place}: {message}")

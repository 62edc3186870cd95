"""YAML or JSON text to plain data, refusing what would take unbounded time, memory or stack."""

import json
import os
import re
from typing import Any

import yaml

from tokenloom import storage
from tokenloom.errors import TokenloomError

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

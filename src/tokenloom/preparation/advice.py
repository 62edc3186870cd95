"""Where records have a well-known shape that was not asked for, an error prints the command that reads them."""

import os
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from tokenloom.inputs.base import Input, first_records
from tokenloom.inputs.options import ReadOptions
from tokenloom.preparation.planning import Preparation
from tokenloom.recipes.shapes import settings_for
from tokenloom.settings import RecordSettings, Settings, flag_of
from tokenloom.settings.declare import about_of, changed_values, in_order
from tokenloom.spelling import option
from tokenloom.storage import Paths

_PATH = (str, os.PathLike)


def command_for(preparation: Preparation, input: Input, **more: Any) -> str:
    """A message's end, for an input whose first record the recipe cannot read. Empty if its shape is not known."""
    first = next(iter(first_records(input, preparation.options)), None)
    advised = preparation.recipe.advise(first) if isinstance(first, Mapping) else {}
    return _read_by(preparation.command, advised | more) if advised else ""


def command_for_shape(settings: Settings, input: Input) -> str:
    """The same, for settings from which no recipe can be made."""
    first = next(iter(first_records(input, ReadOptions.of(settings))), None)
    advised = settings_for(first) if isinstance(first, Mapping) else {}
    return _read_by(command_line(settings), advised | ({"chat": True} if settings.chat else {})) if advised else ""


def _read_by(command: str, advised: dict[str, Any]) -> str:
    if not command:
        return f"Pass {' and '.join(option(name, value) for name, value in advised.items())}."
    flags = shlex.join(word for name, value in advised.items() for word in _as_flags(name, value))
    return f"Records of this shape are read by:\n  {command} {flags}"


def command_line(settings: Settings) -> str:
    """The command for these settings, less those that name a record's fields. Empty if none can say them."""
    asked = changed_values(Settings, settings)
    inputs = [settings.inputs] if isinstance(settings.inputs, _PATH) else settings.inputs
    is_named = isinstance(settings.inputs, (*_PATH, Paths))  # any other list may hold the texts themselves
    if not is_named or not isinstance(asked.get("tokenizer", ""), _PATH):
        return ""
    words = ["tokenloom", "prepare", *map(str, inputs)]
    for field in in_order(Settings):
        says_the_shape = field.name in ("text_field", "chat") or (
            field.name.endswith("_field") and hasattr(RecordSettings, field.name)
        )
        if field.name in asked and not (field.name == "inputs" or says_the_shape or not about_of(field).has_flag):
            words += _as_flags(field.name, asked[field.name])
    return shlex.join(words)


def _as_flags(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, bool):
        yield flag_of(name if value else f"no_{name}")
        return
    if isinstance(value, Mapping):
        pairs = [f"{key}={each}" for key, each in value.items()]
        value = ",".join(pairs) if name == "splits" else pairs
    for each in value if isinstance(value, list | tuple) else [value]:
        yield from (flag_of(name), str(each))

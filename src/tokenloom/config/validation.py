"""Plain data to validated entries, with errors that give the file and the key's path."""

import functools
import typing
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from tokenloom.config import models
from tokenloom.config.blend_file import VERSION, VERSION_KEY
from tokenloom.errors import TokenloomError, check_version, suggest, warn

T = TypeVar("T")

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

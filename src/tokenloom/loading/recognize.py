"""Is this raw text, or tokenized data? Some functions take either, and `load` takes only tokens."""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Mapping

from tokenloom import storage
from tokenloom.datasets.dataset import Dataset
from tokenloom.errors import TokenloomError
from tokenloom.inputs.formats import format_of
from tokenloom.shards.lookup import shard_at
from tokenloom.tree.names import FAST_LLM_CONFIG

_LARGEST_JSON_CONFIG = 1 << 20
_ONLY_RAW_TEXT = ("hf://", "http://", "https://")

_HEAD_BYTES = 1 << 16
_JSON_RECORDS = re.compile(r"\s*(\[\s*\{|\{[^\n]*\}\s*\n\s*\{)")  # an array of objects, or one on each line
_PATH = re.compile(r"[\w.~:/@+=,-]*[/_\d][\w.@+=,-]*\w")


def is_tokenized(given: object, text_field: str) -> bool:
    """Whether it is for `tl.load`. A JSON object that has the `text_field` is a record, and not a config."""
    if not isinstance(given, str | os.PathLike):
        return isinstance(given, Dataset) or (isinstance(given, Mapping) and "type" in given)
    if os.fspath(given).lower().startswith(_ONLY_RAW_TEXT):
        return False
    path = storage.absolute(given)
    entry = storage.stat(path)
    if entry and entry.is_folder:
        from tokenloom.inputs.folders import FolderNames  # `load` does not need it

        names = storage.list_folder(path)
        return FolderNames(path, names).is_ours or any(map(FAST_LLM_CONFIG.fullmatch, names))
    if entry and path.lower().endswith(".json") and 0 < entry.size <= _LARGEST_JSON_CONFIG:
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            keys = json.loads(storage.read_bytes(path)).keys()
            return bool(keys & {"type", "config"}) and text_field.partition(".")[0] not in keys
    return path.lower().endswith((".yaml", ".yml")) or (not format_of(path) and shard_at(path) is not None)


def refuse_raw_text(path: str) -> None:
    """Someone who hands `load` text is told how to get tokens."""
    if _is_raw_text(path):
        raise TokenloomError(
            f"{path} holds text or records, and not tokens or a config. Tokenize it first: `tokenloom prepare "
            f"{shlex.quote(path)} --out DIR --tokenizer NAME`, and then pass DIR."
        )


def _is_raw_text(path: str) -> bool:
    """By its suffix. Only `.json` may also be a config, and `.txt` Megatron's list of weights and prefixes."""
    suffix = path.rpartition(".")[2].lower()
    if suffix not in ("json", "txt"):
        return format_of(path) is not None
    head = storage.read_ends(path, _HEAD_BYTES)[1].decode(errors="ignore").replace("\0", "").lstrip("\ufeff")
    if suffix == "json":
        return _JSON_RECORDS.match(head) is not None
    words = head.split()[:2]
    places = [place for word in words for place in (storage.join(storage.parent(path), word), storage.absolute(word))]
    return not all(map(_PATH.fullmatch, words[-1:])) and not any(
        shard_at(p) for p in places if len(p) < 255 and "://" not in p
    )

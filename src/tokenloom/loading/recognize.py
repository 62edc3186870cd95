"""For the functions that take either raw text or tokenized data: which is this?"""

import contextlib
import json
import os
from collections.abc import Mapping

from tokenloom import storage
from tokenloom.datasets.dataset import Dataset
from tokenloom.inputs.folder_rules import Folder
from tokenloom.inputs.formats import format_of
from tokenloom.shards.lookup import shard_at
from tokenloom.tree.splits import FAST_LLM_CONFIG

_LARGEST_JSON_CONFIG = 1 << 20
_ONLY_RAW_TEXT = ("hf://", "http://", "https://")


def is_tokenized(given: object, text_field: str) -> bool:
    """Whether it is for `tl.load`. A JSON object that has the `text_field` is a record, and not a config."""
    if not isinstance(given, str | os.PathLike):
        return isinstance(given, Dataset) or (isinstance(given, Mapping) and "type" in given)
    if os.fspath(given).lower().startswith(_ONLY_RAW_TEXT):
        return False
    path = storage.absolute(given)
    entry = storage.stat(path)
    if entry and entry.is_folder:
        names = storage.list_folder(path)
        return Folder(path, names).is_ours or any(map(FAST_LLM_CONFIG.fullmatch, names))
    if entry and path.lower().endswith(".json") and 0 < entry.size <= _LARGEST_JSON_CONFIG:
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            keys = json.loads(storage.read_bytes(path)).keys()
            return bool(keys & {"type", "config"}) and text_field.partition(".")[0] not in keys
    return path.lower().endswith((".yaml", ".yml")) or (not format_of(path) and shard_at(path) is not None)

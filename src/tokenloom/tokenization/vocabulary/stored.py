"""A vocabulary on disk: our versioned JSON, or flair's dictionary pickle.

    {"type": "tokenloom-vocabulary", "version": 1, "unknown_id": 0, "ids": {"<unk>": 0, "e": 1}}

Ids are stored beside their items, because a flair dictionary that lost an item has a gap in them.
"""

import io
import json
import pickle
from typing import Any, NamedTuple, NoReturn

from tokenloom import storage
from tokenloom.errors import TokenloomError, check_version
from tokenloom.storage.text import decode

UNKNOWN = "<unk>"
PICKLE_SUFFIXES = (".pkl", ".pickle")

_TYPE, _VERSION = "tokenloom-vocabulary", 1
_MAX_FILE_BYTES = 512 << 20
_MAX_ID = (1 << 31) - 2  # shards hold int32
_REMEDY = "Give a file written by `tokenloom vocab` or by flair's Dictionary.save."


class IdTable(NamedTuple):
    """All that is stored of a vocabulary."""

    ids: dict[str, int]
    unknown_id: int | None


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and loading that could run code")


def read_vocabulary(path: str) -> IdTable:
    data = storage.read_bytes(path, _MAX_FILE_BYTES)
    text = decode(data, "replace")
    if not text.lstrip().startswith("{"):
        return _from_pickle(path, data)
    return from_json(path, data)


def is_vocabulary_json(definition: str) -> bool:
    try:  # the search spares us from parsing every tokenizer.json
        return f'"{_TYPE}"' in definition and json.loads(definition)["type"] == _TYPE
    except (ValueError, KeyError, TypeError):
        return f'"type": "{_TYPE}"' in definition[:100]  # ours but damaged, as `from_json` will say


def is_pickle(path: str) -> bool:
    return path.lower().endswith(PICKLE_SUFFIXES) or storage.read_ends(path, 1)[1].startswith(pickle.PROTO)


def from_json(name: str, text: str | bytes) -> IdTable:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TokenloomError(f"{name}: damaged ({error}). Restore it from a copy, or make it again.") from error
    if content.get("type") != _TYPE:
        raise TokenloomError(f"{name}: not a vocabulary. {_REMEDY}")
    check_version(name, content.get("version"), _VERSION)
    return checked(name, content.get("ids"), content.get("unknown_id"))


def to_json(table: IdTable) -> bytes:
    return storage.json_bytes({"type": _TYPE, "version": _VERSION, "unknown_id": table.unknown_id, "ids": table.ids})


def from_flair(name: str, item2idx: Any, add_unk: bool) -> IdTable:
    """flair sends unknown items to 0, wherever `<unk>` stands."""
    try:
        ids = {item.decode(): number for item, number in item2idx.items()}
    except (AttributeError, UnicodeDecodeError):
        raise TokenloomError(f"{name}: item2idx does not map UTF-8 bytes to ids. {_REMEDY}") from None
    return checked(name, ids, 0 if add_unk else None)


def _from_pickle(path: str, data: bytes) -> IdTable:
    try:
        content = _PlainUnpickler(io.BytesIO(data), encoding="bytes").load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise TokenloomError(f"{path}: neither JSON nor a plain pickle ({error}). {_REMEDY}") from error
    item2idx = content.get("item2idx", content.get(b"item2idx")) if isinstance(content, dict) else None
    if not isinstance(item2idx, dict):
        raise TokenloomError(f"{path}: the pickle has no item2idx. {_REMEDY}")
    return from_flair(path, item2idx, UNKNOWN.encode() in item2idx)


def to_pickle(path: str, table: IdTable) -> bytes:
    if UNKNOWN in table.ids and table.unknown_id:
        raise TokenloomError(f"{path}: flair gives unknown items the id 0. Put {UNKNOWN} first, or save as JSON.")
    item2idx = {item.encode(): table.ids[item] for item in sorted(table.ids, key=table.ids.__getitem__)}
    return pickle.dumps({"idx2item": list(item2idx), "item2idx": item2idx}, protocol=4)


def checked(name: str, ids: Any, unknown_id: Any) -> IdTable:
    if not isinstance(ids, dict):
        raise TokenloomError(f'{name}: "ids" must map items to ids. {_REMEDY}')
    for item, number in [*ids.items(), (UNKNOWN, 0 if unknown_id is None else unknown_id)]:
        if type(number) is not int or not 0 <= number <= _MAX_ID:
            raise TokenloomError(f"{name}: the id of {item!r:.40} must be a whole number from 0 to {_MAX_ID:,}.")
    try:
        "".join(ids).encode()
    except UnicodeEncodeError:
        raise TokenloomError(f"{name}: an item holds a lone surrogate, which is not text. Remove it.") from None
    return IdTable(ids, unknown_id)

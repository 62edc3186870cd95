"""`load` opens tokens. Someone who hands it text is told how to get there."""

import re
import shlex

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.inputs.formats import format_of
from tokenloom.shards.lookup import shard_at

_HEAD_BYTES = 1 << 16
_JSON_RECORDS = re.compile(r"\s*(\[\s*\{|\{[^\n]*\}\s*\n\s*\{)")  # an array of objects, or one on each line
_PATH = re.compile(r"[\w.~:/@+=,-]*[/_\d][\w.@+=,-]*\w")


def refuse_raw_text(path: str) -> None:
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

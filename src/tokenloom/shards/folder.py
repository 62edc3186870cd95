"""The files that end a prepared folder. The manifest is the last of all."""

from typing import Any

from tokenloom import storage
from tokenloom.arrays import digest
from tokenloom.errors import TokenloomError
from tokenloom.jobs.ledger import MANIFEST

VERSION = 1
TOKENIZER = "tokenloom.tokenizer.json"
SKIPPED = "skipped.jsonl"


def write_manifest(folder: str, content: dict[str, Any]) -> None:
    content = {"version": VERSION, **content}
    storage.write_json(f"{folder}/{MANIFEST}", content | {"checksum": digest(content)})


def read_manifest(folder: str) -> dict[str, Any] | None:
    """None unless the folder is ours and finished."""
    path = f"{folder}/{MANIFEST}"
    if not storage.is_file(path):
        return None
    remedy = "Delete it and run the same `tokenloom prepare` again."
    content = storage.read_json(path, VERSION, remedy=remedy)
    if content.pop("checksum", None) != digest(content):
        raise TokenloomError(f"{path}: changed or damaged. {remedy}")
    return content

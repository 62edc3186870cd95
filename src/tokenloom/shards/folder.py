"""The layout of a prepared folder, and how to tell whether it is finished."""

import re
from typing import Any

from tokenloom import storage
from tokenloom.arrays import digest
from tokenloom.errors import TokenloomError

VERSION = 1
MANIFEST = "tokenloom.json"  # written last of all
TOKENIZER = "tokenloom.tokenizer.json"
SKIPPED = "skipped.jsonl"
WORK = ".tokenloom"  # the run's record and its receipts
RUN = f"{WORK}/run.json"
RECEIPT = re.compile(r"(?P<unit>\d{6})-(?P<commit>\d{5})(?P<last>-last)?\.json")
START_OVER = "Delete the folder and run the same `tokenloom prepare` again."


def receipt_name(unit: int, commit: int, last: bool) -> str:
    ending = "-last.json" if last else ".json"
    return f"{unit:06d}-{commit:05d}{ending}"


def write_manifest(folder: str, content: dict[str, Any]) -> None:
    content = {"version": VERSION, **content}
    storage.write_json(f"{folder}/{MANIFEST}", content | {"checksum": digest(content)})


def read_manifest(folder: str) -> dict[str, Any] | None:
    """None unless the folder is ours and finished."""
    path = f"{folder}/{MANIFEST}"
    if not storage.exists(path):
        return None
    remedy = "Delete it and run the same `tokenloom prepare` again."
    content = storage.read_json(path, VERSION, remedy=remedy)
    if content.pop("checksum", None) != digest(content):
        raise TokenloomError(f"{path}: changed or damaged. {remedy}")
    return content


def progress(folder: str) -> tuple[int, list[int]] | None:
    """The number of work units, and those not yet done. None unless the folder is ours and unfinished."""
    if storage.exists(f"{folder}/{MANIFEST}") or not storage.exists(f"{folder}/{RUN}"):
        return None
    units = storage.read_json(f"{folder}/{RUN}", VERSION, {"units": int}, START_OVER)["units"]
    receipts = filter(None, map(RECEIPT.fullmatch, storage.list_folder(f"{folder}/{WORK}")))
    return units, sorted(set(range(units)) - {int(receipt["unit"]) for receipt in receipts if receipt["last"]})


def refuse_unfinished(folder: str) -> None:
    if state := progress(folder):
        units, missing = state
        raise TokenloomError(
            f"{folder} is unfinished: {units - len(missing)} of {units} work units are done. Its `tokenloom prepare` "
            "is still running, or was stopped; run the same command again to finish it."
        )

"""What `prepare` notes of a commit, a shard for each split: where the next starts, and what was counted or skipped."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.inputs.base import Input
from tokenloom.inputs.blocks import BadRecord
from tokenloom.jobs.ledger import MAKE_IT_ANEW, WORK, Receipt
from tokenloom.shards.description import FILES_SHAPE

AUDIT_MISMATCHES = "audit_mismatches"
SKIP_LOG = ".skipped.jsonl"


@dataclass
class Cursor:
    """A place in a unit."""

    range_number: int = 0
    blocks: int = 0  # already read in that range,
    rows: int = 0  # and the lines that they advanced


@dataclass
class ShardReceipt(Receipt):
    SHAPE: ClassVar[dict[str, Any]] = Receipt.SHAPE | {
        "cursor": {"piece": int, "blocks": int, "rows": int},
        "encoder": str,
        "counts": {str: int},
        "bad": [{"source": str, "row_word": str, "row": int, "after_unit": (int, None), "reason": str}],
        "shards": [{"name": str, "split": str, "fingerprint": str, "counts": {str: int}, "files": FILES_SHAPE}],
        "skip_log?": ({"records": int, "size": int}, None),
        "read?": str,
    }

    cursor: Cursor = field(default_factory=Cursor)  # where the next commit starts
    encoder: str = ""
    counts: dict[str, int] = field(default_factory=dict)
    bad: list[dict[str, Any]] = field(default_factory=list)  # of version 1: source, row_word, row, after_unit, reason
    shards: list[dict[str, Any]] = field(default_factory=list)  # name, split, counts, fingerprint, files, columns
    skip_log: dict[str, int] | None = None  # records, size
    read: str = ""  # a hash of the checksums of its blocks, which tells if an input still has the same content

    @property
    def num_bad(self) -> int:
        return self.skip_log["records"] if self.skip_log else len(self.bad)

    @property
    def is_by_reference(self) -> bool:
        """Whether it was made without the fast path, after a failed audit."""
        return bool(self.counts.get(AUDIT_MISMATCHES))

    @property
    def skip_log_name(self) -> str:
        return f"{WORK}/{self.unit:06d}-{self.commit:05d}{SKIP_LOG}"

    def as_stored(self) -> dict[str, Any]:
        content, cursor = super().as_stored(), self.cursor
        del content["sizes"]  # `shards` and `skip_log` say them
        return content | {"cursor": {"piece": cursor.range_number, "blocks": cursor.blocks, "rows": cursor.rows}}

    @classmethod
    def from_stored(cls, content: dict[str, Any]) -> Self:
        cursor = Cursor(*(content["cursor"][key] for key in ("piece", "blocks", "rows")))
        receipt = super().from_stored(content | {"cursor": cursor})
        for shard in receipt.shards:
            receipt.sizes |= {shard["name"] + suffix: facts["size"] for suffix, facts in shard["files"].items()}
        if receipt.skip_log:
            receipt.sizes[receipt.skip_log_name] = receipt.skip_log["size"]
        return receipt


class SkipLog:
    """The bad records that one commit left out. They go to a file as they come, so their number costs no memory."""

    def __init__(self, path: str) -> None:
        self._path, self._count = path, 0
        self._file: storage.NewFile | None = None

    def add(self, input: Input, bad: BadRecord, rows_before: int, after_unit: int | None) -> None:
        self._file = self._file or storage.NewFile(self._path)
        place = {"source": input.name, "row_word": input.row_word, "row": rows_before + bad.row}
        entry = place | {"after_unit": after_unit, "reason": bad.stored_message}
        self._file.write(storage.json_bytes(entry, indent=None))
        self._count += 1

    def commit(self) -> dict[str, int] | None:
        """What the receipt says of the file, if there is one."""
        if self._file is None:
            return None
        self._file.commit()
        return {"records": self._count, "size": self._file.size}

    def discard(self) -> None:
        if self._file:
            self._file.discard()


def skipped_records(out: str, receipts: list[ShardReceipt], rows_before: dict[str, int]) -> Iterator[dict[str, Any]]:
    """Each as `skipped.jsonl` lists it, with its row counted from the top of its file."""
    for receipt in receipts:
        for bad in _logged(out, receipt):
            row = bad["row"] + rows_before.get(str(bad["after_unit"]), 0)
            yield {"file": bad["source"], bad["row_word"]: row, "reason": bad["reason"]}


def _logged(out: str, receipt: ShardReceipt) -> Iterator[dict[str, Any]]:
    yield from receipt.bad
    if receipt.skip_log:
        with storage.open_stream(path := f"{out}/{receipt.skip_log_name}") as file:
            try:
                yield from map(json.loads, file)
            except ValueError as error:
                raise TokenloomError(f"{path}: damaged ({error}). {MAKE_IT_ANEW}") from error

"""What `prepare` notes of a commit, a shard for each split: where the next starts, and what was counted or skipped."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator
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
_LINES_AT_ONCE = 1024
_REMEMBERED_FAULTS = 256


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

    def add(self, input: Input, bad: Iterable[BadRecord], rows_before: int, after_unit: int | None) -> None:
        name, row_word = input.name, input.row_word
        lines = (
            _log_line(name, row_word, after_unit, each.reason, each.flag_advice) % (rows_before + each.row)
            for each in bad
        )
        while some := list(itertools.islice(lines, _LINES_AT_ONCE)):
            self._file = self._file or storage.NewFile(self._path)
            self._file.write(b"".join(some))
            self._count += len(some)

    def commit(self) -> dict[str, int] | None:
        """What the receipt says of the file, if there is one."""
        if self._file is None:
            return None
        self._file.commit()
        return {"records": self._count, "size": self._file.size}

    def discard(self) -> None:
        if self._file:
            self._file.discard()


def _line_format(before: dict[str, Any], key: str, after: dict[str, Any]) -> bytes:
    """A line of JSON with "%d" for the value of `key`. Most bad records of a file differ in nothing but their row."""
    start, end = (storage.json_bytes(each, indent=None).replace(b"%", b"%%") for each in (before | {key: 0}, after))
    return start.removesuffix(b"0}\n") + b"%d, " + end.removeprefix(b"{")


@functools.lru_cache(_REMEMBERED_FAULTS)
def _log_line(source: str, row_word: str, after_unit: int | None, reason: str, flag_advice: str) -> bytes:
    fault = {"after_unit": after_unit, "reason": BadRecord(0, reason, flag_advice=flag_advice).stored_message}
    return _line_format({"source": source, "row_word": row_word}, "row", fault)


def skipped_lines(out: str, receipts: list[ShardReceipt], rows_before: dict[str, int]) -> Iterator[bytes]:
    """`skipped.jsonl` in pieces of whole lines, with each row counted from the top of its file."""

    def listing(bad: dict[str, Any]) -> tuple[bytes, int]:
        line = _line_format({"file": bad["source"]}, bad["row_word"], {"reason": bad["reason"]})
        return line, rows_before.get(str(bad["after_unit"]), 0)

    @functools.lru_cache(_REMEMBERED_FAULTS)
    def listing_of_logged(start: bytes, end: bytes) -> tuple[bytes, int]:
        return listing(json.loads(start + b"," + end))

    def listed(logged: bytes) -> bytes:
        start, _, rest = logged.partition(b', "row": ')  # within a string, these quotes would be escaped
        row, _, end = rest.partition(b",")
        line, before = listing_of_logged(start, end)
        return line % (before + int(row))

    for receipt in receipts:
        for bad in receipt.bad:
            line, before = listing(bad)
            yield line % (before + bad["row"])
        if receipt.skip_log:
            with storage.open_stream(path := f"{out}/{receipt.skip_log_name}") as file:
                try:
                    while piece := b"".join(map(listed, itertools.islice(file, _LINES_AT_ONCE))):
                        yield piece
                except (ValueError, KeyError) as error:
                    raise TokenloomError(f"{path}: damaged ({error}). {MAKE_IT_ANEW}") from error

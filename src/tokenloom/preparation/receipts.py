"""What `prepare` notes of a commit, a shard for each split: where the next one starts, and what was counted."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from tokenloom.jobs.ledger import WORK, Receipt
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

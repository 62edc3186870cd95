"""A unit is written in one or more commits, each of a shard per split. A receipt says that a commit is complete."""

import itertools
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

from tokenloom import storage
from tokenloom.arrays import digest
from tokenloom.errors import TokenloomError
from tokenloom.preparation.job import Unit
from tokenloom.shards import folder
from tokenloom.shards.description import FILES_SHAPE
from tokenloom.storage import overlapped

AUDIT_MISMATCHES = "audit_mismatches"
SKIP_LOG = ".skipped.jsonl"
_VERSION = 2  # version 1 has no checksums, and lists its bad records itself
MAKE_IT_ANEW = "Delete it and run the same command again, which makes it anew."
_SHAPE = {
    "unit": int,
    "chunk": int,
    "key": str,
    "last": bool,
    "cursor": {"piece": int, "blocks": int, "rows": int},
    "encoder": str,
    "counts": {str: int},
    "bad": [{"source": str, "row_word": str, "row": int, "after_unit": (int, None), "reason": str}],
    "shards": [{"name": str, "split": str, "fingerprint": str, "counts": {str: int}, "files": FILES_SHAPE}],
    "skip_log?": ({"records": int, "size": int}, None),
    "read?": str,
}
_LISTING_PAYS = 50  # from one unit in this many, a listing of all files costs less than a request for each


@dataclass
class Cursor:
    """A place in a unit."""

    range_number: int = 0
    blocks: int = 0  # already read in that range,
    rows: int = 0  # and the lines that they advanced


@dataclass
class Receipt:
    unit: int
    commit: int
    key: str
    last: bool = False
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
    def files(self) -> dict[str, dict[str, Any]]:
        return {shard["name"] + suffix: facts for shard in self.shards for suffix, facts in shard["files"].items()}

    def path(self, out: str) -> str:
        return f"{out}/{folder.WORK}/{folder.receipt_name(self.unit, self.commit, self.last)}"

    def skip_log_path(self, out: str) -> str:
        return f"{out}/{folder.WORK}/{self.unit:06d}-{self.commit:05d}{SKIP_LOG}"

    def write(self, out: str) -> None:
        content = _renamed(asdict(self), "commit", "chunk")
        content["cursor"] = _renamed(content["cursor"], "range_number", "piece")
        storage.write_json(self.path(out), {"version": _VERSION, **content, "checksum": digest(content)}, indent=None)

    def is_whole(self, out: str) -> bool:
        entries = ((storage.stat(f"{out}/{name}"), facts["size"]) for name, facts in self.files.items())
        return all(entry is not None and entry.size == size for entry, size in entries) and self.has_its_log(out)

    def has_its_log(self, out: str) -> bool:
        if not self.skip_log:
            return True
        entry = storage.stat(self.skip_log_path(out))
        return entry is not None and entry.size == self.skip_log["size"]


def _read(path: str) -> Receipt:
    content = storage.read_json(path, _VERSION, _SHAPE, MAKE_IT_ANEW)
    if content.pop("version") > 1 and content.pop("checksum", None) != digest(content):
        raise TokenloomError(f"{path}: damaged (its checksum is wrong). {MAKE_IT_ANEW}")
    content["cursor"] = Cursor(*(content["cursor"][key] for key in ("piece", "blocks", "rows")))
    known = {key: value for key, value in content.items() if key in _SHAPE or f"{key}?" in _SHAPE}
    return Receipt(**_renamed(known, "chunk", "commit"))


def _renamed(content: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    """The stored format has its own names for two fields."""
    return {new if key == old else key: value for key, value in content.items()}


def receipt_names(out: str) -> list[str]:
    """In order of unit and commit. A name alone says whose a receipt is, and whether it ends its unit."""
    return list(filter(folder.RECEIPT.fullmatch, storage.list_folder(f"{out}/{folder.WORK}")))


def ended_units(names: list[str]) -> set[int]:
    return {int(match["unit"]) for match in map(folder.RECEIPT.fullmatch, names) if match and match["last"]}


def read_receipts(out: str, names: list[str]) -> list[Receipt]:
    return overlapped(_read, [f"{out}/{folder.WORK}/{name}" for name in names], storage.is_url(out))


def complete_units(out: str, units: list[Unit], names: list[str]) -> dict[int, list[Receipt]]:
    """The receipts of each of these units whose every commit is there and whole. No others are read."""
    ended = ended_units(names)
    keys = {unit.number: unit.key for unit in units if unit.number in ended}
    receipts = read_receipts(out, [name for name in names if int(name.partition("-")[0]) in keys])
    if any(receipt.key != keys[receipt.unit] for receipt in receipts):
        raise mixed_runs(out)
    if storage.is_url(out) and len(keys) * _LISTING_PAYS > len(ended):
        sizes = {(name, entry.size) for name, entry in storage.scan_folder(out).items()}
        whole = [
            all((name, facts["size"]) in sizes for name, facts in each.files.items()) and each.has_its_log(out)
            for each in receipts
        ]
    else:
        whole = overlapped(lambda receipt: receipt.is_whole(out), receipts, storage.is_url(out))
    grouped = itertools.groupby(itertools.compress(receipts, whole), lambda receipt: receipt.unit)
    chains = {number: list(chain) for number, chain in grouped}
    return {number: chain for number, chain in chains.items() if chain[-1].last and chain[-1].commit == len(chain) - 1}


def mixed_runs(out: str) -> TokenloomError:
    return TokenloomError(
        f"A run with other inputs or settings wrote to {out} at the same time. Stop it, and pass --overwrite or pick "
        "another --out. All parts need the same command."
    )


def latest_receipt(out: str, unit: int, key: str) -> Receipt | None:
    """The end of the unit's unbroken run of commits."""
    latest = None
    while latest is None or not latest.last:
        commit = latest.commit + 1 if latest else 0
        paths = (Receipt(unit, commit, key, last).path(out) for last in (False, True))
        receipt = next(map(_read, filter(storage.exists, paths)), None)
        if receipt is None or receipt.key != key or not receipt.is_whole(out):
            break
        latest = receipt
    return latest


def withdraw(out: str, numbers: Collection[int]) -> None:
    """Undo all commits of these units. The last goes first, so that a kill leaves earlier ones to go on from."""
    names = [name for name in receipt_names(out) if int(name.partition("-")[0]) in numbers]
    for receipt in reversed(read_receipts(out, names)):
        for path in (*(f"{out}/{name}" for name in receipt.files), receipt.skip_log_path(out), receipt.path(out)):
            storage.remove(path)

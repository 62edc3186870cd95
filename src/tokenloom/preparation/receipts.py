"""A receipt says that one chunk of a unit (a shard per split) is committed, and where the next chunk starts."""

from dataclasses import asdict, dataclass, field
from typing import Any

from tokenloom import storage
from tokenloom.shards import folder
from tokenloom.storage.random_access import overlapped


@dataclass
class Cursor:
    """A place in a unit."""

    piece: int = 0
    blocks: int = 0  # already read in that piece,
    rows: int = 0  # and the lines that they advanced


@dataclass
class Receipt:
    unit: int
    chunk: int
    key: str
    last: bool = False
    cursor: Cursor = field(default_factory=Cursor)
    encoder: str = ""
    counts: dict[str, int] = field(default_factory=dict)
    bad: list[dict[str, Any]] = field(default_factory=list)  # source, row_word, row, after_unit, reason
    shards: list[dict[str, Any]] = field(default_factory=list)  # name, split, counts, fingerprint, files

    @property
    def files(self) -> dict[str, dict[str, Any]]:
        return {shard["name"] + suffix: facts for shard in self.shards for suffix, facts in shard["files"].items()}

    def path(self, out: str) -> str:
        return f"{out}/{folder.WORK}/{folder.receipt_name(self.unit, self.chunk, self.last)}"

    def write(self, out: str) -> None:
        storage.write_json(self.path(out), {"version": folder.VERSION, **asdict(self)}, indent=None)

    def is_whole(self, out: str) -> bool:
        entries = ((storage.stat(f"{out}/{name}"), facts["size"]) for name, facts in self.files.items())
        return all(entry is not None and entry.size == size for entry, size in entries)


def _read(path: str) -> Receipt:
    content = storage.read_json(path, folder.VERSION)
    del content["version"]
    content["cursor"] = Cursor(**content["cursor"])
    return Receipt(**content)


def read_receipts(out: str) -> list[Receipt]:
    """In order of unit and chunk."""
    names = filter(folder.RECEIPT.fullmatch, storage.list_folder(f"{out}/{folder.WORK}"))
    return overlapped(_read, [f"{out}/{folder.WORK}/{name}" for name in names], storage.is_url(out))


def latest_receipt(out: str, unit: int, key: str) -> Receipt | None:
    """The end of the unit's unbroken run of committed chunks."""
    latest = None
    while latest is None or not latest.last:
        chunk = latest.chunk + 1 if latest else 0
        paths = (Receipt(unit, chunk, key, last).path(out) for last in (False, True))
        receipt = next(map(_read, filter(storage.exists, paths)), None)
        if receipt is None or receipt.key != key or not receipt.is_whole(out):
            break
        latest = receipt
    return latest

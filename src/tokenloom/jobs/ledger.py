"""What a folder knows of the job that writes it: the plan, and a receipt for all that is done.

The plan is recorded before any other file is written, so files without a plan are someone else's. A unit is written in
one or more commits, and the receipt of a commit follows its files.
"""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

from tokenloom import storage
from tokenloom.arrays import digest
from tokenloom.errors import TokenloomError
from tokenloom.storage import overlapped

WORK = ".tokenloom"
MANIFEST = "tokenloom.json"  # what `prepare` writes last
SELECTION = "tokenloom.selection.json"  # and what ends a selection
MAKE_IT_ANEW = "Delete it and run the same command again, which makes it anew."

_PLAN, _PLAN_VERSION = "run.json", 1
_PLAN_SHAPE = {"plan": str, "units": int, "settings": dict, "command?": str, "last_file?": (str, None)}
_RECEIPT = re.compile(r"(?P<unit>\d{6,})-\d{5}(?P<last>-last)?\.json")
_RECEIPT_VERSION = 2  # version 1 has no checksum
_LISTING_PAYS = 50  # from one unit in this many, a listing of all files costs less than a request for each


class Plan(NamedTuple):
    key: str  # changes with all that decides a byte of the result
    units: int
    settings: dict[str, Any]
    command: str = "prepare"
    last_file: str | None = MANIFEST  # ends the job; without one, the last receipt does


class KeyedUnit(Protocol):
    @property
    def number(self) -> int: ...

    @property
    def key(self) -> str:
        """Changes with all that decides a byte of the unit's files."""


@dataclass
class Receipt:
    """Says that a commit is complete. A job that has more to note adds fields, and their stored shape."""

    SHAPE: ClassVar[dict[str, Any]] = {"unit": int, "chunk": int, "key": str, "last": bool, "sizes?": {str: int}}

    unit: int
    commit: int
    key: str
    last: bool = False
    sizes: dict[str, int] = field(default_factory=dict)  # of its files, by their paths within the folder

    def as_stored(self) -> dict[str, Any]:
        return {"chunk" if key == "commit" else key: value for key, value in asdict(self).items()}

    @classmethod
    def from_stored(cls, content: dict[str, Any]) -> Self:
        known = {each.name: content[each.name] for each in fields(cls) if each.name in content}
        return cls(**known, commit=content["chunk"])


R = TypeVar("R", bound=Receipt)


class Ledger(Generic[R]):
    """Jobs that share a folder, as exports of its splits do, each have a `section` of their own."""

    def __init__(self, out: str, receipt_type: type[R], section: str = "") -> None:
        self.out, self._receipt_type = out, receipt_type
        self.folder = f"{out}/{WORK}/{section}".rstrip("/")

    def plan(self) -> Plan | None:
        path = f"{self.folder}/{_PLAN}"
        if not storage.is_file(path):
            return None
        content = storage.read_json(path, _PLAN_VERSION, _PLAN_SHAPE, "Delete the folder and run the command again.")
        return Plan(content["plan"], **{name: content[name] for name in Plan._fields[1:] if name in content})

    def write_plan(self, plan: Plan) -> None:
        content = plan._asdict()
        storage.write_json(f"{self.folder}/{_PLAN}", {"version": _PLAN_VERSION, "plan": content.pop("key"), **content})

    def check_still_ours(self, plan: Plan) -> None:
        """Where there are no locks, a job that overwrites cannot tell whether the one before it has ended."""
        if (recorded := self.plan()) is None or recorded.key != plan.key:
            raise self._mixed_jobs()

    def write(self, receipt: R) -> None:
        content = receipt.as_stored()
        stored = {"version": _RECEIPT_VERSION, **content, "checksum": digest(content)}
        storage.write_json(self._path_of(receipt.unit, receipt.commit, receipt.last), stored, indent=None)

    def write_whole(self, unit: KeyedUnit, sizes: dict[str, int]) -> None:
        """The receipt of a unit that is one commit, of files with these paths and sizes."""
        within = {storage.relative(path, self.out): size for path, size in sizes.items()}
        self.write(self._receipt_type(unit.number, 0, unit.key, True, within))

    def names(self) -> list[str]:
        """Of the receipts, in order. A name alone says whose a receipt is, and whether it ends its unit."""
        return list(filter(_RECEIPT.fullmatch, storage.list_folder(self.folder)))

    def receipts(self, names: list[str]) -> list[R]:
        return overlapped(self._read, [f"{self.folder}/{name}" for name in names], storage.is_url(self.out))

    def complete(self, units: Sequence[KeyedUnit], names: list[str]) -> dict[int, list[R]]:
        """The receipts of each of these units whose every commit is there and whole. No others are read."""
        ended = ended_units(names)
        keys = {unit.number: unit.key for unit in units if unit.number in ended}
        receipts = self.receipts(_of_units(names, keys))
        if any(receipt.key != keys[receipt.unit] for receipt in receipts):
            raise self._mixed_jobs()
        if storage.is_url(self.out) and len(keys) * _LISTING_PAYS > len(ended):
            listed = self._listed_sizes(name for receipt in receipts for name in receipt.sizes)
            whole = [receipt.sizes.items() <= listed.items() for receipt in receipts]
        else:
            whole = overlapped(self._is_whole, receipts, storage.is_url(self.out))
        grouped = itertools.groupby(itertools.compress(receipts, whole), lambda receipt: receipt.unit)
        chains = {number: list(chain) for number, chain in grouped}
        return {unit: chain for unit, chain in chains.items() if chain[-1].last and chain[-1].commit == len(chain) - 1}

    def latest(self, unit: KeyedUnit) -> R | None:
        """The end of the unit's unbroken chain of commits."""
        latest = None
        while latest is None or not latest.last:
            paths = (self._path_of(unit.number, latest.commit + 1 if latest else 0, last) for last in (False, True))
            receipt = next(map(self._read, filter(storage.is_file, paths)), None)
            if receipt is None or receipt.key != unit.key or not self._is_whole(receipt):
                break
            latest = receipt
        return latest

    def withdraw(self, units: Collection[int]) -> None:
        """Undo all commits of these units. The last goes first, so that a kill leaves earlier ones to go on from."""
        for receipt in reversed(self.receipts(_of_units(self.names(), units))):
            for name in receipt.sizes:
                storage.remove(f"{self.out}/{name}")
            storage.remove(self._path_of(receipt.unit, receipt.commit, receipt.last))

    def _path_of(self, unit: int, commit: int, last: bool) -> str:
        return f"{self.folder}/{unit:06d}-{commit:05d}{'-last' if last else ''}.json"

    def _read(self, path: str) -> R:
        content = storage.read_json(path, _RECEIPT_VERSION, self._receipt_type.SHAPE, MAKE_IT_ANEW)
        if content.pop("version") > 1 and content.pop("checksum", None) != digest(content):
            raise TokenloomError(f"{path}: damaged (its checksum is wrong). {MAKE_IT_ANEW}")
        return self._receipt_type.from_stored(content)

    def _is_whole(self, receipt: R) -> bool:
        entries = ((storage.stat(f"{self.out}/{name}"), size) for name, size in receipt.sizes.items())
        return all(entry is not None and entry.size == size for entry, size in entries)

    def _listed_sizes(self, names: Iterable[str]) -> dict[str, int]:
        """Of all files that lie beside any of these."""
        prefixes = {name.removesuffix(storage.name(name)) for name in names}
        listings = {prefix: storage.scan_folder(f"{self.out}/{prefix}".rstrip("/")) for prefix in prefixes}
        return {prefix + name: entry.size for prefix, listing in listings.items() for name, entry in listing.items()}

    def _mixed_jobs(self) -> TokenloomError:
        return TokenloomError(
            f"A run with other inputs or settings wrote to {self.out} at the same time. Stop it, and pass "
            "`overwrite=True` or pick another `out`. All parts need the same command."
        )


def ended_units(names: list[str]) -> set[int]:
    return {int(match["unit"]) for match in map(_RECEIPT.fullmatch, names) if match and match["last"]}


def _of_units(names: list[str], units: Collection[int]) -> list[str]:
    return [name for name in names if int(name.partition("-")[0]) in units]


def unfinished_job(out: str) -> tuple[Plan, list[int]] | None:
    """The plan of a job that began in this folder and has not ended, and the units that it has yet to do."""
    if storage.is_file(f"{out}/{MANIFEST}"):  # which spares a listing of all its receipts
        return None
    sections = [name for name, is_folder in storage.list_folder(f"{out}/{WORK}").items() if is_folder]
    for ledger in (Ledger(out, Receipt, section) for section in ["", *sections]):
        if plan := ledger.plan():
            missing = sorted(set(range(plan.units)) - ended_units(ledger.names()))
            if not storage.is_file(f"{out}/{plan.last_file}") if plan.last_file else missing:
                return plan, missing
    return None


def refuse_unfinished(out: str) -> None:
    if found := unfinished_job(out):
        plan, missing = found
        done = f": {plan.units - len(missing)} of {plan.units} work units are done" if plan.units else ""
        raise TokenloomError(
            f"{out} is unfinished{done}. Its `tokenloom {plan.command}` is still running, or was stopped; run the same "
            "command again to finish it."
        )

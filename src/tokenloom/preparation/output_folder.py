"""Take an output folder for a run, without mixing in another run's shards or touching anyone else's files.

The run's record is written before any shard and never removed, so shards without a record are someone else's.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import xxhash

from tokenloom import storage
from tokenloom.arrays import digest
from tokenloom.errors import TokenloomError
from tokenloom.inputs.base import Input
from tokenloom.preparation.job import Job, Unit
from tokenloom.preparation.receipts import SKIP_LOG, mixed_runs, read_receipts, receipt_names
from tokenloom.shards import folder
from tokenloom.shards.description import OUR_NAME
from tokenloom.shards.writer import written_suffixes
from tokenloom.storage import overlapped
from tokenloom.storage.files import naming_failures

_SHARD_FILE = re.compile(f"{OUR_NAME.pattern}({'|'.join(map(re.escape, written_suffixes()))})")
_INPUTS = f"{folder.WORK}/inputs.json"
_RECORD_SHAPE = {"plan": str, "units": int, "settings": {"splits": {str: str}}}


@contextlib.contextmanager
def locked(out: str, wait: bool = False, shared: bool = False) -> Iterator[None]:
    """Parts hold it `shared`. The system drops the lock when its process dies, so none is ever stale."""
    import fcntl

    with naming_failures(out):
        os.makedirs(f"{out}/{folder.WORK}", exist_ok=True)
        file = open(f"{out}/{folder.WORK}/lock", "a+")  # noqa: SIM115
    with file:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise TokenloomError(f"Another run is writing to {out}. Wait for it, or pick another --out.") from None
        except OSError:
            pass  # a file system without locks: commits are idempotent all the same
        yield


def plan_key(units: list[Unit]) -> str:
    return digest([unit.key for unit in units])


def claim(job: Job, inputs: list[Input], units: list[Unit], alone: bool, overwrite: bool) -> None:
    """Leave the folder holding this run's record, and only such shards as this run would write.

    `alone` is False for a part, beside which others may be writing; then no shard is deleted.
    """
    out, plan = job.out, plan_key(units)
    if not overwrite and (_read_record(out) or {}).get("plan") == plan:
        return
    # Listed before the record is read again: a part that started meanwhile wrote that ahead of its shards.
    names = storage.list_folder(out)
    record, manifest = _read_record(out), folder.read_manifest(out)
    earlier = record or manifest  # a copy of a finished folder may lack the hidden record
    is_same = earlier is not None and earlier["plan"] == plan
    if is_same and record and not overwrite:
        return
    kept: set[str] = set()
    if earlier and not is_same and not overwrite:
        kept = _kept_after_mending(job, inputs, units, earlier, is_finished=bool(manifest), alone=alone)

    shards = _shard_files(names, earlier["settings"]["splits"]) if earlier else set()
    results = _unchanged_results(out, names, manifest) if manifest else set()
    to_come = {folder.TOKENIZER, folder.SKIPPED, *(f"{split}.yaml" for split in job.splits)}
    if is_same and not (overwrite and manifest):
        to_come = set()  # this run's last step may have been cut short; it compares their content itself
    if foreign := (_shard_files(names, job.splits) | to_come & set(names)) - shards - results:
        raise foreign_file(f"{out}/{min(foreign)}")

    # In this order, a run that is killed at any step leaves a folder that is plainly unfinished, and still ours.
    if manifest:
        _write_record(out, manifest)
        _remove(out, results)
        _remove(out, [folder.MANIFEST])
    if overwrite:
        logs = [name for name in storage.list_folder(f"{out}/{folder.WORK}") if name.endswith(SKIP_LOG)]
        _remove(f"{out}/{folder.WORK}", [*receipt_names(out), *logs])
    if alone:
        _remove(out, shards - kept)
    listed = [[input.name, input.size, input.version] for input in inputs]
    storage.write_json(f"{out}/{_INPUTS}", {"version": folder.VERSION, "inputs": listed}, indent=None)
    _write_record(out, {"plan": plan, "units": len(units), "settings": job.recorded})


def earlier_run(out: str) -> dict[str, Any] | None:
    """The plan and settings of the run that the folder holds, if it holds one."""
    return _read_record(out) or folder.read_manifest(out)


def check_still_ours(out: str, units: list[Unit]) -> None:
    """Where there is no lock, two different runs that start together can both find the folder empty."""
    if (_read_record(out) or {}).get("plan") != plan_key(units):
        raise mixed_runs(out)


def recorded_inputs(out: str) -> dict[str, list[Any]]:
    """The size and version of each input of the folder's run, by name."""
    if not storage.exists(f"{out}/{_INPUTS}"):
        return {}
    remedy = "Delete it: it serves only to tell which input has changed."
    listed = storage.read_json(f"{out}/{_INPUTS}", folder.VERSION, {"inputs": [[(str, int)]]}, remedy)["inputs"]
    return {each[0]: each[1:] for each in listed if len(each) == 3}


def remove_partial_files(out: str) -> None:
    for place in (out, f"{out}/{folder.WORK}"):
        _remove(place, filter(storage.is_partial, storage.list_folder(place)))


def foreign_file(path: str) -> TokenloomError:
    return TokenloomError(f"{path} is in the way, and is not as tokenloom wrote it. Move it, or pick another --out.")


def _read_record(out: str) -> dict[str, Any] | None:
    path = f"{out}/{folder.RUN}"
    return storage.read_json(path, folder.VERSION, _RECORD_SHAPE, folder.START_OVER) if storage.exists(path) else None


def _write_record(out: str, run: dict[str, Any]) -> None:
    record = {key: run[key] for key in ("plan", "units", "settings")}
    storage.write_json(f"{out}/{folder.RUN}", {"version": folder.VERSION, **record})


def _remove(place: str, names: Iterable[str]) -> None:
    overlapped(storage.remove, [f"{place}/{name}" for name in sorted(names)], storage.is_url(place))


def _shard_files(names: Iterable[str], splits: Collection[str]) -> set[str]:
    return {name for name in names if (match := _SHARD_FILE.fullmatch(name)) and match["split"] in splits}


def _unchanged_results(out: str, names: Collection[str], manifest: dict[str, Any]) -> set[str]:
    """The configs and the like that a finished run wrote, unless someone has edited them since."""
    written = {name: facts["xxh3"] for name, facts in manifest["files"].items() if not _SHARD_FILE.fullmatch(name)}
    found = (name for name in written if name in names)
    return {name for name in found if checksum_of(f"{out}/{name}") == written[name]}


def checksum_of(path: str) -> str:
    content = xxhash.xxh3_64()
    with storage.open_stream(path) as file:
        while piece := file.read(1 << 20):
            content.update(piece)
    return content.hexdigest()


def _kept_after_mending(
    job: Job, inputs: list[Input], units: list[Unit], earlier: dict[str, Any], is_finished: bool, alone: bool
) -> set[str]:
    """A run that failed may be changed and started again, so long as all the files that it committed still hold."""
    remedy = "pick another --out, or pass --overwrite to replace what tokenloom wrote there"
    if not is_finished:
        receipts = read_receipts(job.out, receipt_names(job.out))
        if all(each.unit < len(units) and each.key == units[each.unit].key for each in receipts):
            if alone:
                return {name for receipt in receipts for name in receipt.files}
            remedy = "if the change is meant, stop all parts and start the command once without --part"
    difference = _difference(job.out, earlier["settings"], job, inputs)
    raise TokenloomError(f"{job.out} holds a run whose {difference}. Old and new shards are never mixed: {remedy}.")


def _difference(out: str, settings: dict[str, Any], job: Job, inputs: list[Input]) -> str:
    for key in job.recorded | settings:
        if settings.get(key) != (value := job.recorded.get(key)):
            detail = (
                "" if key in ("tokenizer", "chat_template") else f": it was {settings.get(key)}, and is now {value}"
            )
            return f'setting "{key}" differs{detail}'
    if not (before := recorded_inputs(out)):
        return "inputs differ"
    now = {input.name: [input.size, input.version] for input in inputs}
    for name in [*now, *before]:
        if before.get(name) != now.get(name):
            change = "is new" if name not in before else "is gone" if name not in now else "has changed"
            return f"inputs differ: {name} {change}"
    return "inputs came in another order"

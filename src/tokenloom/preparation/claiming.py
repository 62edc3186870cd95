"""Take an output folder for a run, without mixing in another run's shards or touching anyone else's files."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import xxhash

from tokenloom import storage
from tokenloom.arrays import digest
from tokenloom.errors import TokenloomError
from tokenloom.preparation.job import Job, Unit
from tokenloom.preparation.receipts import read_receipts
from tokenloom.shards import folder
from tokenloom.shards.description import DESCRIPTION, ORIGINS, OUR_NAME
from tokenloom.sources.blocks import Source
from tokenloom.storage.files import naming_failures

_SUFFIXES = (".bin", ".idx", ".mask", ".fast_llm_dataset", ORIGINS, DESCRIPTION)
_SHARD_FILE = re.compile(f"{OUR_NAME.pattern}({'|'.join(map(re.escape, _SUFFIXES))})")
_INPUTS = f"{folder.WORK}/inputs.json"


@contextlib.contextmanager
def locked(out: str, wait: bool = False) -> Iterator[None]:
    """The system drops the lock when its process dies, so none is ever stale."""
    import fcntl

    with naming_failures(out):
        os.makedirs(f"{out}/{folder.WORK}", exist_ok=True)
        file = open(f"{out}/{folder.WORK}/lock", "a")  # noqa: SIM115
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise TokenloomError(f"Another run is writing to {out}. Wait for it, or pick another --out.") from None
        except OSError:
            pass  # a file system without locks: commits are idempotent all the same
        yield


def plan_key(units: list[Unit]) -> str:
    return digest([unit.key for unit in units])


def claim(job: Job, sources: list[Source], units: list[Unit], alone: bool, overwrite: bool) -> None:
    """Leave the folder holding this run's record, and only such shards as this run would write.

    `alone` is False for a part, beside which others may be writing; then nothing is deleted.
    """
    out = job.out
    manifest = folder.read_manifest(out)
    has_record = storage.exists(f"{out}/{folder.RUN}")
    earlier = storage.read_json(f"{out}/{folder.RUN}", folder.VERSION) if has_record else manifest
    receipts = read_receipts(out)
    is_same = earlier is not None and earlier["plan"] == plan_key(units)
    if earlier and not is_same and not overwrite:
        # A run that failed may be mended and started again, so long as all that it committed still holds.
        still_hold = all(each.unit < len(units) and each.key == units[each.unit].key for each in receipts)
        if manifest or not alone or not still_hold:
            raise TokenloomError(
                f"{out} holds a run whose {_difference(out, earlier['settings'], job, sources)}. Old and new shards "
                "are never mixed: pick another --out, or pass --overwrite to replace what tokenloom wrote there."
            )
    names = storage.list_folder(out)
    shard_files = {name: match["split"] for name in names if (match := _SHARD_FILE.fullmatch(name))}
    ours = {name for name, split in shard_files.items() if earlier and split in earlier["settings"]["splits"]}
    finishing = {folder.TOKENIZER, folder.SKIPPED, *(f"{split}.yaml" for split in job.splits)}
    recorded = manifest["files"] if manifest else {}
    ours |= {
        name for name in recorded if name in names and name not in ours and _is_unchanged(out, name, recorded[name])
    }
    wanted = finishing | {name for name, split in shard_files.items() if split in job.splits}
    # The last step of this same run may have been cut short; it compares these files' content itself.
    if foreign := sorted(wanted & set(names) - ours - (finishing if is_same and not overwrite else set())):
        raise foreign_file(f"{out}/{foreign[0]}")
    if is_same and has_record and not overwrite:
        storage.remove(f"{out}/{folder.MANIFEST}") if manifest else None
    else:
        kept = [] if overwrite else receipts
        if not has_record and manifest:  # the record marks the folder as unfinished while it is cleared
            storage.write_json(
                f"{out}/{folder.RUN}", {key: manifest[key] for key in ("version", "plan", "units", "settings")}
            )
        for name in sorted(ours & finishing | {name for name in ours if name.endswith(".yaml")}):
            storage.remove(f"{out}/{name}")
        storage.remove(f"{out}/{folder.MANIFEST}") if manifest else None
        for receipt in receipts if overwrite else ():
            storage.remove(receipt.path(out))
        for name in sorted(ours - {name for receipt in kept for name in receipt.files}) if alone else ():
            storage.remove(f"{out}/{name}")
        inputs = [[source.name, source.size, source.version] for source in sources]
        storage.write_json(f"{out}/{_INPUTS}", {"version": folder.VERSION, "inputs": inputs}, indent=None)
        record = {"version": folder.VERSION, "plan": plan_key(units), "units": len(units), "settings": job.settings}
        storage.write_json(f"{out}/{folder.RUN}", record)
    if alone:
        remove_partial_files(out)


def recorded_inputs(out: str) -> dict[str, list[Any]]:
    """The size and version of each input of the folder's run, by name."""
    if not storage.exists(f"{out}/{_INPUTS}"):
        return {}
    return {name: facts for name, *facts in storage.read_json(f"{out}/{_INPUTS}", folder.VERSION)["inputs"]}


def remove_partial_files(out: str) -> None:
    for place in (out, f"{out}/{folder.WORK}"):
        for name in filter(storage.is_partial, storage.list_folder(place)):
            storage.remove(f"{place}/{name}")


def foreign_file(path: str) -> TokenloomError:
    return TokenloomError(f"{path} is in the way, and is not as tokenloom wrote it. Move it, or pick another --out.")


def _is_unchanged(out: str, name: str, facts: dict[str, Any]) -> bool:
    return bool(xxhash.xxh3_64_hexdigest(storage.read_bytes(f"{out}/{name}")) == facts["xxh3"])


def _difference(out: str, settings: dict[str, Any], job: Job, sources: list[Source]) -> str:
    for key, value in job.settings.items():
        if settings.get(key) != value:
            detail = (
                "" if key in ("tokenizer", "chat_template") else f": it was {settings.get(key)}, and is now {value}"
            )
            return f'setting "{key}" differs{detail}'
    if not (before := recorded_inputs(out)):
        return "inputs differ"
    now = {source.name: [source.size, source.version] for source in sources}
    for name in [*now, *before]:
        if before.get(name) != now.get(name):
            change = "is new" if name not in before else "is gone" if name not in now else "has changed"
            return f"inputs differ: {name} {change}"
    return "inputs came in another order"

"""A run from start to end: plan, claim the folder, run the units that are missing, finish.

Parts need no coordinator. Each writes its receipts and then lists everyone's, so at least the last to end sees them
all, and finishes. Until then a part reads only its own.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from tokenloom import storage
from tokenloom.errors import TokenloomError, warn
from tokenloom.hazards import Allowed
from tokenloom.inputs.base import Input, first_records
from tokenloom.inputs.file_search import FoundInputs
from tokenloom.inputs.options import TEXT
from tokenloom.preparation import output_folder
from tokenloom.preparation.column_check import absent_fields, check_folder_fields, check_split_field
from tokenloom.preparation.engines import engine_for
from tokenloom.preparation.engines.parts import parse_part
from tokenloom.preparation.job import Job, Unit
from tokenloom.preparation.manifest import finish, totals
from tokenloom.preparation.progress import progress_bar
from tokenloom.preparation.receipts import Receipt, complete_units, ended_units, receipt_names, withdraw
from tokenloom.preparation.same_content import as_recorded
from tokenloom.preparation.summary import Summary, summarize
from tokenloom.preparation.worker import UnitWork
from tokenloom.settings import Settings
from tokenloom.shards import folder
from tokenloom.shards.description import DESCRIPTION, Description


def run_job(job: Job, found: FoundInputs, settings: Settings, wait: bool = False) -> Summary:
    """`wait` queues behind another run in the same folder, instead of refusing."""
    out, overwrite = job.out, settings.overwrite
    engine, part = engine_for(settings, lambda: _holds_the_gil(job, found.inputs[0])), parse_part(settings.part)
    if part and overwrite:
        raise TokenloomError("--overwrite would delete other parts' work. Empty the folder first, or pick a new one.")
    if (entry := storage.stat(out)) and not entry.is_folder:
        raise TokenloomError(f"{out} is a file. --out must be a folder.")
    inputs, units = found.inputs, job.plan(found.inputs)
    if (
        not overwrite
        and (earlier := output_folder.earlier_run(out))
        and earlier["plan"] != output_folder.plan_key(units)
    ):
        job = dataclasses.replace(job, recipe=job.recipe.as_recorded(earlier["settings"]))
        inputs = as_recorded(job, inputs)
        units = job.plan(inputs)
    share = units[part[0] :: part[1]] if part else units

    def run(job: Job, units: list[Unit]) -> None:
        with progress_bar(sum(unit.size for unit in units), settings.progress) as report:
            engine(UnitWork(job), units, report)

    if not overwrite and (manifest := finished_manifest(out, units, share)):
        if not part and not storage.is_url(out):
            with contextlib.suppress(TokenloomError):  # the folder may be read-only, or in use
                _sweep_after_parts(out)
        return summarize(job, manifest, True, found.left_out)
    _ = job.recipe.facts  # a fault in the tokenizer shows before anything is written
    check_split_field(job, inputs[0])
    with _holding(out, wait, alone=not part):
        if not overwrite and (manifest := finished_manifest(out, units, share)):
            return summarize(job, manifest, True, found.left_out)
        output_folder.claim(job, inputs, units, alone=not part, overwrite=overwrite)
        done = complete_units(out, share, receipt_names(out))
        earlier_work = list(itertools.chain(*done.values()))  # checked now, and not only once the rest is done
        Allowed(job.options.allow).check_stored(out, totals(job, earlier_work)["counts"])
        check_folder_fields(job, units, earlier_work)
        if missing := [unit for unit in share if unit.number not in done]:
            if storage.exists(f"{out}/{folder.MANIFEST}"):  # a finished folder that has lost a shard
                storage.remove(f"{out}/{folder.MANIFEST}")
            if len(missing) > 1 and (absent := absent_fields(job, inputs[0], job.kept)):  # before hours are spent
                warn(f"--keep: the first records of {inputs[0].name} lack {absent}")
            run(job, missing)

        output_folder.check_still_ours(out, units)
        names = receipt_names(out)
        done = complete_units(out, units if len(ended_units(names)) >= len(units) else share, names)
        if suspect := _made_by_a_faulty_fast_path(done):
            withdraw(out, suspect)
            run(job.by_reference(), [units[number] for number in sorted(suspect)])
            done = complete_units(out, [units[number] for number in done], receipt_names(out))
        if len(done) == len(units):
            manifest = finish(job, units, list(itertools.chain(*done.values())), found.named)
            return summarize(job, manifest, True, found.left_out)
        if lost := [unit.number for unit in share if unit.number not in done]:
            raise TokenloomError(
                f"{out}: unit {lost[0]} was run, but its shards are not there. Every worker must see the same "
                "folder, and no other run may write to it."
            )
        own = [receipt for unit in share for receipt in done[unit.number]]
        return summarize(job, totals(job, own), False, found.left_out)


def _holds_the_gil(job: Job, input: Input) -> bool:
    """Only a record tells whether a prompt is a string or a conversation. Reading one may use up an iterator."""
    records = first_records(input, job.options) if input.size and job.recipe.fields[0].role != TEXT else []
    return job.recipe.holds_the_gil_on(records[0]) if records else job.recipe.holds_the_gil


def _made_by_a_faulty_fast_path(done: dict[int, list[Receipt]]) -> set[int]:
    """The audit checks only some documents. So once it has failed anywhere, nothing from the fast path can stay."""
    if not any(receipt.is_by_reference for chain in done.values() for receipt in chain):
        return set()
    return {number for number, chain in done.items() if not all(receipt.is_by_reference for receipt in chain)}


def finished_manifest(out: str, units: list[Unit], share: list[Unit]) -> dict[str, Any] | None:
    """The manifest, if it is this run's and no file of the `share` is lost."""
    manifest = folder.read_manifest(out)
    if manifest is None or manifest["plan"] != output_folder.plan_key(units):
        return None
    if not manifest["files"].keys() <= storage.list_folder(out).keys():
        return None
    if names := receipt_names(out):
        return manifest if len(complete_units(out, share, names)) == len(share) else None
    # A copy may have no receipts. Then the descriptions say which files there should be.
    whole = storage.overlapped(_is_whole, [f"{out}/{name}" for name in manifest["shards"]], storage.is_url(out))
    return manifest if all(whole) else None


def _is_whole(stem: str) -> bool:
    files = Description.read(stem + DESCRIPTION).files
    return all((entry := storage.stat(stem + suffix)) and entry.size == files[suffix]["size"] for suffix in files)


@contextlib.contextmanager
def _holding(out: str, wait: bool, alone: bool) -> Iterator[None]:
    """On disk, keep a whole run apart from all others. Only then is it safe to remove what killed writers left."""
    if storage.is_url(out):
        yield
        return
    with output_folder.locked(out, wait, shared=not alone):
        if alone:
            output_folder.remove_partial_files(out)
        yield
        if alone:
            output_folder.remove_partial_files(out)


def _sweep_after_parts(out: str) -> None:
    if any(map(storage.is_partial, storage.list_folder(out))):
        with output_folder.locked(out):
            output_folder.remove_partial_files(out)

"""A run from start to end: plan, claim the folder, run the units that are missing, finish."""

import contextlib
import functools
import itertools
from collections.abc import Callable

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.preparation import claiming
from tokenloom.preparation.finishing import finish, summarize, totals
from tokenloom.preparation.job import Job, Summary, Unit
from tokenloom.preparation.local_engine import run_locally
from tokenloom.preparation.progress import Report, progress_bar
from tokenloom.preparation.receipts import Receipt, read_receipts
from tokenloom.shards import folder
from tokenloom.sources.finding import Inputs
from tokenloom.storage.random_access import overlapped

Engine = Callable[[Job, list[Unit], Report], None]


def run_job(
    job: Job,
    inputs: Inputs,
    *,
    engine: Engine | None = None,
    part: tuple[int, int] | None = None,
    overwrite: bool = False,
    wait: bool = False,
    progress: bool = False,
) -> Summary:
    """`part` is (I, N): run every N-th unit from the I-th. `wait` queues behind another run instead of refusing."""
    if part and overwrite:
        raise TokenloomError("--overwrite would delete other parts' work. Empty the folder first, or pick a new one.")
    if (entry := storage.stat(job.out)) and not entry.is_folder:
        raise TokenloomError(f"{job.out} is a file. --out must be a folder.")
    units = job.plan(inputs.sources)

    def already_finished() -> Summary | None:
        manifest = None if overwrite else folder.read_manifest(job.out)
        if manifest is None or manifest["plan"] != claiming.plan_key(units):
            return None
        receipts = read_receipts(job.out)
        is_whole = set(manifest["files"]) <= set(storage.list_folder(job.out))
        if is_whole and (not receipts or len(_complete(job, units, receipts)) == len(units)):
            return summarize(job, manifest, True, inputs.left_out)
        return None

    if summary := already_finished():
        return summary
    _ = job.recipe.facts  # a fault in the tokenizer shows before anything is written
    is_lockable = not part and not storage.is_url(job.out)
    with claiming.locked(job.out, wait) if is_lockable else contextlib.nullcontext():
        if summary := already_finished():
            return summary
        claiming.claim(job, inputs.sources, units, alone=not part, overwrite=overwrite)
        share = units[part[0] :: part[1]] if part else units
        done = _complete(job, share, read_receipts(job.out))
        if missing := [unit for unit in share if unit.number not in done]:
            with progress_bar(sum(unit.size for unit in missing), progress) as report:
                (engine or functools.partial(run_locally, workers=None))(job, missing, report)
        done = _complete(job, units, read_receipts(job.out))
        if len(done) == len(units):
            if is_lockable:
                claiming.remove_partial_files(job.out)
            manifest = finish(job, units, list(itertools.chain(*done.values())))
            return summarize(job, manifest, True, inputs.left_out)
        if lost := [unit.number for unit in share if unit.number not in done]:
            raise TokenloomError(
                f"{job.out}: unit {lost[0]} was run, but its shards are not there. Every worker must see the same "
                "folder, and no other run may write to it."
            )
        own = [receipt for unit in share for receipt in done[unit.number]]
        return summarize(job, totals(job, own), False, inputs.left_out)


def _complete(job: Job, units: list[Unit], receipts: list[Receipt]) -> dict[int, list[Receipt]]:
    """The receipts of each of the units whose every chunk is committed and whole."""
    keys = {unit.number: unit.key for unit in units}
    ours = [receipt for receipt in receipts if keys.get(receipt.unit) == receipt.key]
    whole = overlapped(lambda receipt: receipt.is_whole(job.out), ours, storage.is_url(job.out))
    grouped = itertools.groupby(itertools.compress(ours, whole), lambda receipt: receipt.unit)
    chains = {number: list(chain) for number, chain in grouped}
    return {number: chain for number, chain in chains.items() if chain[-1].last and chain[-1].chunk == len(chain) - 1}

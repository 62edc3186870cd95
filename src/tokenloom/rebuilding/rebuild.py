"""`tl.rebuild`. Each step is a call of its own command, so it resumes and runs on any engine as that does."""

from collections.abc import Callable, Iterator
from typing import Any

from tokenloom import storage
from tokenloom.datasets.dataset import Dataset
from tokenloom.deduplication.duplicates import duplicates
from tokenloom.display import printable
from tokenloom.errors import TokenloomError, warn
from tokenloom.finding.find import find
from tokenloom.inspection.chain import SETTINGS
from tokenloom.jobs.engines import check_engine, parse_part
from tokenloom.jobs.job import LongWait
from tokenloom.jobs.ledger import SELECTION
from tokenloom.jobs.locks import FolderInUse
from tokenloom.leakage.leaks import leaks
from tokenloom.loading.load import load, load_node, try_load_node
from tokenloom.rebuilding.plan import PlannedStep, RebuildPlan
from tokenloom.scanning.recording import recorded_fields, step_of
from tokenloom.scanning.selection_job import check_is_for_a_selection
from tokenloom.scoring.score import score
from tokenloom.selecting.select import select
from tokenloom.settings.curation import RebuildSettings, SelectSettings
from tokenloom.settings.declare import takes_arguments_of, values_of
from tokenloom.storage.waiting import pause

_PAUSE_SECONDS = 1  # between looks at a step that other parts have yet to finish
_SCANS: dict[str, Callable[..., Dataset | None]] = {
    "find": find,
    "duplicates": duplicates,
    "leaks": leaks,
    "score": score,
}


@takes_arguments_of(RebuildSettings)
def rebuild(settings: RebuildSettings) -> Dataset | None:
    """Run all steps that led to a selection again, on the same data or on other. Work on unchanged shards is reused.

    The result is None for a dry run, and for a part that others have yet to follow.
    """
    plan = checked_plan(settings)
    if settings.dry_run:
        print(printable("\n".join([*(f"# {each}" for each in plan.changes), *(step.line for step in plan.steps)])))
        return None
    for change in plan.changes:
        warn(change)
    return [*results_of(plan, settings)][-1]


def checked_plan(settings: RebuildSettings) -> RebuildPlan:
    check_engine(settings)
    if settings.part is not None and settings.overwrite:
        raise TokenloomError("`overwrite=True` would delete other parts' work. Pick a new `out`.")
    plan = RebuildPlan(settings)
    if (entry := storage.stat(plan.out)) and not entry.is_folder:
        raise TokenloomError(f"{plan.out} is a file. `out` must be a folder.")
    check_is_for_a_selection(plan.out)
    is_finished = [_holds_a_selection(step.out) for step in plan.steps]
    if is_finished[-1] and not all(is_finished) and not settings.overwrite:
        raise TokenloomError(f"{plan.out} holds a selection. Pick another `out`, or pass `overwrite=True`.")
    return plan


def results_of(plan: RebuildPlan, settings: RebuildSettings) -> Iterator[Dataset | None]:
    """Run the steps, and give each one's result. It ends with None where other parts have yet to follow."""
    for number, step in enumerate(plan.steps, 1):
        try:
            result = _run(step, settings)
            if result is None and settings.together:
                result = _awaited(step.out, "other parts")
        except TokenloomError as error:
            raise TokenloomError(f"Step {number} of {len(plan.steps)}, {step.command}: {error}") from error
        yield result
        if result is None:
            return


def _run(step: PlannedStep, settings: RebuildSettings) -> Dataset | None:
    group = SETTINGS[step.command]
    how = {name: value for name, value in values_of(group, settings).items() if name not in recorded_fields(group)}
    if "reuse" in how:
        how["reuse"] = step.earlier if settings.reuse and _holds_a_selection(step.earlier) else None
    arguments = step.arguments | how | {"out": step.out}
    return _SCANS[step.command](**arguments) if step.command in _SCANS else _selected(arguments, settings)


def _selected(arguments: dict[str, Any], settings: RebuildSettings) -> Dataset | None:
    """Run `select` unless its result is there, which a scan checks for itself. None if another part is running it."""
    out, part = arguments["out"], parse_part(settings.part)
    if not settings.overwrite and _is_made(SelectSettings(**arguments)):
        return load(out)
    if part and part[0] and settings.together:
        _awaited(out, f"part 0/{part[1]}")
        if _is_made(SelectSettings(**arguments)):
            return load(out)
    try:
        return select(**arguments)
    except FolderInUse:
        if part is None:
            raise
        return None


def _awaited(out: str, writer: str) -> Dataset:
    wait = LongWait()
    while not _holds_a_selection(out):
        if wait.is_time_to_warn():
            warn(
                f"Still waiting for {writer} to write {out}. If a part is not running, start it with the same command."
            )
        pause(_PAUSE_SECONDS)
    return load(out)


def _holds_a_selection(folder: str | None) -> bool:
    return folder is not None and storage.exists(f"{folder}/{SELECTION}")


def _is_made(settings: SelectSettings) -> bool:
    stored = None if settings.out is None else try_load_node(settings.out)
    if not (stored and stored.selection and stored.selection.step):
        return False
    return stored.selection.step.key == step_of("select", settings, load_node(settings.data, **settings.opening)).key

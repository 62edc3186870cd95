"""A job from start to end: claim the folder, run the units that are missing, and finish.

Parts need no coordinator. Each writes its receipts and then lists everyone's, so at least the last to end sees them
all, and finishes. Until then a part reads only its own.

A job may have later stages, whose units read what those before them wrote. The part that finishes runs them alone,
unless the parts run together: then each waits for the others after every stage, and does its share of the next.
"""

import contextlib
import itertools
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

from tokenloom import storage
from tokenloom.errors import TokenloomError, and_more, warn
from tokenloom.jobs import locks
from tokenloom.jobs.engines import check_engine, parse_part, run_units
from tokenloom.jobs.ledger import WORK, KeyedUnit, Ledger, Plan, R, ended_units
from tokenloom.jobs.work import Work, WorkUnit, progress_bar
from tokenloom.settings import RunSettings
from tokenloom.storage.files import naming_failures
from tokenloom.storage.waiting import pause

_WRITERS = "writers"
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 30  # in seconds, between looks at the other parts' receipts
_SILENT_SECONDS = 60  # after so long, a part says which others it waits for
_LISTED_PARTS = 10


class Unit(KeyedUnit, WorkUnit, Protocol):
    """Work that can be done anywhere, at any time, and always gives the same files."""


U = TypeVar("U", bound=Unit)
Result = TypeVar("Result")


class OtherPlan(TokenloomError):
    """The folder holds the work of another plan."""


class Job(ABC, Generic[U, R, Result]):
    """The part of a job that differs from command to command. `run_job` does the rest."""

    plan: Plan
    units: Sequence[U]
    later_stages: Sequence[Sequence[U]] = ()  # their units are numbered on from `units`
    parts_run_together = False
    ledger: Ledger[R]
    keeps_its_ledger = True  # False if the units' files serve only to finish

    @abstractmethod
    def work(self) -> Work[U]:
        """The function that runs one unit: it writes the unit's files, and then its receipts."""

    @abstractmethod
    def result(self, share: Sequence[U]) -> Result | None:
        """The finished result, if the folder holds that of this plan and no file of the `share` is lost."""

    @abstractmethod
    def finished_plan(self) -> Plan | None:
        """The plan of the finished result in the folder, read from the result itself: a copy may lack the ledger."""

    @abstractmethod
    def leftovers(self, names: Collection[str], earlier: Plan | None) -> list[Collection[str]]:
        """What is to be deleted of the `earlier` job's files, in groups that go one after the other.

        `names` are those in the folder. It raises an error if someone else's file is in the way.
        """

    @abstractmethod
    def finish(self, receipts: list[R]) -> Result:
        """Write the result. Without locks several parts may do this at once, so all must write the same bytes."""

    def describe(self, earlier: Plan) -> str:
        """Another job's work, for the sentence "The folder holds ..."."""
        return f"what `tokenloom {earlier.command}` made of other data or by other settings"

    def check(self) -> None:
        """Raise what can be known before anything is written."""

    def claimed(self) -> None:
        """Called when an earlier job's files are gone, just before the plan is recorded."""

    def begin(self, missing: Sequence[U], done: list[R]) -> None:
        """Called once the folder is claimed, before this process runs the `missing` units of its share."""

    def wants_processes(self, size: int) -> bool:
        """Whether units with so many bytes in all should run in processes, because their tasks are mostly Python."""
        return False

    def to_redo(self, done: dict[int, list[R]]) -> set[int]:
        """Units that the others' receipts show to be unsound. They are undone, and `work` is run on them again."""
        return set()


def run_job(job: Job[U, R, Result], settings: RunSettings, overwrite: bool, wait: bool = False) -> Result | None:
    """Returns the result, or None if this is one part and others have not ended yet.

    With `wait`, it queues behind another run that holds the folder, instead of refusing.
    """
    check_engine(settings)
    out, part = job.ledger.out, parse_part(settings.part)
    if part and overwrite:
        raise TokenloomError(
            "`overwrite=True` would delete other parts' work. Empty the folder first, or pick a new one."
        )
    if (entry := storage.stat(out)) and not entry.is_folder:
        raise TokenloomError(f"{out} is a file. `out` must be a folder.")
    share = share_of(job.units, settings)

    def finished() -> Result | None:
        return None if overwrite else job.result(share)

    def run(units: Sequence[U]) -> None:
        begun = sum(stage[0].number <= units[0].number for stage in job.later_stages if stage)
        title = f"Stage {begun + 1} of {len(job.later_stages) + 1}" if begun else ""
        with progress_bar(sum(unit.size for unit in units), settings.progress, title) as report:
            run_units(job.work(), units, report, settings, job.wants_processes, storage.is_url(out))

    if (result := finished()) is None:
        job.check()
        try:
            with _holding(job, is_part=bool(part), overwrite=overwrite, wait=wait):
                if (result := finished()) is None:
                    _claim(job, is_part=bool(part), overwrite=overwrite)
                    result = _run_and_finish(job, settings, run, finished)
        except TokenloomError:
            # A part with nothing to do may come just as the last of the others clears up.
            if not part or (result := finished()) is None:
                raise
    # In a bucket, a part cannot know whether others are still finishing.
    if result is not None and not (part and storage.is_url(out)):
        with contextlib.suppress(TokenloomError):  # the folder may be read-only, or in use
            _clear_up(job)
    return result


def share_of(units: Sequence[U], settings: RunSettings) -> Sequence[U]:
    """The units that this process runs: all, unless it is one `part`."""
    number, count = parse_part(settings.part) or (0, 1)
    return [unit for unit in units if unit.number % count == number]


@contextlib.contextmanager
def _holding(job: Job[Any, Any, Any], *, is_part: bool, overwrite: bool, wait: bool) -> Iterator[None]:
    """Keep other jobs out of the folder. Only a run that is surely alone may remove what killed writers left."""
    out, is_new = job.ledger.out, not storage.exists(job.ledger.out)
    with locks.locked(out, shared=is_part, wait=wait) as has_lock, contextlib.ExitStack() as stack:
        is_alone = has_lock and not is_part
        if not has_lock:
            stack.enter_context(locks.announced(out, f"{job.ledger.folder}/{_WRITERS}", job.plan.key, overwrite))
        if is_alone:
            remove_all(_partial_files(job))
        try:
            yield
        except BaseException:
            if is_alone and is_new and not job.ledger.names() and list(storage.list_folder(out)) == [WORK]:
                with contextlib.suppress(TokenloomError, OSError):  # the error that led here is the one to report
                    _remove_ledger(out)
                    os.rmdir(out)
            raise


def _claim(job: Job[U, R, Any], *, is_part: bool, overwrite: bool) -> None:
    """Leave the folder holding this job's plan, and only such files as this job would write."""
    ledger, out = job.ledger, job.ledger.out
    if not overwrite and (recorded := ledger.plan()) and recorded.key == job.plan.key:
        return
    # Listed before the plan is read again: a part that started meanwhile wrote that ahead of its files.
    names = storage.list_folder(out)
    recorded, finished = ledger.plan(), job.finished_plan()
    if not overwrite and recorded and recorded.key == job.plan.key:
        return
    earlier = recorded or finished
    if earlier and earlier.last_file != job.plan.last_file:
        raise TokenloomError(f"{out} holds the work of `tokenloom {earlier.command}`. Pick another `out`.")
    kept: set[str] = set()
    if earlier and earlier.key != job.plan.key and not overwrite:
        kept = _kept_after_mending(job, finished or earlier, is_finished=bool(finished), is_part=is_part)
    leftovers = job.leftovers(names, earlier)
    # In this order, a run that is killed at any step leaves a folder that is plainly unfinished, and still ours.
    if earlier and not recorded and any(leftovers):
        ledger.write_plan(earlier)
    if overwrite:
        remove_all(f"{ledger.folder}/{name}" for name in ledger.names())
    # Other parts may have begun meanwhile. If the plan differed, a part has been refused above.
    for group in [] if is_part else leftovers:
        remove_all(f"{out}/{name}" for name in group if name not in kept)
    job.claimed()
    ledger.write_plan(job.plan)


def _kept_after_mending(job: Job[U, R, Any], earlier: Plan, *, is_finished: bool, is_part: bool) -> set[str]:
    """The files of an `earlier` run that stay, when it failed and is started again with a change.

    That is allowed only if the new plan would write all the committed files just as they are.
    """
    remedy = "pick another `out`, or pass `overwrite=True` to replace what tokenloom wrote there"
    if is_part:  # which may not overwrite
        remedy = "give all parts the same command, or pick another `out`"
    if not is_finished:
        receipts, keys = job.ledger.receipts(job.ledger.names()), {unit.number: unit.key for unit in job.units}
        if all(keys.get(receipt.unit) == receipt.key for receipt in receipts):
            if not is_part:
                return {name for receipt in receipts for name in receipt.sizes}
            remedy = "if the change is meant, stop all parts and start the command once without `part`"
    raise OtherPlan(f"{job.ledger.out} holds {job.describe(earlier)}. Old and new files are never mixed: {remedy}.")


def _run_and_finish(
    job: Job[U, R, Result],
    settings: RunSettings,
    run: Callable[[Sequence[U]], None],
    finished: Callable[[], Result | None],
) -> Result | None:
    stage, *later = job.units, *job.later_stages
    done = _run_stage(job, stage, share_of(stage, settings), run)
    while later and job.parts_run_together:
        if (result := _wait_for(job, stage, settings, finished)) is not None:
            return result
        stage = later.pop(0)
        done = _run_stage(job, stage, share_of(stage, settings), run)
    if len(done) < len(stage):
        return None
    with locks.locked(job.ledger.out, "finishing", wait=True):  # parts that end together take turns
        if settings.part is not None and (result := finished()) is not None:
            return result
        for stage in later:
            done = _run_stage(job, stage, stage, run)
        return job.finish(list(itertools.chain(*done.values())))


def _run_stage(
    job: Job[U, R, Any], stage: Sequence[U], share: Sequence[U], run: Callable[[Sequence[U]], None]
) -> dict[int, list[R]]:
    """Returns the receipts of the share; or of the whole stage, if that has ended."""
    ledger = job.ledger
    done = ledger.complete(share, ledger.names())
    missing = [unit for unit in share if unit.number not in done]
    if stage is job.units:
        job.begin(missing, list(itertools.chain(*done.values())))
    if missing:
        run(missing)
    ledger.check_still_ours(job.plan)
    names = ledger.names()
    done = ledger.complete(stage if _has_ended(stage, names) else share, names)
    if unsound := job.to_redo(done):
        ledger.withdraw(unsound)
        run([unit for unit in stage if unit.number in unsound])
        done = ledger.complete([unit for unit in stage if unit.number in done], ledger.names())
    if lost := [unit.number for unit in share if unit.number not in done]:
        raise TokenloomError(
            f"{ledger.out}: unit {lost[0]} was run, but its files are not there. Every worker must see the same "
            "folder, and no other run may write to it."
        )
    return done


def _has_ended(stage: Sequence[Unit], names: list[str]) -> bool:
    return ended_units(names).issuperset(unit.number for unit in stage)


class LongWait:
    """A wait for other parts, which begins now. It is told to the user once, when it has lasted a while."""

    def __init__(self) -> None:
        self._silent_until = time.monotonic() + _SILENT_SECONDS

    def is_time_to_warn(self) -> bool:
        if is_time := time.monotonic() >= self._silent_until:
            self._silent_until = math.inf
        return is_time


def _wait_for(
    job: Job[U, R, Result], stage: Sequence[U], settings: RunSettings, finished: Callable[[], Result | None]
) -> Result | None:
    """Wait until the other parts have ended the stage. If they have finished the whole job, return its result."""
    seconds, wait = _SHORTEST_PAUSE, LongWait()
    while not _has_ended(stage, names := job.ledger.names()):
        if (result := finished()) is not None:
            return result
        job.ledger.check_still_ours(job.plan)
        if wait.is_time_to_warn():
            _warn_of_late_parts(stage, names, settings)
        pause(seconds)
        seconds = min(seconds * 1.2, _LONGEST_PAUSE)
    return None


def _warn_of_late_parts(stage: Sequence[Unit], names: list[str], settings: RunSettings) -> None:
    _, count = parse_part(settings.part) or (0, 1)
    missing = {unit.number for unit in stage} - ended_units(names)
    late = [f"{part}/{count}" for part in sorted({number % count for number in missing})]
    listed = ", ".join(late[:_LISTED_PARTS]) + and_more(_LISTED_PARTS, len(late))
    warn(f"Still waiting for other parts: {listed}. If one is not running, start it with the same command.")


def _clear_up(job: Job[Any, Any, Any]) -> None:
    """Remove what a finished job has no use for. Of several parts, the last to leave gets the lock for that."""
    ledger = job.ledger
    is_spent = not job.keeps_its_ledger and storage.exists(ledger.folder)
    if not is_spent and not _partial_files(job):
        remove_all([f"{ledger.folder}/{_WRITERS}"] if storage.is_url(ledger.out) else [])
        return
    with locks.locked(ledger.out) as has_lock:
        if has_lock:
            remove_all(_partial_files(job))
        if is_spent and (ledger.plan() or job.plan).key == job.plan.key:
            _remove_ledger(ledger.out)


def _partial_files(job: Job[Any, Any, Any]) -> list[str]:
    """What killed writers left. A file for a bucket is put together elsewhere."""
    folders = [] if storage.is_url(job.ledger.out) else [job.ledger.out, job.ledger.folder]
    return [
        f"{folder}/{name}" for folder in folders for name in storage.list_folder(folder) if storage.is_partial(name)
    ]


def _remove_ledger(out: str) -> None:
    """The lock goes last, since from then on another run may begin."""
    folder = f"{out}/{WORK}"
    remove_all(f"{folder}/{name}" for name in storage.list_folder(folder) if name != locks.LOCK)
    if not storage.is_url(out):
        storage.remove(f"{folder}/{locks.LOCK}")
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def remove_all(paths: Iterable[str]) -> None:
    """Files, and folders with all that is in them."""
    ordered = sorted(paths)
    storage.overlapped(_remove, ordered, any(map(storage.is_url, ordered)))


def _remove(path: str) -> None:
    # In a bucket, asking would double the requests for each of very many files, which all have a suffix.
    if (storage.is_url(path) and "." in storage.name(path)) or not storage.is_folder(path):
        storage.remove(path)
        return
    for name in storage.list_folder(path):
        _remove(f"{path}/{name}")
    if not storage.is_url(path):
        with naming_failures(path):
            os.rmdir(path)


def foreign_file(path: str) -> TokenloomError:
    return TokenloomError(f"{path} is in the way, and is not as tokenloom wrote it. Move it, or pick another `out`.")

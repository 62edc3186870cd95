"""The job that makes a selection, in memory or in a folder. Every tool that finds documents ends in it."""

import contextlib
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from tokenloom import storage
from tokenloom._version import __version__
from tokenloom.arrays import digest
from tokenloom.datasets.dataset import Dataset
from tokenloom.errors import TokenloomError
from tokenloom.jobs.job import Job, U, remove_all
from tokenloom.jobs.ledger import SELECTION, WORK, Ledger, Plan, Receipt
from tokenloom.jobs.work import Work
from tokenloom.loading import selection_files as files
from tokenloom.loading.load import load
from tokenloom.scanning.selection_writer import FolderWriter, MemoryWriter, SelectionWriter
from tokenloom.spelling import option
from tokenloom.tree.node import Node
from tokenloom.tree.steps import Step, from_stored, with_inputs

# Adds the documents to the writer, and returns the notes to keep with them. It is also given an empty local folder.
Choose = Callable[[SelectionWriter, str], dict[str, Any]]


def plan_key(parent: Node, command: str, question: object) -> str:
    """`question` is all that decides the result but the data, as plain JSON data."""
    return digest([__version__, command, question, parent.identity.key])


@contextlib.contextmanager
def ledger_for(out: str | None) -> Iterator[Ledger[Receipt]]:
    """The ledger in `out`. Without one, the selection stays in memory, and its ledger is in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="tokenloom-") if out is None else contextlib.nullcontext(out) as folder:
        yield Ledger(folder, Receipt)


def check_is_for_a_selection(out: str) -> None:
    names = (name for name in storage.list_folder(out) if name not in (SELECTION, files.STEPS) and name[0] != ".")
    if others := [name for name in names if not files.OWN_NAME.fullmatch(name)]:
        raise TokenloomError(f"{out} holds {others[0]}, and a selection needs a folder of its own. Pick another `out`.")


def _settings_of(step: Step) -> dict[str, Any]:
    """Its arguments as plain JSON data, in which whatever it read is known by its content."""
    settings = with_inputs(step.arguments, lambda each: {"input": each.identity or each.name})
    # The command line gives a list where Python may give its one item.
    return {name: each[0] if isinstance(each, list) and len(each) == 1 else each for name, each in settings.items()}


def _how_it_was(name: str, settings: dict[str, Any]) -> str:
    if name in ("data", "phrases"):  # they have no flag
        return f"with other {name}"
    if name not in settings:
        return f"without {option(name)}"
    value = settings[name]
    return f"with another value of {option(name)}" if isinstance(value, list | dict) else f"with {option(name, value)}"


class SelectionJob(Job[U, Receipt, Dataset]):
    """A job whose result is a selection. It may have units, whose files are kept only until it has finished.

    The files of an earlier selection stay until the new one is whole, so their names hold a generation number.
    The job is taken for finished if the notes of the selection in `out` have the plan's key as "key".
    """

    keeps_its_ledger = False

    def __init__(
        self,
        parent: Node,
        out: str | None,
        ledger: Ledger[Receipt],
        step: Step,
        key: str,
        choose: Choose,
        units: Sequence[U] = (),
    ) -> None:
        self._parent, self._out, self._step, self._choose = parent, out, step, choose
        self.ledger, self.units = ledger, units
        self.plan = Plan(key, len(units), _settings_of(step), step.command, SELECTION)
        self._generation = 1

    @property
    def work_folder(self) -> str:
        return files.work_folder(self.ledger.out, self._generation)

    def work(self) -> Work[U]:
        raise NotImplementedError("a job with units must say how they are run")

    def result(self, share: Sequence[U]) -> Dataset | None:
        earlier = self.finished_plan()
        return load(self.ledger.out) if earlier and earlier.key == self.plan.key else None

    def finished_plan(self) -> Plan | None:
        if not storage.exists(f"{self.ledger.out}/{SELECTION}"):
            return None
        record = self._record()
        plan = self.plan._replace(key=record.notes.get("key", "") if record else "")
        if not (record and record.step):
            return plan
        step = from_stored(record.step, self.ledger.out)
        return plan._replace(command=step.command, settings=_settings_of(step))

    def describe(self, earlier: Plan) -> str:
        then, now, is_finished = earlier.settings, self.plan.settings, self.finished_plan() is not None
        differing = [_how_it_was(name, then) for name in then | now if then.get(name) != now.get(name)]
        if not (then and differing and earlier.command == self.plan.command):
            return "a selection" if is_finished else super().describe(earlier)
        return f"{'a selection that was made' if is_finished else 'work that was begun'} {' and '.join(differing)}"

    def check(self) -> None:
        out = self.ledger.out
        check_is_for_a_selection(out)
        stored = (node.selection.folder for node in self._parent.selections() if node.selection)
        is_taken = storage.exists(f"{out}/{SELECTION}")
        if is_taken and storage.file_id(out) in map(storage.file_id, filter(None, stored)):
            raise TokenloomError(f"{out} is the selection that the new one would rest on. Pick another `out`.")
        for path in (storage.relative(shard.path, out) for shard in self._parent.shards if self._out):
            if (bare := storage.without_credentials(path)) != path:
                raise TokenloomError(
                    f"{bare}: a selection records where its shards are, and must not record the credentials in this "
                    "URL. Give them through the environment, or put `out` in the same store."
                )

    def leftovers(self, names: Collection[str], earlier: Plan | None) -> list[Collection[str]]:
        return [self._other_generations(self._recorded_generation(), names)]

    def begin(self, missing: Sequence[U], done: list[Receipt]) -> None:
        self._generation = self._recorded_generation() + 1

    def finish(self, receipts: list[Receipt]) -> Dataset:
        out = self.ledger.out
        # On disk it lies in the ledger's folder, where what a killed run leaves is cleared up.
        scratch = tempfile.TemporaryDirectory(prefix="tokenloom-", dir=None if storage.is_url(out) else f"{out}/{WORK}")
        with scratch as folder, self._writer() as writer:
            notes = self._choose(writer, folder)
            self.ledger.check_still_ours(self.plan)
            selection = writer.finish(notes)
        remove_all(f"{out}/{name}" for name in self._other_generations(self._generation, storage.list_folder(out)))
        for inner in (f"{out}/{name}" for name in storage.list_folder(out) if "." not in name):  # as a kill left them
            remove_all(f"{inner}/{name}" for name in storage.list_folder(inner) if storage.is_partial(name))
        return selection

    def _writer(self) -> SelectionWriter:
        if self._out is not None:
            return FolderWriter(self._parent, self._step, self._out, self._generation)
        return MemoryWriter(self._parent, self._step, None if self.plan.command == "select" else self.plan.command)

    def _recorded_generation(self) -> int:
        record = self._record()
        return record.generation if record else 0

    @staticmethod
    def _other_generations(generation: int, names: Collection[str]) -> list[str]:
        return [
            name for name in names if (ours := files.OWN_NAME.fullmatch(name)) and int(ours["generation"]) != generation
        ]

    def _record(self) -> files.SelectionRecord | None:
        """None also for a damaged one, which `overwrite` must be able to replace."""
        try:
            return files.SelectionRecord.read(self.ledger.out)
        except TokenloomError:
            return None

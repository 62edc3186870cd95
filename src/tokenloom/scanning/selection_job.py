"""A job whose result is a selection. It may have units, whose files are kept only until it has finished."""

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
from tokenloom.jobs.ledger import WORK, Ledger, Plan, Receipt
from tokenloom.jobs.work import Work
from tokenloom.loading.load import load
from tokenloom.loading.selection_files import OWN_NAME, SELECTION, SelectionRecord
from tokenloom.scanning.selection_writer import SelectionWriter
from tokenloom.tree.node import Node

# Adds the documents to the writer, and returns the notes to keep with them. It is also given an empty local folder.
Choose = Callable[[SelectionWriter, str], dict[str, Any]]


def plan_key(parent: Node, command: str, question: object) -> str:
    """`question` is all that decides the result but the data, as plain JSON data."""
    return digest([__version__, command, question, parent.identity.key])


@contextlib.contextmanager
def ledger_for(out: str | None) -> Iterator[Ledger[Receipt]]:
    """That of a selection in memory is in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="tokenloom-") if out is None else contextlib.nullcontext(out) as folder:
        yield Ledger(folder, Receipt)


class SelectionJob(Job[U, Receipt, Dataset]):
    """The files of an earlier selection stay until the new one is whole, so the two go by generations.

    It is taken for finished if the notes of the selection in `out` have the plan's key as "key".
    """

    keeps_its_ledger = False

    def __init__(
        self,
        parent: Node,
        out: str | None,
        ledger: Ledger[Receipt],
        command: str,
        key: str,
        choose: Choose,
        units: Sequence[U] = (),
        work: Work[U] | None = None,
    ) -> None:
        self._parent, self._out, self._choose, self._work = parent, out, choose, work
        self.ledger, self.units, self.plan = ledger, units, Plan(key, len(units), {}, command, SELECTION)
        self._generation = 1

    def work(self) -> Work[U]:
        assert self._work, "only a job with units is asked"
        return self._work

    def result(self, share: Sequence[U]) -> Dataset | None:
        earlier = self.finished_plan()
        return load(self.ledger.out) if earlier and earlier.key == self.plan.key else None

    def finished_plan(self) -> Plan | None:
        if not storage.exists(f"{self.ledger.out}/{SELECTION}"):
            return None
        record = self._record()
        return self.plan._replace(key=record.notes.get("key", "") if record else "")

    def describe(self, earlier: Plan) -> str:
        return "a selection" if self.finished_plan() else super().describe(earlier)

    def check(self) -> None:
        out = self.ledger.out
        names = storage.list_folder(out)
        if others := [name for name in names if not OWN_NAME.fullmatch(name) and name != SELECTION and name[0] != "."]:
            raise TokenloomError(
                f"{out} holds {others[0]}, and a selection needs a folder of its own. Pick another `out`."
            )
        stored = (node.selection.folder for node in self._parent.selections() if node.selection)
        if SELECTION in names and storage.file_id(out) in map(storage.file_id, filter(None, stored)):
            raise TokenloomError(f"{out} is the selection that the new one would rest on. Pick another `out`.")

    def leftovers(self, names: Collection[str], earlier: Plan | None) -> list[Collection[str]]:
        return [self._files_but_of(self._recorded_generation(), names)]

    def begin(self, missing: Sequence[U], done: list[Receipt]) -> None:
        self._generation = self._recorded_generation() + 1

    def finish(self, receipts: list[Receipt]) -> Dataset:
        out, name = self.ledger.out, None if self.plan.command == "select" else self.plan.command
        # On disk it lies in the ledger's folder, where what a killed run leaves is cleared up.
        scratch = tempfile.TemporaryDirectory(prefix="tokenloom-", dir=None if storage.is_url(out) else f"{out}/{WORK}")
        with scratch as folder, SelectionWriter(self._parent, self._out, name, self._generation) as writer:
            notes = self._choose(writer, folder)
            self.ledger.check_still_ours(self.plan)
            selection = writer.finish(notes)
        remove_all(f"{out}/{name}" for name in self._files_but_of(self._generation, storage.list_folder(out)))
        return selection

    def _recorded_generation(self) -> int:
        record = self._record()
        return record.generation if record else 0

    @staticmethod
    def _files_but_of(generation: int, names: Collection[str]) -> list[str]:
        return [name for name in names if (ours := OWN_NAME.fullmatch(name)) and int(ours["generation"]) != generation]

    def _record(self) -> SelectionRecord | None:
        """None also for a damaged one, which `overwrite` must be able to replace."""
        try:
            return SelectionRecord.read(self.ledger.out)
        except TokenloomError:
            return None

"""Make a selection, in memory or in a folder. Every tool that finds documents ends in this job and its writer."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from types import TracebackType
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from tokenloom import storage
from tokenloom._version import __version__
from tokenloom.arrays import Int64s, digest, offsets_of
from tokenloom.corpus.document_list import ListFingerprint
from tokenloom.corpus.edits import Edits
from tokenloom.datasets.dataset import Dataset
from tokenloom.errors import TokenloomError
from tokenloom.jobs.job import Job, U, remove_all
from tokenloom.jobs.ledger import WORK, Ledger, Plan, Receipt
from tokenloom.jobs.work import Work
from tokenloom.loading import selection_files as files
from tokenloom.loading.load import load
from tokenloom.sampling.samples import checked_indices
from tokenloom.shards.base import INT64
from tokenloom.tree.evidence import EvidenceInMemory, EvidenceWriter
from tokenloom.tree.names import Name, longer_names
from tokenloom.tree.node import Location, Node
from tokenloom.tree.selected import SourceSorter, parent_documents, selected_in_memory
from tokenloom.tree.steps import Step, as_stored

_BLOCK_DOCUMENTS = 1 << 20

# Adds the documents to the writer, and returns the notes to keep with them. It is also given an empty local folder.
Choose = Callable[["SelectionWriter", str], dict[str, Any]]


class SelectionWriter:
    """Takes documents of `parent` in their final order, and `finish` returns them as a dataset.

    With `out` the selection is stored there, whole or not at all, and memory stays flat. As a context manager it
    clears up after a failure. `name` is for a selection in memory: a stored one is named after its folder.
    """

    def __init__(self, parent: Node, step: Step | None, out: str | None, name: str | None, generation: int) -> None:
        self._parent, self._step = parent, step
        self._into = _IntoMemory(parent, name) if out is None else _IntoFolder(parent, out, generation)

    def rests_on_origins(self) -> None:
        """Say that documents were chosen by their source files or rows, so that it is stale once those change."""
        if isinstance(self._into, _IntoFolder):
            self._into.rests_on.append("origins")

    def add(self, documents: npt.ArrayLike, evidence: pa.Table | None = None, lengths: Int64s | None = None) -> None:
        """`evidence` has a row for each document. Pass it, with the same columns, to every call or to none.

        `lengths` are those after the edits, if there are any.
        """
        numbers = checked_indices(documents, self._parent.num_documents, "documents")
        assert evidence is None or len(evidence) == len(numbers)
        self._into.add(numbers, evidence, self._parent.stream.lengths_of(numbers) if lengths is None else lengths)

    def keep_edits(self, edits: Edits) -> None:
        """What the tokens of all the documents are."""
        self._into.keep_edits(edits)

    def keep_model(self, model: bytes) -> None:
        """The one that gave the documents their scores."""
        self._step = self._step and dataclasses.replace(self._step, model=xxhash.xxh3_64_hexdigest(model))
        self._into.keep_model(model)

    def add_split(self, name: str, parent: Node, choose: Callable[["SelectionWriter"], dict[str, Any]]) -> None:
        """Store a held-out split with it. `choose` adds documents of `parent` to a writer, and returns the notes."""
        assert isinstance(self._into, _IntoFolder)
        folder = self._into.folder_for_split()
        with SelectionWriter(parent, self._step, folder, None, 1) as writer:
            assert isinstance(writer._into, _IntoFolder)
            writer._into.split = name
            chosen = writer.finish(notes := choose(writer))
        sizes = {"documents": chosen.num_documents, "tokens": chosen.num_tokens}
        sizes |= {"parent_documents": parent.num_documents, "parent_tokens": parent.num_tokens}
        self._into.splits[name] = {"folder": storage.name(folder), **sizes, "unreached": notes.get("unreached", [])}

    def leave_out_splits(self, reasons: dict[str, str]) -> None:
        """Whoever asks for one of them is told its reason."""
        if isinstance(self._into, _IntoFolder):
            self._into.splits |= {name: {"missing": reason} for name, reason in reasons.items()}

    def finish(self, notes: dict[str, Any] | None = None) -> Dataset:
        """`notes` is plain JSON data that is kept with the selection, such as a summary."""
        with self:
            return Dataset(self._into.finish(notes or {}, self._step))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if kind is not None and isinstance(self._into, _IntoFolder):
            self._into.discard()


class _IntoMemory:
    def __init__(self, parent: Node, name: str | None) -> None:
        self._parent, self._name = parent, name
        self._documents, self._lengths = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        self._edits: Edits | None = None
        self._evidence: list[pa.Table] = []
        self._model: bytes | None = None

    def add(self, documents: Int64s, evidence: pa.Table | None, lengths: Int64s) -> None:
        self._documents.append(documents)
        self._lengths.append(lengths)
        if evidence is not None:
            self._evidence.append(evidence.cast(self._evidence[0].schema) if self._evidence else evidence)

    def keep_model(self, model: bytes) -> None:
        self._model = model

    def keep_edits(self, edits: Edits) -> None:
        self._edits = edits.in_memory()

    def finish(self, notes: dict[str, Any], step: Step | None) -> Node:
        evidence = EvidenceInMemory(pa.concat_tables(self._evidence).combine_chunks()) if self._evidence else None
        documents, lengths = np.concatenate(self._documents), np.concatenate(self._lengths)
        known = {"evidence": evidence, "notes": notes, "model": self._model, "step": step, "edits": self._edits}
        return selected_in_memory(self._parent, documents, self._name, lengths, **known)


class _IntoFolder:
    def __init__(self, parent: Node, out: str, generation: int, evidence_checksum: str = "") -> None:
        self._parent, self._out, self._generation, self._evidence_checksum = parent, out, generation, evidence_checksum
        self.rests_on = ["documents", "sampling", "columns"]  # parts of the parent's identity
        self._sorter = SourceSorter(parent)
        self._fingerprints = [ListFingerprint(source.stream.fingerprint) for source in self._sorter.sources]
        self._counts = [0] * len(self._sorter.sources)
        self._begun = self._tokens = 0  # the sources that were begun, and the tokens of the latest so far
        self._files: dict[str, storage.NewFile] = {}
        self._evidence: EvidenceWriter | None = None
        self._stored_parents: dict[object, str] = {}
        self.stored_steps: dict[Step | None, str] = {}  # the folders of those parents, and of their own
        self.splits: dict[str, dict[str, Any]] = {}
        self.split: str | None = None
        self._split_folders: list[str] = []

    def folder_for_split(self) -> str:
        self._split_folders.append(f"{self._out}/split-{self._generation}-{len(self._split_folders)}")
        return self._split_folders[-1]

    def add(self, documents: Int64s, evidence: pa.Table | None, lengths: Int64s) -> None:
        for place, chosen in self._sorter.deal(documents):
            self._begin_sources(place + 1)
            bounds, lengths = self._tokens + offsets_of(lengths[: len(chosen)])[1:], lengths[len(chosen) :]
            self._file(files.DOCUMENTS).write(chosen.astype(INT64, copy=False).data)
            self._file(files.TOKENS).write(bounds.astype(INT64, copy=False).data)
            self._fingerprints[place].add(chosen)
            self._counts[place] += len(chosen)
            self._tokens = int(bounds[-1])
        if evidence is not None:
            self._evidence = self._evidence or EvidenceWriter(self._file(files.EVIDENCE), evidence.schema)
            self._evidence.add(evidence)

    def keep_model(self, model: bytes) -> None:
        self._file(files.MODEL).write(model)

    def keep_edits(self, edits: Edits) -> None:
        edits.write_to(self._file(files.EDITS))

    def finish(self, notes: dict[str, Any], step: Step | None) -> Node:
        self._begin_sources(len(self._counts))
        self._file(files.DOCUMENTS)  # an empty selection has one too
        if self._evidence:
            self._evidence.close()
        for file in self._files.values():
            file.commit()
        sources = self._sorter.sources
        names = longer_names(source.naming for source in sources)
        record = files.SelectionRecord(
            generation=self._generation,
            parent=self._entry(self._parent, names),
            exclusions=[{"from_tokens": at, "dataset": self._entry(node, {})} for at, node in self._parent.exclusions],
            sources=[
                files.SourceList(source.stream.fingerprint, source.num_documents, count, fingerprint.value)
                for source, count, fingerprint in zip(sources, self._counts, self._fingerprints, strict=True)
            ],
            files={suffix: {"size": file.size, "xxh3": file.checksum} for suffix, file in sorted(self._files.items())},
            notes=notes,
            parent_identity=self._parent.identity.parts(self.rests_on),
            evidence_checksum=self._evidence_checksum,
            step=as_stored(step, self._out, self.stored_steps) if step else None,
            splits=self.splits,
            split=self.split,
        )
        record.write(self._out)
        self._split_folders = []
        self._files, self._stored_parents, self._evidence = {}, {}, None  # from here on there is nothing to discard
        return files.open_selection(self._out, record, self._parent, self._parent.shards[0].tokens.file.access)

    def discard(self) -> None:
        if self._evidence:
            self._evidence.discard()
        for file in self._files.values():
            file.discard()
        with contextlib.suppress(TokenloomError):  # the error that led here is the one to report
            remove_all(
                [*(file.path for file in self._files.values()), *self._stored_parents.values(), *self._split_folders]
            )

    def _file(self, suffix: str) -> storage.NewFile:
        if suffix not in self._files:
            self._files[suffix] = storage.NewFile(files.file_path(self._out, self._generation, suffix))
        return self._files[suffix]

    def _begin_sources(self, count: int) -> None:
        """The running token counts of each source start with a 0 of their own."""
        if count > self._begun:
            self._file(files.TOKENS).write(np.zeros(count - self._begun, INT64).data)
            self._begun, self._tokens = count, 0

    def _entry(self, value: Any, names: dict[Name, str]) -> Any:
        """A node's entry as plain data. Config files are spelled out in it, so they may be edited later."""
        if isinstance(value, Node):
            entry = value.entry or {"type": "file", "path": Location(self._store_parent(value))}
            name = names.get(value.naming, value.name)
            is_named = value.full_name and name != storage.name(entry.get("path", ""))
            return self._entry({**entry, "name": name} if is_named else entry, names)
        if isinstance(value, dict):
            return {key: self._entry(each, names) for key, each in value.items()}
        if isinstance(value, list):
            return [self._entry(each, names) for each in value]
        return storage.relative(value, self._out) if isinstance(value, Location) else value

    def _store_parent(self, node: Node) -> str:
        """A selection that exists only in memory is stored inside the one that rests on it."""
        selection = node.selection
        assert selection is not None
        if selection not in self._stored_parents:
            out = f"{self._out}/parent-{self._generation}-{len(self._stored_parents)}"
            self._stored_parents[selection] = out
            evidence = selection.evidence
            stored = _IntoFolder(selection.parent, out, 1, evidence.checksum if evidence else "")
            try:
                for first in range(0, node.num_documents or 1, _BLOCK_DOCUMENTS):
                    block = np.arange(first, min(first + _BLOCK_DOCUMENTS, node.num_documents))
                    rows = evidence and evidence.take(block, evidence.schema.names)
                    stored.add(parent_documents(selection, block), rows, node.stream.lengths_of(block))
                if selection.edits:
                    stored.keep_edits(selection.edits)
                if selection.model:
                    stored.keep_model(selection.model)
                stored.finish(selection.notes, selection.step)
                self.stored_steps |= stored.stored_steps | ({selection.step: out} if selection.step else {})
            finally:
                stored.discard()
        return self._stored_parents[selection]


def plan_key(parent: Node, command: str, question: object) -> str:
    """`question` is all that decides the result but the data, as plain JSON data."""
    return digest([__version__, command, question, parent.identity.key])


@contextlib.contextmanager
def ledger_for(out: str | None) -> Iterator[Ledger[Receipt]]:
    """That of a selection in memory is in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="tokenloom-") if out is None else contextlib.nullcontext(out) as folder:
        yield Ledger(folder, Receipt)


def check_is_for_a_selection(out: str) -> None:
    names = (name for name in storage.list_folder(out) if name not in (files.SELECTION, files.STEPS) and name[0] != ".")
    if others := [name for name in names if not files.OWN_NAME.fullmatch(name)]:
        raise TokenloomError(f"{out} holds {others[0]}, and a selection needs a folder of its own. Pick another `out`.")


class SelectionJob(Job[U, Receipt, Dataset]):
    """A job whose result is a selection. It may have units, whose files are kept only until it has finished.

    The files of an earlier selection stay until the new one is whole, so the two go by generations.

    It is taken for finished if the notes of the selection in `out` have the plan's key as "key".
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
        work: Work[U] | None = None,
    ) -> None:
        self._step = step
        self._parent, self._out, self._choose, self._work = parent, out, choose, work
        self.ledger, self.units, self.plan = ledger, units, Plan(key, len(units), {}, step.command, files.SELECTION)
        self._generation = 1

    @property
    def work_folder(self) -> str:
        return files.work_folder(self.ledger.out, self._generation)

    def work(self) -> Work[U]:
        assert self._work, "only a job with units is asked"
        return self._work

    def result(self, share: Sequence[U]) -> Dataset | None:
        earlier = self.finished_plan()
        return load(self.ledger.out) if earlier and earlier.key == self.plan.key else None

    def finished_plan(self) -> Plan | None:
        if not storage.exists(f"{self.ledger.out}/{files.SELECTION}"):
            return None
        record = self._record()
        return self.plan._replace(key=record.notes.get("key", "") if record else "")

    def describe(self, earlier: Plan) -> str:
        return "a selection" if self.finished_plan() else super().describe(earlier)

    def check(self) -> None:
        out = self.ledger.out
        check_is_for_a_selection(out)
        stored = (node.selection.folder for node in self._parent.selections() if node.selection)
        is_taken = storage.exists(f"{out}/{files.SELECTION}")
        if is_taken and storage.file_id(out) in map(storage.file_id, filter(None, stored)):
            raise TokenloomError(f"{out} is the selection that the new one would rest on. Pick another `out`.")
        for path in (storage.relative(shard.path, out) for shard in self._parent.shards if self._out):
            if (bare := storage.without_credentials(path)) != path:
                raise TokenloomError(
                    f"{bare}: a selection records where its shards are, and must not record the credentials in this "
                    "URL. Give them through the environment, or put `out` in the same store."
                )

    def leftovers(self, names: Collection[str], earlier: Plan | None) -> list[Collection[str]]:
        return [self._files_but_of(self._recorded_generation(), names)]

    def begin(self, missing: Sequence[U], done: list[Receipt]) -> None:
        self._generation = self._recorded_generation() + 1

    def finish(self, receipts: list[Receipt]) -> Dataset:
        out, name = self.ledger.out, None if self.plan.command == "select" else self.plan.command
        # On disk it lies in the ledger's folder, where what a killed run leaves is cleared up.
        scratch = tempfile.TemporaryDirectory(prefix="tokenloom-", dir=None if storage.is_url(out) else f"{out}/{WORK}")
        with scratch as folder, SelectionWriter(self._parent, self._step, self._out, name, self._generation) as writer:
            notes = self._choose(writer, folder)
            self.ledger.check_still_ours(self.plan)
            selection = writer.finish(notes)
        remove_all(f"{out}/{name}" for name in self._files_but_of(self._generation, storage.list_folder(out)))
        for inner in (f"{out}/{name}" for name in storage.list_folder(out) if "." not in name):  # as a kill left them
            remove_all(f"{inner}/{name}" for name in storage.list_folder(inner) if storage.is_partial(name))
        return selection

    def _recorded_generation(self) -> int:
        record = self._record()
        return record.generation if record else 0

    @staticmethod
    def _files_but_of(generation: int, names: Collection[str]) -> list[str]:
        return [
            name for name in names if (ours := files.OWN_NAME.fullmatch(name)) and int(ours["generation"]) != generation
        ]

    def _record(self) -> files.SelectionRecord | None:
        """None also for a damaged one, which `overwrite` must be able to replace."""
        try:
            return files.SelectionRecord.read(self.ledger.out)
        except TokenloomError:
            return None

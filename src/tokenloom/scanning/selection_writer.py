"""Write a selection a block of documents at a time: into memory, or into a folder."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from tokenloom import storage
from tokenloom.arrays import Int64s, offsets_of
from tokenloom.corpus.document_list import ListFingerprint
from tokenloom.corpus.edits import Edits
from tokenloom.datasets.dataset import Dataset
from tokenloom.errors import TokenloomError
from tokenloom.jobs.job import remove_all
from tokenloom.loading import selection_files as files
from tokenloom.sampling.samples import checked_indices
from tokenloom.shards.base import INT64
from tokenloom.tree.evidence import EvidenceInMemory, EvidenceWriter
from tokenloom.tree.names import Name, longer_names
from tokenloom.tree.node import Location, Node
from tokenloom.tree.selected import SourceSorter, parent_documents, selected_in_memory
from tokenloom.tree.steps import Step, as_stored

_BLOCK_DOCUMENTS = 1 << 20


class SelectionWriter(ABC):
    """Takes documents of `parent` in their final order, and `finish` returns them as a dataset.

    As a context manager it clears up after a failure.
    """

    def __init__(self, parent: Node, step: Step | None) -> None:
        self._parent, self._step = parent, step
        self._model: bytes | None = None
        self._rests_on = ["documents", "sampling", "columns"]  # parts of the parent's identity
        self._splits: dict[str, dict[str, Any]] = {}

    def rests_on_origins(self) -> None:
        """Say that documents were chosen by their source files or rows, so that it is stale once those change."""
        self._rests_on.append("origins")

    def add(self, documents: npt.ArrayLike, evidence: pa.Table | None = None, lengths: Int64s | None = None) -> None:
        """`evidence` has a row for each document. Pass it, with the same columns, to every call or to none.

        `lengths` are those after the edits, if there are any.
        """
        numbers = checked_indices(documents, self._parent.num_documents, "documents")
        assert evidence is None or len(evidence) == len(numbers)
        self._add(numbers, evidence, self._parent.stream.lengths_of(numbers) if lengths is None else lengths)

    @abstractmethod
    def _add(self, documents: Int64s, evidence: pa.Table | None, lengths: Int64s) -> None: ...

    @abstractmethod
    def keep_edits(self, edits: Edits) -> None:
        """Store the runs of tokens that make up the documents, if they are cut, masked or joined."""

    def keep_model(self, model: bytes) -> None:
        """Store the model that gave the documents their scores."""
        self._step = self._step and dataclasses.replace(self._step, model=xxhash.xxh3_64_hexdigest(model))
        self._model = model

    def add_split(self, name: str, parent: Node, choose: Callable[["SelectionWriter"], dict[str, Any]]) -> None:
        """Store a held-out split with it. `choose` adds documents of `parent` to a writer, and returns the notes."""
        raise NotImplementedError("only a stored selection has splits")

    def leave_out_splits(self, reasons: dict[str, str]) -> None:
        """Name the splits that it lacks. Whoever asks for one of them is told the reason."""
        self._splits |= {name: {"missing": reason} for name, reason in reasons.items()}

    @abstractmethod
    def finish(self, notes: dict[str, Any]) -> Dataset:
        """`notes` is plain JSON data that is kept with the selection, such as a summary."""

    def _discard(self) -> None:  # noqa: B027
        """Remove all that an unfinished selection has written."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if kind is not None:
            self._discard()


class MemoryWriter(SelectionWriter):
    def __init__(self, parent: Node, step: Step, name: str | None) -> None:
        super().__init__(parent, step)
        self._name = name
        self._documents, self._lengths = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        self._edits: Edits | None = None
        self._evidence: list[pa.Table] = []

    def _add(self, documents: Int64s, evidence: pa.Table | None, lengths: Int64s) -> None:
        self._documents.append(documents)
        self._lengths.append(lengths)
        if evidence is not None:
            self._evidence.append(evidence.cast(self._evidence[0].schema) if self._evidence else evidence)

    def keep_edits(self, edits: Edits) -> None:
        self._edits = edits.in_memory()

    def finish(self, notes: dict[str, Any]) -> Dataset:
        evidence = EvidenceInMemory(pa.concat_tables(self._evidence).combine_chunks()) if self._evidence else None
        documents, lengths = np.concatenate(self._documents), np.concatenate(self._lengths)
        known = {"evidence": evidence, "notes": notes, "model": self._model, "step": self._step, "edits": self._edits}
        return Dataset(selected_in_memory(self._parent, documents, self._name, lengths, **known))


class FolderWriter(SelectionWriter):
    """Stores the selection in `out`, whole or not at all. Memory stays flat, however many documents there are."""

    def __init__(
        self,
        parent: Node,
        step: Step | None,
        out: str,
        generation: int = 1,
        split: str | None = None,
        evidence_checksum: str = "",
    ) -> None:
        super().__init__(parent, step)
        self._out, self._generation, self._split, self._evidence_checksum = out, generation, split, evidence_checksum
        self._sorter = SourceSorter(parent)
        self._fingerprints = [ListFingerprint(source.stream.fingerprint) for source in self._sorter.sources]
        self._counts = [0] * len(self._sorter.sources)
        self._begun = self._tokens = 0  # the sources that were begun, and the tokens of the latest so far
        self._files: dict[str, storage.NewFile] = {}
        self._evidence: EvidenceWriter | None = None
        self._stored_parents: dict[object, str] = {}
        self._stored_steps: dict[Step | None, str] = {}  # the folders of those parents, and of their own
        self._split_folders: list[str] = []

    def add_split(self, name: str, parent: Node, choose: Callable[[SelectionWriter], dict[str, Any]]) -> None:
        folder = f"{self._out}/split-{self._generation}-{len(self._split_folders)}"
        self._split_folders.append(folder)
        with FolderWriter(parent, self._step, folder, split=name) as writer:
            chosen = writer.finish(notes := choose(writer))
        sizes = {"documents": chosen.num_documents, "tokens": chosen.num_tokens}
        sizes |= {"parent_documents": parent.num_documents, "parent_tokens": parent.num_tokens}
        self._splits[name] = {"folder": storage.name(folder), **sizes, "unreached": notes.get("unreached", [])}

    def _add(self, documents: Int64s, evidence: pa.Table | None, lengths: Int64s) -> None:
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

    def keep_edits(self, edits: Edits) -> None:
        edits.write_to(self._file(files.EDITS))

    def finish(self, notes: dict[str, Any]) -> Dataset:
        self._begin_sources(len(self._counts))
        self._file(files.DOCUMENTS)  # an empty selection has one too
        if self._model:
            self._file(files.MODEL).write(self._model)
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
            parent_identity=self._parent.identity.parts(self._rests_on),
            evidence_checksum=self._evidence_checksum,
            step=as_stored(self._step, self._out, self._stored_steps) if self._step else None,
            splits=self._splits,
            split=self._split,
        )
        record.write(self._out)
        # From here on there is nothing to discard.
        self._files, self._stored_parents, self._split_folders, self._evidence = {}, {}, [], None
        return Dataset(files.open_selection(self._out, record, self._parent, self._parent.shards[0].tokens.file.access))

    def _discard(self) -> None:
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
            checksum = evidence.checksum if evidence else ""
            with FolderWriter(selection.parent, selection.step, out, evidence_checksum=checksum) as stored:
                for first in range(0, node.num_documents or 1, _BLOCK_DOCUMENTS):
                    block = np.arange(first, min(first + _BLOCK_DOCUMENTS, node.num_documents))
                    rows = evidence and evidence.take(block, evidence.schema.names)
                    stored.add(parent_documents(selection, block), rows, node.stream.lengths_of(block))
                if selection.edits:
                    stored.keep_edits(selection.edits)
                if selection.model:
                    stored.keep_model(selection.model)
                stored.finish(selection.notes)
            self._stored_steps |= stored._stored_steps | ({selection.step: out} if selection.step else {})
        return self._stored_parents[selection]

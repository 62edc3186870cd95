"""Make a selection, in memory or in a folder. Every tool that finds documents ends here."""

import contextlib
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import numpy.typing as npt

from tokenloom import storage
from tokenloom.arrays import Int64s, offsets_of
from tokenloom.corpus.document_list import ListFingerprint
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

if TYPE_CHECKING:
    import pyarrow as pa

_BLOCK_DOCUMENTS = 1 << 20


class SelectionWriter:
    """Takes documents of `parent` in their final order, and `finish` returns them as a dataset.

    With `out` the selection is stored there, whole or not at all, and memory stays flat. As a context manager it
    clears up after a failure. `name` is for a selection in memory: a stored one is named after its folder.
    """

    def __init__(self, parent: Node, out: str | None = None, name: str | None = None, generation: int = 1) -> None:
        self._parent = parent
        self._into = _Memory(parent, name) if out is None else _Folder(parent, out, generation)

    def rests_on_origins(self) -> None:
        """Say that documents were chosen by their source files or rows, so that it is stale once those change."""
        if isinstance(self._into, _Folder):
            self._into.rests_on.append("origins")

    def add(self, documents: npt.ArrayLike, evidence: "pa.Table | None" = None) -> None:
        """`evidence` has a row for each document. Pass it, with the same columns, to every call or to none."""
        numbers = checked_indices(documents, self._parent.num_documents, "documents")
        assert evidence is None or len(evidence) == len(numbers)
        self._into.add(numbers, evidence)

    def keep_model(self, model: bytes) -> None:
        """The one that gave the documents their scores."""
        self._into.keep_model(model)

    def finish(self, notes: dict[str, Any] | None = None) -> Dataset:
        """`notes` is plain JSON data that is kept with the selection, such as a summary."""
        with self:
            return Dataset(self._into.finish(notes or {}))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if kind is not None and isinstance(self._into, _Folder):
            self._into.discard()


class _Memory:
    def __init__(self, parent: Node, name: str | None) -> None:
        self._parent, self._name = parent, name
        self._documents = [np.zeros(0, np.int64)]
        self._evidence: list[pa.Table] = []
        self._model: bytes | None = None

    def add(self, documents: Int64s, evidence: "pa.Table | None") -> None:
        self._documents.append(documents)
        if evidence is not None:
            self._evidence.append(evidence.cast(self._evidence[0].schema) if self._evidence else evidence)

    def keep_model(self, model: bytes) -> None:
        self._model = model

    def finish(self, notes: dict[str, Any]) -> Node:
        import pyarrow as pa

        evidence = EvidenceInMemory(pa.concat_tables(self._evidence).combine_chunks()) if self._evidence else None
        documents = np.concatenate(self._documents)
        return selected_in_memory(
            self._parent, documents, self._name, evidence=evidence, notes=notes, model=self._model
        )


class _Folder:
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

    def add(self, documents: Int64s, evidence: "pa.Table | None") -> None:
        for place, chosen in self._sorter.deal(documents):
            self._begin_sources(place + 1)
            bounds = self._tokens + offsets_of(self._sorter.sources[place].stream.lengths_of(chosen))[1:]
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

    def finish(self, notes: dict[str, Any]) -> Node:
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
        )
        record.write(self._out)
        self._files, self._stored_parents, self._evidence = {}, {}, None  # from here on there is nothing to discard
        return files.open_selection(self._out, record, self._parent, self._parent.shards[0].tokens.file.access)

    def discard(self) -> None:
        if self._evidence:
            self._evidence.discard()
        for file in self._files.values():
            file.discard()
        with contextlib.suppress(TokenloomError):  # the error that led here is the one to report
            remove_all([*(file.path for file in self._files.values()), *self._stored_parents.values()])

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
            stored = _Folder(selection.parent, out, 1, evidence.checksum if evidence else "")
            try:
                for first in range(0, node.num_documents or 1, _BLOCK_DOCUMENTS):
                    block = np.arange(first, min(first + _BLOCK_DOCUMENTS, node.num_documents))
                    rows = evidence and evidence.take(block, evidence.schema.names)
                    stored.add(parent_documents(selection, block), rows)
                if selection.model:
                    stored.keep_model(selection.model)
                stored.finish(selection.notes)
            finally:
                stored.discard()
        return self._stored_parents[selection]

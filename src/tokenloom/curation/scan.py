"""One pass over a dataset's tokens that ends in a selection: what `find`, `duplicates` and `leaks` have in common.

The documents are divided into units, which any of `prepare`'s engines runs. A unit reads a batch at a time, hands each
to a kernel, and stores the rows that come back as one file. A unit whose file is there is done, so a scan resumes after
a kill, and parts need no coordinator. Whoever sees every file concludes: it turns the rows into the selection.
"""

import contextlib
import io
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from tokenloom import storage
from tokenloom._version import __version__
from tokenloom.arrays import Array, Int64s, digest
from tokenloom.curation.findings import Findings
from tokenloom.curation.stored_tokens import batches_of
from tokenloom.datasets.dataset import Dataset, node_of
from tokenloom.datasets.load import load
from tokenloom.datasets.selection import SelectionWriter
from tokenloom.datasets.selection_files import read_notes
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError
from tokenloom.preparation.engines import engine_for
from tokenloom.preparation.engines.parts import parse_part
from tokenloom.preparation.engines.work import Mapper
from tokenloom.preparation.output_folder import locked
from tokenloom.preparation.progress import progress_bar
from tokenloom.sampling.stream import Stream
from tokenloom.settings import RunSettings
from tokenloom.shards import folder
from tokenloom.storage import overlapped

UNIT_TOKENS = 1 << 27
_DOCUMENT_COST = 512  # in tokens. It bounds the documents of a unit, and so the rows that it holds
_ROWS_VERSION = 1

# Gives a structured array whose field "document" counts within the batch and ascends. It must be able to be pickled.
Kernel = Callable[[Documents], Array]
Reader = Callable[[Stream, Int64s], Documents]


class Unit(NamedTuple):
    number: int
    first: int  # it is documents `[first, end)`
    end: int
    size: int  # about their stored bytes

    @property
    def name(self) -> str:
        return f"documents {self.first:,} to {self.end:,}"


class _Batch(NamedTuple):
    first: int
    end: int
    size: int


def units_of(stream: Stream) -> list[Unit]:
    """They follow from the sizes of the stream's shards alone, so no index is read."""
    costs = stream.token_bounds + _DOCUMENT_COST * stream.document_bounds
    cuts = np.interp(np.arange(0, costs[-1], UNIT_TOKENS), costs, stream.document_bounds).astype(np.int64)
    bounds = sorted({0, *cuts.tolist(), stream.num_documents})
    sizes = np.diff(np.interp(bounds, stream.document_bounds, stream.token_bounds)) * _token_width(stream)
    return [Unit(number, *each, int(sizes[number])) for number, each in enumerate(itertools.pairwise(bounds))]


def _token_width(stream: Stream) -> int:
    return max((shard.tokens.dtype.itemsize for shard in stream.shards), default=0)


@dataclass(frozen=True)
class _Work:
    stream: Stream
    read: Reader
    kernel: Kernel
    folder: str
    key: str  # of all that decides the rows

    def __call__(self, unit: Unit, mapper: Mapper, report: Callable[[int], None]) -> None:
        offsets = self.stream.offsets(np.arange(unit.first, unit.end + 1))
        batches = [
            _Batch(unit.first + each.start, unit.first + each.stop, 2 * int(offsets[each.stop] - offsets[each.start]))
            for each in batches_of(np.diff(offsets))
        ]
        rows = []
        for batch, found in zip(batches, mapper(self._rows_of, iter(batches)), strict=True):
            rows.append(found)
            report(unit.size * (batch.end - unit.first) // (unit.end - unit.first))
        with storage.NewFile(f"{self.folder}/{self.file_name(unit)}") as file:
            np.lib.format.write_array(file, np.concatenate(rows), allow_pickle=False)

    def _rows_of(self, batch: _Batch) -> Array:
        rows = self.kernel(self.read(self.stream, np.arange(batch.first, batch.end)))
        rows["document"] += batch.first
        return rows

    def file_name(self, unit: Unit) -> str:
        return f"{self.key}-{unit.first}-{unit.end}.npy"

    def missing(self, units: list[Unit]) -> list[Unit]:
        names = storage.list_folder(self.folder)
        return [unit for unit in units if self.file_name(unit) not in names]

    def stored_rows(self, unit: Unit) -> Array:
        path = f"{self.folder}/{self.file_name(unit)}"
        try:
            return np.lib.format.read_array(io.BytesIO(storage.read_bytes(path)), allow_pickle=False)
        except ValueError as error:
            raise TokenloomError(f"{path}: damaged ({error}). Delete it and run the same command again.") from error


class Scanned(NamedTuple):
    """What a conclusion works with."""

    rows: Iterator[Array]  # the kernel's, a unit at a time, numbered as the dataset's documents are
    writer: SelectionWriter
    scratch: str  # an empty local folder, removed afterwards


@dataclass(frozen=True)
class Scan:
    dataset: Dataset
    out: str | None
    overwrite: bool
    settings: RunSettings

    @classmethod
    def of(cls, dataset: Dataset, out: storage.PathLike | None, overwrite: bool, settings: RunSettings) -> Self:
        engine_for(settings)
        if out is None and (settings.part is not None or settings.ray_address):
            flag = "--ray-address" if settings.part is None else "--part"
            raise TokenloomError(f"{flag} needs a folder that every worker can write to. Pass --out.")
        if parse_part(settings.part) and overwrite:
            raise TokenloomError("--overwrite would undo other parts' work. Empty the folder first, or pick a new one.")
        return cls(dataset, None if out is None else storage.absolute(out), overwrite, settings)

    @property
    def stream(self) -> Stream:
        return node_of(self.dataset).stream

    def run(
        self,
        name: str,
        question: object,
        kernel: Kernel,
        conclude: Callable[[Scanned], dict[str, Any]],
        read: Reader = Stream.take,
    ) -> Findings | None:
        """None for a part that others have yet to follow.

        Args:
            name: of the command, and of a selection in memory.
            question: all that decides the result but the data, as plain JSON data.
            conclude: adds the documents to the writer, and returns the report.
            read: gives the kernel its documents; by default their tokens alone.
        """
        key, units = digest([_ROWS_VERSION, __version__, name, question, self._data_key()]), units_of(self.stream)
        if not self.overwrite and (finished := self._finished(key)):
            if self.settings.part is None:
                self._sweep()
            return finished
        self._writer(name)  # a folder that cannot be used shows before the work is done
        with self._scratch("rows") if self.out is None else contextlib.nullcontext(self._work_folder) as place:
            work, part = _Work(self.stream, read, kernel, place, key), parse_part(self.settings.part)
            self._run_units(work, units[part[0] :: part[1]] if part else units)
            if work.missing(units):
                return self._finished(key)
            with self._concluding():
                if not self.overwrite and (finished := self._finished(key)):
                    return finished
                with self._scratch("conclusion") as scratch, self._writer(name) as writer:
                    report = conclude(Scanned(map(work.stored_rows, units), writer, scratch))
                    report = {"searched": _sizes(self.dataset), **report}
                    selection = writer.finish({"made_by": name, "key": key, "report": report})
                if not (part and storage.is_url(place)):  # there, other parts may be concluding too
                    self._sweep()
        return Findings(selection, report)

    @contextlib.contextmanager
    def progress(self) -> Iterator[Callable[[int], None]]:
        """A bar for a conclusion that goes through the documents in order. Tell it which one has been reached."""
        size = self.stream.num_tokens * _token_width(self.stream)
        with progress_bar(size, self.settings.progress) as report:
            yield lambda document: report(0, size * (document + 1) // self.stream.num_documents)

    def _run_units(self, work: _Work, share: list[Unit]) -> None:
        if missing := work.missing(share):
            with progress_bar(sum(unit.size for unit in missing), self.settings.progress) as report:
                engine_for(self.settings)(work, missing, report)
        if (lost := work.missing(share)) and not self._finished(work.key):
            raise TokenloomError(
                f"{work.folder}: {lost[0].name} were searched, but the result is not there. Every worker must see "
                "the same --out, and no other run may write to it."
            )

    def _data_key(self) -> list[object]:
        """The fingerprint of another tool's shard covers only some of its tokens, so the files' versions are added."""
        identities = overlapped(lambda shard: shard.identity, self.stream.shards, self.stream.is_remote)
        files = (file for each in identities for file in (each.tokens, each.mask) if file)
        return [self.stream.fingerprint, [file.version for file in files]]

    def _finished(self, key: str) -> Findings | None:
        notes = read_notes(self.out) if self.out and storage.is_folder(self.out) else None
        return Findings(load(self.out), notes["report"]) if self.out and notes and notes.get("key") == key else None

    def _writer(self, name: str) -> SelectionWriter:
        return SelectionWriter(node_of(self.dataset), self.out, name, self.overwrite)

    @property
    def _work_folder(self) -> str:
        return f"{self.out}/{folder.WORK}/scan"

    def _concluding(self) -> contextlib.AbstractContextManager[None]:
        """On disk, parts that end together take turns. In a bucket each writes the same selection."""
        return contextlib.nullcontext() if self.out is None or storage.is_url(self.out) else locked(self.out, wait=True)

    def _scratch(self, purpose: str) -> tempfile.TemporaryDirectory[str]:
        """Beside the rows if they are on disk, where what a killed run leaves is swept up; otherwise in `$TMPDIR`."""
        if self.out is None or storage.is_url(self.out):
            return tempfile.TemporaryDirectory(prefix=f"tokenloom-{purpose}-")
        os.makedirs(self._work_folder, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=f"{purpose}-", dir=self._work_folder)

    def _sweep(self) -> None:
        if self.out is None:
            return
        if storage.is_url(self.out):
            paths = [f"{self._work_folder}/{name}" for name in storage.list_folder(self._work_folder)]
            overlapped(storage.remove, paths, True)
        else:
            shutil.rmtree(self._work_folder, ignore_errors=True)  # a finished folder may be read-only


def _sizes(dataset: Dataset) -> dict[str, int]:
    return {"documents": dataset.num_documents, "tokens": dataset.num_tokens}

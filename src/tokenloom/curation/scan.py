"""One pass over a dataset's tokens that ends in a selection: what `find`, `duplicates` and `leaks` have in common.

The documents are divided into units. A unit reads a batch at a time, hands each to a kernel, and stores the rows that
come back as one file. Once all are there, a conclusion turns the rows into the selection.
"""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Array, Int64s
from tokenloom.curation.findings import Findings
from tokenloom.curation.selection_job import SelectionJob, ledger_for, plan_key
from tokenloom.curation.stored_tokens import batches_of
from tokenloom.datasets.dataset import Dataset, node_of
from tokenloom.datasets.selection import SelectionWriter
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError
from tokenloom.jobs.engines import engine_for
from tokenloom.jobs.job import run_job
from tokenloom.jobs.ledger import MAKE_IT_ANEW, Ledger, Receipt
from tokenloom.jobs.work import Mapper, progress_bar
from tokenloom.sampling.stream import Stream
from tokenloom.settings import RunSettings

UNIT_TOKENS = 1 << 27
_DOCUMENT_COST = 512  # in tokens. It bounds the documents of a unit, and so the rows that it holds

# Gives a structured array whose field "document" counts within the batch and ascends. It must be able to be pickled.
Kernel = Callable[[Documents], Array]
Reader = Callable[[Stream, Int64s], Documents]


class Unit(NamedTuple):
    number: int
    first: int  # it is documents `[first, end)`
    end: int
    size: int  # about their stored bytes
    key: str

    @property
    def name(self) -> str:
        return f"documents {self.first:,} to {self.end:,}"


class _Batch(NamedTuple):
    first: int
    end: int
    size: int


def units_of(stream: Stream, key: str) -> list[Unit]:
    """They follow from the sizes of the stream's shards alone, so no index is read."""
    costs = stream.token_bounds + _DOCUMENT_COST * stream.document_bounds
    cuts = np.interp(np.arange(0, costs[-1], UNIT_TOKENS), costs, stream.document_bounds).astype(np.int64)
    bounds = sorted({0, *cuts.tolist(), stream.num_documents})
    sizes = np.diff(np.interp(bounds, stream.document_bounds, stream.token_bounds)) * _token_width(stream)
    return [Unit(number, *each, int(sizes[number]), key) for number, each in enumerate(itertools.pairwise(bounds))]


def _token_width(stream: Stream) -> int:
    return max((shard.tokens.dtype.itemsize for shard in stream.shards), default=0)


@dataclass(frozen=True)
class _Work:
    stream: Stream
    read: Reader
    kernel: Kernel
    ledger: Ledger[Receipt]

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
        with storage.NewFile(self._path_of(unit)) as file:
            np.lib.format.write_array(file, np.concatenate(rows), allow_pickle=False)
        self.ledger.write_whole(unit, file.path, file.size)

    def _rows_of(self, batch: _Batch) -> Array:
        rows = self.kernel(self.read(self.stream, np.arange(batch.first, batch.end)))
        rows["document"] += batch.first
        return rows

    def _path_of(self, unit: Unit) -> str:
        return f"{self.ledger.folder}/{unit.key}-{unit.number}.npy"

    def stored_rows(self, unit: Unit) -> Array:
        path = self._path_of(unit)
        try:
            return np.lib.format.read_array(io.BytesIO(storage.read_bytes(path)), allow_pickle=False)
        except ValueError as error:
            raise TokenloomError(f"{path}: damaged ({error}). {MAKE_IT_ANEW}") from error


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
        node = node_of(self.dataset)
        key = plan_key(node, name, question)
        units, searched = units_of(node.stream, key), {"documents": node.num_documents, "tokens": node.num_tokens}
        with ledger_for(self.out) as ledger:
            work = _Work(node.stream, read, kernel, ledger)

            def choose(writer: SelectionWriter, scratch: str) -> dict[str, Any]:
                report = conclude(Scanned(map(work.stored_rows, units), writer, scratch))
                return {"made_by": name, "key": key, "report": {"searched": searched, **report}}

            job = SelectionJob(node, self.out, ledger, name, key, choose, units, work)
            found = run_job(job, self.settings, self.overwrite)
        return None if found is None else Findings(found)

    @contextlib.contextmanager
    def progress(self) -> Iterator[Callable[[int], None]]:
        """A bar for a conclusion that goes through the documents in order. Tell it which one has been reached."""
        size = self.stream.num_tokens * _token_width(self.stream)
        with progress_bar(size, self.settings.progress) as report:
            yield lambda document: report(0, size * (document + 1) // self.stream.num_documents)

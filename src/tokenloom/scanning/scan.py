"""One pass over a dataset's tokens that ends in a selection: what `find`, `duplicates`, `leaks` and `score` share.

The documents are divided into units. A unit reads a batch at a time, hands each to a kernel, and stores the rows that
come back as one file. Once all are there, a conclusion turns the rows into the selection. A scan that must bring rows
together from all over the data does that in stages (`stages.py`), the first of which goes on from the kernel.
"""

import bisect
import functools
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from tokenloom import storage
from tokenloom.arrays import Array, Int64s
from tokenloom.corpus.stream import Stream
from tokenloom.datasets.dataset import Dataset, node_of
from tokenloom.errors import TokenloomError
from tokenloom.jobs import locks
from tokenloom.jobs.engines import check_engine
from tokenloom.jobs.job import run_job
from tokenloom.jobs.ledger import MAKE_IT_ANEW, Ledger, Receipt, ended_units
from tokenloom.jobs.work import Mapper, Work
from tokenloom.loading.load import load
from tokenloom.scanning.findings import Findings
from tokenloom.scanning.kept_work import KeptWork, Reusable
from tokenloom.scanning.recording import step_of
from tokenloom.scanning.rows import NumberedRows, Rows, joined
from tokenloom.scanning.selection_job import Choose, SelectionJob, ledger_for, plan_key
from tokenloom.scanning.selection_writer import SelectionWriter
from tokenloom.scanning.stages import Exchange, Exchanges, Stage, StageUnit
from tokenloom.scanning.stored_tokens import batches_of
from tokenloom.settings.curation import ScanSettings
from tokenloom.spelling import option
from tokenloom.tree.evidence import ArrowSink

UNIT_TOKENS = 1 << 27
_MANY_UNITS, _MOST_GROWTH = 1 << 14, 8  # past so many, units grow up to this factor, which saves requests
_CHECKED_FILES = 3  # of kept work, whose first rows are computed again if the kernel may have changed
_DOCUMENT_COST = 512  # in tokens. It bounds the documents of a unit, and so the rows that it holds

# A kernel is given what the reader returns, and must be able to be pickled. If it returns an array, its "document"
# counts from the start of the batch. If it returns a table, that column has the dataset's numbers.
Kernel = Callable[[Any], Rows]
Reader = Callable[[Stream, Int64s], Any]
_NPY_MAGIC = b"\x93NUMPY"


@dataclass(frozen=True)
class Pace:
    """How a kernel's work is divided. The defaults suit one that keeps up with the disk."""

    unit_tokens: int | None = None  # a kill loses the units that are under way
    batch_tokens: int | None = None
    in_processes: bool = False  # if there are several workers


class Unit(NamedTuple):
    number: int
    first: int  # it is documents `[first, end)`; after the first stage, none
    end: int
    size: int  # about their stored bytes
    key: str

    @property
    def name(self) -> str:
        return f"documents {self.first:,} to {self.end:,}" if self.end else f"unit {self.number}"


class _Batch(NamedTuple):
    documents: Int64s
    size: int
    kept: Rows | None = None  # their rows, if those need only an update


def units_of(stream: Stream, key: str, tokens: int | None = None) -> list[Unit]:
    """Divide the documents into units of about `tokens`. Only the sizes of the shards are used, so no index is read."""
    costs = stream.token_bounds + _DOCUMENT_COST * stream.document_bounds
    usual = UNIT_TOKENS * min(costs[-1] // (UNIT_TOKENS * _MANY_UNITS) + 1, _MOST_GROWTH)
    steps = np.arange(0, costs[-1], min(tokens, UNIT_TOKENS) if tokens else usual)
    cuts = np.interp(steps, costs, stream.document_bounds).astype(np.int64)
    bounds = sorted({0, *cuts.tolist(), stream.num_documents})
    sizes = np.diff(np.interp(bounds, stream.document_bounds, stream.token_bounds)) * _token_width(stream)
    return [Unit(number, *each, int(sizes[number]), key) for number, each in enumerate(itertools.pairwise(bounds))]


def _token_width(stream: Stream) -> int:
    return max((shard.tokens.dtype.itemsize for shard in stream.shards), default=0)


@dataclass(frozen=True)
class _Work:
    """Runs one unit: the kernel on its documents if it has any, and then its step of the stages if there are any."""

    stream: Stream
    read: Reader
    kernel: Kernel
    update: Callable[[Any, Rows], Rows] | None
    folder: "ScanFolder"
    kept: KeptWork
    batch_tokens: int | None

    def __call__(self, unit: Unit, mapper: Mapper, report: Callable[[int], None]) -> None:
        sizes = self._scan(unit, mapper, report) if unit.number < len(self.folder.units) else {}
        if self.folder.exchanges.stages:
            sizes |= next(mapper(self._run_in_stage, iter([unit])))
        self.folder.ledger.write_whole(unit, sizes)
        report(unit.size)

    def _scan(self, unit: Unit, mapper: Mapper, report: Callable[[int], None]) -> dict[str, int]:
        documents = np.arange(unit.first, unit.end)
        is_known, parts = self.kept.recall(documents)
        batches = self._batches_of(documents[~is_known])
        if self.update and parts:
            kept, parts = joined(parts), []
            known = self._batches_of(documents[is_known])
            batches += [each._replace(kept=kept.of(each.documents, each.documents).rows) for each in known]
        for number, found in enumerate(mapper(self._rows_of, iter(batches)), 1):
            parts.append(found)
            report(unit.size * number // len(batches))
        found = joined(parts)
        parts.clear()
        self.kept.keep(documents, found)
        with storage.NewFile(_path_of(self.folder.ledger, unit)) as file:
            _write_rows(file, found.rows)
        return {file.path: file.size}

    def _batches_of(self, documents: Int64s) -> list[_Batch]:
        lengths = self.stream.lengths_of(documents)
        return [
            _Batch(documents[each], 2 * int(lengths[each].sum())) for each in batches_of(lengths, self.batch_tokens)
        ]

    def _run_in_stage(self, unit: Unit) -> dict[str, int]:
        folder, exchanges = self.folder, self.folder.exchanges
        place = bisect.bisect(exchanges.firsts, unit.number) - 1
        stage, number = exchanges.stages[place], unit.number - exchanges.firsts[place]
        path, rows = exchanges.path_of(unit.number), lambda: folder.rows_of(folder.units[number])
        return {path: StageUnit(exchanges, stage, number, folder.bounds, rows).run(path)}

    def _rows_of(self, batch: _Batch) -> NumberedRows:
        read = self.read(self.stream, batch.documents)
        rows = self.update(read, batch.kept) if self.update and batch.kept is not None else self.kernel(read)
        if isinstance(rows, np.ndarray):
            rows["document"] = batch.documents[rows["document"]]
        return NumberedRows.among(rows, batch.documents)


def _path_of(ledger: Ledger[Receipt], unit: Unit) -> str:
    return f"{ledger.folder}/{unit.key}-{unit.number}.rows"


def _write_rows(file: storage.NewFile, rows: Rows) -> None:
    if isinstance(rows, np.ndarray):
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(rows))
        file.write(np.ascontiguousarray(rows).view(np.uint8).data)
        return
    with pa.ipc.new_stream(ArrowSink(file), rows.schema) as writer:
        writer.write_table(rows)


def _array_in(data: bytes) -> Array:
    """The rows of a `.npy` file, read-only. NumPy's own reader would copy them twice."""
    np.lib.format.read_magic(file := io.BytesIO(data))
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    return np.frombuffer(data, dtype, offset=file.tell()).reshape(shape)


@dataclass(frozen=True)
class ScanFolder:
    """What a scan keeps until it has finished."""

    ledger: Ledger[Receipt]
    key: str
    units: list[Unit]
    exchanges: Exchanges

    @functools.cached_property
    def bounds(self) -> Int64s:
        return np.array([0, *(unit.end for unit in self.units)])

    @property
    def later_stages(self) -> list[list[Unit]]:
        """The units of each stage after the first. For want of a measure, a stage has the size of the whole scan."""
        size = sum(unit.size for unit in self.units)
        numbers = itertools.starmap(range, itertools.pairwise(self.exchanges.firsts[1:]))
        return [[Unit(number, 0, 0, size // len(each), self.key) for number in each] for each in numbers]

    def rows_of(self, unit: Unit) -> Any:
        path = _path_of(self.ledger, unit)
        data = storage.read_bytes(path)
        try:
            if data.startswith(_NPY_MAGIC):
                return _array_in(data)
            table = pa.ipc.open_stream(data).read_all()
            table.validate(full=True)
            return table
        except (ValueError, OSError) as error:
            raise TokenloomError(f"{path}: damaged ({error}). {MAKE_IT_ANEW}") from error

    def some_finished(self, count: int) -> list[Unit]:
        """Up to so many units that any run or part has done, spread from the first to the last."""
        names = self.ledger.names()
        chosen = evenly_chosen([self.units[number] for number in sorted(ended_units(names))], count)
        return [self.units[number] for number in self.ledger.complete(chosen, names)]

    def once(self, make: Callable[[], bytes]) -> bytes:
        """Bytes that all units need, such as a model. The first run or part makes them, and the others read them."""
        path = f"{self.ledger.folder}/{self.key}.shared"
        with locks.locked(self.ledger.out, "starting", wait=True):
            if not storage.exists(path):
                made = make()
                if not storage.exists(path):  # in a bucket there is no lock, and another part may have been quicker
                    storage.write_bytes(path, made)
            return storage.read_bytes(path)


def evenly_chosen(units: list[Unit], count: int) -> list[Unit]:
    return [units[place] for place in np.linspace(0, len(units) - 1, min(count, len(units))).astype(int)]


class Scanned(NamedTuple):
    """What a conclusion works with."""

    rows: Iterator[Any]  # the kernel's, a unit at a time, numbered as the dataset's documents are
    writer: SelectionWriter
    pieces: Callable[[Exchange], Iterator[Array]]  # what stages sent to an exchange of one partition, a unit at a time


@dataclass(frozen=True)
class Scan:
    """A pass over `dataset` that has yet to be run. `of` opens the data, and `run` is given what to do with it."""

    dataset: Dataset
    out: str | None
    settings: ScanSettings
    pace: Pace = Pace()
    parts_run_together: bool = False
    held_out: Sequence[Stream] = ()  # read after the dataset, and numbered on from it

    @classmethod
    def of(cls, settings: ScanSettings) -> Self:
        dataset, out = load(settings.data, **settings.opening), settings.out
        check_engine(settings)
        if out is None and (settings.part is not None or settings.ray_address):
            given = option("ray_address" if settings.part is None else "part")
            raise TokenloomError(f"{given} needs a folder that every worker can write to. Pass `out`.")
        return cls(dataset, None if out is None else storage.absolute(out), settings)

    @functools.cached_property
    def stream(self) -> Stream:
        own = node_of(self.dataset).stream
        return Stream.join([own, *self.held_out]) if self.held_out else own

    @property
    def num_units(self) -> int:
        return len(units_of(self.stream, "", self.pace.unit_tokens))

    def run(
        self,
        name: str,
        question: object,
        kernel: Kernel | Reusable,
        conclude: Callable[[Scanned], dict[str, Any]],
        read: Reader = Stream.take,
        stages: Sequence[Stage] = (),
    ) -> Findings | None:
        """Returns the selection, or None if this is one part and others have not ended yet.

        Args:
            name: of the command, and of a selection in memory.
            kernel: if it is `Reusable`, its rows are kept with the result, and taken from an earlier one.
            question: all that decides the result but the data, as plain JSON data.
            conclude: adds the documents to the writer, and returns the report.
            read: gives the kernel its documents; by default their tokens alone.
            stages: the first has `num_units` units, each of which runs as soon as the kernel has made its rows.
        """
        return self.run_started(name, question, lambda folder: kernel, conclude, read, stages)

    def run_started(
        self,
        name: str,
        question: object,
        start: Callable[[ScanFolder], Kernel | Reusable],
        conclude: Callable[[Scanned], dict[str, Any]],
        read: Reader,
        stages: Sequence[Stage] = (),
    ) -> Findings | None:
        """`run`, for a kernel that is made only once the folder is ours, and never if the result is already there."""
        node = node_of(self.dataset)
        key, searched = plan_key(node, name, question), {"documents": node.num_documents, "tokens": node.num_tokens}
        with ledger_for(self.out) as ledger:
            units = units_of(self.stream, key, self.pace.unit_tokens)
            folder = ScanFolder(ledger, key, units, Exchanges(f"{ledger.folder}/{key}", stages))

            def work(keep_in: str) -> _Work:
                kernel = start(folder)
                kept = self._kept_work(name, kernel, units, keep_in)
                bare, update = (kernel.kernel, kernel.update) if isinstance(kernel, Reusable) else (kernel, None)
                return _Work(self.stream, read, bare, update, folder, kept, self.pace.batch_tokens)

            def choose(writer: SelectionWriter, scratch: str) -> dict[str, Any]:
                report = conclude(Scanned(map(folder.rows_of, units), writer, folder.exchanges.pieces))
                return {"key": key, "report": {"searched": searched, **report}}

            found = run_job(_ScanJob(self, folder, name, choose, work), self.settings, self.settings.overwrite)
        return None if found is None else Findings(found)

    def _kept_work(self, name: str, kernel: Kernel | Reusable, units: list[Unit], keep_in: str) -> KeptWork:
        if not isinstance(kernel, Reusable):
            return KeptWork(self.stream, None, None, None)
        key, into = [name, kernel.key], keep_in if self.out and self.settings.keep_work else None
        earlier = None if self.settings.reuse is None else storage.absolute(self.settings.reuse)
        kept = KeptWork(self.stream, key, earlier, into)
        if kernel.still_gives:
            recalled = (rows for unit in units for rows in kept.recall(np.arange(unit.first, unit.end))[1])
            samples = itertools.islice((each for each in recalled if len(each.documents)), _CHECKED_FILES)
            if not all(kernel.still_gives(each.documents, each.rows) for each in samples):
                return KeptWork(self.stream, key, None, into)
        return kept


class _ScanJob(SelectionJob[Unit]):
    def __init__(
        self, scan: Scan, folder: ScanFolder, name: str, choose: Choose, start: Callable[[str], Work[Unit]]
    ) -> None:
        node = node_of(scan.dataset)
        super().__init__(
            node, scan.out, folder.ledger, step_of(name, scan.settings, node), folder.key, choose, folder.units
        )
        self._start, self._in_processes = start, scan.pace.in_processes
        self.later_stages, self.parts_run_together = folder.later_stages, scan.parts_run_together
        self.plan = self.plan._replace(units=self.plan.units + sum(map(len, self.later_stages)))

    def begin(self, missing: Sequence[Unit], done: list[Receipt]) -> None:
        super().begin(missing, done)
        self._work = self._start(self.work_folder)

    def work(self) -> Work[Unit]:
        return self._work

    def wants_processes(self, size: int) -> bool:
        return self._in_processes

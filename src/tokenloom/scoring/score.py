"""`tl.score`: a scan whose result is a selection of all the documents, with new columns."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenloom.arrays import Int64s, offsets_of
from tokenloom.corpus.stream import Stream
from tokenloom.corpus.texts import bare_documents
from tokenloom.datasets.dataset import node_of
from tokenloom.errors import TokenloomError, check_choice
from tokenloom.hazards import Allowed
from tokenloom.loading.held_out import HeldOut, held_out_of, refuse_all_splits
from tokenloom.scanning.findings import Findings
from tokenloom.scanning.kept_work import Reusable
from tokenloom.scanning.rows import joined_tables
from tokenloom.scanning.scan import Scan, ScanFolder, Scanned, Unit, evenly_chosen, units_of
from tokenloom.scanning.selection_writer import SelectionWriter
from tokenloom.scanning.stored_tokens import batches_of, known_tokenizer
from tokenloom.scoring.learned import model_scorer
from tokenloom.scoring.scorer import MADE_BY, DocumentsToScore, ScoreKernel, Scorer
from tokenloom.scoring.stats import Stats
from tokenloom.scoring.user_function import UserFunction
from tokenloom.settings.curation import ScoreSettings
from tokenloom.settings.declare import takes_arguments_of
from tokenloom.shards.columns import BUILT_IN_COLUMNS
from tokenloom.spans import SPANS
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tree.table import DocumentTable, nan_as_null

_CHECKED_UNITS = 3  # of those that are done, so many have their first batch scored again


@takes_arguments_of(ScoreSettings)
def score(settings: ScoreSettings) -> Findings | None:
    """Give every document new columns, to select by. It copies no tokens, and keeps the columns that are there.

    With `out` and no `split`, held-out splits are scored too, by what was learned or counted in the training split.
    The result is None for a part that others have yet to follow.
    """
    function, name = settings.function, settings.name
    check_choice("takes", settings.takes, ("texts", "tokens"))
    if not isinstance(name, str) or not name.strip():
        raise TokenloomError(f'`name` must be the name of a column, such as `name="quality"`; got {name!r}.')
    if settings.unlike is not None and settings.like is None:
        raise TokenloomError("`unlike` needs `like`, the examples of what should score high.")
    if sum(way is not None for way in (function, settings.like, settings.learn, settings.model)) + settings.stats != 1:
        raise TokenloomError(
            "Say how to score, in one way at a time: pass `like`, `learn`, `model` or `stats=True`, or in Python a "
            "function."
        )
    scan = Scan.of(settings)
    node = node_of(scan.dataset)
    refuse_all_splits(settings.split, node)
    held_out = held_out_of(settings.data, node, settings.split, settings.dtype) if scan.out else HeldOut()
    scan = dataclasses.replace(scan, held_out=[part.stream for part in held_out.splits.values()])
    known = known_tokenizer(node, settings.tokenizer)
    scorer: Scorer
    if settings.stats:
        scorer = Stats(node.stream, known or node.tokenizer, name)
    elif function is None:
        scorer = model_scorer(node, known or node.tokenizer, settings)
    else:
        decoder = (known or node.tokenizer) if settings.takes == "texts" else None
        scorer = UserFunction(function, scan.stream, decoder, name, settings.batch_size, Allowed(settings.allow))
        if settings.workers is None and settings.engine == "local":  # a model uses all cores, or the one GPU
            settings = dataclasses.replace(settings, workers=1)
    scan = dataclasses.replace(scan, settings=settings, pace=scorer.pace)
    return _Scoring(scan, held_out, scorer, known, _way(settings)).run()


def _way(settings: ScoreSettings) -> str:
    """What gives the scores, in words for `info` and `report`."""
    if (function := settings.function) is not None:
        return f"the function {getattr(function, '__name__', type(function).__name__)}"
    if settings.stats:
        return "the built-in statistics"
    return "a model learned for them" if settings.model is None else "the model of an earlier result"


class _Scoring:
    """Runs a scorer as a scan, checks what earlier runs have stored, and writes the columns of each split."""

    def __init__(self, scan: Scan, held_out: HeldOut, scorer: Scorer, tokenizer: Tokenizer | None, way: str) -> None:
        self._held_out = held_out
        self._scan, self._scorer, self._tokenizer, self._way = scan, scorer, tokenizer, way
        # New spans take the place of earlier ones, as those of a search do.
        self._taken = [
            *BUILT_IN_COLUMNS,
            *(name for name in DocumentTable(node_of(scan.dataset)).names if name != SPANS),
        ]
        self._read = functools.partial(_batch, tokenizer)
        self._folder: ScanFolder | None = None  # set once there proves to be work to do
        self._fitted = b""

    def run(self) -> Findings | None:
        _check_names(self._scorer.columns, self._taken)
        question = [self._scorer.question, self._tokenizer and self._tokenizer.digest]
        question += [[name, part.identity.key] for name, part in self._held_out.splits.items()]
        scored = self._scan.run_started("score", question, self._start, self._conclude, self._read)
        if scored and not self._folder:  # the result was already there, but may be another function's
            table, names = DocumentTable(node_of(scored)), [each["name"] for each in scored.report["columns"]]
            units = units_of(node_of(scored).stream, "", self._scan.pace.unit_tokens)
            for unit in evenly_chosen(units, _CHECKED_UNITS):
                batch = self._first_batch(np.arange(unit.first, unit.end))
                self._scorer.check_earlier(batch, table.rows(batch.numbers, names))
            self._scorer.check_makers(scored.report.get("made_by", []))
        return scored

    def _start(self, folder: ScanFolder) -> Reusable:
        self._folder, self._fitted = folder, folder.once(self._scorer.fit)
        finished = folder.some_finished(_CHECKED_UNITS)
        for unit in finished:
            self._scorer.check_earlier(self._first_batch(np.arange(unit.first, unit.end)), folder.rows_of(unit))
        self._checked_makers(finished)
        kernel = functools.partial(_checked_rows, self._scorer.kernel(self._fitted), self._taken)
        key = [self._scorer.reuse_key(self._fitted), self._tokenizer and self._tokenizer.digest]
        return Reusable(kernel, key, self._still_gives, self._scorer.update(self._fitted))

    def _still_gives(self, numbers: Int64s, rows: pa.Table) -> bool:
        _check_names(rows.column_names, self._taken)
        return self._scorer.still_gives(self._first_batch(numbers), rows)

    def _checked_makers(self, units: Iterable[Unit]) -> list[int]:
        """The functions that scored these units."""
        assert self._folder
        if self._scorer.made_by is None:
            return []
        makers = {maker for unit in units for maker in self._folder.rows_of(unit)[MADE_BY].unique().to_pylist()}
        self._scorer.check_makers(makers)
        return sorted(makers)

    def _values_of(self, unit: Unit) -> pa.Table:
        assert self._folder
        rows = self._folder.rows_of(unit)
        return rows if self._scorer.made_by is None else rows.drop_columns(MADE_BY)

    def _first_batch(self, numbers: Int64s) -> DocumentsToScore:
        first = next(batches_of(self._scan.stream.lengths_of(numbers), self._scan.pace.batch_tokens))
        return self._read(self._scan.stream, numbers[first])

    def _conclude(self, scanned: Scanned) -> dict[str, Any]:
        assert self._folder
        makers = self._checked_makers(self._folder.units)
        # Only all units together tell a column's type, so they are read twice.
        no_rows = _no_rows(map(self._values_of, self._folder.units), self._scorer.columns)
        parts = [node_of(self._scan.dataset), *self._held_out.splits.values()]
        bounds = offsets_of([part.num_documents for part in parts]).tolist()
        for name, first, end in zip(self._held_out.splits, bounds[1:], bounds[2:], strict=False):
            scanned.writer.add_split(
                name, self._held_out.splits[name], functools.partial(self._write, no_rows, first, end)
            )
        scanned.writer.leave_out_splits(self._held_out.missing)
        report: dict[str, Any] = self._write(no_rows, 0, bounds[1], scanned.writer)["report"]
        return report | ({"made_by": makers} if makers else {}) | self._scorer.conclude(self._fitted, scanned.writer)

    def _write(self, no_rows: pa.Table, first: int, end: int, writer: SelectionWriter) -> dict[str, Any]:
        """Documents `[first, end)` of the scan, which are one split. Returns the notes on them."""
        assert self._folder
        summaries = [_Summary(field, field.name == self._scorer.column_of_classes) for field in no_rows.schema]
        writer.add([], no_rows)
        for unit in self._folder.units:
            low, high = max(first, unit.first), min(end, unit.end)
            if low < high:
                rows = joined_tables([no_rows, self._values_of(unit)[low - unit.first : high - unit.first]])
                rows = pa.Table.from_arrays(list(map(nan_as_null, rows.columns)), rows.column_names)
                writer.add(np.arange(low, high) - first, rows)
                for summary, values in zip(summaries, rows.columns, strict=True):
                    summary.add(values)
        return {"report": {"scorer": self._way, "columns": [each.report() for each in summaries]}}


def _batch(tokenizer: Tokenizer | None, stream: Stream, numbers: Int64s) -> DocumentsToScore:
    return DocumentsToScore(numbers, bare_documents(stream, numbers, tokenizer))


def _checked_rows(kernel: ScoreKernel, taken: list[str], batch: DocumentsToScore) -> pa.Table:
    rows = kernel(batch)
    _check_names(rows.column_names, taken)
    return rows


def _check_names(names: Sequence[str], taken: list[str]) -> None:
    """As in SQL, a name's case is ignored."""
    known = {each.lower(): each for each in taken}
    for name in names:
        if name.lower() in known:
            raise TokenloomError(
                f'There is a column "{known[name.lower()]}" already. Pass another name, such as `name="new"`.'
            )
        known[name.lower()] = name


def _no_rows(tables: Iterable[pa.Table], columns: Sequence[str]) -> pa.Table:
    """A table without rows, whose columns can hold those of all the others."""
    schemas = [pa.schema([(name, pa.null()) for name in columns]), *dict.fromkeys(each.schema for each in tables)]
    if len(sets := {frozenset(schema.names) for schema in schemas if schema.names}) > 1:
        raise TokenloomError(
            f"The function returned different columns for different documents: {sorted(map(sorted, sets))}. "
            "Make it return the same keys every time, and pass `overwrite=True`."
        )
    return joined_tables([pa.Table.from_batches([], schema) for schema in schemas])


class _Summary:
    """The figures of one new column, for the report."""

    def __init__(self, field: pa.Field, has_classes: bool) -> None:
        self._classes = Counter[str]() if has_classes else None
        self._field, self._filled, self._nulls = field, 0, 0
        self._is_number = pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
        self._least, self._most, self._total = math.inf, -math.inf, 0.0

    def add(self, values: pa.ChunkedArray) -> None:
        self._filled += len(values) - values.null_count
        self._nulls += values.null_count
        if self._classes is not None:
            self._classes.update(each for each in values.to_pylist() if each is not None)
        if self._is_number and values.null_count < len(values):
            self._least, self._most = min(self._least, pc.min(values).as_py()), max(self._most, pc.max(values).as_py())
            self._total += pc.sum(values.cast(pa.float64(), safe=False)).as_py()

    def report(self) -> dict[str, Any]:
        figures = {"min": self._least, "mean": self._total / (self._filled or math.nan), "max": self._most}
        known = {key: value if self._is_number and math.isfinite(value) else None for key, value in figures.items()}
        classes = {} if self._classes is None else {"classes": dict(self._classes.most_common())}
        return {"name": self._field.name, "type": str(self._field.type), "nulls": self._nulls, **known, **classes}

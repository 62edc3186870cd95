"""Scoring by the user's function: feed it, check what it returns, and notice when it has changed."""

import math
import pickle
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa

from tokenloom.arrays import Int64s
from tokenloom.arrow_buffers import as_arrow
from tokenloom.corpus.given_spans import given_spans
from tokenloom.corpus.stream import Stream
from tokenloom.errors import TokenloomError, check_integer, warn
from tokenloom.hazards import Allowed, Hazard
from tokenloom.inputs.stored_values import common_type
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.sampling.provenance import place_of
from tokenloom.scanning.rows import joined_tables
from tokenloom.scanning.scan import Pace
from tokenloom.scoring.function_digest import function_digest
from tokenloom.scoring.scorer import MADE_BY, DocumentsToScore, ScoreKernel, Scorer, column_name
from tokenloom.spans import SPANS
from tokenloom.storage.waiting import check_still_wanted
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import decode_all

_UNITS = 100  # a function may be slow, so a kill or an exception should lose only a small share of its work
_LEAST_UNIT_TOKENS = 1 << 16
_BATCH_TOKENS = 1 << 20
_TOLERANCE = {"rel_tol": 1e-3, "abs_tol": 1e-6}  # a model's last digits vary with the batch and the device


@dataclass(eq=False)
class UserFunction(Scorer, PicklesLightly):
    """Scores by calling `function`. If that is a class, each process makes one instance of it, and calls that."""

    function: Callable[..., Any]
    stream: Stream
    decoder: Tokenizer | None  # None if the function takes tokens
    name: str
    batch_size: int
    allowed: Allowed

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TokenloomError(f"`function` must be a function or a class; got {self.function!r:.80}.")
        self.batch_size = check_integer("batch_size", self.batch_size, 1)
        # The function is no part of the question, so that a mended one can be allowed to go on where it failed.
        self.question = ["function", self.name]
        self.made_by = function_digest([self.function, self.decoder is None])
        self.pace = Pace(max(self.stream.num_tokens // _UNITS, _LEAST_UNIT_TOKENS), _BATCH_TOKENS, in_processes=True)
        self._types: dict[str, pa.DataType] = {}  # of the columns so far

    def __getstate__(self) -> dict[str, Any]:
        try:
            cloudpickle.dumps(self.function)
        except (TypeError, pickle.PicklingError) as error:
            raise TokenloomError(
                f"The function cannot be sent to other processes ({error}). Pass a class that makes what it needs in "
                "its `__init__`."
            ) from error
        return super().__getstate__()

    def kernel(self, fitted: bytes) -> ScoreKernel:
        return self._signed_rows_of

    def reuse_key(self, fitted: bytes) -> object:
        return [self.question, self.made_by]

    def still_gives(self, batch: DocumentsToScore, rows: pa.Table) -> bool:
        if change := self._change_from(batch, rows):
            warn(f"{change} So all documents are scored again.")
        return not change

    def check_earlier(self, batch: DocumentsToScore, rows: pa.Table) -> None:
        if change := self._change_from(batch, rows):
            self._refuse(change)

    def check_makers(self, makers: Collection[int]) -> None:
        if any(maker != self.made_by for maker in makers):
            self._refuse("`out` holds values of another function: its code differs, or a value that the code uses.")

    def _refuse(self, change: str) -> None:
        remedy = "To score all documents again, pass `overwrite=True`, or pick another `out`."
        self.allowed.check([Hazard("changed-function", f"{change} {remedy}")])

    def _change_from(self, batch: DocumentsToScore, rows: pa.Table) -> str | None:
        """The first value of one call that is not as stored, in a sentence."""
        count = min(self.batch_size, len(batch.numbers))
        again = self._rows_of(DocumentsToScore(batch.numbers[:count], batch.documents.take(np.arange(count))))
        stored = rows[:count].select([name for name in rows.column_names if name != MADE_BY])
        for number, then, now in zip(batch.numbers.tolist(), stored.to_pylist(), again.to_pylist(), strict=False):
            if not _is_close(then, now):
                return (
                    f"The function now gives {now!r:.200} for document {number:,}, and the stored result has "
                    f"{then!r:.200}."
                )
        return None

    @lazy
    def _built(self) -> Callable[..., Any]:
        if not isinstance(self.function, type):
            return self.function
        try:
            built: Callable[..., Any] = self.function()
        except Exception as error:
            raise TokenloomError(f"{self.function.__name__}() raised {_described(error)}.") from error
        return built

    def _signed_rows_of(self, batch: DocumentsToScore) -> pa.Table:
        """Runs and parts that share a folder may each have another function, so every row says which made it."""
        return self._rows_of(batch).append_column(MADE_BY, as_arrow(np.full(len(batch.numbers), self.made_by)))

    def _rows_of(self, batch: DocumentsToScore) -> pa.Table:
        if self.decoder:
            inputs = decode_all(self.decoder, batch.documents).to_pylist()
        else:
            inputs = np.split(batch.documents.tokens.astype(np.int64), batch.documents.offsets[1:-1])
        calls = (slice(first, first + self.batch_size) for first in range(0, len(inputs), self.batch_size))
        results = [self._columns_of(inputs[each], batch.numbers[each]) for each in calls]
        return joined_tables([pa.Table.from_arrays(list(each.values()), list(each)) for each in results])

    def _columns_of(self, inputs: list[Any], numbers: Int64s) -> dict[str, pa.Array]:
        check_still_wanted()  # a batch is many calls, which together may take minutes
        function = self._built
        try:
            result = function(inputs)
        except Exception as error:
            raise self._fault(numbers, f"raised {_described(error)}") from error
        if not isinstance(result, Mapping):
            result = {self.name: result}
        elif not result or not all(isinstance(key, str) and key for key in result):
            raise self._fault(numbers, f"returned a dict with the keys {list(result)!r:.80}, which cannot name columns")
        elif len({key.lower() for key in result}) < len(result):
            raise self._fault(numbers, f"returned the keys {list(result)!r:.80}, but SQL does not tell cases apart")
        else:
            result = {SPANS if key == SPANS else column_name(self.name, key): values for key, values in result.items()}
        if self._types and result.keys() != self._types.keys():
            raise self._fault(numbers, f"returned the columns {list(result)}, and {list(self._types)} before")
        columns = {name: self._column(name, values, inputs, numbers) for name, values in result.items()}
        self._types = {name: self._widened(name, values.type, numbers) for name, values in columns.items()}
        return columns

    def _column(self, name: str, values: Any, inputs: list[Any], numbers: Int64s) -> pa.Array:
        if isinstance(values, str | bytes | set | Mapping) or not hasattr(values, "__len__") or _is_scalar(values):
            raise self._fault(numbers, f'returned {values!r:.60} as "{name}", and not a value for each of them')
        if len(values) != len(numbers):
            raise self._fault(numbers, f'returned {len(values):,} values of "{name}" for {len(numbers):,} documents')
        if name == SPANS:
            return self._spans(values, inputs, numbers)
        try:
            return _as_column(values)
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise self._fault(numbers, f'returned values of "{name}" that do not fit a column ({error})') from error

    def _spans(self, values: Any, texts: list[str], numbers: Int64s) -> pa.Array:
        def describe(row: int) -> str:
            return f"The function's spans for document {numbers[row]:,} ({place_of(self.stream, int(numbers[row]))})"

        if not self.decoder:
            raise TokenloomError(
                f'The column "{SPANS}" counts characters of the texts. Pass `takes="texts"`, or another name.'
            )
        spans = given_spans(values, describe)
        spans.check_within(np.array(list(map(len, texts))), describe)
        return spans.merged().to_arrow()

    def _widened(self, name: str, kind: pa.DataType, numbers: Int64s) -> pa.DataType:
        earlier = self._types.get(name, kind)
        if (common := kind if kind == earlier else common_type([earlier, kind])) is None:
            raise self._fault(numbers, f'returned "{name}" as {kind}, and as {earlier} before')
        return common

    def _fault(self, numbers: Int64s, what: str) -> TokenloomError:
        first, last = int(numbers[0]), int(numbers[-1])
        which = f"document {first:,} (" if first == last else f"documents {first:,} to {last:,} (from "
        return TokenloomError(
            f"For {which}{place_of(self.stream, first)}), the function {what}. "
            'Mend it and call again. To keep the work that is done in `out`, pass `allow="changed-function"`.'
        )


def _is_scalar(values: Any) -> bool:
    return getattr(values, "ndim", 1) == 0


def _as_column(values: Any) -> pa.Array:
    """From a list, an Arrow array, or whatever has `tolist`, as NumPy's, PyTorch's and pandas' have."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return pa.concat_arrays(getattr(values, "chunks", [values]))
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype == np.uint64:  # hashes, which may pass 2^63
        return as_arrow(values.copy())
    items = values.tolist() if hasattr(values, "tolist") else list(values)
    if hasattr(values, "tolist") and getattr(values, "shape", ())[1:] == (1,):  # as a regression head gives
        items = [each for (each,) in items]
    if (kinds := set(map(type, items))) == {float} or (kinds == {int} and max(map(abs, items)) < 2**63):
        return as_arrow(np.array(items))  # `pa.array` would import pandas
    return pa.array([each.tolist() if hasattr(each, "tolist") else _none_for_empty_dicts(each) for each in items])


def _none_for_empty_dicts(value: Any) -> Any:
    """Parquet cannot store a column of dicts that have no keys."""
    if isinstance(value, dict):
        return {key: _none_for_empty_dicts(each) for key, each in value.items()} or None
    return list(map(_none_for_empty_dicts, value)) if isinstance(value, list | tuple) else value


def _described(error: Exception) -> str:
    """The error with its file and line, since no traceback comes back from Ray."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error!s:.500} ({place.filename}, line {place.lineno})"


def _is_close(then: Any, now: Any) -> bool:
    then, now = _none_for_nan(then), _none_for_nan(now)
    if isinstance(then, dict) and isinstance(now, dict):
        return all(_is_close(then.get(key), now.get(key)) for key in then | now)
    if isinstance(then, list) and isinstance(now, list):
        return len(then) == len(now) and all(map(_is_close, then, now))
    if isinstance(then, float) and isinstance(now, float):
        return math.isclose(then, now, **_TOLERANCE)
    return bool(then == now)


def _none_for_nan(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value

"""A trace lists real requests: their lengths, and perhaps when they came and which prefixes they shared."""

import contextlib
import datetime
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s
from tokenloom.errors import TokenloomError, warn
from tokenloom.hazards import Allowed, Hazard
from tokenloom.inputs.base import Input, numbered_blocks
from tokenloom.inputs.blocks import ValueColumn
from tokenloom.inputs.file_search import find_inputs
from tokenloom.inputs.formats import format_of
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.prompting.lengths import MAX_PROMPTS, Floor

BLOCK_TOKENS = 512  # that each of Mooncake's `hash_ids` stands for
MILLISECONDS_PER = {"s": 1000, "ms": 1}


class TraceLayout(NamedTuple):
    """The columns of lengths, and the unit of arrival times in the published trace that names them so."""

    input: str
    output: str | None
    time_unit: str | None = None


_LAYOUTS = (
    TraceLayout("input_len", "output_len"),
    TraceLayout("input_length", "output_length", "ms"),  # Mooncake
    TraceLayout("input_tokens", "output_tokens"),
    TraceLayout("prompt_tokens", "completion_tokens"),
    TraceLayout("ContextTokens", "GeneratedTokens"),  # Azure, which has dates
    TraceLayout("Request tokens", "Response tokens", "s"),  # BurstGPT
)
_NUMBER = re.compile(r"[0-9]{1,15}(\.0{1,2}|(\.[0-9]{1,20})?[eE]\+?[0-9]{1,2})?")  # not 1.000, which may be a thousand
_TOTAL = re.compile(r"\s*(grand |sub-?)?totals?\s*:?\s*", re.IGNORECASE)
_OPTION_OF_THE_TEXT = re.compile(r"`(?!allow=)[a-z]")  # as a message names one; only `allow` applies to a trace too


class _Row(NamedTuple):
    place: str
    layout: TraceLayout
    cells: dict[str, Any]  # the known columns, and all others as they are named


class _TracedRequest(NamedTuple):
    input_len: int
    output_len: int
    time: Any
    hash_ids: Any


@dataclass(frozen=True)
class Trace:
    name: str
    requests: list[_TracedRequest]
    time_unit: str | None

    @property
    def lengths(self) -> tuple[Int64s, Int64s]:
        inputs, outputs = np.array([request[:2] for request in self.requests], np.int64).T
        return inputs, outputs

    @property
    def has_times(self) -> bool:
        return any(request.time not in (None, "") for request in self.requests)

    @property
    def has_hash_ids(self) -> bool:
        return any(request.hash_ids for request in self.requests)

    def arrivals(self, unit: str | None) -> list[float]:
        """In milliseconds from the earliest. A `ValueError` says why they cannot be told, and what would help."""
        times = [_milliseconds(request.time, unit or self.time_unit) for request in self.requests]
        first = min(times)
        return [round(time - first, 3) for time in times]

    def blocks(self, block_tokens: int) -> list[tuple[int, ...]]:
        """Each request's `hash_ids`, numbered anew. A `ValueError` says where they do not fit its length."""
        numbers: dict[str, int] = {}
        for length, _, _, ids in self.requests:
            if not isinstance(ids, list) and ids is not None:
                raise ValueError(f"hash_ids must be a list; got {ids!r:.40}. Save the trace as JSON Lines.")
            if ids and not length // block_tokens <= len(ids) <= math.ceil(length / block_tokens):
                likely = 2 ** math.ceil(math.log2(max(length / len(ids), 1)))
                raise ValueError(
                    f"a request of {length:,} tokens has {len(ids):,} hash_ids, so they do not stand for "
                    f"{block_tokens:,} tokens each. Pass their size, perhaps `trace_block_size={likely}`."
                )
        listed = (request.hash_ids or () for request in self.requests)
        return [tuple(numbers.setdefault(str(each), len(numbers)) for each in ids) for ids in listed]


def read_trace(
    path: storage.PathLike,
    count: int | None,
    floors: tuple[Floor, Floor],
    given_output_len: int | None,
    allow: str | Sequence[str] | None,
) -> Trace:
    """The first `count` requests, or all of them. `given_output_len` is for a trace that has only input lengths."""
    requests: list[_TracedRequest] = []
    failed, totals, unit = 0, [], None
    inputs = find_inputs(path, ReadOptions(allow=allow), default_format="csv").inputs
    for row in (row for input in inputs for row in _rows(input, allow)):
        if any(isinstance(cell, str) and _TOTAL.fullmatch(cell) for cell in row.cells.values()):
            totals.append(row.place)
            continue
        input_len, output_len = _length(row, row.layout.input), _output_length(row, given_output_len)
        if not input_len or not output_len:
            failed += 1
            continue
        for floor, name, length in zip(
            floors, (row.layout.input, row.layout.output or "`output_len`"), (input_len, output_len), strict=True
        ):
            floor.check(f"{row.place}: {name}", length)
        requests.append(_TracedRequest(input_len, output_len, row.cells["timestamp"], row.cells["hash_ids"]))
        unit = "s" if "chat_id" in row.cells else row.layout.time_unit  # Qwen's traces are Mooncake's, but in seconds
        if len(requests) == count:
            break
        if len(requests) > MAX_PROMPTS:
            raise TokenloomError(f"{path} has more requests than the limit of {MAX_PROMPTS:,}. Pass `num_prompts`.")
    if len(requests) < (count or 1):
        remedy = "Lower `num_prompts`, or leave it out." if requests else "Give a trace with a row for each."
        raise TokenloomError(f"{path} has {len(requests):,} requests. {remedy}")
    if failed:
        warn(f"{path}: rows with a length of 0 were taken for failed requests and left out: {failed:,}.")
    if totals:
        warn(f"{totals[0]}: rows that are labelled as totals were left out: {len(totals):,}.")
    trace = Trace(str(path), requests, unit)
    sides = trace.lengths[: 1 if given_output_len else 2]
    if len(requests) > 3 and all(side[-1] == side[:-1].sum() for side in sides):
        cause = f"{path}: the last request is the sum of all others. If that row is a total, remove it."
        Allowed(allow).check([Hazard("total-rows", cause)])
    return trace


def _output_length(row: _Row, given: int | None) -> int:
    if row.layout.output is None:
        if given is None:
            raise TokenloomError(f"{row.place} has no output length. Pass one, such as `output_len=128`.")
        return given
    if given is not None:
        raise TokenloomError(f"{row.place} has its own {row.layout.output}. Leave out `output_len`.")
    return _length(row, row.layout.output)


def _length(row: _Row, name: str) -> int:
    number = Fraction(text) if _NUMBER.fullmatch(text := str(row.cells[name]).strip()) else None
    if number is None or number.denominator != 1:
        raise TokenloomError(f"{row.place}: {name} must be a whole number; got {row.cells[name]!r:.40}.")
    return int(number)


def _milliseconds(time: Any, unit: str | None) -> float:
    number = None
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        number = float(time)
    if number is not None and math.isfinite(number):
        if unit is None:
            raise ValueError(
                'their unit is not known. Pass `trace_time_unit="s"` or `trace_time_unit="ms"`, or save them as ISO '
                "dates."
            )
        return number * MILLISECONDS_PER[unit]
    try:
        date = datetime.datetime.fromisoformat(str(time).strip())
    except ValueError:
        raise ValueError(f"{time!r:.40} is not a time. Write it like 1500.5 or 2024-05-10 18:15:46.68.") from None
    return date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp() * 1000


def _rows(input: Input, allow: str | Sequence[str] | None) -> Iterator[_Row]:
    """The layout is the first known one that the first row has."""
    if format_of(input.name) == "text":
        raise TokenloomError(f"{input.name}: a trace is a table. If this is one, end its name with .csv or .jsonl.")
    lengths = [Field(name, name, is_optional=True) for layout in _LAYOUTS for name in layout[:2] if name]
    others = [Field(name, name, is_optional=True, is_extra=True) for name in ("timestamp", "hash_ids")]
    fields, layout = (*lengths, *others), None
    whole = Field.whole_record()
    for _, block in numbered_blocks(input, ReadOptions(fields=(*fields, whole), block_bytes=1 << 16, allow=allow)):
        bad = min(block.bad, default=None)
        columns = {field.name: block.column(field.key, ValueColumn).values for field in fields}
        for index, record in enumerate(block.column(whole.key, ValueColumn).values):
            if bad and bad.row < block.rows[index]:
                break
            if all(cell == "" for cell in record.values()):
                continue
            cells = record | {name: values[index] for name, values in columns.items()}
            layout = layout or _layout_of(input, cells)
            yield _Row(f"{input.name}, {input.row_word} {block.rows[index]}", layout, cells)
        if bad:
            note = "(Such options apply to the text and not to `trace`, so mend the file.)"
            raise input.error(bad, remedy=note if _OPTION_OF_THE_TEXT.search(bad.message) else "")


def _layout_of(input: Input, cells: Mapping[str, Any]) -> TraceLayout:
    with_input = [layout for layout in _LAYOUTS if cells[layout.input] is not None]
    for layout in with_input:
        if layout.output and cells[layout.output] is not None:
            return layout
    if with_input:
        return with_input[0]._replace(output=None)
    known = "; ".join(f"{layout.input} and {layout.output}" for layout in _LAYOUTS)
    raise TokenloomError(f"{input.name}: found no columns of lengths. Name them in one of these ways: {known}.")

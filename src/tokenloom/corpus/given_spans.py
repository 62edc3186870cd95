"""Spans as detectors return them and as people save them, made into the `spans` column."""

import ast
import json
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom.arrays import offsets_of
from tokenloom.errors import TokenloomError
from tokenloom.spans import Describe, Spans

_FORMS = 'Spans are a list of [begin, end] pairs, such as [[0, 5], [9, 12]], or of objects with "start" and "end"'


def given_spans(values: Any, describe: Describe) -> Spans:
    """`values` has an entry for each document. The spans are not yet checked against the texts."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        if _is_list(values.type) and _is_list(pair := values.type.value_type) and pa.types.is_integer(pair.value_type):
            return Spans.from_arrow(values, describe)
        values = values.to_pylist()
    counts, pairs = [], list[list[int]]()
    for row, value in enumerate(values):
        try:
            listed = _listed(value)
            pairs += map(_pair, listed)
        except ValueError as error:
            raise TokenloomError(f"{describe(row)}: {error}. {_FORMS}.") from None
        counts.append(len(listed))
    begins, ends = np.array(pairs, np.int64).reshape(-1, 2).T
    return Spans(begins, ends, offsets_of(counts))


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _listed(value: Any) -> list[Any]:
    value = _parsed(value) if isinstance(value, str) else value
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or value != value:  # NaN is how pandas says that there is nothing
        return []
    if not isinstance(value, list | tuple):
        raise ValueError(f"{value!r:.80} is not a list of spans")
    return list(value)


def _parsed(cell: str) -> Any:
    """A cell of CSV is JSON, or a list as Python prints it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip() or "[]")
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return cell


def _pair(span: Any) -> list[int]:
    pair = span.tolist() if hasattr(span, "tolist") else span
    if isinstance(pair, Mapping):
        pair = [pair.get("start", pair.get("begin")), pair.get("end")]
    elif isinstance(pair, list | tuple) and len(pair) == 3 and isinstance(pair[2], str):  # with a label
        pair = pair[:2]
    if not isinstance(pair, list | tuple) or len(pair) != 2 or not all(map(_is_place, pair)):
        raise ValueError(f"{span!r:.80} is not a span")
    return list(map(int, pair))


def _is_place(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return bool(is_number and -(2**62) < value < 2**62 and value % 1 == 0)

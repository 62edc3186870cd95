"""Fields of JSON records as Arrow arrays, in one pass of Arrow's parser.

The parser is told each field's type, since it would otherwise infer every field that it meets, and take text for dates.
A stored field's type is read off one record. If another record disagrees the parser fails, and Python takes over.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from tokenloom.arrow_buffers import as_flags, is_valid, pc
from tokenloom.errors import RecordError
from tokenloom.inputs.options import Field
from tokenloom.inputs.records import pick
from tokenloom.inputs.stored_values import from_array

_EXACT_IN_A_FLOAT = 1 << 53
_MOST_FIELDS = 200  # each takes room in every record, however few have it
_LOOSE_TYPES = (pa.large_string(), pa.null())
_TYPES = {type(None): pa.null(), str: pa.large_string(), bool: pa.bool_(), float: pa.float64()}


def parse(lines: bytes, size: int, fields: tuple[Field, ...]) -> list[pa.Array] | None:
    """An array for each field. None where Arrow might differ from Python.

    A field that is not stored has to keep to the type that it has in the first record.
    Only the first `size` bytes are parsed.
    """
    first = {} if fields[0].is_text else first_record(lines)
    examples = [
        _example(lines, each) if each.stored_as else "" if each.is_text else first.get(each.name) for each in fields
    ]
    kinds = {field.name: _type_of(example) for field, example in zip(fields, examples, strict=True)}
    if any(kinds[each.name] not in _LOOSE_TYPES for each in fields if not each.stored_as):
        return None  # it is also stored, with another type
    # A name with dots may also be a plain key, which the nested type would not find.
    is_ambiguous = any("." in field.name and json.dumps(field.name).encode() in lines for field in fields[1:])
    if is_ambiguous or any(kind is None for kind in kinds.values()) or _are_nested(list(kinds)):
        return None
    schema = pa.schema(_nested(kinds))
    try:
        table = _read(lines, size, schema, other_fields="ignore")
        arrays = [_leaf(table, field.name) for field in fields]
        if not all(map(is_valid, arrays)):
            return None
        return [
            from_array(_whole_again(array, example), field) if field.stored_as else array
            for array, example, field in zip(arrays, examples, fields, strict=True)
        ]
    except pa.ArrowException:
        return None


def first_record(lines: bytes) -> dict[str, Any]:
    """Empty, if the first line is not an object."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(lines[: lines.find(b"\n")]), dict):
            return record
    return {}


def parse_records(lines: bytes, size: int, examples: Iterable[bytes]) -> pa.StructArray | None:
    """Whole records, if all have the fields and types of the examples. None where Arrow might differ from Python."""
    try:
        kind = _type_of_all([json.loads(line) for line in examples], itertools.count())
        if not kind.num_fields:
            return None
        (batch,) = _read(lines, size, pa.schema(kind), other_fields="error").to_batches()
        records = batch.to_struct_array()
        return records if is_valid(records) and all(map(_is_as_in_python, batch.columns)) else None
    except (ValueError, RecursionError, pa.ArrowException):
        return None


def _type_of_all(values: list[Any], fields: Iterator[int]) -> pa.DataType:
    """Arrow's own inference would import pandas. Where the values clash, the parser fails on the type of the first."""
    values = [value for value in values if value is not None]
    first = next(iter(values), None)
    if isinstance(first, list):
        return pa.list_(_type_of_all([item for each in values if isinstance(each, list) for item in each], fields))
    if isinstance(first, dict):
        objects = [each for each in values if isinstance(each, dict)]
        names = dict.fromkeys(itertools.chain.from_iterable(objects))
        if any(next(fields) >= _MOST_FIELDS for _ in names):
            raise ValueError("too many fields")
        return pa.struct({name: _type_of_all([each.get(name) for each in objects], fields) for name in names})
    if type(first) is int:
        return pa.float64() if float in map(type, values) else pa.int64()
    return pa.string() if isinstance(first, str) else _TYPES[type(first)]


def _is_as_in_python(array: pa.Array) -> bool:
    """There a large whole number is not rounded, and an empty object is null."""
    if pa.types.is_list(array.type):
        return _is_as_in_python(array.flatten())
    if pa.types.is_struct(array.type):
        fields = array.flatten()
        may_be_empty = np.logical_and.reduce([as_flags(array.is_valid()), *(as_flags(f.is_null()) for f in fields)])
        return not may_be_empty.any() and all(map(_is_as_in_python, fields))
    return array.type != pa.float64() or not _may_be_rounded(array)


def _may_be_rounded(floats: pa.Array) -> bool:
    return bool((pc.max(pc.abs(floats)).as_py() or 0) >= _EXACT_IN_A_FLOAT)


def _read(lines: bytes, size: int, schema: pa.Schema, other_fields: str) -> pa.Table:
    return pyarrow.json.read_json(
        pa.BufferReader(memoryview(lines)[:size]),
        pyarrow.json.ReadOptions(use_threads=False, block_size=size + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=other_fields),
    )


def _example(lines: bytes, field: Field) -> Any:
    """The field's value in the first record that seems to have one."""
    key = re.escape(json.dumps(field.name.rpartition(".")[2], ensure_ascii=False).encode())
    if found := re.search(key + rb"\s*:\s*(?!null|\[\s*\])\S", lines):
        line = lines[lines.rfind(b"\n", 0, found.start()) + 1 : lines.find(b"\n", found.start())]
        with contextlib.suppress(ValueError, RecursionError, RecordError):
            return pick(json.loads(line), field)
    return None


def _type_of(example: Any) -> pa.DataType | None:
    if type(example) is int:  # the next record may hold a fraction
        return pa.float64() if abs(example) < _EXACT_IN_A_FLOAT else pa.int64()
    if isinstance(example, list) and example and all(isinstance(each, str) for each in example):
        return pa.list_(pa.string())
    return _TYPES.get(type(example))


def _whole_again(array: pa.Array, example: Any) -> pa.Array:
    """Whole numbers were parsed as floats. If all are whole they go back, unless some are too large to be exact."""
    if array.type != pa.float64():
        return array
    if _may_be_rounded(array):
        raise pa.ArrowInvalid("a number may have been rounded")
    is_whole = type(example) is int and pc.all(pc.equal(pc.floor(array), array)).as_py()
    return array.cast(pa.int64()) if is_whole else array


def _are_nested(names: list[str]) -> bool:
    return any(inner.startswith(f"{outer}.") for outer in names for inner in names)


def _nested(kinds: dict[str, pa.DataType]) -> list[tuple[str, pa.DataType]]:
    """Dotted names as the fields of nested structs."""
    outer = {name: kind for name, kind in kinds.items() if "." not in name}
    inner: dict[str, dict[str, pa.DataType]] = {}
    for name in kinds.keys() - outer.keys():
        head, _, rest = name.partition(".")
        inner.setdefault(head, {})[rest] = kinds[name]
    return [*outer.items(), *((head, pa.struct(_nested(each))) for head, each in inner.items())]


def _leaf(table: pa.Table, name: str) -> pa.Array:
    head, *rest = name.split(".")
    column = table.column(head)
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    for key in rest:
        array = array.flatten()[array.type.get_field_index(key)]
    return array

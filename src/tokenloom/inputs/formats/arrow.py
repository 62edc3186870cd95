"""Arrow files, and record batches to blocks, which Parquet and datasets in memory need too."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from tokenloom.arrow_buffers import is_valid
from tokenloom.errors import RecordError
from tokenloom.inputs import blocks
from tokenloom.inputs.base import RawBlock
from tokenloom.inputs.blocks import ArrowColumn, BadRecord, Block, too_large
from tokenloom.inputs.formats.base import InputFormat, seekable
from tokenloom.inputs.options import ReadOptions
from tokenloom.inputs.records import INVALID_UTF8, block_of, no_such_field, only_bad
from tokenloom.inputs.stored_values import from_array

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())
# A value that is stored once may stand in every row, so a batch can be thousands of times its stored size.
LARGEST_BATCH_BYTES = 64 << 20
PIECE_ROWS = 64  # so many are expanded at a time, until their size is known


class ArrowFormat(InputFormat):
    """Either layout: a file (Feather) or a stream (what `datasets` writes)."""

    row_word = "row"

    def read(self, file: BinaryIO, options: ReadOptions, start: int, stop: int | None) -> Iterator[RawBlock]:
        with seekable(self.path, file, "arrow") as plain:
            yield from read_batches(_batches(plain), options, plain.tell)


def _batches(file: BinaryIO) -> Iterator[pa.RecordBatch]:
    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    if is_file:
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(file)


def read_batches(
    batches: Iterable[pa.RecordBatch], options: ReadOptions, position: Callable[[], int]
) -> Iterator[RawBlock]:
    return read_parts((part for batch in batches for part in parts_of(batch, options)), options, position)


def parts_of(batch: pa.RecordBatch, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    """The batch in parts of about a block each. One without rows is passed on, to have its columns checked."""
    size = size_of(batch, options)
    if size <= LARGEST_BATCH_BYTES:  # a part's size depends on whether it is expanded before it is cut, or after
        main = {field.name for field in options.main_fields}
        for number, field in enumerate(batch.schema):
            if field.name in main and pa.types.is_dictionary(field.type):
                batch = batch.set_column(number, field.name, _expanded(batch.column(number)))
    step = rows_per_block(len(batch), size, options)
    return (batch.slice(begin, step) for begin in range(0, max(len(batch), 1), step))


def rows_per_block(batch_rows: int, batch_size: int, options: ReadOptions) -> int:
    is_one_block = batch_size < 2 * options.block_bytes
    return max(batch_rows if is_one_block else batch_rows * options.block_bytes // batch_size, 1)


def size_of(batch: pa.RecordBatch, options: ReadOptions) -> int:
    """The bytes of the columns that decide where blocks end, as they are once expanded."""
    size = 0
    for column in (_column(batch, field.name) for field in options.main_fields):
        step = PIECE_ROWS if pa.types.is_dictionary(column.type) else max(len(column), 1)
        size += sum(_expanded(column.slice(begin, step)).nbytes for begin in range(0, len(column), step))
    return size


def read_parts(
    parts: Iterable[pa.RecordBatch], options: ReadOptions, position: Callable[[], int], first_row: int = 1
) -> Iterator[RawBlock]:
    """Each part becomes one block."""
    try:
        for part in parts:
            if bad := missing_column(part.schema, options):
                yield only_bad(bad._replace(row=first_row), options, position())
                return
            if len(part):
                yield RawBlock(functools.partial(_parse, part, first_row, options), size_of(part, options), position())
            first_row += len(part)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the storage failed, not the data
            raise
        yield only_bad(damaged_from(first_row, error), options, position())


def damaged_from(row: int, error: Exception) -> BadRecord:
    cause = str(error).splitlines()[0].rstrip(".")
    reason = f"the file is cut off or damaged ({cause}), and rows from here on are lost. Fetch it again."
    return BadRecord.rest_of_input(row, reason)


def _leaves(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[tuple[str, pa.DataType]]:
    for field in fields:
        yield prefix + field.name, field.type
        if pa.types.is_struct(field.type):
            yield from _leaves(field.type, f"{prefix}{field.name}.")


def missing_column(schema: pa.Schema, options: ReadOptions) -> BadRecord | None:
    types = dict(_leaves(schema))
    for field in options.fields:
        if field.name not in types and not field.is_optional:
            likely = [name for name, kind in types.items() if kind in _TEXT_TYPES and field.is_text]
            return BadRecord.of(1, no_such_field(field, types, likely), skippable=False)
    return None


def _column(batch: pa.RecordBatch, name: str) -> pa.Array:
    if not name:
        return batch.to_struct_array()
    if name not in dict(_leaves(batch.schema)):  # an optional field
        return pa.nulls(len(batch))
    table = pa.Table.from_batches([batch])
    while name not in table.column_names:
        table = table.flatten()
    return table.column(table.column_names.index(name)).chunk(0)


def _expanded(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _as_in_json(value: Any, kind: pa.DataType) -> Any:
    """A struct has every key that any row has, with null where this one has none. Chat templates would print those."""
    if value is None:
        return None
    if pa.types.is_struct(kind):
        return {key: _as_in_json(each, kind.field(key).type) for key, each in value.items() if each is not None}
    if pa.types.is_map(kind):
        return {key: _as_in_json(each, kind.item_type) for key, each in value}
    if isinstance(value, list) and not pa.types.is_primitive(inner := getattr(kind, "value_type", pa.int8())):
        return [_as_in_json(each, inner) for each in value]
    if getattr(kind, "extension_name", None) == "arrow.json":
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _parse(part: pa.RecordBatch, first_row: int, options: ReadOptions) -> Block:
    """Stored fields keep the types that they have here, so they do not pass through Python."""
    by_field = {field: _expanded(_column(part, field.name)) for field in options.fields}
    read = tuple(field for field in options.fields if not field.stored_as)
    block = _block([by_field[field] for field in read], first_row, dataclasses.replace(options, fields=read))
    for field in options.fields:
        if field.stored_as:
            block.columns[field.key] = ArrowColumn(from_array(by_field[field], field)).take(block.rows - first_row)
    return block


def _block(columns: list[pa.Array], first_row: int, options: ReadOptions) -> Block:
    rows = np.arange(first_row, first_row + len(columns[0]))
    if options.wants_only_text and columns[0].type in _TEXT_TYPES:
        columns = [columns[0].cast(pa.large_binary())]
        texts = columns[0].view(pa.large_string())
        if not texts.null_count and texts.nbytes <= blocks.MAX_RECORD_BYTES and is_valid(texts):
            return Block.of_texts(texts, rows)

    def load(index: int) -> dict[str, Any]:
        try:
            pairs = zip(options.fields, columns, strict=True)
            record = {field.name: _as_in_json(column[index].as_py(), column.type) for field, column in pairs}
        except UnicodeDecodeError:
            raise RecordError(INVALID_UTF8) from None
        if any(isinstance(value, bytes) and len(value) > blocks.MAX_RECORD_BYTES for value in record.values()):
            raise RecordError(too_large(0).reason)
        whole: dict[str, Any] = record.pop("", {})
        return whole | record

    return block_of(zip(rows.tolist(), range(len(rows)), strict=True), options, load)

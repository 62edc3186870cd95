"""Parquet and Arrow: only the wanted columns are read, a batch at a time."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from tokenloom.arrow_buffers import is_valid
from tokenloom.inputs import blocks
from tokenloom.inputs.blocks import BadRecord, Block, RawBlock, ReadOptions, RecordError, only_bad, too_large
from tokenloom.inputs.records import INVALID_UTF8, block_of, no_such_field

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())


def open_parquet(file: BinaryIO) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


def read_parquet(file: BinaryIO, options: ReadOptions, size: int, start: int, stop: int | None) -> Iterator[RawBlock]:
    """Row groups `[start, stop)`."""
    first_row, position = 1, 0
    try:
        parquet = open_parquet(file)
    except pa.ArrowException as error:
        yield only_bad(_damaged(1, error), options, size)
        return
    if bad := missing_column(parquet.schema_arrow, options):
        yield only_bad(bad, options, size)
        return
    metadata = parquet.metadata
    for number in range(metadata.num_row_groups if stop is None else stop):
        group = metadata.row_group(number)
        if number >= start and group.num_rows:
            # The recorded size is that before dictionaries are expanded, hence the cap.
            rows = min(max(group.num_rows * options.block_bytes // max(group.total_byte_size, 1), 1), 8192)
            columns = [name for name, _ in options.fields]
            batches = parquet.iter_batches(rows, [number], columns, use_threads=False)
            position += size * group.num_rows // metadata.num_rows
            yield from read_batches(batches, options, functools.partial(int, position), first_row)
        first_row += group.num_rows


def read_arrow(file: BinaryIO, options: ReadOptions) -> Iterator[RawBlock]:
    """Either layout: a file (Feather) or a stream (what `datasets` writes)."""

    def batches() -> Iterator[pa.RecordBatch]:
        is_file = file.read(6) == b"ARROW1"
        file.seek(0)
        if is_file:
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(file)

    return read_batches(batches(), options, file.tell)


def read_batches(
    batches: Iterable[pa.RecordBatch], options: ReadOptions, position: Callable[[], int], first_row: int = 1
) -> Iterator[RawBlock]:
    try:
        for batch in batches:
            if bad := missing_column(batch.schema, options):
                yield only_bad(bad._replace(row=first_row), options, position())
                return
            columns = [_column(batch, name) for name, _ in options.fields]
            total = sum(column.nbytes for column in columns)
            step = max(len(batch) if total < 2 * options.block_bytes else len(batch) * options.block_bytes // total, 1)
            for begin in range(0, len(batch), step):
                part = [column.slice(begin, step) for column in columns]
                parse = functools.partial(_parse, part, first_row + begin, options)
                yield RawBlock(parse, sum(column.nbytes for column in part), position())
            first_row += len(batch)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the storage failed, not the data
            raise
        yield only_bad(_damaged(first_row, error), options, position())


def _damaged(row: int, error: Exception) -> BadRecord:
    cause = str(error).splitlines()[0].rstrip(".")
    return BadRecord(row, f"the file is cut off or damaged ({cause}), and rows from here on are lost. Fetch it again.")


def _leaves(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[tuple[str, pa.DataType]]:
    for field in fields:
        yield prefix + field.name, field.type
        if pa.types.is_struct(field.type):
            yield from _leaves(field.type, f"{prefix}{field.name}.")


def missing_column(schema: pa.Schema, options: ReadOptions) -> BadRecord | None:
    types = dict(_leaves(schema))
    for name, flag in options.fields:
        if name not in types and flag not in blocks.OPTIONAL_FLAGS:
            likely = [each for each, kind in types.items() if kind in _TEXT_TYPES and not options.record_fields]
            return BadRecord(1, no_such_field(name, flag, types, likely), skippable=False)
    return None


def _column(batch: pa.RecordBatch, name: str) -> pa.Array:
    if name not in dict(_leaves(batch.schema)):  # an optional field
        return pa.nulls(len(batch))
    table = pa.Table.from_batches([batch])
    while name not in table.column_names:
        table = table.flatten()
    column = table.column(table.column_names.index(name)).chunk(0)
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


def _parse(columns: list[pa.Array], first_row: int, options: ReadOptions) -> Block:
    rows = np.arange(first_row, first_row + len(columns[0]))
    if not options.record_fields and columns[0].type in _TEXT_TYPES:
        columns = [columns[0].cast(pa.large_binary())]
        texts = columns[0].view(pa.large_string())
        if not texts.null_count and texts.nbytes <= blocks.MAX_RECORD_BYTES and is_valid(texts):
            return Block(texts, rows)

    def load(index: int) -> dict[str, Any]:
        try:
            pairs = zip(options.fields, columns, strict=True)
            record = {name: _as_in_json(column[index].as_py(), column.type) for (name, _), column in pairs}
        except UnicodeDecodeError:
            raise RecordError(INVALID_UTF8) from None
        if any(isinstance(value, bytes) and len(value) > blocks.MAX_RECORD_BYTES for value in record.values()):
            raise RecordError(too_large(0).reason)
        return record

    return block_of(zip(rows.tolist(), range(len(rows)), strict=True), options, load)

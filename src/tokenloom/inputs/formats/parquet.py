"""Parquet: only the wanted columns are read, and a file is cut between its row groups."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet

from tokenloom import storage
from tokenloom.inputs.base import RawBlock
from tokenloom.inputs.formats.base import InputFormat, even_cuts, seekable
from tokenloom.inputs.formats.record_batches import damaged_from, missing_column, read_batches
from tokenloom.inputs.options import ReadOptions
from tokenloom.inputs.records import only_bad
from tokenloom.inputs.shard_bounds import PARQUET_BATCH_ROWS


class ParquetFormat(InputFormat):
    row_word = "row"
    compresses_itself = True

    def read(self, file: BinaryIO, options: ReadOptions, start: int, stop: int | None) -> Iterator[RawBlock]:
        with seekable(file) as plain:
            try:
                parquet = _open(plain)
            except pa.ArrowException as error:
                yield only_bad(damaged_from(1, error), options, self.size)
                return
            if bad := missing_column(parquet.schema_arrow, options):
                yield only_bad(bad, options, self.size)
                return
            yield from self._row_groups(parquet, options, start, stop)

    def _row_groups(self, parquet: Any, options: ReadOptions, start: int, stop: int | None) -> Iterator[RawBlock]:
        metadata, names = parquet.metadata, [field.name for field in options.fields]
        first_row, position = 1, 0
        for number in range(metadata.num_row_groups if stop is None else stop):
            group = metadata.row_group(number)
            if number >= start and group.num_rows:
                fitting = group.num_rows * options.block_bytes // max(group.total_byte_size, 1)
                rows = min(max(fitting, 1), PARQUET_BATCH_ROWS)
                batches = parquet.iter_batches(rows, [number], names if all(names) else None, use_threads=False)
                position += self.size * group.num_rows // metadata.num_rows
                yield from read_batches(batches, options, functools.partial(int, position), first_row)
            first_row += group.num_rows

    def cuts(self, options: ReadOptions, count: int) -> list[int]:
        """A cut is the number of a row group."""
        with storage.open_stream(self.path) as file, contextlib.suppress(pa.ArrowException):
            return even_cuts(_open(file).num_row_groups, count)
        return []  # the damage is reported by `read`


def _open(file: BinaryIO) -> Any:
    return pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)

"""Parquet: only the wanted columns are read, and a file is cut between its row groups."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet

from tokenloom import storage
from tokenloom.inputs.base import RawBlock
from tokenloom.inputs.formats.arrow import (
    LARGEST_BATCH_BYTES,
    PIECE_ROWS,
    damaged_from,
    missing_column,
    parts_of,
    read_parts,
    rows_per_block,
    size_of,
)
from tokenloom.inputs.formats.base import InputFormat, even_cuts, seekable
from tokenloom.inputs.options import ReadOptions
from tokenloom.inputs.records import only_bad
from tokenloom.inputs.shard_bounds import PARQUET_BATCH_ROWS


class ParquetFormat(InputFormat):
    row_word = "row"
    compresses_itself = True

    def read(self, file: BinaryIO, options: ReadOptions, start: int, stop: int | None) -> Iterator[RawBlock]:
        with seekable(self.path, file, "parquet") as plain:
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
        groups = [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]
        all_rows = sum(group.num_rows for group in groups)  # some writers leave 0 in the footer
        first_row, position = 1, 0
        for number, group in enumerate(groups[:stop]):
            if number >= start and group.num_rows:
                position += self.size * group.num_rows // all_rows
                parts = _parts(parquet, number, options)
                yield from read_parts(parts, options, functools.partial(int, position), first_row)
            first_row += group.num_rows

    def cuts(self, options: ReadOptions, count: int) -> list[int]:
        """A cut is the number of a row group."""
        with storage.open_stream(self.path) as file, contextlib.suppress(pa.ArrowException):
            return even_cuts(_open(file).num_row_groups, count)
        return []  # the damage is reported by `read`


def _parts(parquet: Any, number: int, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    """A row group is read in batches of a block by its stored size, and each is divided by its true size."""
    group, names = parquet.metadata.row_group(number), [field.name for field in options.fields]
    fitting = group.num_rows * options.block_bytes // max(group.total_byte_size, 1)
    batch_rows = min(max(fitting, 1), PARQUET_BATCH_ROWS)

    def batches(rows: int) -> Iterator[pa.RecordBatch]:
        yield from parquet.iter_batches(rows, [number], names if all(names) else None, use_threads=False)

    # No value is larger than its row group. Arrow's dictionary type is not expanded here, but each batch copies it.
    is_small = min(batch_rows, group.num_rows) * group.total_byte_size <= LARGEST_BATCH_BYTES
    stays_encoded = any(pa.types.is_dictionary(each.type) for each in parquet.schema_arrow if each.name == names[0])
    bounds = list(itertools.pairwise([*range(0, group.num_rows, batch_rows), group.num_rows]))
    is_safe = is_small or stays_encoded or batch_rows <= PIECE_ROWS
    # Joining pieces of numbers drops their bitmap, which counts in a block's size. So they are measured first.
    if is_safe or (_has_numbers(parquet, options) and _largest(_Pieces(batches), bounds) <= LARGEST_BATCH_BYTES):
        yield from (part for batch in batches(batch_rows) for part in parts_of(batch, options))
    else:
        yield from _parts_from_pieces(_Pieces(batches), _Pieces(batches), bounds, options)


def _has_numbers(parquet: Any, options: ReadOptions) -> bool:
    prefixes = tuple(f"{field.name}." for field in options.main_fields)
    return any(leaf.physical_type != "BYTE_ARRAY" and f"{leaf.path}.".startswith(prefixes) for leaf in parquet.schema)


def _largest(pieces: "_Pieces", bounds: list[tuple[int, int]]) -> int:
    return max(sum(piece.get_total_buffer_size() for piece in pieces.between(*each)) for each in bounds)


def _parts_from_pieces(
    ahead: "_Pieces", behind: "_Pieces", bounds: list[tuple[int, int]], options: ReadOptions
) -> Iterator[pa.RecordBatch]:
    """The parts of the batches that have these bounds, without ever holding a large batch."""
    for begin, end in bounds:
        held, held_bytes, pieces = [], 0, ahead.between(begin, end)
        while held_bytes <= LARGEST_BATCH_BYTES and (piece := next(pieces, None)) is not None:
            held.append(piece)
            held_bytes += piece.get_total_buffer_size()
        if held_bytes <= LARGEST_BATCH_BYTES:
            yield from parts_of(_joined(held), options)
            continue
        # Too large to hold: it is only measured now, and then read again a part at a time.
        size = sum(size_of(piece, options) for piece in held)
        held.clear()
        step = rows_per_block(end - begin, size + sum(size_of(piece, options) for piece in pieces), options)
        for first in range(begin, end, step):
            yield _joined(list(behind.between(first, min(first + step, end))))


class _Pieces:
    """Goes forward through a row group, a few rows at a time."""

    def __init__(self, batches: Callable[[int], Iterator[pa.RecordBatch]]) -> None:
        self._pieces = batches(PIECE_ROWS)
        self._piece: Any = ()
        self._first_row = 0  # of that piece

    def between(self, begin: int, end: int) -> Iterator[pa.RecordBatch]:
        while begin < end:
            while begin >= self._first_row + len(self._piece):
                self._first_row += len(self._piece)
                self._piece = next(self._pieces, None)
                if self._piece is None:
                    raise pa.ArrowInvalid("a row group has fewer rows than it says")
            wanted = self._piece.slice(begin - self._first_row, end - begin)
            begin += len(wanted)
            yield wanted


def _joined(pieces: list[pa.RecordBatch]) -> pa.RecordBatch:
    return pa.Table.from_batches(pieces).combine_chunks().to_batches()[0]


def _open(file: BinaryIO) -> Any:
    return pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)

"""A dataset's documents as an input of `prepare`: as tokens for `convert`, or as text for another tokenizer."""

import functools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Int64s
from tokenloom.conversion.converted import Converted
from tokenloom.inputs.base import Input, RawBlock
from tokenloom.inputs.blocks import ArrowColumn, Block, ValueColumn
from tokenloom.inputs.options import Field, ReadOptions

DOCUMENTS = "documents"  # the column of its blocks that holds them


class DocumentInput(Input):
    """A range of documents as one input. Origins number them from `first_row`; `width` is the bytes of a token."""

    row_word = "document"

    def __init__(
        self, content: Converted, name: str, version: str, documents: range, first_row: int, width: int
    ) -> None:
        self._content, self._documents, self._first_row, self._width = content, documents, first_row, width
        self.name, self.version, self.size = name, version, self._bytes(documents.start, documents.stop)

    def read(self, options: ReadOptions, start: int = 0, stop: int | None = None) -> Iterator[RawBlock]:
        top = self._documents.start
        for first, end in self._content.ranges(top, self._documents.stop, options.block_bytes // self._width):
            parse = functools.partial(self._block, first, end, options)
            yield RawBlock(parse, self._bytes(first, end), self._bytes(top, end))

    def _bare_block(self, first: int, end: int, rows: Int64s, options: ReadOptions) -> Block:
        """Documents `[first, end)` without their columns."""
        return Block({DOCUMENTS: self._content.read(first, end)}, rows)

    def _stored_fields(self, options: ReadOptions) -> list[Field]:
        return [field for field in options.fields if field.stored_as]

    def _bytes(self, first: int, end: int) -> int:
        return (self._content.offset(end) - self._content.offset(first)) * self._width

    def _block(self, first: int, end: int, options: ReadOptions) -> Block:
        block = self._bare_block(first, end, np.arange(first, end) - self._documents.start + self._first_row, options)
        if fields := self._stored_fields(options):
            table = self._content.table(first, end, [field.name for field in fields])
            for field, column in zip(fields, table.columns, strict=True):
                values = column.combine_chunks()
                block.columns[field.key] = ArrowColumn(
                    values.cast(pa.string()) if field.stored_as == "text" else values
                )
        if (whole := Field.whole_record()) in options.fields:
            block.columns[whole.key] = ValueColumn(self._content.table(first, end).to_pylist())
        return block

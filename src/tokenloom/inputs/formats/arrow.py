"""Arrow in either layout: a file (Feather) or a stream (what `datasets` writes)."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa

from tokenloom.inputs.base import RawBlock
from tokenloom.inputs.formats.base import InputFormat, seekable
from tokenloom.inputs.formats.record_batches import read_batches
from tokenloom.inputs.options import ReadOptions


class ArrowFormat(InputFormat):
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

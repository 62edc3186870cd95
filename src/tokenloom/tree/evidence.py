"""A selection's evidence: columns with a row for each of its documents. Arrow loads only when they are used."""

import contextlib
import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.arrays import Int64s, offsets_of
from tokenloom.errors import TokenloomError

if TYPE_CHECKING:
    import pyarrow as pa

_GROUP_ROWS = 1 << 17


@dataclass(frozen=True)
class EvidenceInMemory:
    table: "pa.Table"

    @property
    def schema(self) -> "pa.Schema":
        return self.table.schema

    @functools.cached_property
    def checksum(self) -> str:
        content = xxhash.xxh3_64(self.table.schema.serialize())
        for batch in self.table.to_batches():
            content.update(batch.serialize())
        return content.hexdigest()

    def take(self, rows: Int64s, columns: list[str]) -> "pa.Table":
        from tokenloom.arrow_buffers import as_arrow

        return self.table.select(columns).take(as_arrow(rows))


@dataclass(frozen=True)
class StoredEvidence:
    path: str
    checksum: str

    @property
    def schema(self) -> "pa.Schema":
        with self._opened() as file:
            return file.schema_arrow

    def take(self, rows: Int64s, columns: list[str]) -> "pa.Table":
        """Reads only the row groups that hold these rows."""
        from tokenloom.arrow_buffers import as_arrow

        with self._opened() as file:
            sizes = np.array([file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)])
            bounds = offsets_of(sizes)
            in_file = bounds.searchsorted(rows, "right") - 1
            wanted, among_wanted = np.unique(in_file, return_inverse=True)
            read = file.read_row_groups(wanted.tolist(), columns, use_threads=False)
        return read.select(columns).take(as_arrow(offsets_of(sizes[wanted])[among_wanted] + rows - bounds[in_file]))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.parquet

        with storage.open_stream(self.path) as stream:
            try:
                yield pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
            except (pa.ArrowException, OSError) as error:
                raise TokenloomError(
                    f"{self.path}: cannot be read ({str(error).splitlines()[0]}). Copy it again, or make the selection "
                    "again, overwriting it."
                ) from error


Evidence = EvidenceInMemory | StoredEvidence


class EvidenceWriter:
    """Writes tables of any size as Parquet, in row groups of about one size."""

    def __init__(self, file: storage.NewFile, schema: "pa.Schema") -> None:
        import pyarrow.parquet

        self._sink = ArrowSink(file)
        self._writer = pyarrow.parquet.ParquetWriter(self._sink, schema, compression="zstd", write_page_checksum=True)
        self._waiting: list[pa.Table] = []
        self._waiting_rows = 0

    def add(self, table: "pa.Table") -> None:
        self._waiting.append(table.cast(self._writer.schema))
        self._waiting_rows += len(table)
        if self._waiting_rows >= _GROUP_ROWS:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def discard(self) -> None:
        self._sink.file = None  # Arrow writes a footer whenever a writer ends
        self._writer.close()

    def _flush(self) -> None:
        import pyarrow as pa

        if self._waiting_rows:
            self._writer.write_table(pa.concat_tables(self._waiting), row_group_size=2 * _GROUP_ROWS)
        self._waiting, self._waiting_rows = [], 0


class ArrowSink(io.RawIOBase):
    """A new file, as the kind of object that Arrow writes to."""

    def __init__(self, file: storage.NewFile) -> None:
        self.file: storage.NewFile | None = file

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if self.file:
            self.file.write(data)
        return len(data)

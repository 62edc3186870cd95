"""The fields that `keep` stores beside a shard: a Parquet file with a row for each document.

They do not enter the shard's fingerprint, so they change no order.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import xxhash

from tokenloom import storage
from tokenloom.shards.base import Shard, damaged

if TYPE_CHECKING:  # reading tokens does not need Arrow
    import pyarrow as pa

COLUMNS = ".columns.parquet"
# What `Dataset.table` calls its own columns.
BUILT_IN_COLUMNS = ("document", "num_tokens", "source_file", "source_row", "parent_document")
# Built in too, but records often have such a field, and a kept column of this name takes its place.
SOURCE_NAME = "source_name"
# The fields and columns by which KTO's data tells good answers from bad, and how the bad ones are spelled.
VERDICTS, FALSE_VERDICTS = ("label", "kto_tag"), ("false", "0", "0.0")
TRUE_VERDICTS = ("true", "1", "1.0")


def has_columns(shard: Shard) -> bool:
    return shard.description is not None and COLUMNS in shard.description.files


def column_schema(shard: Shard) -> "pa.Schema":
    """Empty for a shard without columns. Another shard may have a wider type, such as a float for a whole number."""
    import pyarrow as pa
    import pyarrow.parquet

    if not has_columns(shard):
        return pa.schema([])
    try:
        with storage.open_stream(shard.stem + COLUMNS) as file:
            return pyarrow.parquet.ParquetFile(file).schema_arrow
    except pa.ArrowException as error:
        raise damaged(shard.stem + COLUMNS, str(error).splitlines()[0]) from error


def read_columns(shard: Shard, names: Sequence[str] | None = None) -> "pa.Table":
    """Those of the named columns that the shard has in any case, or all of them, checked against their checksum."""
    import pyarrow as pa
    import pyarrow.parquet

    if shard.description is None or not has_columns(shard) or (names is not None and not names):
        return pa.Table.from_arrays([], [])
    data = storage.read_bytes(shard.stem + COLUMNS)
    if xxhash.xxh3_64_hexdigest(data) != shard.description.files[COLUMNS]["xxh3"]:
        raise damaged(shard.stem + COLUMNS, "its checksum is not the one that the shard's description holds")
    file = pyarrow.parquet.ParquetFile(pa.BufferReader(data))
    present = file.schema_arrow.names
    return file.read(list(spelled_as(names or present, present).values()), use_threads=False)


def spelled_as(names: Sequence[str], present: Sequence[str]) -> dict[str, str]:
    """For each name that is present in any case, how it is spelled there. SQL does not tell cases apart."""
    spellings = {name.lower(): name for name in present}
    return {name: spellings[name.lower()] for name in names if name.lower() in spellings}


def columns_bytes(table: "pa.Table") -> bytes:
    import pyarrow as pa
    import pyarrow.parquet

    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink, compression="zstd")
    data: bytes = sink.getvalue().to_pybytes()
    return data

"""`--join`: columns that were computed later, lined up with a dataset's documents by a key."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from tokenloom import storage
from tokenloom.arrays import Int64s
from tokenloom.arrow_buffers import as_arrow
from tokenloom.curation.sql import ArrowRows, identifier, literal, reason_of
from tokenloom.datasets.table import DocumentTable
from tokenloom.errors import TokenloomError, import_extra, suggest
from tokenloom.inputs.file_search import find_inputs
from tokenloom.inputs.formats import format_of
from tokenloom.settings import ReadSettings
from tokenloom.shards.columns import BUILT_IN_COLUMNS
from tokenloom.storage import text
from tokenloom.storage.compression import BrokenArchive, unpacked
from tokenloom.storage.files import naming_failures

TABLE = "joined"  # a row per document, in order

_BUFFER_BYTES = 1 << 20
# Each file is read whole before its types are settled.
_READERS = {
    "parquet": "read_parquet({}, hive_partitioning = false",
    "json": "read_json({}, hive_partitioning = false, sample_size = -1, records = true",
    "csv": "read_csv({}, hive_partitioning = false, sample_size = -1, header = true",
}
_READERS["tsv"] = _READERS["csv"]


class JoinFile(NamedTuple):
    name: str
    format: str
    copy: str


@contextlib.contextmanager
def local_copies(path: storage.PathLike) -> Iterator[list[JoinFile]]:
    """The files that a path stands for, unpacked and in UTF-8. DuckDB may open these copies and nothing else."""
    with tempfile.TemporaryDirectory(prefix="tokenloom-join-") as folder:
        files = []
        for number, found in enumerate(find_inputs(path, ReadSettings()).inputs):
            kind = format_of(found.name) or ""
            if kind not in _READERS:
                raise TokenloomError(f"{found.name}: --join reads files that end in .parquet, .csv, .tsv or .jsonl.")
            files.append(JoinFile(found.name, kind, f"{folder}/{number}.{kind}"))
            _copy(files[-1])
        yield files


def _copy(file: JoinFile) -> None:
    with storage.open_stream(file.name) as stream, naming_failures(file.copy), open(file.copy, "wb") as copy:
        if file.format == "parquet":
            shutil.copyfileobj(stream, copy, _BUFFER_BYTES)
            return
        try:
            buffers = unpacked(stream, _BUFFER_BYTES)
            head = next(buffers, b"")
            whole = (buffer for part in ([head], buffers) for buffer in part)
            copy.writelines(text.unix_newlines(text.to_utf8(whole, text.encoding_of(head, None))))
        except BrokenArchive as error:
            raise TokenloomError(f"{file.name}: {error}") from None


class JoinedColumns:
    """The columns of the files, for each document of `table`. Where no row has a document's key, they are null."""

    def __init__(self, connection: Any, files: list[JoinFile], keys: Sequence[str], table: DocumentTable) -> None:
        self._connection, self._name = connection, files[0].name if len(files) == 1 else storage.parent(files[0].name)
        self._error = import_extra("duckdb", "curate").Error
        key_types = self._store_keys(table, keys)
        readings = " UNION ALL BY NAME ".join(self._reading(file, key_types) for file in files)
        theirs = connection.sql(readings).columns
        taken = {name.lower() for name in (*table.names, *BUILT_IN_COLUMNS)}
        self.names = [name for name in theirs if name.lower() not in taken]
        self.clashing = [name for name in table.names if name not in keys and name.lower() in map(str.lower, theirs)]
        with self._naming(files):
            columns = ", ".join(map(identifier, [*keys, *self.names]))
            connection.execute(f"CREATE TABLE scores AS SELECT {columns} FROM ({readings})")
        self._line_up(list(map(identifier, keys)))

    def rows(self, documents: Int64s) -> pa.Table:
        """For ascending documents, each once. It reads all rows from the first to the last."""
        first, last = (int(documents[0]), int(documents[-1])) if len(documents) else (0, -1)
        query = f"SELECT * EXCLUDE document FROM {TABLE} WHERE document BETWEEN {first} AND {last} ORDER BY document"
        return (
            pa.RecordBatchReader.from_stream(self._connection.sql(query)).read_all().take(as_arrow(documents - first))
        )

    def refuse_ambiguous(self, used: Sequence[str]) -> None:
        if ambiguous := [name for name in self.clashing if name in used]:
            raise TokenloomError(
                f'Both the dataset and {self._name} have a column "{ambiguous[0]}". Rename the file\'s.'
            )
        if not self.names:
            raise TokenloomError(
                f"{self._name} has no column that the dataset lacks. Rename those that should come in."
            )

    def _store_keys(self, table: DocumentTable, keys: Sequence[str]) -> dict[str, str]:
        """Returns the SQL type of each."""
        columns = list(dict.fromkeys(["document", *keys]))
        self._connection.from_arrow(ArrowRows(table.schema_of(columns).empty_table())).create("keys")
        for block in table.blocks(columns):
            self._connection.from_arrow(ArrowRows(block)).insert_into("keys")
        stored = self._connection.table("keys")
        return {name: str(kind) for name, kind in zip(stored.columns, stored.types, strict=True) if name in keys}

    def _reading(self, file: JoinFile, key_types: dict[str, str]) -> str:
        """A query for a file's rows. Keys are read as they are spelled, and then take the dataset's type."""
        call = _READERS[file.format].format(literal(file.copy))
        with self._naming([file]):
            found = self._connection.sql(f"FROM {call})")
            types = {name: str(kind) for name, kind in zip(found.columns, found.types, strict=True)}
        spelled = {name.lower(): name for name in types}
        for key in key_types:
            if key.lower() not in spelled:
                listed = ", ".join(types)[:200]
                raise TokenloomError(
                    f'{file.name} has no column "{key}" (it has: {listed}).{suggest(key, types)} --on names a column '
                    "that both it and the dataset have, and each row needs a field for every column."
                )
            types[spelled[key.lower()]] = "VARCHAR"
        if file.format != "parquet":
            pairs = ", ".join(f"{literal(name)}: {literal(kind)}" for name, kind in types.items())
            call += f", {'columns' if file.format == 'json' else 'types'} = {{{pairs}}}"
        casts = ", ".join(f"CAST({identifier(key)} AS {kind}) AS {identifier(key)}" for key, kind in key_types.items())
        return f"SELECT * REPLACE ({casts}) FROM {call})"

    def _line_up(self, keys: list[str]) -> None:
        run, listed = self._connection.execute, ", ".join(keys)
        has_key = " AND ".join(f"{key} IS NOT NULL" for key in keys)
        repeated = f"SELECT {listed} FROM scores WHERE {has_key} GROUP BY ALL HAVING count(*) > 1 LIMIT 1"
        if run(repeated).fetchall():
            run("CREATE OR REPLACE TABLE scores AS SELECT DISTINCT * FROM scores")
            if found := run(repeated).fetchall():
                raise TokenloomError(
                    f"{self._name} has rows that differ for {listed} = {', '.join(map(repr, found[0]))}. Keep one "
                    "for each key, or join --on more columns."
                )
        self.unmatched, total = run(
            f"SELECT (SELECT count(*) FROM keys ANTI JOIN scores USING ({listed})), count(*) FROM keys"
        ).fetchone()
        if self.unmatched == total > 0:
            ours, theirs = (
                run(f"SELECT CAST({keys[0]} AS VARCHAR) FROM {name} LIMIT 1").fetchone() for name in ("keys", "scores")
            )
            raise TokenloomError(
                f"No row of {self._name} matches a document on {listed}: the dataset's first is {ours[0]!r}, and the "
                f"file's is {theirs and theirs[0]!r}. Check --on."
            )
        columns = ", ".join(["keys.document", *(f"scores.{identifier(name)}" for name in self.names)])
        run(f"CREATE TABLE {TABLE} AS SELECT {columns} FROM keys LEFT JOIN scores USING ({listed}) ORDER BY 1")
        run("DROP TABLE keys; DROP TABLE scores")

    @contextlib.contextmanager
    def _naming(self, files: list[JoinFile]) -> Iterator[None]:
        try:
            yield
        except self._error as error:
            reason = reason_of(error)
            for file in files:
                reason = reason.replace(file.copy, file.name)
            name = files[0].name if len(files) == 1 else self._name
            raise TokenloomError(f"{name} cannot be joined: {reason}. Mend the file, or check --on.") from None

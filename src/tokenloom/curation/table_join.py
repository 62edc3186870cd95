"""`--join`: columns that were computed later, lined up with a dataset's documents by a key."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from tokenloom import storage
from tokenloom.arrays import Int64s
from tokenloom.arrow_buffers import as_arrow
from tokenloom.curation.sql import ArrowRows, identifier, reason_of
from tokenloom.curation.table_files import TableFile
from tokenloom.datasets.table import DocumentTable
from tokenloom.errors import TokenloomError, import_extra, suggest
from tokenloom.shards.columns import BUILT_IN_COLUMNS

TABLE = "joined"  # a row per document, in order
_UNMATCHED = identifier("the files have no row for it")


class JoinedColumns:
    """The columns of the files, for each document of `table`. Where no row has a document's key, they are null."""

    def __init__(self, connection: Any, files: list[TableFile], keys: Sequence[str], table: DocumentTable) -> None:
        self._connection, self._name = connection, files[0].name if len(files) == 1 else storage.parent(files[0].name)
        self._error = import_extra("duckdb", "curate").Error
        key_types = self._store_keys(table, keys)
        readings = " UNION ALL BY NAME ".join(self._reading(file, key_types) for file in files)
        theirs = connection.sql(readings).columns
        taken = {name.lower() for name in (*table.names, *BUILT_IN_COLUMNS)}
        self.names = [name for name in theirs if name.lower() not in taken]
        self._clashing = [name for name in table.names if name not in keys and name.lower() in map(str.lower, theirs)]
        if not self.names:
            raise TokenloomError(
                f"{self._name} has no column that the dataset lacks. Rename those that should come in."
            )
        with self._naming(files):
            columns = ", ".join(map(identifier, [*keys, *self.names]))
            connection.execute(f"CREATE TABLE scores AS SELECT {columns} FROM ({readings})")
        self._line_up(list(map(identifier, keys)))

    def rows(self, documents: Int64s) -> pa.Table:
        """For ascending documents, each once. It reads all rows from the first to the last."""
        first, last = (int(documents[0]), int(documents[-1])) if len(documents) else (0, -1)
        query = f"SELECT * EXCLUDE document FROM {TABLE} WHERE document BETWEEN {first} AND {last} ORDER BY document"
        between = pa.RecordBatchReader.from_stream(self._connection.sql(query)).read_all()
        return between.take(as_arrow(documents - first))

    def refuse_ambiguous(self, used: Sequence[str]) -> None:
        if ambiguous := [name for name in self._clashing if name in used]:
            raise TokenloomError(
                f'Both the dataset and {self._name} have a column "{ambiguous[0]}". Rename the file\'s.'
            )

    def first_text(self, name: str) -> str | None:
        """The first value of a column that is no number."""
        value = f"CAST({identifier(name)} AS VARCHAR)"
        query = f"SELECT {value} FROM {TABLE} WHERE {value} IS NOT NULL AND TRY_CAST({value} AS DOUBLE) IS NULL LIMIT 1"
        return next((str(text) for (text,) in self._connection.execute(query).fetchall()), None)

    def _store_keys(self, table: DocumentTable, keys: Sequence[str]) -> dict[str, str]:
        """Returns the SQL type of each."""
        columns = list(dict.fromkeys(["document", *keys]))
        self._connection.from_arrow(ArrowRows(table.schema_of(columns).empty_table())).create("keys")
        for block in table.blocks(columns):
            self._connection.from_arrow(ArrowRows(block)).insert_into("keys")
        stored = self._connection.table("keys")
        return {name: str(kind) for name, kind in zip(stored.columns, stored.types, strict=True) if name in keys}

    def _reading(self, file: TableFile, key_types: dict[str, str]) -> str:
        """A query for a file's rows. Keys are read as they are spelled, and then take the dataset's type."""
        with self._naming([file]):
            found = self._connection.sql(f"FROM {file.reader()}")
            # DuckDB makes a column of mixed types JSON, whose texts would keep their quotes.
            kinds = ("VARCHAR" if str(kind) == "JSON" else str(kind) for kind in found.types)
            types = dict(zip(found.columns, kinds, strict=True))
        spelled = {name.lower(): name for name in types}
        for key in key_types:
            if key.lower() not in spelled:
                listed = ", ".join(types)[:200]
                raise TokenloomError(
                    f'{file.name} has no column "{key}" (it has: {listed}).{suggest(key, types)} --on names a column '
                    "that both it and the dataset have."
                )
            types[spelled[key.lower()]] = "VARCHAR"
        casts = ", ".join(f"CAST({identifier(key)} AS {kind}) AS {identifier(key)}" for key, kind in key_types.items())
        return f"SELECT * REPLACE ({casts}) FROM {file.reader(types)}"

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
        # Joined first and sorted later: in one query the two would compete for memory, and neither could spill.
        columns = ", ".join(f"scores.{identifier(name)}" for name in self.names)
        run(
            f"CREATE TABLE matched AS SELECT keys.document, scores.{keys[0]} IS NULL AS {_UNMATCHED}, {columns} "
            f"FROM keys LEFT JOIN scores USING ({listed})"
        )
        self.unmatched, total = run(f"SELECT count(*) FILTER ({_UNMATCHED}), count(*) FROM matched").fetchone()
        if self.unmatched == total > 0:
            ours, theirs = (
                run(f"SELECT CAST({keys[0]} AS VARCHAR) FROM {name} LIMIT 1").fetchone() for name in ("keys", "scores")
            )
            raise TokenloomError(
                f"No row of {self._name} matches a document on {listed}: the dataset's first is {ours[0]!r}, and the "
                f"file's is {theirs and theirs[0]!r}. Check --on."
            )
        run("DROP TABLE keys; DROP TABLE scores")
        run(f"CREATE TABLE {TABLE} AS SELECT * EXCLUDE {_UNMATCHED} FROM matched ORDER BY document; DROP TABLE matched")

    @contextlib.contextmanager
    def _naming(self, files: list[TableFile]) -> Iterator[None]:
        try:
            yield
        except self._error as error:
            reason = reason_of(error)
            for file in files:
                file.raise_first_fault()
                reason = reason.replace(file.copy, file.name)
            name = files[0].name if len(files) == 1 else self._name
            raise TokenloomError(f"{name} cannot be joined: {reason}. Mend the file, or check --on.") from None

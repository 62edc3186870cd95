"""`--join`: columns that were computed later, lined up with a dataset's documents by a key."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from tokenloom import storage
from tokenloom.arrays import Int64s
from tokenloom.arrow_buffers import as_arrow
from tokenloom.curation.sql import ArrowRows, identifier, reason_of
from tokenloom.curation.table_files import read_tables
from tokenloom.datasets.table import COMPUTED, DocumentTable
from tokenloom.errors import TokenloomError, and_more, import_extra, warn
from tokenloom.shards.columns import BUILT_IN_COLUMNS, spelled_as

TABLE = "joined"  # a row per document, in order
_UNMATCHED = identifier("the files have no row for it")


class JoinedColumns:
    """The columns of the files, for each document of `table`. Where no row has a document's key, they are null."""

    def __init__(self, connection: Any, path: storage.PathLike, keys: Sequence[str], table: DocumentTable) -> None:
        self._connection = connection
        with read_tables(path, table.schema_of(keys)) as files:
            self._name, self._first_key = files.name, files.first_key
            ours = [name for name in table.names if name not in COMPUTED or name in table.stored_names]
            taken = {name.lower() for name in (*ours, *BUILT_IN_COLUMNS)}
            self.names = [name for name in files.names if name.lower() not in taken]
            self._clashing = list(spelled_as(ours, files.names))
            if not self.names:
                raise TokenloomError(
                    f"{self._name} has no column that the dataset lacks. Rename those that should come in."
                )
            self._store("scores", files.blocks(self.names))
        columns = list(dict.fromkeys(["document", *keys]))
        self._store("keys", itertools.chain([table.schema_of(columns).empty_table()], table.blocks(columns)))
        self._line_up(list(map(identifier, keys)))
        if files.unread:
            unread = f"{files.unread[0]}{and_more(1, len(files.unread))} is not joined, as its suffix names no format"
            if self.unmatched:
                raise TokenloomError(
                    f"{unread}, and {self.unmatched:,} documents have no row in the other files. Give it the suffix of "
                    "its format, or name only the others with a pattern, as in 'scores/*.csv'."
                )
            warn(f"{unread}. The other files have a row for every document.")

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

    def _store(self, name: str, blocks: Iterable[pa.Table]) -> None:
        duckdb = import_extra("duckdb", "curate")
        for number, block in enumerate(blocks):
            try:
                relation = self._connection.from_arrow(ArrowRows(block))
                (relation.insert_into if number else relation.create)(name)
            except (duckdb.DataError, duckdb.NotSupportedError, duckdb.ProgrammingError) as error:
                raise TokenloomError(
                    f"{self._name} cannot be joined: {reason_of(error)}. Leave that column out."
                ) from None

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
        [(self.unmatched, total)] = run(f"SELECT count(*) FILTER ({_UNMATCHED}), count(*) FROM matched").fetchall()
        if self.unmatched == total > 0:
            [(ours,)] = run(f"SELECT CAST({keys[0]} AS VARCHAR) FROM keys WHERE document = 0").fetchall()
            raise TokenloomError(
                f"No row of {self._name} matches a document on {listed}: the dataset's first is {ours!r}, and the "
                f"file's is {self._first_key!r}. Check --on."
            )
        run("DROP TABLE keys; DROP TABLE scores")
        run(f"CREATE TABLE {TABLE} AS SELECT * EXCLUDE {_UNMATCHED} FROM matched ORDER BY document; DROP TABLE matched")

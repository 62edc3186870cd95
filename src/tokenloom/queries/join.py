"""`join`: columns that were computed later, lined up with a dataset's documents by a key, or line by line."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom import storage
from tokenloom.arrays import Int64s
from tokenloom.arrow_buffers import as_arrow
from tokenloom.corpus.stream import Stream
from tokenloom.errors import TokenloomError, and_more, import_extra, warn
from tokenloom.queries.input_records import InputRecords, cannot_match
from tokenloom.queries.join_files import TableFiles, as_key, read_tables
from tokenloom.queries.sql import ArrowRows, identifier, reason_of
from tokenloom.shards.columns import BUILT_IN_COLUMNS, spelled_as
from tokenloom.spelling import option
from tokenloom.tree.table import BLOCK_DOCUMENTS, COMPUTED, DocumentTable

TABLE = "joined"  # a row per document, in order
_UNMATCHED = identifier("the files have no row for it")
_LINE = "its number among the rows"


class JoinedColumns:
    """The columns of the files, for each document of `table`. Where no row has a document's key, they are null.

    Each of `on` is a key's name, or the dataset's and the files' as in "id=doc_id". Without any, the files have a row
    for each record of the input that `stream` was prepared from.
    """

    def __init__(
        self, connection: Any, path: storage.PathLike, on: Sequence[str], table: DocumentTable, stream: Stream
    ) -> None:
        self._connection, self._table = connection, table
        pairs = [_names_in(key, table) for key in on]
        keys, their_keys = [ours for ours, _ in pairs], [theirs for _, theirs in pairs]
        if len(set(map(str.lower, their_keys))) < len(their_keys):
            raise TokenloomError("`on` names a column of the joined file twice. Name each once.")
        with read_tables(path, pa.schema(zip(their_keys, table.schema_of(keys).types, strict=True))) as files:
            self._name = files.name
            ours = [name for name in table.names if name not in COMPUTED or name in table.stored_names]
            taken = {name.lower() for name in (*ours, *BUILT_IN_COLUMNS)}
            self.names = [name for name in files.names if name.lower() not in taken]
            self._clashing = list(spelled_as(ours, files.names))
            if not self.names:
                raise TokenloomError(
                    f"{self._name} has no column that the dataset lacks. Rename those that should come in."
                )
            if keys:
                self._match_by_keys(files, keys, their_keys, stream.num_documents)
            else:
                self._match_by_lines(files, InputRecords(stream), stream.num_documents)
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

    def _match_by_keys(self, files: TableFiles, ours: list[str], theirs: list[str], count: int) -> None:
        self._store("scores", files.blocks(self.names))
        self._store("keys", (self._keys_of(documents, ours) for documents in _all(count)))
        run, keys = self._connection.execute, list(map(identifier, theirs))
        listed, has_key = ", ".join(keys), " AND ".join(f"{key} IS NOT NULL" for key in keys)
        repeated = f"SELECT {listed} FROM scores WHERE {has_key} GROUP BY ALL HAVING count(*) > 1 LIMIT 1"
        if run(repeated).fetchall():
            run("CREATE OR REPLACE TABLE scores AS SELECT DISTINCT * FROM scores")
            if found := run(repeated).fetchall():
                raise TokenloomError(
                    f"{self._name} has rows that differ for {listed} = {', '.join(map(repr, found[0]))}. Keep one "
                    "for each key, or name more columns in `on`. If it matches the input line by line, leave `on` out."
                )
        self._join(keys, "keys")
        if self.unmatched == count > 0:
            [(first,)] = run("SELECT CAST(key_0 AS VARCHAR) FROM keys WHERE document = 0").fetchall()
            raise TokenloomError(
                f"No row of {self._name} matches a document on {listed}: the dataset's first is {first!r}, and the "
                f"file's is {files.first_key!r}. Check `on`."
            )
        self._sort()

    def _match_by_lines(self, files: TableFiles, records: InputRecords, count: int) -> None:
        """Columns that both sides have, such as an id, must then agree."""
        run, self._table.has_read_origins = self._connection.execute, True
        self._store("listed", records.blocks())
        run("CREATE TABLE records AS SELECT DISTINCT * FROM listed; DROP TABLE listed")
        counts = dict(run("SELECT input, count(*) FROM records GROUP BY input").fetchall())
        if sum(counts.values()) != records.count:
            raise cannot_match(f"{sum(counts.values()):,} records are found where {records.count:,} were prepared")
        order = ", ".join(map(str, _in_order_of(files, records.names, counts)))
        stored = self._table.schema_of([name for name in self._clashing if name in self._table.stored_names])
        shared = pa.schema(each for each in stored if pa.types.is_integer(each.type) or pa.types.is_string(each.type))
        self._store("scores", _numbered(files.blocks([*self.names, *shared.names]), shared))

        def keys_of(documents: Int64s) -> pa.Table:
            own, placed = self._keys_of(documents, shared.names), records.of_documents(documents)
            return own.append_column("input", placed["input"]).append_column("row", placed["row"])

        self._store("placed", map(keys_of, _all(count)))
        line = f"row_number() OVER (ORDER BY list_position([{order}], input), row)"
        run(f"CREATE TABLE lines AS SELECT *, {line} AS line FROM records; DROP TABLE records")
        run("CREATE TABLE keys AS FROM placed LEFT JOIN lines USING (input, row); DROP TABLE placed; DROP TABLE lines")
        for number, name in enumerate(shared.names):
            self._check_agree(f"key_{number}", name)
        self._join([identifier(_LINE)], "(SELECT document, line AS key_0 FROM keys)")
        if self.unmatched:
            raise cannot_match(f"{self.unmatched:,} documents are not found in their input, which must have changed")
        self._sort()

    def _check_agree(self, key: str, name: str) -> None:
        theirs = f"scores.{identifier(name)}"
        query = f"SELECT keys.line, keys.{key}, {theirs} FROM keys JOIN scores ON keys.line = {identifier(_LINE)}"
        if differing := self._connection.execute(f"{query} WHERE keys.{key} <> {theirs} ORDER BY 1 LIMIT 1").fetchall():
            [(line, our, their)] = differing
            raise TokenloomError(
                f'{self._name} does not match the input line by line: in record {line:,}, "{name}" is {their!r:.60}, '
                f"and the input's is {our!r:.60}. Pass {option('on', name)} if that is a key, or else rename it."
            )

    def _keys_of(self, documents: Int64s, columns: list[str]) -> pa.Table:
        rows = self._table.rows(documents, list(dict.fromkeys(["document", *columns])))
        names = ["document", *(f"key_{number}" for number in range(len(columns)))]
        return pa.Table.from_arrays([rows[name] for name in ("document", *columns)], names)

    def _join(self, keys: list[str], documents: str) -> None:
        """`keys` are columns of "scores", and `documents` has theirs as key_0, key_1 and so on."""
        columns = ", ".join(f"scores.{identifier(name)}" for name in self.names)
        equal = " AND ".join(f"own.key_{number} = scores.{key}" for number, key in enumerate(keys))
        self._connection.execute(
            f"CREATE TABLE matched AS SELECT own.document, scores.{keys[0]} IS NULL AS {_UNMATCHED}, {columns} "
            f"FROM {documents} AS own LEFT JOIN scores ON {equal}"
        )
        [(self.unmatched,)] = self._connection.execute(f"SELECT count(*) FILTER ({_UNMATCHED}) FROM matched").fetchall()

    def _sort(self) -> None:
        """Apart from the join: in one query the two would compete for memory, and neither could spill."""
        run = self._connection.execute
        run("DROP TABLE keys; DROP TABLE scores")
        run(f"CREATE TABLE {TABLE} AS SELECT * EXCLUDE {_UNMATCHED} FROM matched ORDER BY document; DROP TABLE matched")


def _names_in(key: str, table: DocumentTable) -> tuple[str, str]:
    """The dataset's name for a key, and the files'."""
    ours, is_pair, theirs = key.partition("=")
    return (ours.strip(), theirs.strip()) if is_pair and not spelled_as([key], table.names) else (key, key)


def _all(count: int) -> Iterator[Int64s]:
    """Blocks of so many documents; an empty one if there are none."""
    return (np.arange(first, min(first + BLOCK_DOCUMENTS, count)) for first in range(0, count or 1, BLOCK_DOCUMENTS))


def _numbered(blocks: Iterable[pa.Table], shared: pa.Schema) -> Iterator[pa.Table]:
    """Rows count from 1, and the `shared` columns get the dataset's types."""
    before = 0
    for block in blocks:
        columns = {name: block[name].chunk(0) for name in block.column_names}
        columns |= {each.name: as_key(columns[each.name], each.type) for each in shared}
        yield pa.Table.from_pydict(columns | {_LINE: as_arrow(before + 1 + np.arange(len(block)))})
        before += len(block)


def _in_order_of(files: TableFiles, names: list[str], counts: dict[int, int]) -> list[int]:
    """The inputs that have records, as the joined files follow them. Files that are named alike belong together."""
    inputs, joined = sorted(counts), [name for name, count in files.counts.items() if count]
    ours, theirs = _stems([names[each] for each in inputs]), _stems(joined)
    if sorted(ours) == sorted(set(theirs)) and len(ours) == len(theirs):
        inputs = list(map(dict(zip(ours, inputs, strict=True)).__getitem__, theirs))
    elif len(joined) > 1 and (paths := [names[each].split("/") for each in inputs]) != sorted(paths):
        raise cannot_match(
            "the inputs were not in the order of their names, and the joined files are not named as they"
        )
    compared = [(files.name, sum(files.counts.values()), "the input", sum(counts.values()))]
    if len(joined) == len(inputs):
        compared = [(a, files.counts[a], names[b], counts[b]) for a, b in zip(joined, inputs, strict=True)]
    for name, rows, input, records in compared:
        if rows != records:
            raise cannot_match(
                f"{name} has {rows:,} rows, and {input} {records:,} records. Records that were skipped, split off or "
                "not selected count too, and in CSV so do titles, totals and rows of empty cells"
            )
    return inputs


def _stems(paths: list[str]) -> list[str]:
    """Without the folders that they all share, and without suffixes."""
    folders = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, folders)))
    return ["/".join([*path.split("/")[shared:-1], storage.name(path).partition(".")[0]]) for path in paths]

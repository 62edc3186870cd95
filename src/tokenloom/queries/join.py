"""`join`: columns that were computed later, lined up with a dataset's documents by a key, or line by line."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom import storage
from tokenloom.arrays import Int64s, numbers_in_blocks
from tokenloom.arrow_buffers import as_arrow
from tokenloom.corpus.given_spans import given_spans
from tokenloom.corpus.texts import texts_of
from tokenloom.errors import TokenloomError, and_more, import_extra, warn
from tokenloom.queries.input_records import InputRecords, cannot_match, inputs_in_order_of
from tokenloom.queries.join_files import TableFiles, as_key, read_tables
from tokenloom.queries.sql import identifier, reason_of, rows_of, store
from tokenloom.sampling.provenance import place_of
from tokenloom.shards.columns import BUILT_IN_COLUMNS, SOURCE_NAME, spelled_as
from tokenloom.spans import SPANS
from tokenloom.spelling import option
from tokenloom.tokenization.text_map import Texts
from tokenloom.tree.node import Node
from tokenloom.tree.recorded_tokenizers import tokenizers_of
from tokenloom.tree.table import BLOCK_DOCUMENTS, COMPUTED, DocumentTable

TABLE = "joined"  # a row per document, in order
_UNMATCHED = identifier("the files have no row for it")
_LINE = "its number among the rows"


class JoinedColumns:
    """The columns of the files, for each document of `table`. Where no row has a document's key, they are null.

    Each of `on` is a key's name, or the dataset's and the files' as in "id=doc_id". Without any, the files have a row
    for each record of the input that `node` was prepared from. Their `spans` take the place of any that it has.
    """

    def __init__(
        self, connection: Any, path: storage.PathLike, on: Sequence[str], table: DocumentTable, node: Node
    ) -> None:
        self._connection, self._table, stream = connection, table, node.stream
        pairs = [_names_in(key, table) for key in on]
        keys, their_keys = [ours for ours, _ in pairs], [theirs for _, theirs in pairs]
        if len(set(map(str.lower, their_keys))) < len(their_keys):
            raise TokenloomError("`on` names a column of the joined file twice. Name each once.")
        with read_tables(path, pa.schema(zip(their_keys, table.schema_of(keys).types, strict=True))) as files:
            self._name = files.name
            ours = [name for name in table.names if name not in COMPUTED or name in table.stored_names]
            ours = [name for name in ours if name.lower() != SPANS]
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
        if spelled := spelled_as([SPANS], self.names):
            self._settle_spans(spelled[SPANS], node)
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
        return rows_of(self._connection, TABLE, documents)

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
        try:
            store(self._connection, name, blocks)
        except (duckdb.DataError, duckdb.NotSupportedError, duckdb.ProgrammingError) as error:
            raise TokenloomError(f"{self._name} cannot be joined: {reason_of(error)}. Leave that column out.") from None

    def _settle_spans(self, name: str, node: Node) -> None:
        """Check the joined column of spans against the texts, and store it in the standard form."""

        def settled(documents: Int64s) -> pa.Table:
            def describe(row: int) -> str:
                return f"{self._name}, for document {documents[row]:,} ({place_of(node.stream, int(documents[row]))})"

            rows = self.rows(documents)
            spans = given_spans(rows[name], describe)
            lengths, marked = np.full(len(documents), np.iinfo(np.int64).max), np.flatnonzero(spans.counts)
            if len(marked) and tokenizers_of(node.shards):  # or else there is no text to measure
                texts = texts_of(node.stream, documents[marked], node.tokenizer)
                lengths[marked] = np.concatenate([Texts(each).lengths for each in texts])
            spans.check_within(lengths, describe)
            rows = rows.set_column(rows.column_names.index(name), SPANS, spans.merged().to_arrow())
            return rows.add_column(0, "document", as_arrow(documents))

        self._store("settled", map(settled, _all_documents(node.num_documents)))
        self._connection.execute(f"DROP TABLE {TABLE}; ALTER TABLE settled RENAME TO {TABLE}")
        self.names = [SPANS if each == name else each for each in self.names]

    def _match_by_keys(self, files: TableFiles, ours: list[str], theirs: list[str], count: int) -> None:
        self._store("scores", files.blocks(self.names))
        lowered = [name.lower() for name in ours]
        is_by_origin = sorted(lowered) == [SOURCE_NAME, "source_row"]
        wanted = [*ours, "source_file"] if is_by_origin else ours
        self._store("keys", (self._keys_of(documents, wanted) for documents in _all_documents(count)))
        run, keys = self._connection.execute, list(map(identifier, theirs))
        if is_by_origin:
            place = lowered.index(SOURCE_NAME)
            self._check_names_one_input(f"key_{place}", keys[place], "key_2")
        listed, has_key = ", ".join(keys), " AND ".join(f"{key} IS NOT NULL" for key in keys)
        if SPANS in map(str.lower, self.names):  # what they mark would stay in the text, and no one would know
            has_spans = f"CAST({SPANS} AS VARCHAR) NOT IN ('', '[]')"
            [(lost,)] = run(f"SELECT min(rowid) + 1 FROM scores WHERE NOT ({has_key}) AND {has_spans}").fetchall()
            if lost:
                raise TokenloomError(
                    f"{self._name}: record {lost:,} has spans, but its {listed} is missing or can be no document's. "
                    "Mend it, or remove that record."
                )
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

    def _check_names_one_input(self, name: str, their_name: str, file: str) -> None:
        """Members of a blend may each have an input of one name, and would then get one another's rows."""
        used = f"SELECT {name}, min({file}), max({file}) FROM keys WHERE {name} IN (SELECT {their_name} FROM scores)"
        query = f"{used} GROUP BY ALL HAVING min({file}) <> max({file}) ORDER BY ALL LIMIT 1"
        for shared, one, other in self._connection.execute(query).fetchall():
            raise TokenloomError(
                f"{self._name}: the {SOURCE_NAME} {shared!r} is that of both {one} and {other}, so its rows would go "
                f"to the documents of both. Join each member by itself, or by source_file in place of {SOURCE_NAME}."
            )

    def _match_by_lines(self, files: TableFiles, records: InputRecords, count: int) -> None:
        """Match the n-th row with the n-th record. Columns that both sides have, such as an id, must then agree."""
        run, self._table.has_read_origins = self._connection.execute, True
        self._store("listed", records.blocks())
        run("CREATE TABLE records AS SELECT DISTINCT * FROM listed; DROP TABLE listed")
        counts = dict(run("SELECT input, count(*) FROM records GROUP BY input").fetchall())
        if sum(counts.values()) != records.count:
            raise cannot_match(f"{sum(counts.values()):,} records are found where {records.count:,} were prepared")
        order = ", ".join(map(str, inputs_in_order_of(files, records.names, counts)))
        stored = self._table.schema_of([name for name in self._clashing if name in self._table.stored_names])
        shared = pa.schema(each for each in stored if pa.types.is_integer(each.type) or pa.types.is_string(each.type))
        self._store("scores", _numbered(files.blocks([*self.names, *shared.names]), shared))

        def keys_of(documents: Int64s) -> pa.Table:
            own, placed = self._keys_of(documents, shared.names), records.of_documents(documents)
            return own.append_column("input", placed["input"]).append_column("row", placed["row"])

        self._store("placed", map(keys_of, _all_documents(count)))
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
        """Put the matched rows in order. In the join's own query the two would compete for memory, and not spill."""
        run = self._connection.execute
        run("DROP TABLE keys; DROP TABLE scores")
        run(f"CREATE TABLE {TABLE} AS SELECT * EXCLUDE {_UNMATCHED} FROM matched ORDER BY document; DROP TABLE matched")


def _names_in(key: str, table: DocumentTable) -> tuple[str, str]:
    """The dataset's name for a key, and the files'."""
    ours, is_pair, theirs = key.partition("=")
    if not is_pair or spelled_as([key], table.names):
        return key, key
    ours, theirs = ours.strip(), theirs.strip()
    if not spelled_as([ours], table.names) and spelled_as([theirs], table.names):
        raise TokenloomError(
            f'The dataset has a column "{theirs}", and no "{ours}". Its name for the key comes first: pass '
            f"{option('on', f'{theirs}={ours}')}."
        )
    return ours, theirs


def _all_documents(count: int) -> Iterator[Int64s]:
    """The numbers of `count` documents, in blocks. Without any there is one empty block, since `store` needs one."""
    return numbers_in_blocks(count, BLOCK_DOCUMENTS) if count else iter([np.zeros(0, np.int64)])


def _numbered(blocks: Iterable[pa.Table], shared: pa.Schema) -> Iterator[pa.Table]:
    """Rows count from 1, and the `shared` columns get the dataset's types."""
    before = 0
    for block in blocks:
        columns = {name: block[name].chunk(0) for name in block.column_names}
        columns |= {each.name: as_key(columns[each.name], each.type) for each in shared}
        yield pa.Table.from_pydict(columns | {_LINE: as_arrow(before + 1 + np.arange(len(block)))})
        before += len(block)

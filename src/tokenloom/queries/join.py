"""`join`: columns that were computed later, lined up with a dataset's documents by a key, or line by line."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom import storage
from tokenloom.arrays import Int64s, groups
from tokenloom.arrow_buffers import as_arrow
from tokenloom.corpus.given_spans import given_spans
from tokenloom.corpus.stream import Stream
from tokenloom.corpus.texts import texts_of
from tokenloom.errors import TokenloomError, and_more, import_extra, warn
from tokenloom.hazards import HAZARDS
from tokenloom.inputs.base import numbered_blocks
from tokenloom.inputs.file_search import find_inputs
from tokenloom.inputs.formats import format_of
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.preparation.recorded_inputs import recorded_inputs
from tokenloom.queries.join_files import TableFiles, as_key, read_tables
from tokenloom.queries.sql import identifier, reason_of, rows_of, store
from tokenloom.sampling.provenance import place_of
from tokenloom.settings import ReadSettings
from tokenloom.shards.columns import BUILT_IN_COLUMNS, spelled_as
from tokenloom.shards.description import DESCRIPTION, ORIGINS, Description, Origins
from tokenloom.shards.folder import read_manifest
from tokenloom.shards.origins import origins_of
from tokenloom.spans import SPANS
from tokenloom.spelling import option
from tokenloom.tokenization.text_map import Texts
from tokenloom.tree.node import Node
from tokenloom.tree.recorded_tokenizers import tokenizers_of
from tokenloom.tree.table import BLOCK_DOCUMENTS, COMPUTED, DocumentTable

_BY_KEY_INSTEAD = (
    "Pass `on` to match by a column. If the file has a row for each document, number them from 0 in a column "
    '"document", and pass `on="document"`.'
)

TABLE = "joined"  # a row per document, in order
_UNMATCHED = identifier("the files have no row for it")
_LINE = "its number among the rows"


def _cannot_match(reason: str) -> TokenloomError:
    return TokenloomError(f"Without `on`, `join` matches the input line by line, but {reason}. {_BY_KEY_INSTEAD}")


class _InputRecords:
    """The records that `prepare` read for a dataset, so that another file can be matched with them line by line.

    They are more than its documents: some were skipped, went to another split, or were left out by a selection. And
    a record's line is not its number, as a file may have a header, blank lines, or records of several lines.
    So a record is known by its "input", a place in `names`, and its "row" there.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._manifests: dict[str, dict[str, Any]] = {}
        self._numbers: dict[tuple[str, str], int] = {}  # by prepared folder and input
        for shard in stream.shards:
            folder = storage.parent(shard.stem)
            manifest = self._manifests.get(folder) or read_manifest(folder)
            if not manifest or not origins_of(shard) or storage.name(shard.stem) not in manifest["shards"]:
                raise _cannot_match(f"{folder} does not record which lines its documents came from")
            if "old_tokenizer" in manifest["settings"]:
                raise _cannot_match(f"{folder} was prepared from another dataset, and not from those lines")
            if folder not in self._manifests:
                self._manifests[folder] = manifest
                for name in self._inputs_of(folder):
                    self._numbers[folder, name] = len(self._numbers)
        self.names = [name for _, name in self._numbers]
        self.count: int = sum(manifest["counts"]["records"] for manifest in self._manifests.values())

    def of_documents(self, documents: Int64s) -> pa.Table:
        inputs, rows = np.empty_like(documents), np.empty_like(documents)
        places, numbers = self._stream.locate(documents)
        for place, at in groups(places):
            shard = self._stream.shards[place]
            origins = origins_of(shard)
            assert origins is not None
            inputs[at], rows[at] = self._placed(storage.parent(shard.stem), origins, numbers[at])
        return _records(inputs, rows)

    def blocks(self) -> Iterator[pa.Table]:
        """All records, in any order. One that gave several documents may come as often."""
        yield _records(np.zeros(0, np.int64), np.zeros(0, np.int64))
        for folder, manifest in self._manifests.items():
            if any(map(manifest["counts"].get, ("empty", "bad"))):
                yield from self._read_again(folder)
                continue
            for stem, origins in self._all_origins(folder):
                documents = np.arange(Description.read(stem + DESCRIPTION).num_documents)
                yield _records(*self._placed(folder, origins, documents))

    def _all_origins(self, folder: str) -> Iterator[tuple[str, Origins]]:
        """Of the shards of every split."""
        manifest = self._manifests[folder]
        for name in manifest["shards"]:
            yield f"{folder}/{name}", Origins(f"{folder}/{name}{ORIGINS}", manifest["rows_before"])

    def _inputs_of(self, folder: str) -> list[str]:
        recorded = recorded_inputs(folder)
        used = {name for _, origins in self._all_origins(folder) for name in origins.take(np.zeros(0, np.int64))[0]}
        if len(used) > 1 and not used.issubset(recorded):
            raise _cannot_match(f"{folder} does not record the order of its inputs")
        return list(recorded if used.issubset(recorded) else used)

    def _placed(self, folder: str, origins: Origins, documents: Int64s) -> tuple[Int64s, Int64s]:
        names, places, rows = origins.take(documents)
        return np.array([self._numbers[folder, name] for name in names], np.int64)[places], rows

    def _read_again(self, folder: str) -> Iterator[pa.Table]:
        """Nothing else tells an empty record that was skipped from a blank line."""
        manifest, recorded = self._manifests[folder], recorded_inputs(folder)
        for name, number in ((name, number) for (of, name), number in self._numbers.items() if of == folder):
            if "/" not in name:  # records in memory, which were counted from 1
                rows = np.arange(manifest["counts"]["records"]) + 1
                yield _records(np.full_like(rows, number), rows)
                continue
            entry = storage.stat(name)
            if entry is None or (name in recorded and entry.size != recorded[name][0]):
                raise _cannot_match(f"records were skipped in {folder}, and {name} is not as it was, to tell which")
            options = _read_options(name, manifest["settings"])
            for _, block in numbered_blocks(find_inputs(name, options).inputs[0], options):
                rows = np.append(block.rows, np.array([bad.row for bad in block.bad], np.int64))
                yield _records(np.full_like(rows, number), rows)


def _read_options(name: str, settings: dict[str, Any]) -> ReadOptions:
    """By which a file has the records that it had for `prepare`. The fields show which line of a CSV is its header."""
    given = {each.name: settings[each.name] for each in dataclasses.fields(ReadSettings) if each.name in settings}
    options = ReadOptions(**given, allow=list(HAZARDS))
    if (options.input_format or format_of(name) or "text") == "text":
        return options
    fields = tuple(Field(role, field, is_optional=True) for role, field in settings["fields"].items())
    return dataclasses.replace(options, fields=fields)


def _records(inputs: Int64s, rows: Int64s) -> pa.Table:
    return pa.Table.from_arrays([as_arrow(inputs), as_arrow(rows)], ["input", "row"])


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
                self._match_by_lines(files, _InputRecords(stream), stream.num_documents)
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

        self._store("settled", map(settled, _all(node.num_documents)))
        self._connection.execute(f"DROP TABLE {TABLE}; ALTER TABLE settled RENAME TO {TABLE}")
        self.names = [SPANS if each == name else each for each in self.names]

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

    def _match_by_lines(self, files: TableFiles, records: _InputRecords, count: int) -> None:
        """Columns that both sides have, such as an id, must then agree."""
        run, self._table.has_read_origins = self._connection.execute, True
        self._store("listed", records.blocks())
        run("CREATE TABLE records AS SELECT DISTINCT * FROM listed; DROP TABLE listed")
        counts = dict(run("SELECT input, count(*) FROM records GROUP BY input").fetchall())
        if sum(counts.values()) != records.count:
            raise _cannot_match(f"{sum(counts.values()):,} records are found where {records.count:,} were prepared")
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
            raise _cannot_match(f"{self.unmatched:,} documents are not found in their input, which must have changed")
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
    if not is_pair or spelled_as([key], table.names):
        return key, key
    ours, theirs = ours.strip(), theirs.strip()
    if not spelled_as([ours], table.names) and spelled_as([theirs], table.names):
        raise TokenloomError(
            f'The dataset has a column "{theirs}", and no "{ours}". Its name for the key comes first: pass '
            f"{option('on', f'{theirs}={ours}')}."
        )
    return ours, theirs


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
        raise _cannot_match(
            "the inputs were not in the order of their names, and the joined files are not named as they"
        )
    compared = [(files.name, sum(files.counts.values()), "the input", sum(counts.values()))]
    if len(joined) == len(inputs):
        compared = [(a, files.counts[a], names[b], counts[b]) for a, b in zip(joined, inputs, strict=True)]
    for name, rows, input, records in compared:
        if rows != records:
            raise _cannot_match(
                f"{name} has {rows:,} rows, and {input} {records:,} records. Records that were skipped, split off or "
                "not selected count too, and in CSV so do titles, totals and rows of empty cells"
            )
    return inputs


def _stems(paths: list[str]) -> list[str]:
    """Without the folders that they all share, and without suffixes."""
    folders = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, folders)))
    return ["/".join([*path.split("/")[shared:-1], storage.name(path).partition(".")[0]]) for path in paths]

"""`tl.duplicates`: the later copies of documents, exact or near.

There are four stages. The scan reduces each document to a signature (`signatures.py`). DuckDB groups the documents by
hash, and then the first of each group by band, which gives the candidates. Neither a hash nor a band is trusted: the
candidates are read again and compared. Last, each copy is put down to a document that stays (`near_copies.py`).
With a key, DuckDB groups by that alone.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom import storage
from tokenloom.arrays import Array, Bools, Int64s
from tokenloom.arrow_buffers import as_arrow
from tokenloom.corpus.stream import Stream
from tokenloom.datasets.dataset import node_of
from tokenloom.deduplication.minhash import NO_BAND
from tokenloom.deduplication.near_copies import NEAR_COPY, NearCopies, are_of_one_record
from tokenloom.deduplication.passages import find_passages
from tokenloom.deduplication.signatures import MANY, PROMPT, ROLES_ON, VERSION, Compared, Signer, has_prompts
from tokenloom.deduplication.word_hashes import IdsAsWords, WordHasher
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError, import_extra
from tokenloom.loading.held_out import held_out_documents
from tokenloom.queries.expression import Expression
from tokenloom.queries.sql import ArrowRows, connect, store
from tokenloom.scanning.findings import Findings, check_share, described, evidence_of
from tokenloom.scanning.scan import Scan, Scanned
from tokenloom.scanning.selection_job import SelectionWriter
from tokenloom.scanning.stored_tokens import batches_of, decoded_between, known_tokenizer, recorded_markers
from tokenloom.settings.curation import DuplicatesSettings
from tokenloom.settings.declare import takes_arguments_of
from tokenloom.storage.files import naming_failures
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tree.exclusions import excluded_documents
from tokenloom.tree.names import is_all_splits
from tokenloom.tree.node import Node
from tokenloom.tree.table import BLOCK_DOCUMENTS, DocumentTable

_MEMORY_LIMIT = "400MB"
_BLOCK_ROWS = 1 << 16
_EXAMPLES_OF_A_KIND = 2
_SHOWN_TOKENS, _SEARCHED_TOKENS = 60, 1 << 20

_COPIES = """
CREATE TEMP TABLE copies AS
SELECT document, original
FROM ranked JOIN (SELECT {equal}, arg_min(document, rank) AS original FROM ranked GROUP BY ALL HAVING count(*) > 1)
USING ({equal}) WHERE document <> original
"""
_BANDED = """
CREATE TEMP VIEW originals AS FROM ranked ANTI JOIN copies USING (document);
CREATE TEMP VIEW banded AS SELECT document, rank, unnest(list_value(*COLUMNS('^band_'))) AS band FROM originals;
CREATE TEMP TABLE shared_bands (band UBIGINT, size BIGINT)
"""
# One band at a time is quicker than all at once, and needs less room.
_SHARED = f"""
INSERT INTO shared_bands
SELECT {{column}} AS band, count(*) FROM originals WHERE band <> {NO_BAND} GROUP BY band HAVING count(*) > 1
"""
_BUCKETS = "CREATE TEMP TABLE buckets AS SELECT band, size, row_number() OVER () - 1 AS bucket FROM shared_bands"
# Documents that may owe their likeness to a template. Those of one template come together.
_CROWDED = f"""
SELECT document FROM banded JOIN buckets USING (band) WHERE size >= {MANY}
GROUP BY document ORDER BY max((size, band)), document
"""
_MEMBERS = "SELECT document, bucket, rank FROM banded JOIN buckets USING (band) ORDER BY rank"
# An exact copy of a near copy is put down to the document that stays. A near copy is its own `original`.
_FOUND = """
SELECT document, document AS original, duplicate_of, similarity FROM near
UNION ALL
SELECT copies.document, original, coalesce(duplicate_of, original), coalesce(similarity, 1)
FROM copies LEFT JOIN near ON near.document = original
ORDER BY document
"""


@takes_arguments_of(DuplicatesSettings)
def duplicates(settings: DuplicatesSettings) -> Findings | None:
    """Select each document that is a copy of one which stays, across all the sources of a blend.

    The first stays, or the `best`, but never one that a stage excludes in place of one that none does. The evidence is
    `duplicate_of`, its number in `data`, and without `key` their `similarity`.
    With `passages`, it selects the documents that repeat earlier lines, and the evidence is their `spans`.
    The result is None for a part that others have yet to follow.
    """
    if settings.passages:
        return find_passages(Scan.of(settings), settings)
    if settings.min_tokens != DuplicatesSettings.min_tokens:
        raise TokenloomError("`min_tokens` is the length of a passage. Pass `passages=True`, or leave it out.")
    on, exact = settings.on, settings.exact
    if exact and settings.threshold != DuplicatesSettings.threshold:
        raise TokenloomError("`exact` compares tokens, and has no use for a `threshold`. Pass one of them.")
    if settings.key is not None and (exact or on != "all" or settings.threshold != DuplicatesSettings.threshold):
        raise TokenloomError("`key` compares no text, and has no use for `exact`, `threshold` or `on`. Run them apart.")
    if on not in ROLES_ON:
        raise TokenloomError(f"`on` takes all, prompt or trained; got {on!r}.")
    least = None if exact else check_share("threshold", settings.threshold)
    import_extra("duckdb", "curate")  # it is needed only after the scan, which may take hours
    scan = Scan.of(settings)
    stream, decoder = scan.stream, known_tokenizer(node_of(scan.dataset), settings.tokenizer)
    _check_has(on, stream)
    rules = _CopyRules(node_of(scan.dataset), settings.key, settings.best, settings.split)
    rules.check()
    if rules.key is not None:
        conclude = functools.partial(_conclude_by_key, scan, rules, decoder)
        question = [VERSION, rules.key, rules.best, decoder and decoder.digest]
        return scan.run("duplicates", question, _no_rows, conclude, _no_tokens)
    # The roles of tokens take the high bits of 32.
    is_masked = any(map(has_prompts, stream.shards))
    narrowest = np.uint32 if is_masked else np.uint8
    id_type = np.result_type(narrowest, *{shard.tokens.dtype.str.replace("i", "u") for shard in stream.shards})
    compared = _compared(on, stream, None) if exact else _compared(on, stream, decoder).without_common(stream)
    signer = Signer(compared, id_type.str, least, is_masked)
    question = [VERSION, on, least, id_type.str, decoder and decoder.digest, rules.best]
    conclude = functools.partial(_conclude, scan, rules, signer, decoder)
    return scan.run("duplicates", question, signer, conclude, Stream.whole)


class _CopyRules:
    """What is taken from a dataset's columns: the `key` that makes copies, and the `best` value, by which one stays.

    Each is SQL or None, and may be several values with commas between them.
    """

    def __init__(self, node: Node, key: str | None, best: str | None, split: str | None) -> None:
        self.key, self.best, self.table, self._count = key, best, DocumentTable(node), node.num_documents
        self._node, self._spares_held_out = node, is_all_splits(split)

    def check(self) -> None:
        """So that a slip is reported before the scan, which may take hours."""
        for name, text in (("key", self.key), ("best", self.best)):
            if text is not None:
                with connect() as sql:
                    values = Expression(sql, self.table, name, text).evaluate(np.zeros(0, np.int64))
                if name == "best" and any(pa.types.is_nested(each.type) for each in _parts(values)):
                    raise TokenloomError(f"`best` {text}: it gives {values.type}. Write single values, as in: a, b")

    def create_keyed(self, sql: Any, table: str) -> list[str]:
        """A table of the documents that have all parts of a key. Returns the columns of those."""
        assert self.key is not None
        columns = self._create(sql, "all_keys", "key", self.key)
        has_key = " AND ".join(f"{column} IS NOT NULL" for column in columns)
        sql.execute(f"CREATE TEMP TABLE {table} AS FROM all_keys WHERE {has_key}; DROP TABLE all_keys")
        return columns

    def create_ranked(self, sql: Any, table: str, source: str) -> None:
        """`source` with a "rank" for each document. Of copies, the one with the lowest stays."""
        if not self._node.exclusions and not self._spares_held_out:
            self._create_ranked_by_best(sql, table, source)
            return
        self._create_ranked_by_best(sql, "by_best", source)
        # If an excluded document stayed, its page would be lost. So those come after all others.
        store(sql, "shut_out", [evidence_of({"document": np.flatnonzero(excluded_documents(self._node))})])
        rank = f"rank + CASE WHEN document IN (FROM shut_out) THEN {2 * self._count} ELSE 0 END"
        if self._spares_held_out:
            store(sql, "held_out", (evidence_of({"document": each}) for each in held_out_documents(self._node)))
            rank += f" + CASE WHEN document IN (FROM held_out) THEN 0 ELSE {self._count} END"
        sql.execute(f"CREATE TEMP VIEW {table} AS SELECT * REPLACE ({rank} AS rank) FROM by_best")

    def _create_ranked_by_best(self, sql: Any, table: str, source: str) -> None:
        if self.best is None:
            sql.execute(f"CREATE TEMP VIEW {table} AS SELECT *, document AS rank FROM {source}")
            return
        order = "".join(f"{each} DESC NULLS LAST, " for each in self._create(sql, "all_values", "best", self.best))
        ranks = f"SELECT document, row_number() OVER (ORDER BY {order}document) - 1 AS rank FROM all_values"
        sql.execute(f"CREATE TEMP TABLE ranks AS {ranks}; DROP TABLE all_values")
        sql.execute(f"CREATE TEMP TABLE {table} AS FROM {source} JOIN ranks USING (document)")
        sql.execute(f"DROP TABLE {source}; DROP TABLE ranks")

    def _create(self, sql: Any, table: str, name: str, text: str) -> list[str]:
        expression = Expression(sql, self.table, name, text)
        for first in range(0, self._count or 1, BLOCK_DOCUMENTS):
            documents = np.arange(first, min(first + BLOCK_DOCUMENTS, self._count))
            parts = _parts(expression.evaluate(documents))
            columns = [f"part_{number}" for number in range(len(parts))]
            rows = sql.from_arrow(
                ArrowRows(pa.Table.from_arrays([as_arrow(documents), *parts], ["document", *columns]))
            )
            (rows.insert_into if first else rows.create)(table)
        return columns


def _parts(values: pa.Array) -> list[pa.Array]:
    """Inside a struct, SQL would take null for equal to null, and for higher than any value."""
    return [part for each in values.flatten() for part in _parts(each)] if pa.types.is_struct(values.type) else [values]


def _no_tokens(stream: Stream, documents: Int64s) -> None:
    return None


def _no_rows(nothing: None) -> Array:
    return np.zeros(0, [("document", "<i8")])


def _check_has(on: str, stream: Stream) -> None:
    """That no document is a copy would be a misleading answer."""
    if stream.shards and on == "prompt" and not any(map(has_prompts, stream.shards)):
        raise TokenloomError('`on="prompt"`: the data has no loss mask, and so no prompts. Leave `on` out.')
    if stream.shards and on == "trained" and all(shard.holds_prompts for shard in stream.shards):
        raise TokenloomError('`on="trained"`: the data is prompts alone, and trains on nothing. Leave `on` out.')


def _compared(on: str, stream: Stream, tokenizer: Tokenizer | None) -> Compared:
    none_shared = np.zeros(0, np.uint64)
    if tokenizer is None:
        return Compared(on, IdsAsWords(), np.zeros(0, np.int64), none_shared)
    # Other special tokens are words, as they may be all that a document says: codes of audio, for one.
    markers = {marker for kind in ("bos", "eos") if (marker := tokenizer.marker(kind)) is not None}
    markers |= recorded_markers(stream.shards)
    special_ids = np.array([*markers, *tokenizer.special_tokens.values()], np.int64)
    return Compared(on, WordHasher(tokenizer, markers), special_ids, none_shared)


def _conclude_by_key(scan: Scan, rules: _CopyRules, tokenizer: Tokenizer | None, scanned: Scanned) -> dict[str, Any]:
    stream, files, count, repeats = scan.stream, _file_numbers(scan.stream), 0, 0
    compared, is_masked = _compared("all", stream, None), any(map(has_prompts, stream.shards))
    examples: list[dict[str, Any]] = []
    scanned.writer.add([], evidence_of({"duplicate_of": np.zeros(0, np.int64)}))
    with connect(scanned.scratch, _MEMORY_LIMIT) as sql:
        _group(sql, rules, rules.create_keyed(sql, "signed"), scanned.writer)
        for documents, staying in _blocks(sql, "SELECT document, original FROM copies ORDER BY document"):
            is_copy = ~_are_one(stream, files, documents, staying)
            repeats += int((~is_copy).sum())
            if is_masked:  # the turns of one conversation all have its key
                is_copy &= ~are_of_one_record(stream, documents, staying)
            documents, staying = documents[is_copy], staying[is_copy]
            scanned.writer.add(documents, evidence_of({"duplicate_of": staying}))
            count += len(documents)
            for row in range(min(_EXAMPLES_OF_A_KIND - len(examples), len(documents))):
                examples.append(_example(stream, compared, tokenizer, int(documents[row]), int(staying[row]), None))
    counts = {"exact": count, "near": 0, "repeats": repeats}
    return {"on": "all", "threshold": None, "key": rules.key, "best": rules.best, **counts, "examples": examples}


def _group(sql: Any, rules: _CopyRules, equal: list[str], writer: SelectionWriter) -> None:
    """From the table "signed", make "ranked", and "copies" of those that agree in these columns."""
    rules.create_ranked(sql, "ranked", "signed")
    sql.execute(_COPIES.format(equal=", ".join(equal)))
    if rules.table.has_read_origins:
        writer.rests_on_origins()


def _conclude(
    scan: Scan, rules: _CopyRules, signer: Signer, tokenizer: Tokenizer | None, scanned: Scanned
) -> dict[str, Any]:
    stream, counts = scan.stream, {"exact": 0, "near": 0, "repeats": 0}
    examples: dict[bool, list[dict[str, Any]]] = {True: [], False: []}
    files = _file_numbers(stream)
    scanned.writer.add([], evidence_of({name: np.zeros(0, NEAR_COPY[name]) for name in ("duplicate_of", "similarity")}))
    with connect(scanned.scratch, _MEMORY_LIMIT) as sql:
        no_rows = signer(Documents(np.zeros(0, np.uint8), np.zeros(1, np.int64)))
        store(sql, "signed", map(_signed, itertools.chain([no_rows], scanned.rows)))
        _group(sql, rules, ["low", "high"], scanned.writer)
        near = (
            []
            if signer.threshold is None
            else _near_copies(sql, scan, signer.compared, signer.threshold, scanned.scratch)
        )
        store(sql, "near", map(_columns, itertools.chain([np.zeros(0, NEAR_COPY)], near)))
        with scan.progress() as reached:
            for documents, originals, staying, similarities in _blocks(sql, _FOUND):
                is_repeat = _are_one(stream, files, documents, staying)
                is_copy = ~is_repeat & _are_equal(stream, signer.compared, documents, originals)
                evidence = {"duplicate_of": staying[is_copy], "similarity": similarities[is_copy]}
                scanned.writer.add(documents[is_copy], evidence_of(evidence))
                counts["repeats"] += int(is_repeat.sum())
                for is_exact, shown in examples.items():
                    rows = np.flatnonzero(is_copy & ((originals == staying) == is_exact))
                    counts["exact" if is_exact else "near"] += len(rows)
                    for row in rows[: _EXAMPLES_OF_A_KIND - len(shown)]:
                        pair = int(documents[row]), int(staying[row])
                        shown.append(_example(stream, signer.compared, tokenizer, *pair, float(similarities[row])))
                reached(int(documents[-1]))
    return {
        "on": signer.compared.on,
        "threshold": signer.threshold,
        "key": None,
        "best": rules.best,
        **counts,
        "examples": examples[True] + examples[False],
    }


def _near_copies(sql: Any, scan: Scan, compared: Compared, threshold: float, scratch: str) -> Iterator[Array]:
    """They wait in a file until all are known, because the connection serves one query at a time."""
    sql.execute(_BANDED)
    for column in sql.table("ranked").columns:
        if column.startswith("band_"):
            sql.execute(_SHARED.format(column=column))
    sql.execute(_BUCKETS)
    [(num_buckets,)] = sql.execute("SELECT count(*) FROM buckets").fetchall()
    if any(map(has_prompts, scan.stream.shards)):  # a template may be too rare for the sample that was taken
        for (crowded,) in _blocks(sql, _CROWDED):
            compared = compared.without_shared(scan.stream, crowded)
    finder, path = NearCopies(scan.stream, compared, threshold, num_buckets, f"{scratch}/buckets"), f"{scratch}/near"
    with naming_failures(path), open(path, "wb") as file, scan.progress() as reached:

        def members() -> Iterator[tuple[Int64s, Int64s]]:
            for documents, buckets, ranks in _blocks(sql, _MEMBERS):
                yield documents, buckets
                reached(int(ranks[-1]))

        file.writelines(copies.tobytes() for copies in finder.among(members()))
    firsts = range(0, storage.size_of(path), _BLOCK_ROWS * NEAR_COPY.itemsize)
    return (np.fromfile(path, NEAR_COPY, _BLOCK_ROWS, offset=first) for first in firsts)


def _signed(rows: Array) -> pa.Table:
    columns = {"document": rows["document"], "low": rows["hash"][:, 0], "high": rows["hash"][:, 1]}
    return evidence_of(columns | {f"band_{number}": band for number, band in enumerate(rows["bands"].T)})


def _columns(rows: Array) -> pa.Table:
    return evidence_of({name: rows[name] for name in rows.dtype.names or ()})


def _blocks(sql: Any, query: str) -> Iterator[list[Array]]:
    """The columns of a query's result, some rows at a time."""
    for batch in pa.RecordBatchReader.from_stream(sql.sql(query)):
        for first in range(0, len(batch), _BLOCK_ROWS):
            yield [np.from_dlpack(column) for column in batch.slice(first, _BLOCK_ROWS).columns]


def _are_equal(stream: Stream, compared: Compared, documents: Int64s, originals: Int64s) -> Bools:
    """Whether documents with the same hash have the same tokens."""
    is_equal, hashed = np.ones(len(documents), np.bool_), np.flatnonzero(documents != originals)
    for batch in batches_of(stream.lengths_of(documents[hashed])):
        ours, theirs = (compared.tokens(stream.whole(each[hashed[batch]])).joined() for each in (documents, originals))
        if not (np.array_equal(ours.offsets, theirs.offsets) and np.array_equal(ours.tokens, theirs.tokens)):
            is_equal[hashed[batch]] = [np.array_equal(ours[each], theirs[each]) for each in range(len(ours))]
    return is_equal


def _file_numbers(stream: Stream) -> Int64s:
    """For each shard, a number that it shares with those that are the very same file."""
    numbers: dict[object, int] = {}
    files = (storage.file_id(shard.tokens.file.path) for shard in stream.shards)
    return np.array([numbers.setdefault(file, len(numbers)) for file in files], np.int64)


def _are_one(stream: Stream, files: Int64s, documents: Int64s, others: Int64s) -> Bools:
    """A config or a selection may list one stored document twice. Subtracting the repeat would leave no copy."""
    (shards, numbers), (other_shards, other_numbers) = stream.locate(documents), stream.locate(others)
    are_one: Bools = (files[shards] == files[other_shards]) & (numbers == other_numbers)
    return are_one


def _example(
    stream: Stream, compared: Compared, tokenizer: Tokenizer | None, copy: int, staying: int, similarity: float | None
) -> dict[str, Any]:
    """Both documents from shortly before they first differ, or from shortly before their first answers."""

    def opening(document: int) -> tuple[Array, int]:
        turns = compared.tokens(stream.whole(np.array([document])))
        prompt_end = turns.content.offsets[np.append(turns.roles != PROMPT, True).argmax()]
        return turns.content.tokens[:_SEARCHED_TOKENS].copy(), min(int(prompt_end), _SEARCHED_TOKENS)

    (ours, our_answer), (theirs, their_answer) = opening(copy), opening(staying)
    shorter = min(len(ours), len(theirs))
    difference = int((ours[:shorter] != theirs[:shorter]).argmax()) if shorter else 0
    our_begin, their_begin = (max((each or difference) - _SHOWN_TOKENS // 2, 0) for each in (our_answer, their_answer))
    one, other = (
        described(stream, document) | {"text": decoded_between(tokenizer, tokens, begin, begin + _SHOWN_TOKENS)}
        for document, tokens, begin in ((copy, ours, our_begin), (staying, theirs, their_begin))
    )
    return one | {"similarity": similarity, "duplicate_of": other}

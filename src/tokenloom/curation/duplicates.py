"""`tl.duplicates`: the later copies of documents, exact or near.

The scan reduces each document to a hash and some bands. DuckDB groups the documents by hash, and then the first of each
group by band. Neither a hash nor a band is trusted: they only say which documents to read again and compare.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom import storage
from tokenloom.arrays import Array, Bools, Int64s
from tokenloom.arrow_buffers import as_arrow
from tokenloom.curation.findings import Findings, check_share, described, evidence_of
from tokenloom.curation.minhash import NO_BAND, Signer
from tokenloom.curation.near_copies import NEAR_COPY, NearCopies
from tokenloom.curation.scan import Scan, Scanned
from tokenloom.curation.sql import connect
from tokenloom.curation.stored_tokens import batches_of, decoded_between, known_tokenizer, tokens_of
from tokenloom.datasets.dataset import node_of
from tokenloom.datasets.load import Loadable, load
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError, import_extra
from tokenloom.sampling.stream import Stream
from tokenloom.settings import RunSettings
from tokenloom.storage.files import naming_failures
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.tokenizer_files import TokenizerLike

DEFAULT_THRESHOLD = 0.8
_MEMORY_LIMIT = "400MB"
_BLOCK_ROWS = 1 << 16
_EXAMPLES_OF_A_KIND = 2
_SHOWN_TOKENS = 60

_COPIES = """
CREATE TEMP TABLE copies AS
SELECT document, original
FROM signed JOIN (SELECT low, high, min(document) AS original FROM signed GROUP BY ALL HAVING count(*) > 1)
USING (low, high) WHERE document > original
"""
_BUCKETS = f"""
CREATE TEMP VIEW banded AS SELECT document, unnest(bands) AS band FROM signed ANTI JOIN copies USING (document);
CREATE TEMP TABLE buckets AS
SELECT band, row_number() OVER () - 1 AS bucket
FROM (SELECT band FROM banded WHERE band <> {NO_BAND} GROUP BY band HAVING count(*) > 1)
"""
_MEMBERS = "SELECT document, bucket FROM banded JOIN buckets USING (band) ORDER BY document"
# An exact copy of a near copy is put down to the document that stays. A near copy is its own `original`.
_FOUND = """
SELECT document, document AS original, duplicate_of, similarity FROM near
UNION ALL
SELECT copies.document, original, coalesce(duplicate_of, original), coalesce(similarity, 1)
FROM copies LEFT JOIN near ON near.document = original
ORDER BY document
"""


def duplicates(
    data: Loadable,
    *,
    exact: bool = False,
    threshold: float = DEFAULT_THRESHOLD,
    out: storage.PathLike | None = None,
    tokenizer: TokenizerLike | None = None,
    split: str | None = None,
    dtype: str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    engine: str = "local",
    ray_address: str | None = None,
    part: str | None = None,
    progress: bool = False,
) -> Findings | None:
    """Select each document that is a copy of an earlier one which stays, across all the sources of a blend.

    The evidence is `duplicate_of`, the number in `data` of the document that stays, and their `similarity`.
    The result is None for a part that others have yet to follow.

    Args:
        data: a dataset, or anything that `load` takes.
        exact: find only documents with the same tokens.
        threshold: the least Jaccard similarity of two documents' sets of token 5-grams that makes one a copy.
        out: a folder to store the selection in. A search with one resumes after a kill.
        tokenizer: only to show the examples as text, for shards that do not record theirs.
        split, dtype: as for `load`.
        overwrite: replace a selection that is in `out`.
        workers, engine, ray_address, part, progress: as for `prepare`. None of them changes the result.
    """
    if exact and threshold != DEFAULT_THRESHOLD:
        raise TokenloomError("--exact compares tokens, and has no use for a --threshold. Pass one of them.")
    least = None if exact else check_share("threshold", threshold)
    import_extra("duckdb", "curate")  # it is needed only after the scan, which may take hours
    dataset = load(data, split=split, dtype=dtype)
    settings = RunSettings(workers=workers, engine=engine, ray_address=ray_address, part=part, progress=progress)
    scan = Scan.of(dataset, out, overwrite, settings)
    id_type = np.result_type(np.uint8, *{shard.tokens.dtype.str.replace("i", "u") for shard in scan.stream.shards})
    signer = Signer(id_type.str, least)
    conclude = functools.partial(_conclude, scan, signer, known_tokenizer(node_of(dataset), tokenizer))
    return scan.run("duplicates", [least, id_type.str], signer, conclude)


def _conclude(scan: Scan, signer: Signer, tokenizer: Tokenizer | None, scanned: Scanned) -> dict[str, Any]:
    stream, counts = scan.stream, {"exact": 0, "near": 0, "repeats": 0}
    examples: dict[bool, list[dict[str, Any]]] = {True: [], False: []}
    files = _file_numbers(stream)
    scanned.writer.add([], evidence_of({name: np.zeros(0, NEAR_COPY[name]) for name in ("duplicate_of", "similarity")}))
    with connect(scanned.scratch, _MEMORY_LIMIT) as sql:
        no_rows = signer(Documents(np.zeros(0, np.uint8), np.zeros(1, np.int64)))
        _create(sql, "signed", _signed(no_rows), map(_signed, scanned.rows))
        sql.execute(_COPIES)
        near = [] if signer.threshold is None else _near_copies(sql, scan, signer.threshold, scanned.scratch)
        _create(sql, "near", _columns(np.zeros(0, NEAR_COPY)), map(_columns, near))
        with scan.progress() as reached:
            for documents, originals, staying, similarities in _blocks(sql, _FOUND):
                is_repeat = _are_one(stream, files, documents, staying)
                is_copy = ~is_repeat & _are_equal(stream, documents, originals)
                evidence = {"duplicate_of": staying[is_copy], "similarity": similarities[is_copy]}
                scanned.writer.add(documents[is_copy], evidence_of(evidence))
                counts["repeats"] += int(is_repeat.sum())
                for is_exact, shown in examples.items():
                    rows = np.flatnonzero(is_copy & ((originals == staying) == is_exact))
                    counts["exact" if is_exact else "near"] += len(rows)
                    for row in rows[: _EXAMPLES_OF_A_KIND - len(shown)]:
                        pair = int(documents[row]), int(staying[row])
                        shown.append(_example(stream, tokenizer, *pair, float(similarities[row])))
                reached(int(documents[-1]))
    return {"threshold": signer.threshold, **counts, "examples": examples[True] + examples[False]}


def _near_copies(sql: Any, scan: Scan, threshold: float, scratch: str) -> Iterator[Array]:
    """They wait in a file until all are known, because the connection serves one query at a time."""
    sql.execute(_BUCKETS)
    [(num_buckets,)] = sql.execute("SELECT count(*) FROM buckets").fetchall()
    finder, path = NearCopies(scan.stream, threshold, num_buckets, f"{scratch}/buckets"), f"{scratch}/near"
    with naming_failures(path), open(path, "wb") as file, scan.progress() as reached:
        for document, copies in finder.among((block[0], block[1]) for block in _blocks(sql, _MEMBERS)):
            file.write(copies.tobytes())
            reached(document)
    firsts = range(0, storage.size_of(path), _BLOCK_ROWS * NEAR_COPY.itemsize)
    return (np.fromfile(path, NEAR_COPY, _BLOCK_ROWS, offset=first) for first in firsts)


def _signed(rows: Array) -> pa.RecordBatch:
    columns = {"document": rows["document"], "low": rows["hash"][:, 0], "high": rows["hash"][:, 1]}
    arrays = {name: as_arrow(column) for name, column in columns.items()}
    if count := rows["bands"].shape[1]:
        arrays["bands"] = pa.FixedSizeListArray.from_arrays(as_arrow(rows["bands"].ravel()), count)
    return pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays))


def _columns(rows: Array) -> pa.RecordBatch:
    names = list(rows.dtype.names or ())
    return pa.RecordBatch.from_arrays([as_arrow(rows[name]) for name in names], names)


class _ArrowStream:
    """Given a batch itself, DuckDB would import pandas, which takes longer than a small search."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.__arrow_c_stream__: Callable[..., object] = batch.__arrow_c_stream__


def _create(sql: Any, table: str, empty: pa.RecordBatch, batches: Iterable[pa.RecordBatch]) -> None:
    sql.register("batch", _ArrowStream(empty))
    sql.execute(f"CREATE TEMP TABLE {table} AS FROM batch")
    for batch in batches:
        sql.register("batch", _ArrowStream(batch))
        sql.execute(f"INSERT INTO {table} FROM batch")


def _blocks(sql: Any, query: str) -> Iterator[list[Array]]:
    """The columns of a query's result, some rows at a time."""
    for batch in pa.RecordBatchReader.from_stream(sql.sql(query)):
        for first in range(0, len(batch), _BLOCK_ROWS):
            yield [np.from_dlpack(column) for column in batch.slice(first, _BLOCK_ROWS).columns]


def _are_equal(stream: Stream, documents: Int64s, originals: Int64s) -> Bools:
    """Whether documents with the same hash have the same tokens."""
    is_equal, hashed = np.ones(len(documents), np.bool_), np.flatnonzero(documents != originals)
    for batch in batches_of(stream.lengths_of(documents[hashed])):
        ours, theirs = tokens_of(stream, documents[hashed[batch]]), tokens_of(stream, originals[hashed[batch]])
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


def _example(stream: Stream, tokenizer: Tokenizer | None, copy: int, staying: int, similarity: float) -> dict[str, Any]:
    """Both documents, from shortly before they first differ."""
    ours, theirs = (tokens_of(stream, np.array([document]))[0] for document in (copy, staying))
    shorter = min(len(ours), len(theirs))
    begin = max(int((ours[:shorter] != theirs[:shorter]).argmax()) - _SHOWN_TOKENS // 2, 0) if shorter else 0
    one, other = (
        described(stream, document) | {"text": decoded_between(tokenizer, tokens, begin, begin + _SHOWN_TOKENS)}
        for document, tokens in ((copy, ours), (staying, theirs))
    )
    return one | {"similarity": similarity, "duplicate_of": other}

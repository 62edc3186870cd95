"""A kernel's rows, kept with the result, so that a later scan need not read the same documents again.

They are filed by shard and by a document's number there. So they hold for any dataset that has that shard, whichever
of its documents that selects. Each unit writes one Parquet file for each of its shards. Nothing rests on these files:
what is missing or damaged is worked out again, and so is a document that was edited.
"""

import base64
import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from tokenloom import storage
from tokenloom._version import __version__
from tokenloom.arrays import Array, Bools, Int64s, digest, firsts_in, groups
from tokenloom.arrow_buffers import as_arrow, in_one_chunk
from tokenloom.corpus.identity import shard_identity
from tokenloom.corpus.stream import Stream
from tokenloom.errors import TokenloomError
from tokenloom.loading.selection_files import SelectionRecord, work_folder
from tokenloom.scanning.rows import NumberedRows, Rows
from tokenloom.scanning.stored_tokens import recorded_markers

_NAME = re.compile(r"(?P<key>\w{16})-(?P<first>\d+)-(?P<end>\d+)-(?P<checksum>\w{16})\.parquet")
_NOTES = b"tokenloom"
_MOST_MIXED_SHARDS = 16  # a unit that goes to and fro among more would need a file for every few documents


@dataclass(frozen=True)
class Reusable:
    """A kernel whose rows for a document follow from that document and `key` alone, which is plain JSON data."""

    kernel: Callable[[Any], Rows]
    key: object
    # For a kernel that `key` cannot pin down: whether it would give these documents these rows again.
    still_gives: Callable[[Int64s, Rows], bool] | None = None
    # If some column depends on the other documents too: from what the reader returns and the kept rows, the new rows.
    update: Callable[[Any, Rows], Rows] | None = None


class _File(NamedTuple):
    path: str
    first: int  # its documents lie in `[first, end)` of the shard
    end: int
    checksum: str


class KeptWork:
    """Reads rows from the result in the folder `earlier`, and writes them to the folder `into`. Either may be None."""

    def __init__(self, stream: Stream, key: object, earlier: str | None, into: str | None) -> None:
        self._stream, self._into = stream, into
        # Kernels take the markers of any shard for markers in all.
        # What a letter is, and so a word, changes with Python's version of Unicode.
        self._key = digest([__version__, unicodedata.unidata_version, key, sorted(recorded_markers(stream.shards))])
        self._earlier: dict[str, list[_File]] = defaultdict(list)
        if earlier:
            if (record := SelectionRecord.read(earlier)) is None:
                raise TokenloomError(f"{earlier} holds no selection. `reuse` takes the folder of an earlier result.")
            folder = work_folder(earlier, record.generation)
            for name in filter(None, map(_NAME.fullmatch, storage.list_folder(folder))):
                file = _File(f"{folder}/{name[0]}", int(name["first"]), int(name["end"]), name["checksum"])
                self._earlier[name["key"]].append(file)

    def recall(self, documents: Int64s) -> tuple[Bools, list[NumberedRows]]:
        """Which of these ascending documents were scanned before, and their rows."""
        is_known, found = np.zeros(len(documents), np.bool_), []
        for key, at, numbers in self._by_shard(documents) if self._earlier else ():
            for file in self._earlier.get(key, ()):
                wanted = np.flatnonzero(~is_known[at] & (numbers >= file.first) & (numbers < file.end))
                if len(wanted) and (content := _read(file)):
                    stored, is_scanned = content
                    wanted = wanted[is_scanned[numbers[wanted] - file.first]]
                    is_known[at[wanted]] = True
                    found.append(stored.of(numbers[wanted], documents[at[wanted]]))
        return is_known, found

    def keep(self, documents: Int64s, found: NumberedRows) -> None:
        for key, at, numbers in self._by_shard(documents) if self._into else ():
            numbers, firsts = np.unique(numbers, return_index=True)  # a selection may list one twice
            first, end = numbers[0], numbers[-1] + 1
            is_scanned = np.zeros(end - first, np.bool_)
            is_scanned[numbers - first] = True
            content = _as_parquet(found.of(documents[at[firsts]], numbers).rows, is_scanned)
            name = f"{key}-{first}-{end}-{xxhash.xxh3_64_hexdigest(content)}.parquet"
            storage.write_bytes(f"{self._into}/{name}", content)

    def _by_shard(self, documents: Int64s) -> Iterator[tuple[str, Int64s, Int64s]]:
        """Each shard's key, the places in `documents` of those that it holds, and their numbers in it."""
        unedited = np.flatnonzero(_is_as_stored(self._stream, documents))
        places, numbers = self._stream.locate(documents[unedited])
        shards = groups(places)
        if len(shards) <= _MOST_MIXED_SHARDS or np.count_nonzero(firsts_in(places)) <= 2 * len(shards):
            for place, at in shards:
                yield digest([self._key, shard_identity(self._stream.shards[place])]), unedited[at], numbers[at]


def _is_as_stored(stream: Stream, documents: Int64s) -> Bools:
    """Which documents are just what their shard holds. The others have been cut, masked or joined."""
    if not stream.is_edited:
        return np.ones(len(documents), np.bool_)
    places, numbers = stream.locate(documents)
    begins, ends = np.empty((2, len(documents)), np.int64)
    for place, at in groups(places):
        begins[at], ends[at] = stream.shards[place].offsets(np.stack([numbers[at], numbers[at] + 1]))
    whole = stream.runs_of(documents)
    runs, run_places = stream.in_shards(whole, documents)
    is_same: Bools = whole.length == ends - begins
    is_same[runs.row[(run_places != places[runs.row]) | (runs.start - runs.column != begins[runs.row])]] = False
    return is_same


def _as_parquet(rows: Rows, is_scanned: Bools) -> pa.Buffer:
    """The content of a file. A scanned document may have no rows, so `is_scanned` is stored too, as a bit for each."""
    notes: dict[str, Any] = {"scanned": base64.b64encode(np.packbits(is_scanned).data).decode()}
    encodings = {}
    if isinstance(rows, np.ndarray):
        notes["fields"], rows = rows.dtype.descr, pa.table({name: _as_column(rows[name]) for name in _fields_of(rows)})
        # Signed fields are counts and places, whose differences are small. Unsigned ones are hashes.
        encodings = {
            field.name: "DELTA_BINARY_PACKED" for field in rows.schema if pa.types.is_signed_integer(field.type)
        }
    content = pa.BufferOutputStream()
    table = rows.replace_schema_metadata({_NOTES: json.dumps(notes)})
    pq.write_table(
        table, content, compression="zstd", use_dictionary=False, write_statistics=False, column_encoding=encodings
    )
    return content.getvalue()


def _read(file: _File) -> tuple[NumberedRows, Bools] | None:
    """A file's rows, and which documents of its range were scanned. None if it is missing or damaged."""
    try:
        content = storage.read_bytes(file.path)
    except TokenloomError:  # it may be deleted at any time
        return None
    if xxhash.xxh3_64_hexdigest(content) != file.checksum:
        return None
    parquet = pq.ParquetFile(pa.BufferReader(content))
    # Parquet changes some types, such as seconds to milliseconds. The schema that was written says what they were.
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(parquet.metadata.metadata[b"ARROW:schema"])))
    table, notes = parquet.read(use_threads=False).cast(schema), json.loads(schema.metadata[_NOTES])
    is_scanned = np.unpackbits(np.frombuffer(base64.b64decode(notes["scanned"]), np.uint8)).view(np.bool_)
    rows = table.replace_schema_metadata(None)
    if "fields" in notes:
        rows = np.empty(len(table), list(map(tuple, notes["fields"])))
        for name in _fields_of(rows):
            stored = in_one_chunk(table[name]).buffers()[1] or b""
            rows[name] = np.frombuffer(stored, rows.dtype[name], len(rows))
    return NumberedRows.among(rows, file.first + np.flatnonzero(is_scanned)), is_scanned


def _fields_of(rows: Array) -> list[str]:
    return [name for name in rows.dtype.names or () if rows.dtype[name].itemsize]


def _as_column(field: Array) -> pa.Array:
    """Several values for each row are stored as their bytes, which is twice as quick as a column for each."""
    if field.ndim == 1:
        return as_arrow(field.view(np.uint8) if field.dtype == np.bool_ else field)
    kind = pa.binary(field.itemsize * math.prod(field.shape[1:]))
    return pa.Array.from_buffers(kind, len(field), [None, pa.py_buffer(np.ascontiguousarray(field))])

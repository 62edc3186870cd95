"""Formats that are little more than tokens: datatrove `.ds`, llm.c `.bin`, and OLMo and Dolma `.npy`.

Without an index, the whole file is one document. Bounds are never guessed by scanning for a token.
"""

import csv
import gzip
import io
import struct
import zlib

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s
from tokenloom.errors import TokenloomError
from tokenloom.shards.base import INT64, Header, OpenOptions, Shard, damaged
from tokenloom.storage.random_access import File, StoredArray

LLMC_DTYPES = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
_LLMC_HEADER_BYTES = 1024


class BareShard(Shard):
    _ends: StoredArray | Int64s | None = None  # of each document, in tokens

    def _lay_out(self, file: File, offset: int, dtype: str | None) -> None:
        if dtype is None:
            raise TokenloomError(
                f"{file.path}: the file does not record its token width. Say which it is, uint16 or uint32: "
                '--dtype, tl.load(..., dtype=), or "dtype" in its config entry.'
            )
        count, rest = divmod(file.size - offset, np.dtype(dtype).itemsize)
        if rest:
            raise damaged(file.path, f"its size is not a whole number of {dtype} tokens")
        self.path, self.tokens = file.path, StoredArray(file, offset, np.dtype(dtype), count)
        self.num_documents = int(count > 0)

    def _read_offsets(self, documents: Int64s) -> Int64s:
        assert self._ends is not None  # or else there is one document, with no inner bound
        return self._ends.take(documents - 1)


def byte_mask(path: str, shard: Shard) -> StoredArray:
    size = storage.size_of(path)
    if size != shard.num_tokens:
        raise damaged(path, f"it has {size:,} bytes for {shard.num_tokens:,} tokens")
    return StoredArray(File(path, size, shard.tokens.file.access), 0, np.dtype("u1"), size)


class DatatroveShard(BareShard):
    format = "datatrove"

    def __init__(self, path: str, options: OpenOptions) -> None:
        size = storage.size_of(path)
        counts, width, documents = [], None, None
        if storage.exists(path + ".metadata"):
            try:
                first, count = storage.read_bytes(path + ".metadata", 1 << 16).decode("utf-8-sig").splitlines()[:2]
                counts.append(int(count))
                name, bar, last_field = first.rpartition("|")
                width = int(last_field) if bar else None
                self.tokenizer_name = storage.name((name or first).removesuffix("/tokenizer.json").rstrip("/"))
            except ValueError as error:
                raise damaged(path + ".metadata", str(error)) from error
        if storage.exists(path + ".index"):
            index_size, _, last = storage.read_ends(path + ".index", 0, 8)
            if index_size % 8:
                raise damaged(path + ".index", "its size is not a multiple of 8")
            documents = index_size // 8
            self._ends = StoredArray(File(path + ".index", index_size, options.access), 0, INT64, documents)
            counts.append(int.from_bytes(last, "little"))
        if counts:
            width = width or (size // counts[0] if counts[0] else 2)
            if width not in (2, 4) or any(count * width != size for count in counts):
                raise damaged(path, f"its {size:,} bytes are not the {counts[-1]:,} tokens recorded beside it")
        self.needs_dtype = not width
        self._lay_out(File(path, size, options.access), 0, f"<u{width}" if width else options.dtype)
        if documents is not None:
            self.num_documents = documents
        if storage.exists(path + ".loss"):
            self.mask_bytes = byte_mask(path + ".loss", self)


class LlmcShard(BareShard):
    format = "llm.c"

    def __init__(self, path: str, options: OpenOptions) -> None:
        size, head, _ = storage.read_ends(path, 12)
        if head[:8] not in LLMC_DTYPES:
            raise TokenloomError(
                f"{path}: no .idx lies beside it, and it has no llm.c header, so it is unfinished or in another "
                "format. If it is bare tokens, say how wide they are with --dtype."
            )
        dtype = LLMC_DTYPES[head[:8]]
        header = Header(File(path, size, options.access), head)
        count = header.integer_at(8, 4)
        if count < 0 or size != _LLMC_HEADER_BYTES + count * np.dtype(dtype).itemsize:
            raise damaged(path, f"its {size:,} bytes are not the {count:,} tokens in its header")
        self._lay_out(header.file, _LLMC_HEADER_BYTES, dtype)


class RawShard(BareShard):
    format = "raw"

    def __init__(self, path: str, options: OpenOptions) -> None:
        size, head, _ = storage.read_ends(path, 4096)
        file = File(path, size, options.access)
        if head.startswith(b"\x93NUMPY"):
            self._lay_out(file, *_numpy_layout(path, head, size))
            return
        self.needs_dtype = True
        table = path.rpartition(".")[0] + ".csv.gz"
        if not storage.exists(table):
            self._lay_out(file, 0, options.dtype)
            return
        self._ends = ends = _document_ends(table)
        self._lay_out(file, 0, options.dtype)
        if (ends[-1] if len(ends) else 0) != self.num_tokens:
            raise damaged(path, f"read as {options.dtype}, it does not have the tokens that {table} lists")
        self.num_documents = len(ends)


def _numpy_layout(path: str, head: bytes, size: int) -> tuple[int, str]:
    """A real `.npy` file says what it holds."""
    stream = io.BytesIO(head)
    try:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(stream)
    except Exception as error:  # NumPy's parser raises several types
        raise damaged(path, f"its NumPy header is not understood: {error}") from error
    if len(shape) != 1 or dtype.kind not in "iu" or stream.tell() + shape[0] * dtype.itemsize != size:
        raise TokenloomError(f"{path}: a {dtype} array of shape {shape} in {size:,} bytes is not a row of token ids.")
    return stream.tell(), dtype.str


def _document_ends(table: str) -> Int64s:
    try:
        with storage.open_stream(table) as stream, gzip.open(stream, "rt", encoding="utf-8-sig", newline="") as rows:
            pairs = np.array([(int(row[0]), int(row[1])) for row in csv.reader(rows) if row], np.int64).reshape(-1, 2)
    except (ValueError, IndexError, EOFError, OverflowError, csv.Error, zlib.error) as error:
        raise damaged(table, str(error)) from error
    if len(pairs) and (pairs[0, 0] or (pairs[1:, 0] != pairs[:-1, 1]).any()):
        raise damaged(table, "its documents do not follow one another")
    return pairs[:, 1].copy()

"""Tokens alone: OLMo's and Dolma's `.npy` with its `.csv.gz` of document bounds, a real `.npy`, or a bare `.bin`."""

import csv
import gzip
import io
import zlib
from typing import BinaryIO, cast

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s
from tokenloom.errors import TokenloomError
from tokenloom.shards.base import Header, OpenOptions, damaged
from tokenloom.shards.formats.bare import BareShard
from tokenloom.shards.formats.llmc import LLMC_DTYPES
from tokenloom.storage.files import LFS_POINTER_BYTES
from tokenloom.storage.text import open_text


class RawShard(BareShard):
    format = "raw"

    @classmethod
    def recognises(cls, path: str, options: OpenOptions) -> bool:
        if not path.lower().endswith(".bin"):
            return True
        return options.dtype is not None and storage.read_ends(path, 8)[1] not in LLMC_DTYPES

    def __init__(self, path: str, options: OpenOptions) -> None:
        header = Header(path, options.access)
        file, head = header.file, header.head
        if head.startswith(b"\x93NUMPY"):
            self._lay_out(file, *_numpy_layout(path, head, file.size))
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
    storage.refuse_lfs_pointer(table, storage.read_ends(table, LFS_POINTER_BYTES)[1])
    try:
        with storage.open_stream(table) as stream, open_text(cast(BinaryIO, gzip.open(stream))) as rows:
            pairs = np.array([(int(row[0]), int(row[1])) for row in csv.reader(rows) if row], np.int64).reshape(-1, 2)
    except (ValueError, IndexError, EOFError, OverflowError, csv.Error, zlib.error) as error:
        raise damaged(table, str(error)) from error
    if len(pairs) and (pairs[0, 0] or (pairs[1:, 0] != pairs[:-1, 1]).any()):
        raise damaged(table, "its documents do not follow one another")
    return pairs[:, 1].copy()

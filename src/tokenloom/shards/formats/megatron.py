"""`.bin` + `.idx`: Megatron's format, and Fast-LLM's versions 2 and 3 of it.

magic (9 bytes), version (u64), [v2: has masking spans (u8)], [v3: has preference spans (u8)], dtype code (u8),
S sequences (u64), D = documents + 1 (u64), lengths (i32 x S), byte starts (i64 x S), [spans],
document bounds in sequences (i64 x D)

Version 1 has no place for named spans, so we write them in a `.spans` file beside it. Little-endian:

magic (8 bytes), version (i64), the number of chosen spans and of rejected spans (i64 each), and then for each of the
two names: running counts per document (i64 x documents + 1), `[begin, end)` pairs within documents (i32 x 2 x spans)
"""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s, offsets_of
from tokenloom.documents import NO_SPANS
from tokenloom.errors import TokenloomError, check_version
from tokenloom.shards.base import (
    CHOSEN,
    INT32,
    INT64,
    MASKED,
    REJECTED,
    Header,
    OpenOptions,
    Shard,
    ShardLayout,
    damaged,
    whole,
)
from tokenloom.storage.random_access import StoredArray, StoredFile

SPANS = ".spans"
_SPANS_MAGIC, _SPANS_VERSION = b"TLSPANS\0", 1
_SPAN_NAMES = (CHOSEN, REJECTED)
_SPANS_HEADER = struct.Struct("<8sqqq")

MAGIC = b"MMIDIDX\0\0"
MASK = ".mask"
_DTYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
_COUNTS = struct.Struct("<BQQ")


class MegatronShard(Shard):
    format = "megatron"
    _spans_file: "_SpansFile | None" = None

    def __init__(self, prefix: str, options: OpenOptions) -> None:
        self.path, index = prefix, prefix + ".idx"
        self._header = header = Header(index, options.access)
        size, head = header.file.size, header.head
        if head[:9] != MAGIC or size < 42:
            raise damaged(index, "it does not start as a Megatron index does")
        version = int.from_bytes(head[9:17], "little")
        if version not in (1, 2, 3):
            raise TokenloomError(f"{index}: index version {version} is not one of 1, 2 and 3. The file may be damaged.")
        code, sequences, bounds = _COUNTS.unpack_from(head, 16 + version)
        if code not in _DTYPES:
            raise damaged(index, f"its dtype code {code} is not that of whole numbers")
        # GPT-NeoX merges indexes without their document tables, which leaves `[0]`. It never reads that table.
        lacks_documents = version == 1 and bounds == 1 and sequences > 0
        self._one_sequence_each = version > 1 or lacks_documents
        dtype, self.suits_megatron = _DTYPES[code], version == 1 and not lacks_documents
        self._sequences, self._starts_at = sequences, 33 + version + 4 * sequences
        self._spans_at = self._starts_at + 8 * sequences
        extra = size - self._spans_at - 8 * bounds
        if version == 1:
            fits = extra == 0 and bounds > 0
            if extra == sequences > 0:
                raise TokenloomError(f"{index}: a multimodal dataset (it has sequence modes), which cannot be served.")
        else:
            masked, preference = head[17], version == 3 and head[18]
            self.span_names = (MASKED,) if masked else ()
            if preference:
                self.span_names += (CHOSEN, REJECTED)
                extra -= 16 * sequences
            # Where spans were asked for and none came, their zero counts are written all the same.
            fits = bounds == sequences + 1 and (extra >= 4 * sequences if masked else extra in (0, 4 * sequences))
            self._span_bytes = extra
        if not fits or header.integer_at(size - 8, 8) != (0 if lacks_documents else sequences):
            raise damaged(index, f"{sequences:,} sequences and {bounds - 1:,} documents do not fit its {size:,} bytes")
        self.num_documents = sequences if lacks_documents else bounds - 1
        data = StoredFile.open(prefix + ".bin", options.access)
        expected = 0
        if sequences:
            last_length = header.integer_at(self._starts_at - 4, 4)
            expected = header.integer_at(self._spans_at - 8, 8) + last_length * dtype.itemsize
        if data.size != expected or data.size % dtype.itemsize:
            raise damaged(prefix + ".bin", f"it has {data.size:,} bytes where its index says {expected:,}")
        self.tokens = StoredArray(data, 0, dtype, data.size // dtype.itemsize)
        self._starts = header.array(self._starts_at, INT64, sequences)
        self._bounds = header.array(size - 8 * bounds, INT64, bounds)

    def open_side_files(self, files: Mapping[str, Any]) -> None:
        access = self.tokens.file.access
        if MASK in files:
            file = StoredFile.open(self.path + MASK, access)
            if file.size != (self.num_tokens + 7) // 8:
                raise damaged(file.path, f"it has {file.size:,} bytes for {self.num_tokens:,} tokens")
            self.mask_bits = StoredArray(file, 0, np.dtype("u1"), file.size)
        if SPANS in files:
            self._spans_file = _SpansFile(Header(self.path + SPANS, access), self.num_documents)
            self.span_names = self._spans_file.names

    @property
    def stored_files(self) -> list[StoredFile]:
        parts = (self.tokens, self._header, self.mask_bits, self._spans_file)
        return [part.file for part in parts if part is not None]

    def _read_offsets(self, documents: Int64s) -> Int64s:
        sequences = documents if self._one_sequence_each else self._bounds.take(documents)
        if sequences.min() < 0 or sequences.max() > self._sequences:
            raise damaged(self.path + ".idx", "a document points outside the sequences")
        offsets = np.full(len(documents), self.num_tokens)
        real = sequences < self._sequences  # trailing documents may have no sequence at all
        offsets[real] = self._starts.take(sequences[real]) // self.tokens.dtype.itemsize
        return offsets

    def _read_offset_range(self, first: int, end: int) -> Int64s:
        low, high = first, end - 1
        if not self._one_sequence_each:
            sequences = self._bounds.read(first, end)
            low, high = int(sequences[0]), int(sequences[-1])
            if not 0 <= low <= high < self._sequences or (sequences[1:] - sequences[:-1] != 1).any():
                return super()._read_offset_range(first, end)  # documents of several sequences, or of none
        offsets: Int64s = self._starts.read(low, high + 1) // self.tokens.dtype.itemsize
        return offsets

    def check_index(self) -> None:
        lengths = whole(self._header.array(self._starts_at - 4 * self._sequences, INT32, self._sequences))
        if (offsets_of(lengths)[:-1] * self.tokens.dtype.itemsize != whole(self._starts)).any():
            raise damaged(self.path + ".idx", "its lengths and starts disagree")
        super().check_index()

    def _read_spans(self, name: str) -> tuple[Int64s, Int64s]:
        if self._spans_file is not None:
            return self._spans_file.read(name)
        count = self._sequences
        if name == MASKED:
            counts = offsets_of(whole(self._header.array(self._spans_at, INT32, count)))
            at, pairs = self._spans_at + 4 * count, (self._span_bytes - 4 * count) // 8
        else:
            counts = np.arange(count + 1)
            chosen_at = self._spans_at + self._span_bytes
            at, pairs = (chosen_at if name == CHOSEN else chosen_at + 8 * count), count
        inclusive = whole(self._header.array(at, INT32, 2 * pairs)).reshape(-1, 2)
        return counts, inclusive + np.array([0, 1])


class MegatronLayout(ShardLayout):
    """Writes version 1, the only one that Megatron reads. A loss mask and named spans go in files beside it."""

    suffixes = (".bin", ".idx", MASK, SPANS)

    @staticmethod
    def finish(
        tokens: storage.NewFile, dtype: np.dtype[Any], lengths: Int64s, mask: bytes | None, spans: dict[str, Any]
    ) -> dict[str, bytes]:
        if lengths.max() >= 1 << 31:
            raise TokenloomError('Megatron shards cannot hold a document of 2^31 tokens. Pass `format="fast-llm"`.')
        code = next(code for code, each in _DTYPES.items() if each == dtype)
        header = MAGIC + struct.pack("<Q", 1) + _COUNTS.pack(code, len(lengths), len(lengths) + 1)
        starts, bounds = offsets_of(lengths)[:-1] * dtype.itemsize, np.arange(len(lengths) + 1)
        files = {".idx": header + lengths.astype(INT32).tobytes() + starts.tobytes() + bounds.tobytes()}
        if mask is not None:
            files[MASK] = mask
        if spans:
            files[SPANS] = _spans_to_bytes(spans, len(lengths))
        return files


def _spans_to_bytes(spans: dict[str, list[Int64s]], num_documents: int) -> bytes:
    """`spans` has, by name, the pairs of each document."""
    totals, tables = [], []
    for name in _SPAN_NAMES:
        by_document = spans.get(name, [NO_SPANS] * num_documents)
        counts = offsets_of(list(map(len, by_document)))
        totals.append(int(counts[-1]))
        tables += [counts.astype(INT64).tobytes(), np.concatenate(by_document).astype(INT32).tobytes()]
    return _SPANS_HEADER.pack(_SPANS_MAGIC, _SPANS_VERSION, *totals) + b"".join(tables)


class _SpansFile:
    def __init__(self, header: Header, num_documents: int) -> None:
        self.file, path = header.file, header.file.path
        magic, version, *totals = _SPANS_HEADER.unpack(header.bytes_at(0, _SPANS_HEADER.size))
        if magic != _SPANS_MAGIC or min(totals) < 0:
            raise damaged(path, "it does not start as a file of spans does")
        check_version(path, version, _SPANS_VERSION)
        self._tables, at = {}, _SPANS_HEADER.size
        for name, total in zip(_SPAN_NAMES, totals, strict=True):
            counts = header.array(at, INT64, num_documents + 1)
            pairs = header.array(at + INT64.itemsize * counts.count, INT32, 2 * total)
            at = pairs.offset + INT32.itemsize * pairs.count
            if total:
                self._tables[name] = counts, pairs
        if at != header.file.size:
            raise damaged(path, f"it has {header.file.size:,} bytes where its header says {at:,}")

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._tables)

    def read(self, name: str) -> tuple[Int64s, Int64s]:
        """Running span counts per document, and all pairs."""
        counts, pairs = self._tables[name]
        return whole(counts), whole(pairs).reshape(-1, 2)

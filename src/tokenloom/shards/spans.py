"""The file that holds named spans beside a shard whose own format has no place for them. Little-endian:

magic (8 bytes), version (i64), the number of chosen spans and of rejected spans (i64 each), and then for each of the
two names: running counts per document (i64 x documents + 1), `[begin, end)` pairs within documents (i32 x 2 x spans)
"""

import struct

import numpy as np

from tokenloom.arrays import Int64s, offsets_of
from tokenloom.documents import NO_SPANS
from tokenloom.errors import check_version
from tokenloom.shards.base import CHOSEN, INT32, INT64, REJECTED, Header, damaged, whole

SPANS = ".spans"
_MAGIC, _VERSION = b"TLSPANS\0", 1
_NAMES = (CHOSEN, REJECTED)
_HEADER = struct.Struct("<8sqqq")


def spans_to_bytes(spans: dict[str, list[Int64s]], num_documents: int) -> bytes:
    """`spans` has, by name, the pairs of each document."""
    totals, tables = [], []
    for name in _NAMES:
        by_document = spans.get(name, [NO_SPANS] * num_documents)
        counts = offsets_of(list(map(len, by_document)))
        totals.append(int(counts[-1]))
        tables += [counts.astype(INT64).tobytes(), np.concatenate(by_document).astype(INT32).tobytes()]
    return _HEADER.pack(_MAGIC, _VERSION, *totals) + b"".join(tables)


class SpansFile:
    def __init__(self, header: Header, num_documents: int) -> None:
        self.file, path = header.file, header.file.path
        magic, version, *totals = _HEADER.unpack(header.bytes_at(0, _HEADER.size))
        if magic != _MAGIC or min(totals) < 0:
            raise damaged(path, "it does not start as a file of spans does")
        check_version(path, version, _VERSION)
        self._tables, at = {}, _HEADER.size
        for name, total in zip(_NAMES, totals, strict=True):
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

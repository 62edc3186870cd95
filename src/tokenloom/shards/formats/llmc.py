"""llm.c's `.bin`: 256 int32 of header (magic, version, count), then the tokens."""

import itertools
import re
import struct
from collections.abc import Collection

import numpy as np

from tokenloom.errors import TokenloomError
from tokenloom.shards.base import Header, OpenOptions, damaged
from tokenloom.shards.formats.bare import BareShard

LLMC_DTYPES = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
EXPORTED_FILE = re.compile(r"(?P<split>.+)-\d+-of-(?P<count>\d+)\.(bin|parquet|jsonl)")
VERSION_1_EXPORT = ".tokenloom-export-{}.json"  # it held a split's plan, and nothing of what was done
_LLMC_HEADER_BYTES = 1024


class LlmcShard(BareShard):
    format = "llm.c"

    def __init__(self, path: str, options: OpenOptions) -> None:
        header = Header(path, options.access, 12)
        size, head = header.file.size, header.head
        if head[:8] not in LLMC_DTYPES:
            raise TokenloomError(
                f"{path}: no .idx lies beside it, and it has no llm.c header, so it is unfinished or in another "
                "format. If it is bare tokens, say how wide they are with `dtype`."
            )
        dtype = LLMC_DTYPES[head[:8]]
        count = header.integer_at(8, 4)
        if count < 0 or size != _LLMC_HEADER_BYTES + count * np.dtype(dtype).itemsize:
            raise damaged(path, f"its {size:,} bytes are not the {count:,} tokens in its header")
        self._lay_out(header.file, _LLMC_HEADER_BYTES, dtype)


def refuse_unfinished_export(out: str, names: Collection[str]) -> None:
    """An export of version 1 has no ledger to ask, but the names of its files say how many there should be."""
    matches = sorted(filter(None, map(EXPORTED_FILE.fullmatch, names)), key=lambda match: match["split"])
    for split, group in itertools.groupby(matches, lambda match: match["split"]):
        counts = [int(match["count"]) for match in group]
        if VERSION_1_EXPORT.format(split) in names and len(counts) < counts[0]:
            raise TokenloomError(
                f"{out} is unfinished: it has {len(counts)} of {counts[0]} files. Run its `tokenloom convert` again."
            )

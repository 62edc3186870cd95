"""`.fast_llm_dataset`: one file of marked sections, ending in a JSON table of contents.

magic (25 bytes), P (u64, big-endian), "lm begin", sections, "lm end", at P: length (u32, big-endian), JSON
"""

import json
from typing import Any

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s, offsets_of, true_spans
from tokenloom.errors import TokenloomError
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

SUFFIX = ".fast_llm_dataset"
MAGIC = b"fast_llm_prepared_dataset"
_SPANS = (MASKED, CHOSEN, REJECTED)
_DTYPES = {name: np.dtype(name) for name in ("uint8", "int8", "int16", "uint16", "int32", "uint32", "int64")}
_MAX_CONTENTS_BYTES = 1 << 20


class FastLlmShard(Shard):
    format = "fast-llm"

    def __init__(self, path: str, options: OpenOptions) -> None:
        self.path = path
        self._header = header = Header(path, options.access)
        if not header.head.startswith(MAGIC):
            raise damaged(path, "it does not start as a Fast-LLM dataset does")
        at = int.from_bytes(header.bytes_at(25, 8), "big")
        length = int.from_bytes(header.bytes_at(at, 4), "big")
        if at + 4 + length != header.file.size or length > _MAX_CONTENTS_BYTES:
            raise damaged(path, "its table of contents does not end the file")
        try:
            self._open_sections(json.loads(header.bytes_at(at + 4, length)))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise damaged(path, f"its table of contents is not understood: {error!r}") from error

    def _open_sections(self, contents: dict[str, Any]) -> None:
        used = {name: part for name, part in contents.items() if isinstance(part, dict) and part["type"] != "none"}
        if foreign := [name for name in used if name not in ("tokens", *_SPANS)]:
            raise TokenloomError(
                f"{self.path}: it holds {' and '.join(foreign)}, which cannot be served. Leave it out."
            )
        tokens = used.pop("tokens")
        dtype, count, self.num_documents = _DTYPES[tokens["data_type"]], tokens["num_tokens"], tokens["num_documents"]
        at = self._body(tokens, b"token", count, dtype.itemsize, 8)
        self.tokens = self._header.array(at, dtype, count)
        self._offsets = self._header.array(at + count * dtype.itemsize, INT64, self.num_documents + 1)
        if self._header.integer_at(self._offsets.offset + 8 * self.num_documents, 8) != count:
            raise ValueError("the documents do not add up to num_tokens")
        self._ranges = {
            name: (self._body(part, b"range", part["num_ranges"], 8, 4), part["num_ranges"])
            for name, part in used.items()
        }
        self.span_names = tuple(used)

    def _body(self, section: dict[str, Any], marker: bytes, count: int, width: int, index_width: int) -> int:
        """Where a section's data starts, once its markers and size are found to be right."""
        opening, closing = marker + b" begin", marker + b" end"
        if not all(type(each) is int and each >= 0 for each in (count, section["num_documents"], section["begin"])):
            raise ValueError("a count is not a whole number")
        start = section["begin"] + len(opening)
        end = start + count * width + (self.num_documents + 1) * index_width
        found = self._header.bytes_at(section["begin"], len(opening)), self._header.bytes_at(end, len(closing))
        if found != (opening, closing) or end + len(closing) != section["end"]:
            raise ValueError(f"the {marker.decode()} section is not where or as long as it says")
        return int(start)

    def _read_offsets(self, documents: Int64s) -> Int64s:
        return self._offsets.take(documents)

    def _read_offset_range(self, first: int, end: int) -> Int64s:
        return self._offsets.read(first, end)

    def _read_spans(self, name: str) -> tuple[Int64s, Int64s]:
        at, count = self._ranges[name]
        counts = whole(self._header.array(at + 8 * count, INT32, self.num_documents + 1))
        return counts, whole(self._header.array(at, INT32, 2 * count)).reshape(-1, 2)


def _masked_spans(bits: bytes, offsets: Int64s) -> tuple[Int64s, Int64s]:
    """The runs without loss, cut at document bounds: running counts per document, and pairs within documents."""
    mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=offsets[-1], bitorder="little").view(np.bool_)
    edges = np.union1d(true_spans(~mask), offsets)
    masked = ~mask[edges[:-1]]
    pairs = np.stack([edges[:-1][masked], edges[1:][masked]], axis=1)
    documents = np.searchsorted(offsets, pairs[:, 0], "right") - 1
    return offsets_of(np.bincount(documents, minlength=len(offsets) - 1)), pairs - offsets[documents, None]


class FastLlmLayout(ShardLayout):
    """Unused sections are left out of the table of contents, which suits Fast-LLM of every age."""

    suffixes = (SUFFIX,)
    named_by = SUFFIX
    preamble = MAGIC + bytes(8) + b"lm begin" + b"token begin"

    @staticmethod
    def finish(
        tokens: storage.NewFile, dtype: np.dtype[Any], lengths: Int64s, mask: bytes | None, spans: dict[str, Any]
    ) -> dict[str, bytes]:
        offsets = offsets_of(lengths)
        tokens.write(offsets.tobytes() + b"token end")
        counts = {"num_documents": len(lengths), "num_tokens": int(offsets[-1]), "data_type": dtype.name}
        sections: dict[str, Any] = {"tokens": {"type": "token", "begin": 41, "end": tokens.size, **counts}}
        tables = {} if mask is None else {MASKED: _masked_spans(mask, offsets)}
        tables |= {name: (offsets_of(list(map(len, each))), np.concatenate(each)) for name, each in spans.items()}
        for name in _SPANS:
            if name in tables and len(tables[name][1]):  # Fast-LLM fails on a section without ranges
                running, pairs = tables[name]
                section = {"type": "range", "begin": tokens.size}
                body = pairs.astype(INT32).tobytes() + running.astype(INT32).tobytes()
                tokens.write(b"range begin" + body + b"range end")
                sections[name] = section | {"end": tokens.size, "num_documents": len(lengths), "num_ranges": len(pairs)}
        tokens.write(b"lm end")
        end = tokens.size
        contents = json.dumps({"type": "language_model", "begin": 33, "end": end, **sections}).encode()
        tokens.write(len(contents).to_bytes(4, "big") + contents)
        tokens.patch(len(MAGIC), end.to_bytes(8, "big"))
        return {}

"""Write one shard in any format, with its origins and, last, its description."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.arrays import Array, Bools, Int64s, digest
from tokenloom.documents import NO_SPANS, Documents
from tokenloom.lazy import listed_class
from tokenloom.shards import formats
from tokenloom.shards.base import ShardLayout
from tokenloom.shards.columns import COLUMNS, columns_bytes
from tokenloom.shards.description import DESCRIPTION, ORIGINS, Description, OriginRecorder


def layout_of(format: str) -> ShardLayout:
    layout: ShardLayout = listed_class(formats.__name__, formats.WRITTEN_FORMATS[format])()
    return layout


def written_suffixes() -> list[str]:
    """Of every file that may belong to a shard that we write."""
    by_format = [suffix for name in formats.WRITTEN_FORMATS for suffix in layout_of(name).suffixes]
    return [*by_format, ORIGINS, COLUMNS, DESCRIPTION]


@dataclass(frozen=True)
class TokenFacts:
    """What is the same for all shards of a run."""

    dtype: str
    tokenizer: dict[str, Any] | None
    markers: dict[str, list[int]]
    pairs: bool = False  # each document is a preference pair
    prompts: bool = False  # each document is a prompt without its answer


class ShardWriter:
    def __init__(self, stem: str, split: str, format: str, facts: TokenFacts) -> None:
        self.origins = OriginRecorder()
        self._stem, self._split, self._format, self._facts = stem, split, format, facts
        self._tokens = storage.NewFile(stem + layout_of(format).suffixes[0])
        self._tokens.write(layout_of(format).preamble)
        self._hash = xxhash.xxh3_64()
        self._lengths: list[Int64s] = []
        self._masks: list[Bools | None] = []
        self._spans: dict[str, dict[int, Int64s]] = {}
        self._count = 0

    def add(self, documents: Documents) -> None:
        tokens = np.ascontiguousarray(documents.tokens, self._facts.dtype).data
        self._tokens.write(tokens)
        self._hash.update(tokens)
        self._lengths.append(documents.lengths)
        self._masks.append(documents.loss_mask)
        for name, spans in documents.spans.items():
            self._spans.setdefault(name, {}).update(enumerate(spans, self._count))
        self._count += len(documents)

    def commit(self, columns: Any = None) -> tuple[Description, dict[str, dict[str, Any]]]:
        """The description, and the size and checksum of every file by suffix, the description's own included.

        `columns` is an Arrow table with a row for each document.
        """
        layout, dtype = layout_of(self._format), np.dtype(self._facts.dtype)
        lengths, mask = np.concatenate(self._lengths), self._whole_mask()
        spans = {name: [each.get(k, NO_SPANS) for k in range(self._count)] for name, each in self._spans.items()}
        others = layout.finish(self._tokens, dtype, lengths, mask, spans) | {ORIGINS: self.origins.to_bytes()}
        if columns is not None:
            others[COLUMNS] = columns_bytes(columns)
        self._tokens.commit()
        files = {layout.suffixes[0]: {"size": self._tokens.size, "xxh3": self._tokens.checksum}}
        files |= {suffix: write_checksummed(self._stem + suffix, data) for suffix, data in others.items()}
        parts: list[Array] = [lengths] if mask is None else [lengths, np.packbits(mask)]
        description = Description(
            name=storage.name(self._stem),
            split=self._split,
            format=self._format,
            dtype=dtype.name,
            num_documents=len(lengths),
            num_tokens=int(lengths.sum()),
            num_trained_tokens=int(lengths.sum() if mask is None else np.count_nonzero(mask)),
            fingerprint=digest([self._hash.hexdigest(), *(xxhash.xxh3_64_hexdigest(part.data) for part in parts)]),
            tokenizer=self._facts.tokenizer,
            markers=self._facts.markers,
            files=files,
            pairs=self._facts.pairs,
            prompts=self._facts.prompts,
        )
        return description, files | {DESCRIPTION: write_checksummed(self._stem + DESCRIPTION, description.to_bytes())}

    def discard(self) -> None:
        self._tokens.discard()

    def _whole_mask(self) -> Bools | None:
        if all(mask is None for mask in self._masks):
            return None
        pairs = zip(self._masks, self._lengths, strict=True)
        return np.concatenate([np.ones(lengths.sum(), np.bool_) if mask is None else mask for mask, lengths in pairs])


def write_checksummed(path: str, data: bytes) -> dict[str, Any]:
    storage.write_bytes(path, data)
    return {"size": len(data), "xxh3": xxhash.xxh3_64_hexdigest(data)}

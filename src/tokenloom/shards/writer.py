"""Write one shard in either format, with its origins and, last, its description."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.arrays import Array, Bools, Int64s, digest
from tokenloom.documents import Documents
from tokenloom.shards.description import DESCRIPTION, ORIGINS, Description, OriginRecorder
from tokenloom.shards.formats.fast_llm import FastLlmFormat
from tokenloom.shards.formats.megatron import MegatronFormat

FORMATS: dict[str, type[MegatronFormat | FastLlmFormat]] = {"megatron": MegatronFormat, "fast-llm": FastLlmFormat}


@dataclass(frozen=True)
class TokenFacts:
    """What is the same for all shards of a run."""

    dtype: str
    tokenizer: dict[str, Any] | None
    markers: dict[str, list[int]]


class ShardWriter:
    def __init__(self, stem: str, split: str, format: str, facts: TokenFacts) -> None:
        self.origins = OriginRecorder()
        self._stem, self._split, self._format, self._facts = stem, split, format, facts
        self._tokens = storage.NewFile(stem + FORMATS[format].tokens_suffix)
        self._tokens.write(FORMATS[format].preamble)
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

    def commit(self) -> tuple[Description, dict[str, dict[str, Any]]]:
        """The description, and the size and checksum of every file by suffix, the description's own included."""
        layout, dtype = FORMATS[self._format], np.dtype(self._facts.dtype)
        lengths, mask = np.concatenate(self._lengths), self._whole_mask()
        none = np.zeros((0, 2), np.int64)
        spans = {name: [each.get(k, none) for k in range(self._count)] for name, each in self._spans.items()}
        others = layout.finish(self._tokens, dtype, lengths, mask, spans) | {ORIGINS: self.origins.to_bytes()}
        self._tokens.commit()
        files = {layout.tokens_suffix: {"size": self._tokens.size, "xxh3": self._tokens.checksum}}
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
        )
        return description, files | {DESCRIPTION: write_checksummed(self._stem + DESCRIPTION, description.to_bytes())}

    def discard(self) -> None:
        self._tokens.discard()

    def _whole_mask(self) -> Bools | None:
        if all(mask is None for mask in self._masks):
            return None
        pairs = zip(self._masks, self._lengths, strict=True)
        return np.concatenate([np.ones(lengths.sum(), np.bool_) if mask is None else mask for mask, lengths in pairs])


def checksummed(data: bytes) -> dict[str, Any]:
    return {"size": len(data), "xxh3": xxhash.xxh3_64_hexdigest(data)}


def write_checksummed(path: str, data: bytes) -> dict[str, Any]:
    storage.write_bytes(path, data)
    return checksummed(data)

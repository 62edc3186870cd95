"""Write one shard in any format, with its origins and, last, its description."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.arrays import Bools, Int64s, digest
from tokenloom.documents import NO_SPANS, Documents
from tokenloom.lazy import listed_class
from tokenloom.shards import formats
from tokenloom.shards.base import ShardLayout
from tokenloom.shards.columns import COLUMNS, columns_bytes
from tokenloom.shards.description import DESCRIPTION, ORIGINS, Description, OriginRecorder

_HIGHEST_BIT_FIRST = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))  # as fingerprints take a mask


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


class _PackedMask:
    """A shard's loss mask, kept as bits, lowest first. Documents that come without one take loss on every token."""

    def __init__(self) -> None:
        self._bits = bytearray()
        self._rest: Bools | None = None  # the flags that fill no byte yet. None until a mask has come
        self._tokens = self.num_trained = 0

    def add(self, documents: Documents) -> None:
        if self._rest is None and documents.loss_mask is not None:
            self._bits += b"\xff" * (self._tokens // 8)
            self._rest = np.ones(self._tokens % 8, np.bool_)
        self._tokens += len(documents.tokens)
        if self._rest is None:
            self.num_trained = self._tokens
            return
        self.num_trained += int(np.count_nonzero(trained := documents.trained))
        flags = np.concatenate([self._rest, trained])
        whole = len(flags) - len(flags) % 8
        self._bits += np.packbits(flags[:whole], bitorder="little").tobytes()
        self._rest = flags[whole:].copy()

    def to_bytes(self) -> bytes | None:
        """None if no document has a mask."""
        return None if self._rest is None else b"".join([self._bits, np.packbits(self._rest, bitorder="little").data])


class ShardWriter:
    def __init__(self, stem: str, split: str, format: str, facts: TokenFacts) -> None:
        self.origins = OriginRecorder()
        self._stem, self._split, self._format, self._facts = stem, split, format, facts
        self._tokens = storage.NewFile(stem + layout_of(format).suffixes[0])
        self._tokens.write(layout_of(format).preamble)
        self._hash = xxhash.xxh3_64()
        self._lengths: list[Int64s] = []
        self._mask = _PackedMask()
        self._spans: dict[str, dict[int, Int64s]] = {}
        self._count = 0

    def add(self, documents: Documents) -> None:
        tokens = np.ascontiguousarray(documents.tokens, self._facts.dtype).data
        self._tokens.write(tokens)
        self._hash.update(tokens)
        self._lengths.append(documents.lengths)
        self._mask.add(documents)
        for name, spans in documents.spans.items():
            self._spans.setdefault(name, {}).update(enumerate(spans, self._count))
        self._count += len(documents)

    def commit(self, columns: Any = None) -> tuple[Description, dict[str, dict[str, Any]]]:
        """The description, and the size and checksum of every file by suffix, the description's own included.

        `columns` is an Arrow table with a row for each document.
        """
        layout, dtype = layout_of(self._format), np.dtype(self._facts.dtype)
        lengths, mask = np.concatenate(self._lengths), self._mask.to_bytes()
        spans = {name: [each.get(k, NO_SPANS) for k in range(self._count)] for name, each in self._spans.items()}
        others = layout.finish(self._tokens, dtype, lengths, mask, spans) | {ORIGINS: self.origins.to_bytes()}
        if columns is not None:
            others[COLUMNS] = columns_bytes(columns)
        self._tokens.commit()
        files = {layout.suffixes[0]: {"size": self._tokens.size, "xxh3": self._tokens.checksum}}
        files |= {suffix: write_checksummed(self._stem + suffix, data) for suffix, data in others.items()}
        parts = [lengths.tobytes()] if mask is None else [lengths.tobytes(), mask.translate(_HIGHEST_BIT_FIRST)]
        description = Description(
            name=storage.name(self._stem),
            split=self._split,
            format=self._format,
            dtype=dtype.name,
            num_documents=len(lengths),
            num_tokens=int(lengths.sum()),
            num_trained_tokens=self._mask.num_trained,
            fingerprint=digest([self._hash.hexdigest(), *map(xxhash.xxh3_64_hexdigest, parts)]),
            tokenizer=self._facts.tokenizer,
            markers=self._facts.markers,
            files=files,
            pairs=self._facts.pairs,
            prompts=self._facts.prompts,
        )
        return description, files | {DESCRIPTION: write_checksummed(self._stem + DESCRIPTION, description.to_bytes())}

    def discard(self) -> None:
        self._tokens.discard()


def write_checksummed(path: str, data: bytes) -> dict[str, Any]:
    storage.write_bytes(path, data)
    return {"size": len(data), "xxh3": xxhash.xxh3_64_hexdigest(data)}

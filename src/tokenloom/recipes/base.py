"""How a block of records becomes documents: plain text, or ready token ids. `masking` has those with a loss mask."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

import numpy as np

from tokenloom.arrays import Array, Int64s, text_buffers
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError
from tokenloom.inputs.blocks import BadRecord, Block, RecordError
from tokenloom.inputs.records import kind_of
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.shards.writer import TokenFacts
from tokenloom.tokenization.base import Encoder, Tokenizer

T = TypeVar("T")

_STARTING = threading.Lock()


@dataclass
class Tokenized:
    documents: Documents
    rows: Int64s
    bad: list[BadRecord] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    contents: Callable[[], list[Any]] = list  # a buffer per document, whose hash picks its split


class Recipe(PicklesLightly, ABC):
    """It travels to the workers, and does its slow setting up there, on first use."""

    settings: dict[str, Any]  # all that decides its output, known without loading anything
    definition: str | None = None  # of the tokenizer, to be kept beside the shards

    @property
    @abstractmethod
    def description(self) -> str:
        """Which implementation tokenizes, and why."""

    @property
    @abstractmethod
    def facts(self) -> TokenFacts: ...

    @abstractmethod
    def tokenize(self, block: Block) -> Tokenized:
        """May be called from any thread."""


@dataclass(frozen=True)
class Markers:
    """What the user asked for; None leaves it to the recipe."""

    bos: bool | None = None
    eos: bool | None = None
    eos_token: str | None = None


class TokenizerRecipe(Recipe):
    adds_markers = True  # unless told otherwise

    def __init__(self, tokenizer: Tokenizer | None, markers: Markers, parse_special_tokens: bool) -> None:
        self._tokenizer, self._markers, self._parse_special = tokenizer, markers, parse_special_tokens
        self.definition = tokenizer.definition if tokenizer else None
        self.settings = {"tokenizer": tokenizer.digest if tokenizer else None, **asdict(markers)}
        self.settings["parse_special_tokens"] = parse_special_tokens

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise TokenloomError("A tokenizer is needed. Pass --tokenizer: a hub name, a folder, a file or bytes.")
        return self._tokenizer

    @lazy
    def facts(self) -> TokenFacts:
        asked = self._markers
        if self._tokenizer is None and not (self.adds_markers or asked.bos or asked.eos):
            return TokenFacts("int32", None, {"bos": [], "eos": []})
        tokenizer = self.tokenizer
        eos_id = tokenizer.marker("eos", asked.eos_token)
        bos = list(tokenizer.frame[0]) if asked.bos or (asked.bos is None and self.adds_markers) else []
        if asked.bos and not bos:
            if (bos_id := tokenizer.marker("bos")) is None:
                raise TokenloomError(f"{tokenizer.name} has no BOS token. Leave --bos out.")
            bos = [bos_id]
        wants_eos = asked.eos or (asked.eos is None and self.adds_markers)
        if wants_eos and eos_id is None:
            raise TokenloomError(
                f"{tokenizer.name} does not say which token ends a document. Pass --eos-token "
                f"(its special tokens: {', '.join(list(tokenizer.special_tokens)[:8]) or 'none'}), or --no-eos."
            )
        eos = [eos_id] if wants_eos and eos_id is not None else []
        size = tokenizer.vocab_size
        described = {"name": tokenizer.name, "fingerprint": tokenizer.fingerprint, "vocab_size": size, "eos_id": eos_id}
        return TokenFacts("uint16" if size <= 1 << 16 else "int32", described, {"bos": bos, "eos": eos})

    def _framed(self, bare: Tokenized) -> Tokenized:
        """Without the documents that have no tokens, and with markers round the others."""
        filled = bare.documents.lengths > 0
        markers = self.facts.markers
        documents = bare.documents.select(filled).framed(markers["bos"], markers["eos"], self.facts.dtype)
        bare.counts["empty"] += len(filled) - len(documents)

        def contents() -> list[Any]:
            every = bare.contents() or [bare.documents[k].data for k in range(len(filled))]
            return [each for each, kept in zip(every, filled.tolist(), strict=True) if kept]

        return Tokenized(documents, bare.rows[filled], bare.bad, bare.counts, contents)


def each_record(block: Block, convert: Callable[..., T]) -> tuple[list[T], Int64s, list[BadRecord]]:
    """What `convert` makes of each record's fields, the rows of those that it took, and those that it refused."""
    results, rows, bad = [], [], []
    for row, values in zip(block.rows.tolist(), block.values, strict=True):
        try:
            results.append(convert(*values))
            rows.append(row)
        except RecordError as error:
            bad.append(BadRecord(row, str(error)))
    return results, np.array(rows, np.int64), bad


class TextRecipe(TokenizerRecipe):
    @lazy
    def _encoders(self) -> list[Encoder]:
        return []

    @property
    def _encoder(self) -> Encoder:
        with _STARTING:
            if not self._encoders:
                self._encoders.append(self.tokenizer.encoder(self._parse_special))
        return self._encoders[0]

    @property
    def description(self) -> str:
        return self._encoder.description

    def tokenize(self, block: Block) -> Tokenized:
        def contents() -> list[Any]:
            data, offsets = text_buffers(block.values)
            view = data.data
            bounds = enumerate(itertools.pairwise(offsets.tolist()))
            return [view[begin:end] for index, (begin, end) in bounds if index not in encoded.refused]

        encoded = self._encoder.encode(block.values)
        bad = [
            BadRecord(int(block.rows[index]) + lines_before * block.plain_text, reason)
            for index, (lines_before, reason) in encoded.refused.items()
        ]
        rows = np.delete(block.rows, list(encoded.refused))
        return self._framed(Tokenized(encoded.documents, rows, bad, encoded.counts, contents))


class IdsRecipe(TokenizerRecipe):
    adds_markers = False
    description = "none: the ids are used as they are"

    def tokenize(self, block: Block) -> Tokenized:
        documents, rows, bad = each_record(block, self._checked)
        return self._framed(Tokenized(Documents.from_lists(documents), rows, bad))

    def _checked(self, value: Any) -> Array:
        try:
            ids = np.asarray(value)
        except ValueError:
            ids = np.asarray(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise RecordError(f"the ids are {kind_of(value)}, not a flat list of whole numbers.")
        limit = self._tokenizer.vocab_size if self._tokenizer else 1 << 31
        if ids.size and not 0 <= ids.min() <= ids.max() < limit:
            outside = ids.min() if ids.min() < 0 else ids.max()
            raise RecordError(f"the id {outside} is outside 0 to {limit - 1}. Check --tokenizer.")
        return ids

"""Plain text: a record's text is its document."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenloom.arrays import text_buffers
from tokenloom.inputs.blocks import Block
from tokenloom.inputs.options import Field
from tokenloom.lazy import lazy
from tokenloom.recipes.base import Tokenized, TokenizerRecipe
from tokenloom.settings import Settings
from tokenloom.tokenization.base import Encoder
from tokenloom.tokenization.encoders import encoder_for

_STARTING = threading.Lock()


class TextRecipe(TokenizerRecipe):
    def _fields(self, settings: Settings) -> tuple[Field, ...]:
        return (Field.text(settings.text_field),)

    @lazy
    def _encoders(self) -> list[Encoder]:
        return []

    @property
    def _encoder(self) -> Encoder:
        """Built once, however many threads ask: it is slow to build, and remembers a failed audit."""
        with _STARTING:
            if not self._encoders:
                self._encoders.append(encoder_for(self.tokenizer, self._parse_special))
        return self._encoders[0]

    @property
    def description(self) -> str:
        return self._encoder.description

    def tokenize(self, block: Block) -> Tokenized:
        def contents() -> list[Any]:
            data, offsets = text_buffers(block.texts())
            view = data.data
            bounds = enumerate(itertools.pairwise(offsets.tolist()))
            return [view[begin:end] for index, (begin, end) in bounds if index not in encoded.refused]

        encoded = self._encoder.encode(block.texts())
        records = np.delete(np.arange(len(block)), list(encoded.refused))
        return self._framed(Tokenized(encoded.documents, records, encoded.refused, encoded.counts, contents))

    def notices(self, counts: Counter[str]) -> Iterator[str]:
        if counts["audit_mismatches"]:
            yield (
                "The audit found a wrong id from gigatoken, so that work was redone with tokenizers. Please report it."
            )
        if counts["yielding_special_ids"]:
            yield (
                f"{counts['yielding_special_ids']:,} documents quote a special token that this tokenizer's ordinary "
                "vocabulary also holds, so they have its id in mid-text, as they do with tokenizers itself."
            )
        if counts["unknown_characters"]:
            yield f"{counts['unknown_characters']:,} characters are not in the vocabulary, and became <unk>."

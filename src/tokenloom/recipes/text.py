"""Plain text: a record's text is its document."""

import itertools
from typing import Any

import numpy as np

from tokenloom.arrays import text_buffers
from tokenloom.inputs.blocks import Block
from tokenloom.inputs.options import Field
from tokenloom.recipes.base import Tokenized, TokenizerRecipe
from tokenloom.settings import Settings


class TextRecipe(TokenizerRecipe):
    def _fields(self, settings: Settings) -> tuple[Field, ...]:
        return (Field.text(settings.text_field),)

    @property
    def description(self) -> str:
        return self._encoder(self._parse_special).description

    def tokenize(self, block: Block) -> Tokenized:
        def contents() -> list[Any]:
            data, offsets = text_buffers(block.texts())
            view = data.data
            bounds = enumerate(itertools.pairwise(offsets.tolist()))
            return [view[begin:end] for index, (begin, end) in bounds if index not in encoded.refused]

        encoded = self._encoder(self._parse_special).encode(block.texts())
        records = np.delete(np.arange(len(block)), list(encoded.refused))
        return self._framed(Tokenized(encoded.documents, records, encoded.refused, encoded.counts, contents))

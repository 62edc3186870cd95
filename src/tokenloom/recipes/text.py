"""Plain text: a record's text is its document."""

import itertools
from typing import Any

import numpy as np

from tokenloom.arrays import text_buffers
from tokenloom.hazards import Hazard
from tokenloom.inputs.blocks import Block
from tokenloom.inputs.options import Field
from tokenloom.recipes.base import Tokenized, TokenizerRecipe, without_empty
from tokenloom.settings import Settings
from tokenloom.tokenization.base import Encoder, Frame


class TextRecipe(TokenizerRecipe):
    def _fields(self, settings: Settings) -> tuple[Field, ...]:
        return (Field.text(settings.text_field),)

    @property
    def _framing_encoder(self) -> Encoder:
        markers = self.facts.markers
        return self._encoder(self._parse_special, Frame(tuple(markers["bos"]), tuple(markers["eos"]), self.facts.dtype))

    @property
    def description(self) -> str:
        return self._framing_encoder.description

    def tokenize(self, block: Block) -> Tokenized:
        def contents() -> list[Any]:
            data, offsets = text_buffers(block.texts())
            view = data.data
            bounds = enumerate(itertools.pairwise(offsets.tolist()))
            return [view[begin:end] for index, (begin, end) in bounds if index not in encoded.refused]

        encoded = self._framing_encoder.encode(block.texts())
        records = np.delete(np.arange(len(block)), list(encoded.refused))
        tokenized = without_empty(Tokenized(encoded.documents, records, encoded.refused, encoded.counts, contents))
        if self._parse_special:
            self._check_for_doubled_markers(tokenized)
        return tokenized

    def _check_for_doubled_markers(self, tokenized: Tokenized) -> None:
        documents, markers = tokenized.documents, self.facts.markers
        firsts, lasts = documents.offsets[:-1] + len(markers["bos"]), documents.offsets[1:] - len(markers["eos"]) - 1
        for side, places in (("bos", firsts), ("eos", lasts)):
            cause = f"the text brings its own {side.upper()}, and would have two. Pass `{side}=False`."
            for record in tokenized.records[np.isin(documents.tokens[places], markers[side])].tolist():
                try:
                    self._allowed.check_record(Hazard("doubled-markers", cause), tokenized.counts)
                except Hazard as hazard:
                    tokenized.refused[record] = hazard

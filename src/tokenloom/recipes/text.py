"""Plain text: a record's text is its document."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenloom.arrays import text_buffers
from tokenloom.documents import Documents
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
        if self._parse_special:
            encoded.counts.update(self._doubled_markers(encoded.documents))
        return without_empty(Tokenized(encoded.documents, records, encoded.refused, encoded.counts, contents))

    def _doubled_markers(self, documents: Documents) -> Counter[str]:
        """How many documents have a marker of their own beside the one that was added."""
        bos, eos = self.facts.markers["bos"], self.facts.markers["eos"]
        filled = np.flatnonzero(documents.is_filled())
        firsts = documents.tokens[documents.offsets[filled] + len(bos)]
        lasts = documents.tokens[documents.offsets[filled + 1] - len(eos) - 1]
        return +Counter(doubled_bos=int(np.isin(firsts, bos).sum()), doubled_eos=int(np.isin(lasts, eos).sum()))

    def notices(self, counts: Counter[str]) -> Iterator[str]:
        yield from super().notices(counts)
        for side in ("bos", "eos"):
            if doubled := counts[f"doubled_{side}"]:
                yield f"{doubled:,} documents bring their own {side.upper()}, and so have two. Pass --no-{side}."

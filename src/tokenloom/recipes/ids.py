"""Ready token ids, which are checked and used as they are."""

from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.documents import Documents
from tokenloom.errors import RecordError
from tokenloom.inputs.blocks import Block
from tokenloom.inputs.options import Field
from tokenloom.inputs.records import kind_of
from tokenloom.recipes.base import Tokenized, TokenizerRecipe, each_record
from tokenloom.settings import Settings


class IdsRecipe(TokenizerRecipe):
    needs = ("ids_field",)
    adds_markers = False
    description = "none: the ids are used as they are"

    def _fields(self, settings: Settings) -> tuple[Field, ...]:
        return (Field.named_in(settings, "ids"),)

    def tokenize(self, block: Block) -> Tokenized:
        documents, records, refused = each_record(block, self._checked)
        return self._framed(Tokenized(Documents.from_lists(documents), records, refused))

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

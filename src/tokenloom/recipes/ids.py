"""Ready token ids, which are checked and used as they are, and the labels or the mask that come with them."""

import dataclasses
from collections import Counter
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Bools
from tokenloom.documents import Documents
from tokenloom.errors import RecordError, TokenloomError
from tokenloom.inputs.blocks import Block
from tokenloom.inputs.options import Field
from tokenloom.inputs.records import kind_of
from tokenloom.recipes.base import Tokenized, TokenizerRecipe, without_empty
from tokenloom.recipes.shapes import MASKS, NO_LOSS_LABEL, watched
from tokenloom.recipes.values import Values, from_json_text
from tokenloom.settings import Settings


class IdsRecipe(TokenizerRecipe):
    needs = ("ids_field",)
    accepts = ("labels_field", "mask_field")
    adds_markers = False
    description = "none: the ids are used as they are"

    def _fields(self, settings: Settings) -> tuple[Field, ...]:
        ids = Field.named_in(settings, "ids")
        if settings.labels_field is None and settings.mask_field is None:
            return ids, *watched(("labels", *MASKS, "attention_mask"), [ids])
        if settings.labels_field is not None and settings.mask_field is not None:
            raise TokenloomError("`labels_field` and `mask_field` are alternatives; give only one.")
        padding = Field("attention", "attention_mask", is_optional=True, is_extra=True)
        return ids, Field.named_in(settings, "mask" if settings.labels_field is None else "labels"), padding

    def tokenize(self, block: Block) -> Tokenized:
        counts: Counter[str] = Counter()
        checked, records, refused = self._each_record(block, self._checked, counts)
        documents = Documents.from_lists([ids for ids, _ in checked])
        if masks := [mask for _, mask in checked if mask is not None]:
            documents.loss_mask = np.concatenate(masks)

        def contents() -> list[Any]:
            return [documents[number].data for number in range(len(documents))]

        bare, markers = without_empty(Tokenized(documents, records, refused, counts, contents)), self.facts.markers
        return dataclasses.replace(
            bare, documents=bare.documents.framed(markers["bos"], markers["eos"], self.facts.dtype)
        )

    def _checked(self, values: Values) -> tuple[Array, Bools | None]:
        ids, mask = _whole_numbers(values["ids"], "ids"), None
        if "labels" in values or "mask" in values:
            mask = _labelled(values["labels"], ids) if "labels" in values else _flags(values["mask"], "mask", ids)
            if values["attention"] is not None:
                is_real = _flags(values["attention"], "attention_mask", ids)
                ids, mask = ids[is_real], mask[is_real]
            if len(ids) and not mask.any():
                raise RecordError("none of the ids takes loss.")
        limit = self._tokenizer.vocab_size if self._tokenizer else 1 << 31
        if ids.size and not 0 <= ids.min() <= ids.max() < limit:
            outside = ids.min() if ids.min() < 0 else ids.max()
            raise RecordError(f"the id {outside} is outside 0 to {limit - 1}. Check `tokenizer`.")
        return ids, mask


def _whole_numbers(value: Any, name: str, kinds: str = "iu") -> Array:
    try:
        numbers = np.asarray(from_json_text(value))
    except ValueError:
        numbers = np.asarray(None)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in kinds):
        raise RecordError(f"the {name} are {kind_of(value)}, not a flat list of whole numbers.")
    return numbers


def _flags(value: Any, name: str, ids: Array) -> Bools:
    flags = _whole_numbers(value, f"values of the {name}", kinds="iub")
    if len(flags) != len(ids) or ((flags != 0) & (flags != 1)).any():
        raise RecordError(f"the {name} is not a 0 or a 1 for each of the {len(ids):,} ids.")
    return flags.astype(np.bool_)


def _labelled(value: Any, ids: Array) -> Bools:
    labels = _whole_numbers(value, "labels")
    if len(labels) != len(ids):
        raise RecordError(f"there are {len(labels):,} labels for {len(ids):,} ids. Give one for each.")
    is_trained: Bools = labels != NO_LOSS_LABEL
    if len(wrong := np.flatnonzero(is_trained & (labels != ids))):
        raise RecordError(
            f"label {wrong[0] + 1} is {labels[wrong[0]]}, which is neither its id, {ids[wrong[0]]}, nor -100.",
            "Labels must not be shifted. For a list of 0 and 1, pass `mask_field`.",
        )
    return is_trained

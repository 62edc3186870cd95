"""Recipes with a loss mask: what they share, prompt and completion pairs, and character spans.

Each renders a record as one text and the characters to train on. The text is tokenized whole, so its ids are the
reference's, and a token is trained on if one of its characters is (white space aside, unless it is nothing else).
"""

import json
import re
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np

from tokenloom.arrays import Bools, Int64s, offsets_of
from tokenloom.documents import Documents
from tokenloom.errors import RecordError
from tokenloom.inputs.blocks import Block
from tokenloom.inputs.options import Field
from tokenloom.inputs.records import as_utf8
from tokenloom.recipes.base import Tokenized, TokenizerRecipe, each_record
from tokenloom.settings import Settings
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.chat.template import Span

_RESERVED = re.compile("[\ufdd0-\ufdef]")
_WHITE_SPACE = np.array([point for point in range(0x3001) if chr(point).isspace()], np.uint32)


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    spans_are_trained: bool = True
    controls: list[int] = []  # where a special token starts and is meant as one  # noqa: RUF012
    notes: tuple[str, ...] = ()  # the counts of the summary that it adds to


def checked_text(value: Any, name: str) -> str:
    text = as_utf8(value, name).decode()
    if reserved := _RESERVED.search(text):
        raise RecordError(f"the text holds the Unicode noncharacter U+{ord(reserved[0]):X}. Remove it.")
    return text


def _token_mask(rendered: Rendered, offsets: Int64s) -> Bools:
    points = np.frombuffer(rendered.text.encode("utf-32-le"), np.uint32)
    trained = np.full(len(points), not rendered.spans_are_trained)
    for begin, end in rendered.spans:
        trained[begin:end] = rendered.spans_are_trained
    solid = ~np.isin(points, _WHITE_SPACE)

    def any_of(flags: Bools) -> Bools:
        running = offsets_of(flags)
        holds: Bools = running[offsets[:, 1]] > running[offsets[:, 0]]
        return holds

    return np.where(any_of(solid), any_of(solid & trained), any_of(trained))


class MaskedRecipe(TokenizerRecipe):
    description = "tokenizers, the reference (loss masks need to know where each token lies)"

    @property
    def _encoder(self) -> Tokenizer:
        return self.tokenizer

    @abstractmethod
    def _render(self, *values: Any) -> Rendered: ...

    def tokenize(self, block: Block) -> Tokenized:
        rendered, records, refused = each_record(block, self._render)
        texts, controls = [each.text for each in rendered], [each.controls for each in rendered]
        encoded = self._encoder.encode_with_offsets(texts, None if self._parse_special else controls)
        documents = Documents.from_lists([ids for ids, _ in encoded])
        masks = [_token_mask(each, offsets) for each, (_, offsets) in zip(rendered, encoded, strict=True)]
        documents.loss_mask = np.concatenate([np.zeros(0, np.bool_), *masks])
        bare = Tokenized(documents, records, refused, contents=lambda: [text.encode() for text in texts])
        bare.counts.update(note for each in rendered for note in each.notes)
        if not self._parse_special:
            found = (len(self._encoder.special_pattern.findall(text)) for text in texts)
            bare.counts["quoting_special_tokens"] = sum(n > len(each) for n, each in zip(found, controls, strict=True))
        return self._framed(bare)


class PairRecipe(MaskedRecipe):
    """A prompt that takes no loss, and its completion."""

    needs = ("prompt_field", "completion_field")

    def _fields(self, settings: Settings) -> tuple[Field, ...]:
        return Field.named_in(settings, "prompt"), Field.named_in(settings, "completion")

    def _render(self, *values: Any) -> Rendered:
        if isinstance(values[0], list):
            raise RecordError("the prompt is a list, not a string.", "Join the turns and pass --messages-field.")
        prompt, completion = checked_text(values[0], "prompt"), checked_text(values[1], "completion")
        return Rendered(prompt + completion, [(0, len(prompt))], spans_are_trained=False)


class SpanRecipe(MaskedRecipe):
    """Fast-LLM's spans: `[first, last]` characters, both included, that are left out of the loss."""

    needs = ("spans_field",)

    def _fields(self, settings: Settings) -> tuple[Field, ...]:
        return Field.named_in(settings, "text"), Field.named_in(settings, "spans")

    def _render(self, *values: Any) -> Rendered:
        text, spans = checked_text(values[0], "text"), from_json_text(values[1]) or []
        for span in spans if isinstance(spans, list) else [spans]:
            is_pair = isinstance(span, list | tuple) and len(span) == 2 and all(type(each) is int for each in span)
            if not is_pair or not 0 <= span[0] <= span[1] < len(text):
                raise RecordError(f"{span!r:.60} is not a [first, last] pair within the {len(text)} characters.")
        return Rendered(text, [(first, last + 1) for first, last in spans], spans_are_trained=False)


def from_json_text(value: Any) -> Any:
    """CSV, and some datasets, hold lists as JSON text."""
    try:
        return json.loads(value or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value

"""Preference pairs. A pair is one document: the prompt with the chosen answer, then with the rejected one.

So nothing can part the two. Each answer is one span, which is found as TRL finds it, and the loss mask is on the spans,
but for any turns of a user or a tool within them.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tokenloom.documents import Documents
from tokenloom.errors import RecordError
from tokenloom.inputs.options import Field
from tokenloom.recipes.chat import CHAT_SETTINGS
from tokenloom.recipes.masked import Rendered, from_place_on
from tokenloom.recipes.prompts import PromptedRecipe, as_messages
from tokenloom.recipes.shapes import PROMPTS, is_filled
from tokenloom.recipes.values import Values, checked_text
from tokenloom.settings import Settings
from tokenloom.shards.base import CHOSEN, REJECTED
from tokenloom.shards.writer import TokenFacts
from tokenloom.spelling import option
from tokenloom.tokenization.chat.template import Message
from tokenloom.tokenization.chat.turns import is_trained
from tokenloom.tokenization.placing import common_length

_SIDES = ("chosen", "rejected")


class PreferenceRecipe(PromptedRecipe):
    needs = ("chosen_field", "rejected_field")
    accepts = ("prompt_field", "chat", *CHAT_SETTINGS)
    texts_per_document = 2

    def _own_fields(self, settings: Settings) -> list[Field]:
        fields = [*(Field.named_in(settings, side) for side in _SIDES), *self._prompt_fields()]
        if self._prompt_names:
            return fields
        unnamed = (
            Field(f"own {name}", name, is_optional=True, is_extra=True, is_only_watched=True) for name in PROMPTS
        )
        return [*fields, *unnamed]

    def _work_out_facts(self) -> TokenFacts:
        return dataclasses.replace(super()._work_out_facts(), pairs=True)

    def notices(self, counts: Counter[str]) -> Iterator[str]:
        yield from super().notices(counts)
        if counts["same_answers"]:
            yield (
                f"In {counts['same_answers']:,} pairs the chosen and the rejected answer are the same, so they teach "
                "nothing. Check `chosen_field` and `rejected_field`, or leave those records out."
            )

    def _texts(self, values: Values) -> Sequence[Rendered]:
        prompt, notes = self._prompt(values)
        is_plain = self._is_plain(values, prompt, values["chosen"], values["rejected"])
        chosen, rejected = self._render_texts(prompt, values) if is_plain else self._render_chats(prompt, values)
        notes += {*chosen.notes, *rejected.notes}
        notes += ["same_answers"] if chosen.text and chosen.text == rejected.text else []
        # Both must have the same ids up to their answers, so the earlier start counts.
        shared = min((each.prompt or each.text[: each.edges[0]] for each in (chosen, rejected)), key=len)
        return [
            chosen._replace(edges=(0, *chosen.edges[1:]), prompt=shared, notes=notes),
            rejected._replace(edges=(0, *rejected.edges[1:]), prompt=shared, notes=()),
        ]

    def _render_texts(self, prompt: Any, values: Values) -> list[Rendered]:
        start = checked_text(prompt, "prompt") if self._prompt_names else ""
        texts = [start + checked_text(values[side], side) for side in _SIDES]
        if any(texts) and not all(texts):
            raise RecordError("one of the two answers is empty, and so is the prompt.")
        length = len(start) if self._prompt_names else _length_of_shared_prompt(*texts)
        if all(texts) and not length and not self._prompt_names:
            raise RecordError("the two answers have no prompt.", "Pass `prompt_field`.")
        for name in () if self._prompt_names else PROMPTS:
            unnamed = values[f"own {name}"]
            if is_filled(unnamed) and not all(str(unnamed).strip() in text for text in texts):
                cause = f'the field "{name}" is not used. Pass {option("prompt_field", name)}.'
                values.note_hazard("unused-fields", cause)
        return [Rendered(text, (length, len(text))) for text in texts]

    def _render_chats(self, prompt: Any, values: Values) -> list[Rendered]:
        chosen, rejected = (as_messages(values[side], "assistant", side, values) for side in _SIDES)
        shared: list[Message] = []
        while min(len(chosen), len(rejected)) > len(shared) + 1 and chosen[len(shared)] == rejected[len(shared)]:
            shared.append(chosen[len(shared)])
        given = as_messages(prompt, "user", "prompt", values) if prompt else []
        if given and not any(each["role"] == "user" for each in shared):
            shared = []  # the answers merely start alike
        asked = _whole_prompt(given, shared)
        answers = chosen[len(shared) :], rejected[len(shared) :]
        for side, answer in zip(_SIDES, answers, strict=True):
            if not answer or answer[0]["role"] != "assistant":
                raise RecordError(
                    f"the {side} answer does not start with an assistant message after the shared prompt."
                )
            if not all(is_trained(each) for each in answer if each["role"] == "assistant"):
                raise RecordError(f"the {side} answer has a turn that takes no loss, but answers are compared whole.")
        if not asked:
            raise RecordError("the two answers have no prompt.", "" if self._prompt_names else "Pass `prompt_field`.")
        values.was_read_otherwise |= any(len(answer) > 1 for answer in answers)
        return [self._conversations.render_completion(asked, answer, values) for answer in answers]

    def _assemble(self, texts: Documents) -> Documents:
        lengths = texts.lengths
        places = np.append(np.flatnonzero(texts.trained), len(texts.tokens))
        starts = np.minimum(places[places.searchsorted(texts.offsets[:-1])] - texts.offsets[:-1], lengths)
        prompts = starts.reshape(-1, 2).min(axis=1)
        # An answer may start before its own mask does, since both start where the earlier one does.
        mask = from_place_on(prompts.repeat(2), lengths) & (texts.trained | ~from_place_on(starts, lengths))
        inner = lengths[::2]
        chosen, rejected = np.column_stack([prompts, inner]), np.column_stack([inner + prompts, inner + lengths[1::2]])
        spans = {CHOSEN: list(chosen[:, None]), REJECTED: list(rejected[:, None])}
        return Documents(texts.tokens, texts.offsets[::2].copy(), mask, spans)


def _length_of_shared_prompt(chosen: str, rejected: str) -> int:
    """As in TRL: each answer keeps a character at least, and the space before its first word."""
    length, shorter = common_length(chosen, rejected), min(len(chosen), len(rejected))
    if length == shorter:
        return max(length - 1, 0)
    return length - 1 if chosen[:length].endswith(" ") else length


def _whole_prompt(given: list[Message], shared: list[Message]) -> list[Message]:
    """The prompt field's messages, and then those that both answers start with. A repeated prompt counts once."""
    said = {each["content"].strip() for each in shared}
    if shared and all(each["content"].strip() in said for each in given):
        return shared
    if shared and any(each["role"] == "user" for each in given):
        raise RecordError(
            "the answers start with a prompt of their own, which is another.", "Leave `prompt_field` out."
        )
    return given + shared

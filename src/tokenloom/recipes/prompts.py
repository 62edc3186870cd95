"""Prompts without their answers, for reinforcement learning. A known answer is kept beside its prompt, as a column."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, ClassVar

from tokenloom.errors import RecordError, TokenloomError
from tokenloom.inputs.options import Field
from tokenloom.recipes.chat import CHAT_SETTINGS
from tokenloom.recipes.masked import Rendered
from tokenloom.recipes.messages import messages_of
from tokenloom.recipes.pairs import PromptedRecipe, as_messages, is_messages_as_text
from tokenloom.recipes.side_fields import CONTEXTS, MEDIA
from tokenloom.recipes.values import Values, checked_text, holds_messages
from tokenloom.settings import Settings
from tokenloom.shards.writer import TokenFacts
from tokenloom.tokenization.chat.template import Message

_NO_PROMPT = Rendered("", ())


class PromptRecipe(PromptedRecipe):
    needs: ClassVar[tuple[str, ...]] = ("prompts_only", "prompt_field")
    accepts: ClassVar[tuple[str, ...]] = ("completion_field", "chat", *CHAT_SETTINGS)

    def __init__(self, settings: Settings) -> None:
        if settings.eos:
            raise TokenloomError("`eos=True` would end a prompt that the model is to continue. Leave it out.")
        super().__init__(dataclasses.replace(settings, eos=False))
        self.recorded["prompts_only"] = True
        if (source := settings.completion_field or settings.messages_field) is not None:
            self.columns = (Field("answer", source, is_optional=True, is_extra=True, stored_as="text"),)

    def _own_fields(self, settings: Settings) -> list[Field]:
        answer = [] if settings.completion_field is None else [Field.named_in(settings, "completion")]
        return [*self._prompt_fields(), *answer]

    def _side_fields(self) -> tuple[str, ...]:
        return *MEDIA, *CONTEXTS, "history"

    def _work_out_facts(self) -> TokenFacts:
        return dataclasses.replace(super()._work_out_facts(), prompts=True)

    def _texts(self, values: Values) -> Sequence[Rendered]:
        prompt, notes = self._prompt(values)
        if self._is_plain(values, prompt):
            rendered = Rendered(checked_text(prompt, "prompt"), ())
        elif prompt in ("", []):
            rendered = _NO_PROMPT
        else:
            rendered = self._ask(as_messages(prompt, "user", "prompt", values), values)
        columns = (_answer_in(values["completion"], values),) if self.columns else ()
        return [rendered._replace(notes=[*rendered.notes, *notes], columns=columns)]

    def _ask(self, messages: list[Message], values: Values) -> Rendered:
        if messages[-1]["role"] == "assistant":
            raise RecordError(
                "the prompt ends with an assistant's message. If that is its answer, name it with `messages_field`."
            )
        return self._conversations.render_prompt(messages, values)


class OpenConversationRecipe(PromptRecipe):
    """The prompt is a conversation, less any messages of the assistant that end it. Those are the answer."""

    needs = ("prompts_only", "messages_field")
    accepts = ("chat", *CHAT_SETTINGS)

    def __init__(self, settings: Settings) -> None:
        super().__init__(dataclasses.replace(settings, chat=True))

    def _own_fields(self, settings: Settings) -> list[Field]:
        return [Field.named_in(settings, "messages")]

    def _side_fields(self) -> tuple[str, ...]:
        return MEDIA

    def _texts(self, values: Values) -> Sequence[Rendered]:
        messages = messages_of(values["messages"], "messages", values)
        end = max((place + 1 for place, each in enumerate(messages) if each["role"] != "assistant"), default=0)
        if messages and not end:
            raise RecordError("the conversation has no prompt: all its messages are the assistant's.")
        rendered = self._ask(messages[:end], values) if messages else _NO_PROMPT
        return [rendered._replace(columns=(_answer_of(messages[end:]),))]


def _answer_in(value: Any, values: Values) -> str | None:
    if holds_messages(value) or is_messages_as_text(value):
        return _answer_of(as_messages(value, "assistant", "completion", values))
    return None if value is None else _as_text(value)


def _answer_of(messages: list[Message]) -> str | None:
    """One message that only speaks is its text."""
    if len(messages) == 1 and "tool_calls" not in messages[0]:
        return _as_text(messages[0]["content"])
    return _as_text(messages) if messages else None


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return checked_text(text, "answer")

"""Records that have a prompt, as text or as messages. It takes no loss, and its completion does.

For reinforcement learning a prompt is stored without its answer. A known answer is then kept beside it, as a column.
"""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow.compute as pc

from tokenloom.arrays import text_buffers
from tokenloom.arrow_buffers import strings_of
from tokenloom.documents import Documents
from tokenloom.errors import RecordError, TokenloomError
from tokenloom.inputs.blocks import Block, ValueColumn
from tokenloom.inputs.options import Field
from tokenloom.recipes.base import Tokenized, without_empty
from tokenloom.recipes.chat import CHAT_SETTINGS, TemplatedRecipe
from tokenloom.recipes.conversations import without_loss
from tokenloom.recipes.masked import Rendered
from tokenloom.recipes.messages import messages_of
from tokenloom.recipes.shapes import CONTEXTS, MEDIA
from tokenloom.recipes.values import RESERVED_RANGE, Values, checked_text, from_json_text, holds_messages
from tokenloom.settings import Settings
from tokenloom.shards.writer import TokenFacts
from tokenloom.spelling import option
from tokenloom.tokenization.chat.template import Message
from tokenloom.tokenization.code_points import Screen
from tokenloom.tokenization.placing import tokens_within_bytes

_BETWEEN_PARTS = "\n\n"
_MESSAGES_START = "[{"
_RESERVED = Screen([], [RESERVED_RANGE])

_NO_PROMPT = Rendered("", ())


class PromptedRecipe(TemplatedRecipe):
    """What the recipes share whose records have a prompt. Text goes through the template only with `chat=True`."""

    def __init__(self, settings: Settings) -> None:
        names = [] if settings.prompt_field is None else settings.prompt_field.split(",")
        self._prompt_names = [name.strip() for name in names] if len(names) > 1 else names
        if not all(self._prompt_names):
            raise TokenloomError("`prompt_field` has an empty name. Write it like instruction,input.")
        self._is_chat, self.adds_markers = settings.chat, not settings.chat
        self._chat_settings = [option(name) for name in CHAT_SETTINGS if getattr(settings, name) is not None]
        self.holds_the_gil = settings.chat
        super().__init__(settings)
        self.recorded |= {"chat": True} if settings.chat else {}

    def _side_fields(self) -> tuple[str, ...]:
        return *super()._side_fields(), *CONTEXTS, "history", "reasoning"

    def holds_the_gil_on(self, record: Mapping[str, Any]) -> bool:
        return self._is_chat or any(holds_messages(record.get(field.name)) for field in self.fields)

    def _prompt_fields(self) -> list[Field]:
        """A field for each part of the prompt. All but the first may be missing, as Alpaca's `input` may."""
        first, others = self._prompt_names[:1], enumerate(self._prompt_names[1:], start=2)
        return [Field("prompt", name) for name in first] + [
            Field(f"prompt_{number}", name, is_optional=True) for number, name in others
        ]

    def _prompt(self, values: Values) -> tuple[Any, list[str]]:
        """The record's prompt, and a note of each further part that it has a field for."""
        if len(self._prompt_names) < 2:
            return values.get("prompt"), []
        roles = [f"prompt_{number}" for number in range(2, len(self._prompt_names) + 1)]
        present = [role for role in roles if values[role] is not None]
        parts = [checked_text(values[role], "prompt") for role in ("prompt", *present)]
        return _BETWEEN_PARTS.join(part for part in parts if part.strip()), [f"with_{role}" for role in present]

    def _is_plain(self, values: Values, *sides: Any) -> bool:
        """Whether these are texts that simply run on."""
        if self._is_chat or any(isinstance(side, list | dict) for side in sides):
            return False
        if self._chat_settings:
            raise RecordError(
                f"the record is plain text, on which {self._chat_settings[0]} has no effect.", "Pass `chat=True`."
            )
        if any(map(_is_messages_as_text, sides)):
            cause = "the record holds messages as JSON text, which would be stored as it is written. Pass `chat=True`."
            values.note_hazard("messages-as-text", cause)
        return True

    def unfilled_fields(self, counts: Counter[str]) -> Iterator[Field]:
        yield from super().unfilled_fields(counts)
        yield from (
            each._replace(role="prompt") for each in self._prompt_fields()[1:] if not counts[f"with_{each.role}"]
        )


def _is_messages_as_text(value: Any) -> bool:
    """Whether it is a list of messages written as JSON text, as in a CSV file."""
    return isinstance(value, str) and value.startswith(_MESSAGES_START) and holds_messages(from_json_text(value))


def _any_is_messages_as_text(strings: Any) -> bool:
    suspects = strings.filter(pc.starts_with(strings, _MESSAGES_START))
    return any(map(_is_messages_as_text, suspects.to_pylist()))


def as_messages(value: Any, role: str, name: str, record: Values) -> list[Message]:
    """A side of a pair. Text is one message of this role."""
    if isinstance(value, list | dict) or _is_messages_as_text(value):
        return messages_of([value] if isinstance(value, dict) else value, f"messages of the {name}", record)
    return [{"role": role, "content": checked_text(value, name)}]


class PairRecipe(PromptedRecipe):
    needs = ("prompt_field", "completion_field")
    accepts = ("chat", *CHAT_SETTINGS, "train_on")

    def _own_fields(self, settings: Settings) -> list[Field]:
        return [*self._prompt_fields(), Field.named_in(settings, "completion")]

    def tokenize(self, block: Block) -> Tokenized:
        return self._tokenize_columns(block) or super().tokenize(block)

    def _tokenize_columns(self, block: Block) -> Tokenized | None:
        """Tokenize plain pairs a column at a time, with no Python for each record. None if any record is not plain."""
        if self._is_chat or self._chat_settings or len(self._prompt_names) > 1:
            return None
        others = {role: block.column(role, ValueColumn) for role in block.columns}
        prompts, completions = others.pop("prompt").strings, others.pop("completion").strings
        if prompts is None or completions is None or not all(column.is_absent for column in others.values()):
            return None
        if any(map(_any_is_messages_as_text, (prompts, completions))):
            return None
        texts = pc.binary_join_element_wise(prompts, completions, strings_of([""])[0])
        encoder = self._encoder(self._parse_special)
        if _RESERVED.catches(texts).any() or (encoded := encoder.encode(texts)).refused:
            return None
        edges = np.column_stack([np.diff(text_buffers(each)[1]) for each in (prompts, texts)]).tolist()
        bare = encoded.documents
        mask = tokens_within_bytes(edges, texts, bare, encoder, self.tokenizer)
        documents = self._with_markers(Documents(bare.tokens, bare.offsets, mask), is_chat=False)
        contents = texts.view("large_binary").to_pylist
        return without_empty(Tokenized(documents, np.arange(len(block)), {}, encoded.counts, contents))

    def _texts(self, values: Values) -> Sequence[Rendered]:
        (prompt, notes), completion = self._prompt(values), values["completion"]
        if self._is_plain(values, prompt, completion):
            prompt = checked_text(prompt, "prompt")
            text = prompt + checked_text(completion, "completion")
            return [Rendered(text, (len(prompt), len(text)), notes=notes)]
        if not prompt and not completion:
            return [Rendered("", (), is_chat=True)]
        asked = as_messages(prompt, "user", "prompt", values)
        answer = as_messages(completion, "assistant", "completion", values)
        is_one_exchange = all(isinstance(side, str) and not _is_messages_as_text(side) for side in (prompt, completion))
        if is_one_exchange or self._options.train_on == "each":
            texts = self._conversations.render(without_loss(asked) + answer, values)
        else:
            texts = [self._conversations.render_completion(asked, answer, values)]
        return [each._replace(notes=[*each.notes, *notes]) for each in texts]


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
    if holds_messages(value) or _is_messages_as_text(value):
        return _answer_of(as_messages(value, "assistant", "completion", values))
    return None if value is None else _as_text(value)


def _answer_of(messages: list[Message]) -> str | None:
    """The answer as it is stored: the text of a single message without tool calls, or else the messages as JSON."""
    if len(messages) == 1 and "tool_calls" not in messages[0]:
        return _as_text(messages[0]["content"])
    return _as_text(messages) if messages else None


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return checked_text(text, "answer")

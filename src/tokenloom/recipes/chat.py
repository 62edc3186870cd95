"""Conversations, put through a chat template. Loss falls on the assistant's turns."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import xxhash

from tokenloom.errors import RecordError
from tokenloom.inputs.options import Field
from tokenloom.inputs.records import kind_of
from tokenloom.lazy import lazy
from tokenloom.recipes.masked import MaskedRecipe, Rendered, checked_text, from_json_text
from tokenloom.settings import Settings
from tokenloom.shards.writer import TokenFacts
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.chat.template import ChatTemplate, Message
from tokenloom.tokenization.chat.turns import TurnFinder, with_role_tokens_special
from tokenloom.tokenization.tokenizer_files import read_tokenizer_file

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_ROLES |= {"function_call": "assistant", "function_response": "tool", "chatgpt": "assistant"}
_ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}
_HIDDEN = "\ufdd4"


class ChatRecipe(MaskedRecipe):
    needs = ("messages_field",)
    accepts = ("tools_field", "chat_template")
    adds_markers = False  # the template writes its own

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        template = None if settings.chat_template is None else os.fspath(settings.chat_template)
        if template is not None and "{%" not in template and "{{" not in template:
            template = read_tokenizer_file(template)
        self._template_text = template
        self.recorded["chat_template"] = template and xxhash.xxh3_64_hexdigest(template.encode())

    def _fields(self, settings: Settings) -> tuple[Field, ...]:
        tools = [] if settings.tools_field is None else [Field.named_in(settings, "tools", is_optional=True)]
        return Field.named_in(settings, "messages"), *tools

    def notices(self, counts: Counter[str]) -> Iterator[str]:
        if partly := counts["partly_rendered"]:
            yield (
                f"The chat template leaves out a message or a tool call in {partly:,} conversations. "
                "Check it with show."
            )
        if counts["without_tools"] and counts["without_tools"] == counts["records"] - counts["empty"] - counts["bad"]:
            yield "No conversation has tools. Check --tools-field."

    @lazy
    def _encoder(self) -> Tokenizer:
        return with_role_tokens_special(self.tokenizer, ChatTemplate(self.tokenizer, self._template_text))

    @lazy
    def _finder(self) -> TurnFinder:
        return TurnFinder(ChatTemplate(self.tokenizer, self._template_text), self._encoder.special_pattern)

    @lazy
    def _finder_with_tools(self) -> TurnFinder:
        return TurnFinder(
            ChatTemplate(self.tokenizer, self._template_text, with_tools=True), self._encoder.special_pattern
        )

    @lazy
    def facts(self) -> TokenFacts:
        template = self._finder.template  # one whose turns cannot be found is refused here, before any work
        facts = super().facts
        if bos := facts.markers["bos"]:
            with contextlib.suppress(RecordError):
                if template.render([{"role": "user", "content": "?"}]).startswith(self.tokenizer.decode(bos)):
                    facts.markers["bos"] = []
        return facts

    def _render(self, *values: Any) -> Rendered:
        listed, tools = from_json_text(values[0]), from_json_text(values[1]) if values[1:] else None
        if not isinstance(listed, list):
            raise RecordError(f"the messages are {kind_of(listed)}, not a list.")
        if not isinstance(tools, list | None):
            raise RecordError(f"the tools are {kind_of(tools)}, not a list.")
        if not listed:
            return Rendered("", [])
        messages = [_message(from_json_text(each), number) for number, each in enumerate(listed, start=1)]
        if not any(message["role"] == "assistant" and message.get("weight") != 0 for message in messages):
            raise RecordError("the conversation has no assistant turn to train on.")
        given: list[Any] = [messages, [from_json_text(tool) for tool in tools or []] or None]
        try:
            safe = _map_strings(given, self._hide)
        except RecursionError:
            raise RecordError("the conversation is nested too deeply.") from None
        finder = self._finder_with_tools if tools else self._finder
        text, spans, is_whole = finder.find(*given)
        shown = text if safe == given else finder.template.render(safe[0], tools=safe[1])
        if len(shown) != len(text) or (
            shown != text and any(a != b != _HIDDEN for a, b in zip(text, shown, strict=True))
        ):
            raise RecordError(
                "a message quotes a special token that the chat template acts on.",
                "If it is meant as one, pass --parse-special-tokens.",
            )
        controls = [found.start() for found in self._encoder.special_pattern.finditer(shown)]
        if shown != text:
            self._check_quotes_stay_text(text, controls)
        notes = {"partly_rendered": not is_whole, "without_tools": len(values) > 1 and not tools}
        return Rendered(text, spans, True, controls, tuple(note for note, applies in notes.items() if applies))

    def _check_quotes_stay_text(self, text: str, controls: list[int]) -> None:
        """Some vocabularies (Unigram ones, as a rule) spell a quoted special token with its own id all the same."""
        ((ids, offsets),) = self._encoder.encode_with_offsets([text], [controls])
        meant, written = set(controls), set(zip(ids.tolist(), offsets[:, 1].tolist(), strict=True))
        for found in self._encoder.special_pattern.finditer(text):
            if found.start() not in meant and (self._encoder.special_tokens[found[0]], found.end()) in written:
                raise RecordError(
                    f"a message quotes {found[0]}, which this tokenizer cannot write as plain text.",
                    "If it is meant as a special token, pass --parse-special-tokens.",
                )

    def _hide(self, text: str) -> str:
        """Spoil each quoted special token, so that those in the rendering are known to be the template's own."""
        text = checked_text(text, "content")
        count = 0 if self._parse_special else 1
        while count:
            text, count = self._encoder.special_pattern.subn(lambda found: _HIDDEN + found[0][1:], text)
        return text


def _map_strings(value: Any, change: Any) -> Any:
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_map_strings(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def _message(given: Any, number: int) -> Message:
    """In OpenAI's form, from that or from ShareGPT's."""
    if not isinstance(given, dict):
        raise RecordError(f"message {number} is {kind_of(given)}, not an object.")
    # Data that has been through a table has nulls for the keys of other messages, and templates test for keys.
    message = {key: value for key, value in given.items() if value is not None}
    role = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if not isinstance(role, str) or role.lower() not in _ROLES:
        raise RecordError(f"message {number} has the role {role!r:.40}. Use system, user, assistant or tool.")
    if message.get("weight", 1) not in (0, 1):
        raise RecordError(f"message {number} has the weight {message['weight']!r:.40}. Use 0 (no loss) or 1.")
    if "tool_calls" in message:
        calls = from_json_text(message.pop("tool_calls")) or []
        if not isinstance(calls, list):
            raise RecordError(f"the tool calls of message {number} are {kind_of(calls)}, not a list.")
        message |= {"tool_calls": calls} if calls else {}
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise RecordError(f"message {number} has parts that are not text, which cannot be served.")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise RecordError(f"the content of message {number} is {kind_of(content)}, not a string.")
    return {"role": _ROLES[role.lower()], "content": content or "", **message}

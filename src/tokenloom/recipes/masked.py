"""Recipes with a loss mask: conversations, prompt and completion pairs, and character spans.

Each renders a record as one text and the characters to train on. The text is tokenized whole, so its ids are the
reference's, and a token is trained on if one of its characters is (white space aside, unless it is nothing else).
"""

import contextlib
import json
import re
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tokenloom.arrays import Bools, Int64s, offsets_of
from tokenloom.documents import Documents
from tokenloom.inputs.blocks import Block, RecordError
from tokenloom.inputs.records import as_utf8, kind_of
from tokenloom.lazy import lazy
from tokenloom.recipes.base import Markers, Tokenized, TokenizerRecipe, each_record
from tokenloom.shards.writer import TokenFacts
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.chat.template import ChatTemplate, Message, Span
from tokenloom.tokenization.chat.turns import TurnFinder, with_role_tokens_special

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_ROLES |= {"function_call": "assistant", "function_response": "tool", "chatgpt": "assistant"}
_ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}
_RESERVED = re.compile("[\ufdd0-\ufdef]")
_HIDDEN = "\ufdd4"
_WHITE_SPACE = np.array([point for point in range(0x3001) if chr(point).isspace()], np.uint32)


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    spans_are_trained: bool = True
    controls: list[int] = []  # where a special token starts and is meant as one  # noqa: RUF012
    notes: tuple[str, ...] = ()  # the counts of the summary that it adds to


def _text(value: Any, name: str) -> str:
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


class MaskingRecipe(TokenizerRecipe):
    description = "tokenizers, the reference (loss masks need to know where each token lies)"

    @property
    def _encoder(self) -> Tokenizer:
        return self.tokenizer

    @abstractmethod
    def _render(self, *values: Any) -> Rendered: ...

    def tokenize(self, block: Block) -> Tokenized:
        rendered, rows, bad = each_record(block, self._render)
        texts, controls = [each.text for each in rendered], [each.controls for each in rendered]
        encoded = self._encoder.encode_with_offsets(texts, None if self._parse_special else controls)
        documents = Documents.from_lists([ids for ids, _ in encoded])
        masks = [_token_mask(each, offsets) for each, (_, offsets) in zip(rendered, encoded, strict=True)]
        documents.loss_mask = np.concatenate([np.zeros(0, np.bool_), *masks])
        bare = Tokenized(documents, rows, bad, contents=lambda: [text.encode() for text in texts])
        bare.counts.update(note for each in rendered for note in each.notes)
        if not self._parse_special:
            found = (len(self._encoder.special_pattern.findall(text)) for text in texts)
            bare.counts["quoting_special_tokens"] = sum(n > len(each) for n, each in zip(found, controls, strict=True))
        return self._framed(bare)


class PairRecipe(MaskingRecipe):
    def _render(self, *values: Any) -> Rendered:
        if isinstance(values[0], list):
            raise RecordError("the prompt is a list, not a string. Join the turns and pass --messages-field.")
        prompt, completion = _text(values[0], "prompt"), _text(values[1], "completion")
        return Rendered(prompt + completion, [(0, len(prompt))], spans_are_trained=False)


class SpanRecipe(MaskingRecipe):
    """Fast-LLM's spans: `[first, last]` characters, both included, that are left out of the loss."""

    def _render(self, *values: Any) -> Rendered:
        text, spans = _text(values[0], "text"), _from_json(values[1]) or []
        for span in spans if isinstance(spans, list) else [spans]:
            is_pair = isinstance(span, list | tuple) and len(span) == 2 and all(type(each) is int for each in span)
            if not is_pair or not 0 <= span[0] <= span[1] < len(text):
                raise RecordError(f"{span!r:.60} is not a [first, last] pair within the {len(text)} characters.")
        return Rendered(text, [(first, last + 1) for first, last in spans], spans_are_trained=False)


class ChatRecipe(MaskingRecipe):
    adds_markers = False  # the template writes its own

    def __init__(
        self, tokenizer: Tokenizer | None, markers: Markers, parse_special: bool, template: str | None
    ) -> None:
        super().__init__(tokenizer, markers, parse_special)
        self._source = template
        self.settings["chat_template"] = template and xxhash.xxh3_64_hexdigest(template.encode())

    @lazy
    def _encoder(self) -> Tokenizer:
        return with_role_tokens_special(self.tokenizer, ChatTemplate(self.tokenizer, self._source))

    @lazy
    def _finder(self) -> TurnFinder:
        return TurnFinder(ChatTemplate(self.tokenizer, self._source), self._encoder.special_pattern)

    @lazy
    def _finder_with_tools(self) -> TurnFinder:
        return TurnFinder(ChatTemplate(self.tokenizer, self._source, with_tools=True), self._encoder.special_pattern)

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
        listed, tools = _from_json(values[0]), _from_json(values[1]) if values[1:] else None
        if not isinstance(listed, list):
            raise RecordError(f"the messages are {kind_of(listed)}, not a list.")
        if not isinstance(tools, list | None):
            raise RecordError(f"the tools are {kind_of(tools)}, not a list.")
        if not listed:
            return Rendered("", [])
        messages = [_message(_from_json(each), number) for number, each in enumerate(listed, start=1)]
        if not any(message["role"] == "assistant" and message.get("weight") != 0 for message in messages):
            raise RecordError("the conversation has no assistant turn to train on.")
        given: list[Any] = [messages, [_from_json(tool) for tool in tools or []] or None]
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
                "a message quotes a special token that the chat template acts on. If it is meant as one, pass "
                "--parse-special-tokens."
            )
        controls = [found.start() for found in self._encoder.special_pattern.finditer(shown)]
        if shown != text:
            self._check_quotes_stay_text(text, controls)
        notes = ("partly_rendered",) * (not is_whole) + ("without_tools",) * (len(values) > 1 and not tools)
        return Rendered(text, spans, True, controls, notes)

    def _check_quotes_stay_text(self, text: str, controls: list[int]) -> None:
        """Some vocabularies (Unigram ones, as a rule) spell a quoted special token with its own id all the same."""
        ((ids, offsets),) = self._encoder.encode_with_offsets([text], [controls])
        meant, written = set(controls), set(zip(ids.tolist(), offsets[:, 1].tolist(), strict=True))
        for found in self._encoder.special_pattern.finditer(text):
            if found.start() not in meant and (self._encoder.special_tokens[found[0]], found.end()) in written:
                raise RecordError(
                    f"a message quotes {found[0]}, which this tokenizer cannot write as plain text. If it is meant as "
                    "a special token, pass --parse-special-tokens."
                )

    def _hide(self, text: str) -> str:
        """Spoil each quoted special token, so that those in the rendering are known to be the template's own."""
        text = _text(text, "content")
        count = 0 if self._parse_special else 1
        while count:
            text, count = self._encoder.special_pattern.subn(lambda found: _HIDDEN + found[0][1:], text)
        return text


def _from_json(value: Any) -> Any:
    """CSV, and some datasets, hold lists as JSON text."""
    try:
        return json.loads(value or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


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
        calls = _from_json(message.pop("tool_calls")) or []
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

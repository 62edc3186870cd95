"""From a record's messages to the text of a chat template, with a count of all that is lost on the way."""

import contextlib
import datetime
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenloom.errors import RecordError
from tokenloom.inputs.records import kind_of
from tokenloom.lazy import lazy
from tokenloom.recipes.base import Values
from tokenloom.recipes.chat_options import ChatOptions, variables_of_record
from tokenloom.recipes.masked import Rendered
from tokenloom.recipes.values import checked_text, from_json_text
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.chat import tracers
from tokenloom.tokenization.chat.quotes import ControlTokens
from tokenloom.tokenization.chat.template import ChatTemplate, Message, Span
from tokenloom.tokenization.chat.tool_forms import ToolForms, function_of
from tokenloom.tokenization.chat.tracers import is_trained
from tokenloom.tokenization.chat.turns import TurnFinder

_NOTES_BY_TRACER = {
    tracers.OWN: "partly_rendered",
    tracers.OTHERS: "partly_rendered",
    tracers.REASONING: "reasoning_left_out",
    tracers.THINK_BLOCK: "think_block_left_out",
}
_KEEP_REASONING = (
    "Many templates keep only the last turn's: then make each answer the end of a conversation of its own, and pass "
    "--train-on last. Otherwise pass a --chat-template that writes it."
)
_NOTICES = {
    "partly_rendered": "The chat template leaves out a message or a tool call in {:,} conversations. "
    "Check it with show, and pass a --chat-template that writes them.",
    "tools_left_out": "The chat template leaves out the tools of {:,} conversations. "
    "Pass a --chat-template that writes them, or describe them with --system-field.",
    "reasoning_left_out": "The chat template leaves out reasoning in {:,} conversations. " + _KEEP_REASONING,
    "think_block_left_out": "The chat template leaves out a <think> block in {:,} conversations. " + _KEEP_REASONING,
    "two_system_prompts": "{:,} conversations have a system message that differs from their --system-field. "
    "The message was used: remove it to use the field.",
    "dated_today": "The chat template writes today's date into {:,} conversations, so another day gives other ids. "
    "Pass --template-date YYYY-MM-DD.",
}
_MARKER = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|<(?:start|end)_of_\w+>")  # as in <|im_start|> and <end_of_turn>
_REMEMBERED_VARIANTS = 256


class _Variant:
    """The template with one set of variables, and what is learned from it."""

    def __init__(self, template: ChatTemplate, controls: ControlTokens, options: ChatOptions) -> None:
        self.template, self.tool_forms, self._controls = template, ToolForms(template), controls
        self.prints_today = False
        if options.date is None and "strftime_now" in template.names_read:
            with contextlib.suppress(RecordError):
                long_ago = template.at(datetime.datetime(2001, 1, 1))
                self.prints_today = long_ago.render(tracers.PROBE) != template.render(tracers.PROBE)

    @lazy
    def finder(self) -> TurnFinder:
        return TurnFinder(self.template, self._controls.pattern)


class _Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    variables: dict[str, Any]  # the record's own
    variant: _Variant
    notes: set[str]
    may_quote: bool


class Conversations:
    """Renders the conversations of one job. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, options: ChatOptions, parse_special_tokens: bool) -> None:
        self._tokenizer, self._options, self._parse_special = tokenizer, options, parse_special_tokens
        self._template = functools.cache(self._compile)
        self._variant = functools.lru_cache(_REMEMBERED_VARIANTS)(self._learn)
        self._controls = ControlTokens(tokenizer, self._template(False))

    def check_template(self) -> None:
        """Refuse a template whose turns cannot be found, before any work."""
        _ = self._variant(False, "").finder

    def writes_first(self, marker: str) -> bool:
        return self._probe_text.startswith(marker)

    def render(self, messages: list[Message], values: Values) -> Rendered:
        """With loss on the assistant's turns. `values` has the record's tools, system prompt and variables."""
        conversation = self._prepare(messages, values)
        traced = tracers.trace(conversation.messages)
        turns = conversation.variant.finder.find(conversation.messages, traced, conversation.tools)
        rendered = Rendered(turns.text, list(itertools.chain.from_iterable(turns.trained)), is_chat=True)
        _note_calls(conversation, turns.text, turns.spans)
        return self._finish(conversation, rendered, traced.lost_in(turns.traced_text))

    def render_completion(self, prompt: list[Message], completion: list[Message], values: Values) -> Rendered:
        """With loss on what follows the generation prompt, to the very end as in TRL, but for other roles' messages."""
        untrained = [each | {"weight": 0} if each["role"] == "assistant" else each for each in prompt]
        conversation = self._prepare(untrained + completion, values)
        messages, tools, template = conversation.messages, conversation.tools, conversation.variant.template
        traced = tracers.trace(messages)
        text = template.render(messages, tools=tools)
        if len(completion) == 1 and (asked := _generation_prompt(template, messages[:-1], tools, text)):
            rendered = Rendered(text, (0, len(text)), is_chat=True, prompt=asked)
            spoken, traced_text = [(0, len(text))], template.render(traced.messages, tools=tools)
        else:
            _, spoken, trained, traced_text = conversation.variant.finder.find(messages, traced, tools)
            edges = list(itertools.chain.from_iterable(trained))
            edges[-1] = len(text) if is_trained(messages[-1]) else edges[-1]
            rendered = Rendered(text, edges, is_chat=True)
        _note_calls(conversation, text, spoken)
        return self._finish(conversation, rendered, traced.lost_in(traced_text))

    def notices(self, counts: Counter[str]) -> Iterator[str]:
        yield from (notice.format(counts[note]) for note, notice in _NOTICES.items() if counts[note])
        total = counts["conversations"]
        for role in ("tools", "system"):
            if counts[f"without_{role}"] == total:
                yield f"No conversation has {'tools' if role == 'tools' else 'a system prompt'}. Check --{role}-field."
        markers = dict.fromkeys(_MARKER.findall(self._probe_text))
        if spelled := [marker for marker in markers if self._tokenizer.token_id(marker) is None]:
            yield (
                f"The chat template's markers ({', '.join(spelled[:4])}) are not tokens of {self._tokenizer.name}, so "
                f"they are spelled out as text in {total:,} conversations. Pass a --tokenizer that has them, or a "
                "--chat-template that is made for this one."
            )
        names_read = self._template(False).names_read | self._template(True).names_read
        for name in sorted(self._options.variables.keys() - names_read):
            yield f"The chat template never reads {name!r}, so it changed no conversation. Check --template-arg."

    def _compile(self, with_tools: bool) -> ChatTemplate:
        options = self._options
        return ChatTemplate(self._tokenizer, options.template, with_tools).at(options.moment).given(options.variables)

    def _learn(self, with_tools: bool, variables_as_json: str) -> _Variant:
        template = self._template(with_tools).given(json.loads(variables_as_json or "{}"))
        return _Variant(template, self._controls, self._options)

    @lazy
    def _probe_text(self) -> str:
        with contextlib.suppress(RecordError):
            return self._template(False).render(tracers.PROBE)
        return ""

    def _prepare(self, messages: list[Message], values: Values) -> _Conversation:
        notes = {"conversations"}
        messages = self._with_trained_turns(self._with_system(messages, values, notes))
        variables = variables_of_record(values["variables"])
        tools = _tools_of(variables.pop("tools", None) or values.get("tools"))
        if "tools" in values and not tools:
            notes.add("without_tools")
        try:
            variant = self._variant(bool(tools), json.dumps(variables, default=str) if variables else "")
            forms = variant.tool_forms
            messages = [forms.fit_calls(each) if "tool_calls" in each else each for each in messages]
            tools = tools and forms.fit_tools(tools)
            strings = [each["content"] if len(each) == 2 else "\0".join(_strings_in(each)) for each in messages]
            strings += _strings_in([tools, variables]) if tools or variables else ()
        except RecursionError:
            raise RecordError("the conversation is nested too deeply.") from None
        written = checked_text("\0".join(strings), "content")
        may_quote = not self._parse_special and self._controls.pattern.search(written) is not None
        return _Conversation(messages, tools, variables, variant, notes, may_quote)

    def _with_system(self, messages: list[Message], values: Values, notes: set[str]) -> list[Message]:
        given = values.get("system")
        if "system" in values and not given:
            notes.add("without_system")
        system = checked_text(given, "system") if given else self._options.system
        if system is None:
            return messages
        if messages[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": system}, *messages]
        if given and messages[0]["content"].strip() != system.strip():
            notes.add("two_system_prompts")
        return messages

    def _with_trained_turns(self, messages: list[Message]) -> list[Message]:
        if self._options.train_on == "last":
            earlier = set([place for place, each in enumerate(messages) if each["role"] == "assistant"][:-1])
            messages = [each | {"weight": 0} if place in earlier else each for place, each in enumerate(messages)]
        if not any(map(is_trained, messages)):
            raise RecordError("the conversation has no assistant turn to train on.")
        return messages

    def _finish(self, conversation: _Conversation, rendered: Rendered, lost_tracers: set[str]) -> Rendered:
        messages, tools, variables, variant, notes, may_quote = conversation
        notes.update(_NOTES_BY_TRACER[tracer] for tracer in lost_tracers)
        if variant.prints_today:
            notes.add("dated_today")
        if tools:
            with contextlib.suppress(RecordError):  # a template that cannot do without them does use them
                if variant.template.render(messages) == rendered.text:
                    notes.add("tools_left_out")
        quoting = None
        if may_quote:
            messages, tools, variables = _map_strings([messages, tools, variables], self._controls.spoil)
            spoiled = variant.template.given(variables).render(messages, tools=tools)
            if spoiled != rendered.text:
                quoting = self._controls.with_aliases(rendered.text, spoiled), self._controls
                notes.add("quoting_special_tokens")
        return Rendered(rendered.text, rendered.edges, True, rendered.prompt, notes, quoting)


def _generation_prompt(template: ChatTemplate, prompt: list[Message], tools: Any, whole: str) -> str | None:
    """What the model is given to answer. None if the template rewrites these messages once an answer follows."""
    with contextlib.suppress(RecordError):
        asked = template.render(prompt, add_generation_prompt=True, tools=tools)
        is_kept = whole.startswith(asked)
        if prompt and (is_kept or whole.startswith(template.render(prompt, tools=tools))):
            return asked
    return None


def _note_calls(conversation: _Conversation, text: str, spoken: list[Span]) -> None:
    """Note it if a tool call's name is missing from the assistant's part of the text."""
    turns = (each for each in conversation.messages if "tool_calls" in each and each["role"] == "assistant")
    if names := [str(function_of(call).get("name", "")) for each in turns for call in each["tool_calls"]]:
        said = "".join(text[begin:end] for begin, end in spoken)
        if any(said.count(name) < count for name, count in Counter(names).items()):
            conversation.notes.add("partly_rendered")


def _tools_of(value: Any) -> list[Any] | None:
    tools = from_json_text(value)
    if not isinstance(tools, list | None):
        raise RecordError(f"the tools are {kind_of(tools)}, not a list.")
    return list(map(from_json_text, tools)) if tools else None


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in itertools.chain(value, value.values()) if isinstance(value, dict) else value:
            yield from _strings_in(each)


def _map_strings(value: Any, change: Any) -> Any:
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_map_strings(each, change) for each in value]
    return change(value) if isinstance(value, str) else value

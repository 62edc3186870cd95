"""From a record's messages to the text of a chat template, and the hazards of all that is lost on the way."""

import contextlib
import datetime
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tokenloom.errors import RecordError
from tokenloom.hazards import Allowed, Hazard
from tokenloom.lazy import lazy
from tokenloom.recipes.chat_options import ChatOptions, variables_of_record
from tokenloom.recipes.masked import Rendered
from tokenloom.recipes.messages import text_of, tools_of
from tokenloom.recipes.values import Values, checked_text
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.chat.quotes import ControlTokens
from tokenloom.tokenization.chat.template import ChatTemplate, Message, Span
from tokenloom.tokenization.chat.tool_forms import ToolForms, function_of
from tokenloom.tokenization.chat.turns import OTHERS, OWN, PROBE, REASONING, THINK_BLOCK, TurnFinder, is_trained, trace

_OTHER_TEMPLATE = "a `chat_template` that writes it."
_EACH_TURN = 'If it keeps only that of the last turn, pass `train_on="each"` (not for pairs). Otherwise pass'
# By the tracer that a rendering lacks: the hazard, and what the template leaves out.
_LOSSES = {
    OTHERS: ("dropped-messages", "a message"),
    OWN: ("dropped-messages", "the text of an assistant's message"),
    REASONING: ("dropped-reasoning", "the reasoning of a trained turn"),
    THINK_BLOCK: ("dropped-reasoning", "a trained turn's <think> block"),
}
_MARKER = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|<(?:start|end)_of_\w+>")  # as in <|im_start|> and <end_of_turn>
_REMEMBERED_VARIANTS = 256

Writer = Callable[[ChatTemplate, list[Message], Any], str]  # one way to render messages with their tools


class _Variant:
    """The template with one set of variables, and what is learned from it."""

    def __init__(
        self, bare: ChatTemplate, variables: dict[str, Any], controls: ControlTokens, options: ChatOptions
    ) -> None:
        self.template = template = bare.given(variables)
        self.tool_forms, self._bare, self._controls = ToolForms(template), bare, controls
        self.prints_today = False
        if options.date is None and "strftime_now" in template.names_read:
            with contextlib.suppress(RecordError):
                long_ago = template.at(datetime.datetime(2001, 1, 1))
                self.prints_today = long_ago.render(PROBE) != template.render(PROBE)

    @lazy
    def finder(self) -> TurnFinder:
        return TurnFinder(self.template, self._controls.pattern, self._bare)


class _Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    variables: dict[str, Any]  # the record's own
    variant: _Variant
    notes: set[str]
    may_quote: bool
    record: Values


class Conversations:
    """Renders the conversations of one job. Any thread may call it."""

    def __init__(
        self, tokenizer: Tokenizer, options: ChatOptions, parse_special_tokens: bool, allowed: Allowed
    ) -> None:
        self._tokenizer, self._options, self._parse_special = tokenizer, options, parse_special_tokens
        self._template = functools.cache(self._compile)
        self._variant = functools.lru_cache(_REMEMBERED_VARIANTS)(self._learn)
        self._controls = ControlTokens(tokenizer, self._template(False).given(options.variables))
        allowed.check(
            Hazard("idle-settings", f"The chat template never reads {name!r}. Check `template_arg`.")
            for name in options.variables
            if name not in self._template(False).names_read | self._template(True).names_read
        )

    def check_template(self) -> None:
        """Refuse a template whose turns cannot be found, before any work."""
        _ = self._variant(False, "").finder

    def writes_first(self, marker: str) -> bool:
        return self._probe_text.startswith(marker)

    def render(self, messages: list[Message], values: Values) -> list[Rendered]:
        """With loss on the assistant's turns. `values` has the record's tools, system prompt and variables."""
        conversation = self._prepare(self._with_trained_turns(messages), values)
        if self._options.train_on != "each":
            return [self._render_turns(conversation)]
        messages = conversation.messages
        history = without_loss(messages)
        turns = ([*history[:place], each] for place, each in enumerate(messages) if is_trained(each))
        return [self._render_turns(conversation._replace(messages=each), as_served=True) for each in turns]

    def _render_turns(self, conversation: _Conversation, as_served: bool = False) -> Rendered:
        """`as_served` puts the last turn after the very text that the model is given to answer."""
        messages, tools, template = conversation.messages, conversation.tools, conversation.variant.template
        text, spoken, trained, lost = conversation.variant.finder.find(messages, tools)
        _note_calls(conversation, text, spoken)
        edges, write = list(itertools.chain.from_iterable(trained)), _write_whole
        if as_served and (asked := _prompt_if_rewritten(template, messages[:-1], tools, text[: edges[0]])):
            write = functools.partial(_write_after_prompt, edges[0])
            text, edges = asked + text[edges[0] :], [edge - edges[0] + len(asked) for edge in edges]
        return self._finish(conversation, Rendered(text, edges, is_chat=True), lost, write)

    def render_prompt(self, messages: list[Message], values: Values) -> Rendered:
        """Up to the header of the answer, and with no loss."""
        conversation = self._prepare(without_loss(messages), values)
        template, traced = conversation.variant.template, trace(conversation.messages)
        text = _write_prompt(template, conversation.messages, conversation.tools)
        lost = traced.lost_in(_write_prompt(template, traced.messages, conversation.tools))
        _note_calls(conversation, text, [(0, len(text))])
        return self._finish(conversation, Rendered(text, (), is_chat=True), lost, _write_prompt)

    def render_completion(self, prompt: list[Message], completion: list[Message], values: Values) -> Rendered:
        """With loss on what follows the generation prompt, to the very end as in TRL, but for other roles' messages."""
        conversation = self._prepare(self._with_trained_turns(without_loss(prompt) + completion), values)
        messages, tools, template = conversation.messages, conversation.tools, conversation.variant.template
        text = template.render(messages, tools=tools)
        if len(completion) == 1 and (asked := _generation_prompt(template, messages[:-1], tools, text)):
            rendered = Rendered(text, (0, len(text)), is_chat=True, prompt=asked)
            traced = trace(messages)
            spoken, lost = [(0, len(text))], traced.lost_in(template.render(traced.messages, tools=tools))
        else:
            _, spoken, trained, lost = conversation.variant.finder.find(messages, tools)
            edges = list(itertools.chain.from_iterable(trained))
            edges[-1] = len(text) if is_trained(messages[-1]) else edges[-1]
            rendered = Rendered(text, edges, is_chat=True)
        _note_calls(conversation, text, spoken)
        return self._finish(conversation, rendered, lost, _write_whole)

    def notices(self, counts: Counter[str]) -> Iterator[str]:
        if counts["dated_today"]:
            yield (
                f"The chat template writes today's date into {counts['dated_today']:,} conversations, so another day "
                'gives other ids. Pass `template_date="YYYY-MM-DD"`.'
            )
        total = counts["conversations"]
        markers = dict.fromkeys(_MARKER.findall(self._probe_text))
        if spelled := [marker for marker in markers if self._tokenizer.token_id(marker) is None]:
            yield (
                f"The chat template's markers ({', '.join(spelled[:4])}) are not tokens of {self._tokenizer.name}, so "
                f"they are spelled out as text in {total:,} conversations. Pass a `tokenizer` that has them, or a "
                "`chat_template` that is made for this one."
            )

    def _compile(self, with_tools: bool) -> ChatTemplate:
        """The template, still without the user's variables."""
        return ChatTemplate(self._tokenizer, self._options.template, with_tools).at(self._options.moment)

    def _learn(self, with_tools: bool, variables_as_json: str) -> _Variant:
        variables = self._options.variables | json.loads(variables_as_json or "{}")
        return _Variant(self._template(with_tools), variables, self._controls, self._options)

    @lazy
    def _probe_text(self) -> str:
        with contextlib.suppress(RecordError):
            return self._variant(False, "").template.render(PROBE)
        return ""

    def _prepare(self, messages: list[Message], values: Values) -> _Conversation:
        notes = {"conversations"}
        messages = self._with_system(messages, values, notes)
        variables = variables_of_record(values["variables"])
        tools = tools_of(variables.pop("tools", None) or values.get("tools"), values)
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
        return _Conversation(messages, tools, variables, variant, notes, may_quote, values)

    def _with_system(self, messages: list[Message], values: Values, notes: set[str]) -> list[Message]:
        given = text_of(values.get("system"), "the system prompt")
        if "system" in values and not given:
            notes.add("without_system")
        system = checked_text(given, "system") if given else self._options.system
        if messages[0]["role"] not in ("system", "developer"):
            return messages if system is None else [{"role": "system", "content": system}, *messages]
        values.own_system = messages[0]["content"].strip()
        if given and system is not None and values.own_system != system.strip():
            cause = "the system message differs from the `system_field`, which is not used. Remove one of the two."
            values.note_hazard("unused-fields", cause)
        return messages

    def _with_trained_turns(self, messages: list[Message]) -> list[Message]:
        if self._options.train_on == "last":
            earlier = set([place for place, each in enumerate(messages) if each["role"] == "assistant"][:-1])
            messages = [each | {"weight": 0} if place in earlier else each for place, each in enumerate(messages)]
        if not any(map(is_trained, messages)):
            raise RecordError("the conversation has no assistant turn to train on.")
        return messages

    def _finish(self, conversation: _Conversation, rendered: Rendered, lost: set[str], write: Writer) -> Rendered:
        """`write` is what gave the text, and `lost` has the tracers that did not reach it."""
        messages, tools, variables, variant, notes, may_quote, record = conversation
        for tracer in sorted(lost):
            name, what = _LOSSES[tracer]
            first = _EACH_TURN if tracer != OTHERS and sum(map(is_trained, messages)) > 1 else "Pass"
            record.note_hazard(name, f"the chat template leaves out {what}. {first} {_OTHER_TEMPLATE}")
        if variant.prints_today:
            notes.add("dated_today")
        if tools:
            with contextlib.suppress(RecordError):  # a template that cannot do without them does use them
                if write(variant.template, messages, None) == rendered.text:
                    remedy = "Pass a `chat_template` that writes them, or describe them in the system prompt."
                    record.note_hazard("dropped-tools", f"the chat template leaves out the tools. {remedy}")
        quoting = None
        if may_quote:
            messages, tools, variables = _map_strings([messages, tools, variables], self._controls.spoil)
            spoiled = write(variant.template.given(variables), messages, tools)
            if spoiled != rendered.text:
                quoting = self._controls.with_aliases(rendered.text, spoiled), self._controls
                notes = notes | {"quoting_special_tokens"}
        return Rendered(rendered.text, rendered.edges, True, rendered.prompt, notes, quoting)


def without_loss(messages: list[Message]) -> list[Message]:
    return [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]


def _write_whole(template: ChatTemplate, messages: list[Message], tools: Any) -> str:
    return template.render(messages, tools=tools)


def _write_prompt(template: ChatTemplate, messages: list[Message], tools: Any) -> str:
    return template.render(messages, add_generation_prompt=True, tools=tools)


def _write_after_prompt(start: int, template: ChatTemplate, messages: list[Message], tools: Any) -> str:
    """The last message's own text, which begins at `start` in the whole, after the prompt that the others make."""
    return _write_prompt(template, messages[:-1], tools) + _write_whole(template, messages, tools)[start:]


def _prompt_if_rewritten(template: ChatTemplate, prompt: list[Message], tools: Any, written: str) -> str | None:
    """What the model is given to answer, if the template has `written` other text under the same header instead.

    Once the final answer follows, gpt-oss's drops the reasoning of the tool calls that led to it.
    """
    with contextlib.suppress(RecordError):
        if prompt and (asked := _write_prompt(template, prompt, tools)) != written:
            header = asked.removeprefix(_write_whole(template, prompt, tools))
            return asked if header and written.endswith(header) else None
    return None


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
    if turns := [each for each in conversation.messages if "tool_calls" in each and each["role"] == "assistant"]:
        names = [str(function_of(call).get("name", "")) for each in turns for call in each["tool_calls"]]
        said = "".join(text[begin:end] for begin, end in spoken)
        if any(said.count(name) < count for name, count in Counter(names).items()):
            cause = f"the chat template leaves out a tool call. Pass {_OTHER_TEMPLATE}"
            conversation.record.note_hazard("dropped-messages", cause)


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

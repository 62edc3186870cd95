"""Chat templates: render a conversation as `transformers` does, in a sandbox, and find the assistant's turns in it.

Most templates do not say which text is the assistant's, and some rewrite earlier turns, so comparing renderings of
prefixes is not enough. Instead, every loop in the template is made to mark the text that it emits for an assistant
message. A turn is that text, less the role header before it and whatever follows its end-of-turn token.
"""

import datetime
import json
import re
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenloom.errors import TokenloomError
from tokenloom.sources.blocks import RecordError
from tokenloom.tokenization.base import Tokenizer

Message = dict[str, Any]
Span = tuple[int, int]

# Noncharacters, which Unicode sets aside for a program's internal use.
_OPEN, _CLOSE, _USER_TEXT, _ASSISTANT_TEXT = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"
_MARKS = re.compile(f"[{_OPEN}{_CLOSE}]")
_TAG_REMEDY = "Pass --chat-template with {% generation %} ... {% endgeneration %} round the assistant's text."


def _mark(mark: str, item: nodes.Expr) -> nodes.Output:
    return nodes.Output([nodes.Call(nodes.Name("_mark", "load"), [nodes.Const(mark), item], [], None, None)])


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return [_mark(_OPEN, nodes.Const(None)), *body, _mark(_CLOSE, nodes.Const(None))]


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        self._tokenizer = tokenizer
        configured = source or tokenizer.config.get("chat_template")
        if not configured:
            raise TokenloomError(f"{tokenizer.name} has no chat template. Pass --chat-template FILE.")
        if isinstance(configured, list):  # several, by name
            configured = next((each for each in configured if each["name"] == "default"), configured[0])["template"]
        source = str(configured)
        self._has_tags = re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source) is not None
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda layout: datetime.datetime.now().strftime(layout)
        try:
            tree = environment.parse(source)
            for loop in [] if self._has_tags else list(tree.find_all(nodes.For)):
                if isinstance(loop.target, nodes.Name):
                    item = nodes.Name(loop.target.name, "load")
                    loop.body = [_mark(_OPEN, item), *loop.body, _mark(_CLOSE, item)]
            self._template = environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]
        except jinja2.TemplateSyntaxError as error:
            raise TokenloomError(f"The chat template, line {error.lineno}: {error.message}. Mend it.") from error
        self._tokens = {key: value for key, value in tokenizer.config.items() if key.endswith("_token")}
        for kind in ("bos", "eos"):
            if (marker := tokenizer.marker(kind)) is not None:
                self._tokens.setdefault(f"{kind}_token", tokenizer.decode([marker]))

    def render(self, messages: list[Message], add_generation_prompt: bool = False, tools: Any = None) -> str:
        """Raises RecordError if the template refuses the conversation."""
        return self._run(messages, tools, add_generation_prompt, lambda mark, item: "")

    def render_with_turns(self, messages: list[Message], tools: Any = None) -> tuple[str, list[Span]]:
        """The text, and the `[begin, end)` characters of each assistant turn."""
        text, regions = self._regions(messages, tools)
        expected = sum(message["role"] == "assistant" for message in messages)
        if not regions or (not self._has_tags and len(regions) != expected):
            raise RecordError(
                f"the chat template shows {len(regions)} of {expected} assistant turns, so the loss mask cannot be "
                f"established. {_TAG_REMEDY}"
            )
        if self._has_tags:
            return text, regions
        if next(message["role"] for message in messages if message["role"] != "system") == "assistant":
            first_header = self._headers[0]  # the template's preamble may stand in the same region
            if not self._tokenizer.special_pattern.search(first_header) or first_header not in text[slice(*regions[0])]:
                raise RecordError(f"the assistant speaks first, and its turn cannot be found. {_TAG_REMEDY}")
            regions[0] = text.index(first_header, regions[0][0]), regions[0][1]
        return text, [self._turn(text, *region) for region in regions]

    def check_turns_can_be_found(self) -> None:
        if not self._has_tags:
            _ = self._headers

    def _run(self, messages: list[Message], tools: Any, add_generation_prompt: bool, mark: Any) -> str:
        try:
            return self._template.render(
                self._tokens,
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=add_generation_prompt,
                _mark=mark,
            )
        except Exception as error:  # a template can fail in any way that Python can
            raise RecordError(f"the chat template refuses the conversation: {error}.") from error

    def _regions(self, messages: list[Message], tools: Any) -> tuple[str, list[Span]]:
        """The text, and the stretches of it that are marked as the assistant's."""
        assistant = {id(message) for message in messages if message["role"] == "assistant"}
        text = self.render(messages, tools=tools)
        marked = self._run(messages, tools, False, lambda mark, item: mark * (self._has_tags or id(item) in assistant))
        if _MARKS.sub("", marked) != text:
            raise RecordError(f"the loss mask cannot be established with this template and text. {_TAG_REMEDY}")
        regions, opened = [], None
        for number, found in enumerate(_MARKS.finditer(marked)):
            place = found.start() - number
            if found[0] == _OPEN:
                opened = place
            elif opened is not None and text[opened:place]:
                regions.append((opened, place))
                opened = None
        return text, regions

    @cached_property
    def _headers(self) -> list[str]:
        """What may stand before the assistant's own words, learned from a made-up conversation."""
        pair = [("user", _USER_TEXT), ("assistant", _ASSISTANT_TEXT)]
        messages = [{"role": role, "content": content} for role, content in pair * 2]
        try:
            text, regions = self._regions(messages, None)
            asked, unasked = self.render(messages[:1], True), self.render(messages[:1])
        except RecordError as error:
            raise TokenloomError(f"On a plain conversation, {error}") from error
        turns = [text[begin:end] for begin, end in regions]
        if len(turns) != 2 or any(turn.count(_ASSISTANT_TEXT) != 1 or _USER_TEXT in turn for turn in turns):
            raise TokenloomError(f"The assistant's turns cannot be found in this chat template. {_TAG_REMEDY}")
        leads = sorted((turn.partition(_ASSISTANT_TEXT)[0] for turn in turns), key=len)
        # The model is to write all that follows the generation prompt, an empty thinking block for example.
        prompt = asked.removeprefix(unasked)
        return [prompt, *leads] if prompt and any(lead.startswith(prompt) for lead in leads) else leads

    def _turn(self, text: str, begin: int, end: int) -> Span:
        header = next((each for each in self._headers if text.startswith(each, begin, end)), None)
        if header is None:
            raise RecordError(f"an assistant turn lacks its usual header, so its start is not known. {_TAG_REMEDY}")
        begin += len(header)
        end_of_text = begin + len(text[begin:end].rstrip())
        closed = any(found.end() == end_of_text for found in self._tokenizer.special_pattern.finditer(text, begin, end))
        eos = self._tokens.get("eos_token")
        if not closed and eos and text[end:].strip() == eos:  # a template that closes the last turn after its loop
            return begin, len(text.rstrip())
        return begin, end_of_text

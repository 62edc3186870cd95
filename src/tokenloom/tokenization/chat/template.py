"""Chat templates: render a conversation as `transformers` does, in a sandbox, and say what each message gave rise to.

Most templates do not say which text is the assistant's, and some rewrite earlier turns, so comparing renderings of
prefixes is not enough. Instead, every loop in the template is made to mark what it emits for an assistant message.
"""

import datetime
import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenloom.errors import RecordError, TokenloomError
from tokenloom.tokenization.base import Tokenizer

Message = dict[str, Any]
Span = tuple[int, int]

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"  # noncharacters, which Unicode sets aside for a program's internal use
_MARKS = re.compile(f"[{_OPEN}{_CLOSE}]")
_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


def _mark(mark: str, item: nodes.Expr) -> nodes.Output:
    return nodes.Output([nodes.Call(nodes.Name("_mark", "load"), [nodes.Const(mark), item], [], None, None)])


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        always = nodes.Const({"role": "assistant"})
        return [_mark(_OPEN, always), nodes.Scope(body), _mark(_CLOSE, always)]


def _mark_loops(node: nodes.Node, item: nodes.Expr | None = None) -> None:
    """Put marks round the body of each loop, and before each jump out of it. `item` is the enclosing loop's."""
    if isinstance(node, nodes.For):
        item = nodes.Name(node.target.name, "load") if isinstance(node.target, nodes.Name) else None
    for child in node.iter_child_nodes():
        _mark_loops(child, item)
    if item is not None and isinstance(node, nodes.For | nodes.If):
        for body in (node.body, node.else_):
            jumps = [place for place, each in enumerate(body) if isinstance(each, nodes.Continue | nodes.Break)]
            if jumps:
                body.insert(jumps[0], _mark(_CLOSE, item))
        if isinstance(node, nodes.For):
            node.body = [_mark(_OPEN, item), *node.body, _mark(_CLOSE, item)]


def _if_assistant(mark: str, item: object) -> str:
    return mark if isinstance(item, dict) and item.get("role") == "assistant" else ""


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, template_text: str | None = None, with_tools: bool = False) -> None:
        configured = template_text or tokenizer.config.get("chat_template")
        if not configured:
            raise TokenloomError(f"{tokenizer.name} has no chat template. Pass --chat-template FILE.")
        if isinstance(configured, list):
            named = {each["name"]: each["template"] for each in configured}
            configured = (with_tools and named.get("tool_use")) or named.get("default") or configured[0]["template"]
        template_text = str(configured)
        self.has_tags = _TAG.search(template_text) is not None
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda layout: datetime.datetime.now().strftime(layout)
        try:
            tree = environment.parse(template_text)
            if not self.has_tags:
                _mark_loops(tree)
            self._template = environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]
        except jinja2.TemplateSyntaxError as error:
            raise TokenloomError(f"The chat template, line {error.lineno}: {error.message} Mend it.") from error
        except (SyntaxError, RecursionError) as error:  # of the Python that Jinja turns it into
            raise TokenloomError(f"The chat template cannot be compiled: {error}. Mend it.") from error
        self.tokens = {key: value for key, value in tokenizer.config.items() if key.endswith("_token")}
        for kind in ("bos", "eos"):
            if (marker := tokenizer.marker(kind)) is not None:
                self.tokens.setdefault(f"{kind}_token", tokenizer.decode([marker]))

    def render(self, messages: list[Message], add_generation_prompt: bool = False, tools: Any = None) -> str:
        """Raises RecordError if the template refuses the conversation."""
        return self._run(messages, tools, add_generation_prompt, lambda mark, item: "")

    def render_with_regions(self, messages: list[Message], tools: Any = None) -> tuple[str, list[Span]]:
        """Also the `[begin, end)` characters within generation tags or, without tags, emitted for the assistant.

        A template that looks at its own output may be misled by the marks: compare the text with `render`'s.
        """
        marked = self._run(messages, tools, False, _if_assistant)
        text, regions, opened = _MARKS.sub("", marked), [], []
        for number, found in enumerate(_MARKS.finditer(marked)):
            place = found.start() - number
            if found[0] == _OPEN:
                opened.append(place)
            elif opened:
                begin = opened.pop()
                if not opened and (text[begin:place] if self.has_tags else text[begin:place].strip()):
                    regions.append((begin, place))
        return text, regions

    def _run(self, messages: list[Message], tools: Any, asks: bool, mark: Callable[[str, object], str]) -> str:
        try:
            return self._template.render(
                self.tokens, messages=messages, tools=tools, documents=None, add_generation_prompt=asks, _mark=mark
            )
        except Exception as error:  # a template can fail in any way that Python can
            raise RecordError(f"the chat template refuses the conversation: {str(error).rstrip('.')}.") from error

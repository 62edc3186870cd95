"""Chat templates: render a conversation as `transformers` does, and say what each message gave rise to.

Most templates do not say which text is the assistant's, and some rewrite earlier turns, so comparing renderings of
prefixes is not enough. Instead, every loop in the template is made to mark what it emits for an assistant message.
"""

import copy
import datetime
import json
import re
from collections.abc import Mapping
from types import BuiltinMethodType, CodeType
from typing import Any, NamedTuple, NoReturn, Self

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenloom.errors import RecordError, TokenloomError
from tokenloom.tokenization.base import Tokenizer

_DICT_ATTRIBUTES = frozenset(dir(dict))
_COMMON_TYPES = (str, dict, LoopContext, Namespace)
_WRAPPED_METHODS = ("format", "format_map")  # Jinja never hands these out as they are

Message = dict[str, Any]
Span = tuple[int, int]
Rendering = tuple[str, list[Span]]  # a text and its regions

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"  # noncharacters, which Unicode sets aside for a program's internal use
_MARKS = re.compile(f"([{_OPEN}{_CLOSE}])")
_NOT_SPACE = re.compile(r"\S")
_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_EMITTING = (nodes.Output, nodes.CallBlock, nodes.FilterBlock, nodes.Block)
_CAPTURING = (nodes.Macro, nodes.AssignBlock, nodes.CallBlock, nodes.FilterBlock, nodes.Block)
_MARKING = "_if_assistant"


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


class Sandbox(ImmutableSandboxedEnvironment):
    """The Jinja environment of chat templates, with what `transformers` offers them.

    It allows just what Jinja's own sandbox does, which spends most of a rendering on asking the same things again.
    """

    def __init__(self, extension: type[Extension]) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[extension, "jinja2.ext.loopcontrols"])
        self.filters["tojson"] = _to_json
        self.globals["raise_exception"] = _raise_exception
        self._found_safe: set[tuple[type, str]] = set()

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_safe = super().is_safe_attribute(obj, attr, value)
        if is_safe and type(obj) in _COMMON_TYPES and attr not in _WRAPPED_METHODS:
            self._found_safe.add((type(obj), attr))
        return is_safe

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:  # as in `message.role`
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (type(obj), attribute) in self._found_safe:
            try:
                return getattr(obj, attribute)
            except AttributeError:  # another namespace had it
                pass
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """A method of a string or a dict was vetted when it was looked up, and wants nothing of the context."""
        if type(function) is BuiltinMethodType and type(function.__self__) in (str, dict):
            keywords.pop("_loop_vars", None)
            keywords.pop("_block_vars", None)
            return function(*arguments, **keywords)
        return super().call(context, function, *arguments, **keywords)


def _mark(mark: str, item: nodes.Expr) -> nodes.Output:
    return nodes.Output([nodes.Filter(item, _MARKING, [nodes.Const(mark)], [], None, None)])


def _if_assistant(item: object, mark: str) -> str:
    return mark if isinstance(item, dict) and item.get("role") == "assistant" else ""


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return [nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))]


class _MarkedGenerationTag(_GenerationTag):
    def parse(self, parser: Parser) -> list[nodes.Node]:
        always = nodes.Const({"role": "assistant"})
        return [_mark(_OPEN, always), *super().parse(parser), _mark(_CLOSE, always)]


def _mark_loops(node: nodes.Node, item: nodes.Expr | None = None) -> None:
    """Put marks round the body of each loop, and before each jump out of it. `item` is the enclosing loop's."""
    if isinstance(node, nodes.For):
        if not any(node.find_all(_EMITTING)):
            return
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


def _can_see_marks(tree: nodes.Template) -> bool:
    """Whether some mark goes into a value, which the template could measure or cut, and not straight to the output."""
    capturing = [*tree.find_all(_CAPTURING), *(loop for loop in tree.find_all(nodes.For) if loop.recursive)]
    return any(each.name == _MARKING for node in capturing for each in node.find_all(nodes.Filter))


class _Compiled(NamedTuple):
    sandbox: Sandbox
    tree: nodes.Template
    code: CodeType

    def template(self) -> jinja2.Template:
        """It has no globals: they are among the variables, since Jinja would merge the two for each rendering."""
        return jinja2.Template.from_code(self.sandbox, self.code, {})


def _compile(source: str, tag: type[Extension], marks_loops: bool = False) -> _Compiled:
    sandbox = Sandbox(tag)
    sandbox.filters[_MARKING] = _if_assistant
    try:
        tree = sandbox.parse(source)
        if marks_loops:
            _mark_loops(tree)
        return _Compiled(sandbox, tree, sandbox.compile(tree.set_environment(sandbox)))  # type: ignore[call-overload]
    except jinja2.TemplateSyntaxError as error:
        raise TokenloomError(f"The chat template, line {error.lineno}: {error.message} Mend it.") from error
    except (SyntaxError, RecursionError) as error:  # of the Python that Jinja turns it into
        raise TokenloomError(f"The chat template cannot be compiled: {error}. Mend it.") from error


class ChatTemplate:
    """A compiled template, with the variables that it is given beside each conversation."""

    def __init__(self, tokenizer: Tokenizer, template_text: str | None = None, with_tools: bool = False) -> None:
        named = {"default": template_text} if template_text else tokenizer.chat_templates
        if not named:
            raise TokenloomError(
                f'{tokenizer.name} has no chat template. Pass `chat_template="FILE"`, or leave `chat` out.'
            )
        source = (with_tools and named.get("tool_use")) or named.get("default") or next(iter(named.values()))
        self.has_tags = _TAG.search(source) is not None
        self._plain = _compile(source, _GenerationTag).template()
        marked = _compile(source, _MarkedGenerationTag, marks_loops=not self.has_tags)
        self._marked, self._unconverted, tree = marked.template(), marked.template(), marked.tree
        self._unconverted.root_render_func.__globals__["str"] = lambda value: value  # Jinja has no option for this
        self.names_read = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
        self.can_see_marks = _can_see_marks(tree)
        self.variables: dict[str, Any] = dict(self._plain.environment.globals)
        self.variables |= {key: value for key, value in tokenizer.config.items() if key.endswith("_token")}
        for kind in ("bos", "eos"):
            if f"{kind}_token" not in self.variables and (marker := tokenizer.marker(kind)) is not None:
                self.variables[f"{kind}_token"] = tokenizer.decode([marker])
        self.variables |= {"documents": None, "strftime_now": datetime.datetime.now().strftime}

    def given(self, variables: Mapping[str, Any]) -> Self:
        """The same template, with more variables."""
        other = copy.copy(self)
        other.variables = {**self.variables, **variables}
        return other

    def at(self, moment: datetime.datetime) -> Self:
        """The same template, for which it is always this moment."""
        return self.given({"strftime_now": moment.strftime})

    def render(self, messages: list[Message], add_generation_prompt: bool = False, tools: Any = None) -> str:
        """Raises RecordError if the template refuses the conversation."""
        return "".join(self._run(self._plain, messages, tools, add_generation_prompt))

    def render_with_regions(self, messages: list[Message], tools: Any = None) -> Rendering:
        """Also the `[begin, end)` characters within generation tags or, without tags, emitted for the assistant.

        A template that `can_see_marks` may be misled by them: compare the text with `render`'s.
        """
        return self.regions_in(self._run(self._marked, messages, tools, False))

    def emitted(self, messages: list[Message]) -> list[Any]:
        """The marks, the fixed texts and the values that the template emits. The values are not made into strings."""
        return self._run(self._unconverted, messages, None, False)

    def regions_in(self, pieces: list[str]) -> Rendering:
        """The text and its regions, from the pieces that the template emits with their marks."""
        if self.can_see_marks:  # otherwise each mark is a piece of its own already
            pieces = _MARKS.split("".join(pieces))
        stretches, regions, opened, place = [], [], [], 0
        for piece in pieces:
            if piece == _OPEN:
                opened.append(place)
            elif piece != _CLOSE:
                stretches.append(piece)
                place += len(piece)
            elif opened and (begin := opened.pop()) < place and not opened:
                regions.append((begin, place))
        text = "".join(stretches)
        return text, self.without_blanks(text, regions)

    def without_blanks(self, text: str, regions: list[Span]) -> list[Span]:
        """The regions that hold something. Without tags, white space counts for nothing."""
        return [(a, b) for a, b in regions if a < b and (self.has_tags or _NOT_SPACE.search(text, a, b))]

    def _run(self, template: jinja2.Template, messages: list[Message], tools: Any, asks: bool) -> list[str]:
        """The pieces that the template emits."""
        variables = {**self.variables, "messages": messages, "tools": tools, "add_generation_prompt": asks}
        try:
            return list(template.root_render_func(template.new_context(variables, shared=True)))
        except Exception as error:  # a template can fail in any way that Python can
            raise RecordError(f"the chat template refuses the conversation: {str(error).rstrip('.')}.") from error

"""The Jinja environment of chat templates: what `transformers` offers them, in a sandbox."""

import json
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_COMMON_TYPES = (str, dict, LoopContext, Namespace)
_WRAPPED_METHODS = ("format", "format_map")  # Jinja never hands these out as they are


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


class Sandbox(ImmutableSandboxedEnvironment):
    """It allows just what Jinja's does. That one spends most of a rendering on asking the same questions again."""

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

"""How a setting is declared, and how a function comes to take settings as its arguments."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
S = TypeVar("S")
R = TypeVar("R")


def setting(default: Any = dataclasses.MISSING, *, help: str, metavar: str | None = None, **flag: Any) -> Any:
    """A field of a settings class. `flag` may say how the command line differs from Python:

    flag_type: what the flag's value is parsed as. By default that is text, or the type of a number or switch.
    escapes: True if `\\n` and `\\t` stand for a line end and a tab.
    python_only: True if there is no such flag.
    """
    return dataclasses.field(default=default, metadata={"help": help, "metavar": metavar, **flag})


def flag_of(name: str) -> str:
    """How messages spell a setting."""
    return "--" + name.replace("_", "-")


def values_of(group: type, settings: object) -> dict[str, Any]:
    """The settings that one group declares, by name."""
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(group)}


def changed_values(group: type, settings: object) -> dict[str, Any]:
    """Those of them that differ from their defaults."""
    defaults = {field.name: field.default for field in dataclasses.fields(group)}
    return {name: value for name, value in values_of(group, settings).items() if _differs(value, defaults[name])}


def _differs(value: Any, default: Any) -> bool:
    return default is dataclasses.MISSING or (value is not None if default is None else bool(value != default))


def in_order(settings_class: Any) -> list[dataclasses.Field[Any]]:
    """As a call takes them: first those that need no name."""
    return sorted(dataclasses.fields(settings_class), key=lambda field: field.kw_only is True)


def _for_python(help: str) -> str:
    """A flag's help, with other flags spelled as arguments."""
    help = re.sub(r"--([a-z-]+)", lambda flag: f"`{flag[1].replace('-', '_')}`", help)
    return re.sub(r"\s*\[default: (.*)\]", r" By default: \1.", help).strip()


def takes_arguments_of(settings_class: Callable[P, S]) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    """Turn a function of one settings object into one that takes each setting as an argument."""

    def decorate(function: Callable[[S], R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            return function(settings_class(*arguments, **keywords))

        returned = inspect.signature(function).return_annotation
        vars(call)["__signature__"] = inspect.signature(settings_class).replace(return_annotation=returned)
        lines = (f"    {field.name}: {_for_python(field.metadata['help'])}" for field in in_order(settings_class))
        call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *lines])
        return call

    return decorate

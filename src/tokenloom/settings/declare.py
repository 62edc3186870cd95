"""How a setting is declared, and how a function comes to take settings as its arguments."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, dataclass_transform

P = ParamSpec("P")
S = TypeVar("S")
R = TypeVar("R")
T = TypeVar("T")


class Switch(NamedTuple):
    """A flag of its own for one value of a setting, as `--whole` is for `document_delimiter=None`."""

    name: str
    value: Any
    help: str


class About(NamedTuple):
    """All that is said of a setting besides its name, its type and its default."""

    help: str  # names other settings as messages do. It may end in "[default: what None stands for]"
    metavar: str | None = None  # stands for a flag's value
    choices: Sequence[str] = ()
    in_python: str = ""  # what the docstring says after the help
    key_type: Any = None  # in a config, if that differs
    is_recorded: bool = True  # False if it changes no document or column of a selection
    stays: bool = False  # it names data that `rebuild` reads as it is, and does not make again
    # The rest is for the command line.
    has_flag: bool = True
    repeatable: bool = False
    if_repeated: str = ""  # for a flag that is not repeatable: how to ask for both
    parse: Callable[[Any], Any] | None = None  # from what was typed to the setting's value
    flag_default: Any = None  # as it is typed, if that differs
    switches: Sequence[Switch] = ()


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,))
def declared(settings_class: type[T]) -> type[T]:
    """Make it a frozen dataclass whose fields are given by name. To compare two, use `values_of` or `changed_values`.

    It gets no `==` and no `repr`, since each method is compiled whenever a command starts.
    """
    return dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)(settings_class)


def about(help: str, metavar: str | None = None, **more: Any) -> dict[str, About]:
    """The metadata of a field that is required or positional. Type checkers see that only in `field` itself."""
    return {"about": About(help, metavar, **more)}


def setting(default: Any, help: str, metavar: str | None = None, **more: Any) -> Any:
    """A field of a settings class. `more` are those of `About`."""
    return dataclasses.field(default=default, metadata=about(help, metavar, **more))


def like(group: Any, name: str, **changes: Any) -> Any:
    """One setting of a group, for a command that does not take them all, or that says something else of it."""
    field = group.__dataclass_fields__[name]
    default = changes.pop("default", field.default)
    return dataclasses.field(default=default, metadata={"about": about_of(field)._replace(**changes)})


def about_of(field: dataclasses.Field[Any]) -> About:
    found: About = field.metadata["about"]
    return found


def unescaped(typed: str) -> str:
    return typed.replace("\\n", "\n").replace("\\t", "\t")


def flag_of(name: str) -> str:
    """How a command spells a setting."""
    return "--" + name.replace("_", "-")


def values_of(group: type, settings: object) -> dict[str, Any]:
    """The settings that one group declares, by name, as far as `settings` has them."""
    names = (field.name for field in dataclasses.fields(group))
    return {name: getattr(settings, name) for name in names if hasattr(settings, name)}


def changed_values(group: type, settings: object) -> dict[str, Any]:
    """Those of them that differ from their defaults."""
    defaults = {field.name: field.default for field in dataclasses.fields(group)}
    return {name: value for name, value in values_of(group, settings).items() if _differs(value, defaults[name])}


def _differs(value: Any, default: Any) -> bool:
    return default is dataclasses.MISSING or (value is not None if default is None else bool(value != default))


@functools.cache
def group_of(settings_class: type, name: str) -> type:
    """The class that first declared a setting."""
    return next(group for group in reversed(settings_class.__mro__) if name in inspect.get_annotations(group))


def in_order(settings_class: type) -> list[dataclasses.Field[Any]]:
    """As a call takes them: those that need no name, the command's own, and then those of its groups."""

    def place(field: dataclasses.Field[Any]) -> int:
        return settings_class.__mro__.index(group_of(settings_class, field.name)) if field.kw_only else -1

    return sorted(dataclasses.fields(settings_class), key=place)


def explanation(field: dataclasses.Field[Any]) -> str:
    """For a docstring or a schema."""
    said = about_of(field)
    help = re.sub(r"\s*\[default: (.*)\]", r" By default: \1.", said.help).strip()
    unnamed = not all(f'"{choice}"' in f"{help} {said.in_python}" for choice in said.choices)
    choices = "One of " + ", ".join(f'"{choice}"' for choice in said.choices) + "." if unnamed else ""
    several = "Several may be given as a list." if said.repeatable else ""
    return " ".join(filter(None, [help, choices, several, said.in_python]))


def takes_arguments_of(settings_class: Callable[P, S]) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    """Turn a function of one settings object into one that takes each setting as an argument."""

    def decorate(function: Callable[[S], R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            return function(settings_class(*arguments, **keywords))

        _describe(call, settings_class)
        return call

    return decorate


def method_takes_arguments_of(
    settings_class: Callable[P, S],
) -> Callable[[Callable[[T, S], R]], Callable[Concatenate[T, P], R]]:
    """The same for a method."""

    def decorate(method: Callable[[T, S], R]) -> Callable[Concatenate[T, P], R]:
        @functools.wraps(method)
        def call(self: T, /, *arguments: P.args, **keywords: P.kwargs) -> R:
            return method(self, settings_class(*arguments, **keywords))

        _describe(call, settings_class)
        return call

    return decorate


def _describe(call: Any, settings_class: Any) -> None:
    """Give it the signature and the docstring that it would have had if it were written out."""
    written, fields = inspect.signature(call), in_order(settings_class)
    by_name = inspect.signature(settings_class).parameters
    parameters = [*list(written.parameters.values())[:-1], *(by_name[field.name] for field in fields)]
    call.__signature__ = written.replace(parameters=parameters)
    call.__annotations__ = {field.name: field.type for field in fields} | {"return": written.return_annotation}
    lines = (f"    {field.name}: {explanation(field)}" for field in fields)
    call.__doc__ = "\n".join([inspect.cleandoc(call.__doc__ or ""), "", "Args:", *lines])
    settings_class.__init__.__qualname__ = call.__qualname__  # a TypeError for a wrong argument names it

"""A command is a function whose parameters say, in `Annotated`, which arguments and flags they are.

Typer has the same idea, but importing it takes as long as tokenizing a small file, so we build on Click itself.
"""

import inspect
import shlex
import signal
import types
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args, get_origin

import click

from tokenloom.cli.output import notice
from tokenloom.errors import TokenloomError, TokenloomWarning
from tokenloom.settings import flag_of
from tokenloom.spelling import NO_VALUE, respelled


@dataclass(frozen=True)
class Argument:
    """A parameter that is given by its place. `metavar` stands for its value in the help."""

    help: str
    metavar: str | None = None


@dataclass(frozen=True)
class Option:
    """A parameter that is given as `--its-name`. The help lists it under `heading`.

    Unless it takes a list, it is refused when given twice. `if_repeated` then says how to ask for both.
    """

    help: str
    metavar: str | None = None
    alias: str | None = None
    heading: str = "Options"
    if_repeated: str = ""


class Command(click.Command):
    """Runs `function`. Its docstring is the help."""

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self.function = function
        self.declared: dict[str | None, Argument | Option] = {
            each.name: get_args(each.annotation)[1] for each in parameters
        }
        super().__init__(function.__name__, params=list(map(_click_parameter, parameters)), help=function.__doc__)

    def invoke(self, context: click.Context) -> None:
        # Click gives what may be repeated as a tuple, which is empty if it was left out.
        lists = {name: list(value) or None for name, value in context.params.items() if isinstance(value, tuple)}
        with warnings.catch_warnings():
            warnings.simplefilter("always", TokenloomWarning)
            warnings.showwarning = lambda message, *details, **more: notice("Warning", with_flags(str(message)))
            try:
                self.function(**context.params | lists)
            except TokenloomError as error:
                notice("Error", with_flags(str(error)))
                context.exit(1)
            except KeyboardInterrupt:
                context.exit(128 + signal.SIGINT)  # as shells expect; Click would make it 1

    def spell(self, name: str, value: Any) -> str | None:
        """An argument of the Python function, as it is typed after this command."""
        if (name, value) == ("shuffle", "documents"):
            name, value = "shuffle_documents", True
        declared, flag = self.declared.get(name), flag_of(name)
        if isinstance(declared, Argument):
            return declared.metavar or name.upper() if value is NO_VALUE else shlex.quote(str(value))
        if declared is None or value is None:
            return None
        if value is NO_VALUE or isinstance(value, bool):
            return flag if value else flag_of(f"no_{name}")
        values = value if isinstance(value, list | tuple) else [value]
        typed = (str(each).replace("\n", "\\n").replace("\t", "\\t") for each in values)
        return " ".join(f"{flag} {shlex.quote(each)}" for each in typed)

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        given = Counter(self.make_parser(context).parse_args(list(arguments))[2])
        for flag, times in given.items():
            declared = self.declared.get(flag.name)
            if times > 1 and isinstance(declared, Option) and _keeps_only_the_last(flag):
                spelled = "/".join([flag.opts[0], *flag.secondary_opts])
                notice("Error", f"{spelled} is given {times} times. Give it once. {declared.if_repeated}".rstrip())
                context.exit(1)
        return super().parse_args(context, arguments)

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        """With the arguments, and under a heading for each purpose."""
        sections: dict[str, list[tuple[str, str]]] = {}
        for each in self.get_params(context):
            declared = self.declared.get(each.name)
            if isinstance(declared, Argument):
                sections.setdefault("Arguments", []).append((each.human_readable_name, declared.help))
            elif record := each.get_help_record(context):
                sections.setdefault((declared or Option).heading, []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def with_flags(message: str) -> str:
    """A message of the library, with the options of the running command spelled as flags."""
    context = click.get_current_context()
    assert isinstance(context.command, Command)
    values = (each for value in context.params.values() for each in (value if isinstance(value, tuple) else [value]))
    return respelled(message, context.command.spell, given=map(str, values))


def _keeps_only_the_last(flag: click.Parameter) -> bool:
    """A switch without a `--no-` form says the same each time."""
    return isinstance(flag, click.Option) and not flag.multiple and (not flag.is_flag or bool(flag.secondary_opts))


def _click_parameter(parameter: inspect.Parameter) -> click.Parameter:
    kind, declared = get_args(parameter.annotation)
    if isinstance(kind, types.UnionType):  # of the type and None
        kind = get_args(kind)[0]
    is_list, is_required = get_origin(kind) is list, parameter.default is parameter.empty
    common: dict[str, Any] = {"metavar": declared.metavar, "required": is_required}
    if not is_required and not is_list:
        common["default"] = parameter.default
    if isinstance(declared, Argument):
        return click.Argument([parameter.name], nargs=-1 if is_list else 1, **common)
    flag = flag_of(parameter.name)
    if kind is bool:
        # A switch that is off by default needs no `--no-` form.
        spelled = flag if parameter.default is False else f"{flag}/--no-{flag[2:]}"
        return click.Option([spelled], is_flag=True, help=declared.help, show_default=True, **common)
    names = filter(None, [parameter.name, flag, declared.alias])
    value_type = str if is_list else kind
    return click.Option(list(names), type=value_type, multiple=is_list, help=declared.help, show_default=True, **common)

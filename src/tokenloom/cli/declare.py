"""A command gets its arguments, flags and help from the settings of its Python function.

Typer has a like idea, but importing it takes as long as tokenizing a small file, so we build on Click itself.
"""

import dataclasses
import functools
import inspect
import shlex
import signal
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import click

from tokenloom.cli.output import notice
from tokenloom.errors import TokenloomError, TokenloomWarning
from tokenloom.lazy import listed_class
from tokenloom.settings.declare import About, about_of, flag_of, group_of, in_order
from tokenloom.spelling import NO_VALUE, option, respelled

REQUIRED: Any = dataclasses.MISSING


class Flag(NamedTuple):
    """One thing that can be typed after a command."""

    about: About
    kind: type = bool
    default: Any = False
    heading: str = "Options"  # under which the help lists it
    alias: str | None = None

    @property
    def is_argument(self) -> bool:
        return self.heading == "Arguments"


JSON = Flag(About("Print JSON."))


def command(settings: str | None = None, **own: Flag | dict[str, Any]) -> Callable[[Callable[..., None]], "Command"]:
    """Make a command of a function that calls the library and prints the result. Its docstring is the help.

    `settings` names its class, as in "settings.tools:PlanSettings", so that only the command that runs loads one.
    The function is given each setting as a keyword, ready to pass on. `own` are further flags, such as `json=JSON`; or,
    as a dict, fields of `Flag` in which a setting's flag differs.
    """
    return lambda function: Command(function, settings, own)


class Command(click.Command):
    def __init__(self, function: Callable[..., None], settings: str | None, own: dict[str, Any]) -> None:
        super().__init__(function.__name__, help=inspect.getdoc(function))
        self._function, self._settings, self._own = function, settings, own
        del self.params  # only the command that runs needs them

    @functools.cached_property
    def _settings_class(self) -> Any:
        return listed_class("tokenloom", self._settings)

    @functools.cached_property
    def _fields(self) -> list[dataclasses.Field[Any]]:
        return in_order(self._settings_class) if self._settings else []

    @functools.cached_property
    def flags(self) -> dict[str, Flag]:
        flags = {}
        for field in self._fields:
            flag = self._flag_for(field)._replace(**self._own.get(field.name, {}))
            if flag.about.has_flag:
                flags[field.name] = flag
            flags |= {each.name: Flag(About(each.help), heading=flag.heading) for each in flag.about.switches}
        return flags | {name: flag for name, flag in self._own.items() if isinstance(flag, Flag)}

    @functools.cached_property
    def params(self) -> list[click.Parameter]:  # type: ignore[override]
        return [_click_parameter(name, flag, self.help_of(flag)) for name, flag in self.flags.items()]

    def _flag_for(self, field: dataclasses.Field[Any]) -> Flag:
        about, group = about_of(field), group_of(self._settings_class, field.name)
        kinds = set(get_args(field.type) or [field.type]) - {type(None)}
        kind = bool if bool in kinds else kinds.pop() if kinds in ({int}, {float}) else str
        default = field.default if about.flag_default is None else about.flag_default
        if not field.kw_only and field.name != "out":  # two paths in a row would be easy to swap
            return Flag(about, kind, default, "Arguments")
        is_own = group is self._settings_class
        return (
            Flag(about, kind, default) if is_own else Flag(about, kind, default, str(group.__doc__).partition(".")[0])
        )

    def help_of(self, flag: Flag) -> str:
        help, bracket, default = respelled(flag.about.help, self.spell).partition("  [")
        return (
            help + (" May be repeated." if flag.about.repeatable and not flag.is_argument else "") + bracket + default
        )

    def spell(self, name: str, value: Any) -> str | None:
        """An argument of the Python function, as it is typed after this command."""
        switches = (each for field in self._fields if field.name == name for each in about_of(field).switches)
        if switch := next((each for each in switches if each.value == value), None):
            return flag_of(switch.name)
        flag = self.flags.get(name)
        if flag is None or value is None:
            return None
        if flag.is_argument:
            return (flag.about.metavar or name.upper()).rstrip(".") if value is NO_VALUE else shlex.quote(str(value))
        if value is NO_VALUE or value is True:
            return flag_of(name)
        if value is False:
            return flag_of(f"no_{name}") if flag.default is not False else None
        if flag.kind is bool:  # its flag takes no value
            return None
        values = value if isinstance(value, list | tuple) else [value]
        typed = (str(each).replace("\n", "\\n").replace("\t", "\\t") for each in values)
        return " ".join(f"{flag_of(name)} {shlex.quote(each)}" for each in typed)

    def invoke(self, context: click.Context) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("always", TokenloomWarning)
            warnings.showwarning = lambda message, *details, **more: notice("Warning", with_flags(str(message)))
            try:
                self._function(**self._arguments(context.params))
            except TokenloomError as error:
                notice("Error", with_flags(str(error)))
                context.exit(1)
            except KeyboardInterrupt:
                context.exit(128 + signal.SIGINT)  # as shells expect; Click would make it 1

    def _arguments(self, typed: dict[str, Any]) -> dict[str, Any]:
        arguments = {name: list(value) if isinstance(value, tuple) else value for name, value in typed.items()}
        for field in self._fields:
            about, value = about_of(field), arguments.get(field.name, field.default)
            if value == [] and field.default is not REQUIRED:
                value = field.default
            elif value is not None and about.parse:
                value = about.parse(value)
            for switch in about.switches:
                if arguments.pop(switch.name):
                    if value != field.default:
                        both = f"{option(switch.name)} and {option(field.name, value)}"
                        raise TokenloomError(f"{both} contradict each other. Pass one of them.")
                    value = switch.value
            arguments[field.name] = True if field.name == "progress" else value
        return arguments

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        given = Counter(self.make_parser(context).parse_args(list(arguments))[2])
        for each, times in given.items():
            if times > 1 and each.name in self.flags and _keeps_only_the_last(each):
                spelled, remedy = (
                    "/".join([each.opts[0], *each.secondary_opts]),
                    self.flags[each.name].about.if_repeated,
                )
                notice(
                    "Error", f"{spelled} is given {times} times. Give it once. {respelled(remedy, self.spell)}".rstrip()
                )
                context.exit(1)
        return super().parse_args(context, arguments)

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        """With the arguments, and under a heading for each purpose."""
        sections: dict[str, list[tuple[str, str]]] = {}
        for each in self.get_params(context):
            flag = self.flags.get(each.name or "", JSON)  # --help stands with --json
            record = each.get_help_record(context) if not flag.is_argument else None
            sections.setdefault(flag.heading, []).append(record or (each.human_readable_name, self.help_of(flag)))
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


def _click_parameter(name: str, flag: Flag, help: str) -> click.Parameter:
    about, is_required = flag.about, flag.default is REQUIRED
    common: dict[str, Any] = {"metavar": "|".join(about.choices) or about.metavar, "required": is_required}
    if not is_required and not about.repeatable:
        common["default"] = flag.default
    if flag.is_argument:
        return click.Argument([name], nargs=-1 if about.repeatable else 1, **common)
    common |= {"help": help, "show_default": True}
    if flag.kind is bool:
        # A switch that is off by default needs no `--no-` form.
        spelled = flag_of(name) if flag.default is False else f"{flag_of(name)}/{flag_of(f'no_{name}')}"
        return click.Option([spelled], is_flag=True, **common)
    names = filter(None, [name, flag_of(name), flag.alias])
    return click.Option(list(names), type=flag.kind, multiple=about.repeatable, **common)

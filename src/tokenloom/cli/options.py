"""Options that several commands share, so that each is spelled and explained once."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from tokenloom.cli.declare import Argument, Option
from tokenloom.settings import Settings
from tokenloom.settings.declare import in_order
from tokenloom.storage import Paths

DatasetPath = Annotated[str, Argument(help="A prepared folder, a config file or a shard.", metavar="PATH")]
Split = Annotated[str | None, Option(help="Which split of a folder.  [default: train]", metavar="NAME")]
Dtype = Annotated[str | None, Option(help="The token width of files that do not record it.", metavar="uint16|uint32")]
Json = Annotated[bool, Option(help="Print JSON.")]
SeqLen = Annotated[int, Option(help="Input tokens per sample.", metavar="N")]
Overlong = Annotated[
    str | None, Option(help="For a packed document that is longer than a row.", metavar="split|truncate|drop")
]
Tokens = Annotated[str | None, Option(help="The length of the run, such as 1.4T.", metavar="COUNT")]

_ONE_FIELD = "Only --prompt-field takes several fields, as in --prompt-field instruction,input."
_SETTINGS = {field.name: field for field in dataclasses.fields(Settings)}


def _option(name: str, heading: str = Option.heading) -> Option:
    """A setting of `prepare` as a flag."""
    about = _SETTINGS[name].metadata
    if_repeated = _ONE_FIELD if name.endswith("_field") else ""
    return Option(help=about["help"], metavar=about["metavar"], heading=heading, if_repeated=if_repeated)


def _purpose_of(name: str) -> str:
    """The first sentence of the docstring of the setting's group."""
    groups = (group for group in Settings.__bases__ if name in inspect.get_annotations(group))
    return next(((group.__doc__ or "").partition(".")[0] for group in groups), Option.heading)


OutFolder = Annotated[str, _option("out")]
ShardSize = Annotated[str, _option("shard_size")]
Overwrite = Annotated[bool, _option("overwrite")]
TextField = Annotated[str, _option("text_field")]
InputFormat = Annotated[str | None, _option("input_format")]
Encoding = Annotated[str | None, _option("encoding")]
Delimiter = Annotated[str | None, _option("delimiter")]
Quoting = Annotated[str | None, _option("quoting")]
ColumnNames = Annotated[str | None, _option("column_names")]
RecordsField = Annotated[str | None, _option("records_field")]
UnknownAsText = Annotated[bool, _option("unknown_as_text")]
Allow = Annotated[list[str] | None, _option("allow")]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command that takes `**settings` a flag for each setting of `prepare`."""
    fields = in_order(Settings)
    flags = [_parameter(field) for field in fields if not field.metadata.get("python_only")]
    own = [each for each in inspect.signature(command).parameters.values() if each.kind is each.KEYWORD_ONLY]

    @functools.wraps(command)
    def call(**arguments: Any) -> None:
        escaped = {field.name: unescape(arguments[field.name]) for field in fields if field.metadata.get("escapes")}
        command(**arguments | escaped | {"inputs": Paths(arguments["inputs"])})

    vars(call)["__signature__"] = inspect.Signature([*flags, *own])
    return call


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    default = inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default
    annotation: Any
    if field.name == "inputs":
        annotation = Annotated[list[str], Argument(help=field.metadata["help"])]
    else:
        kind = field.metadata.get("flag_type", type(default) if isinstance(default, int | float) else str | None)
        annotation = Annotated[kind, _option(field.name, _purpose_of(field.name))]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def passed_on(arguments: dict[str, Any], *own: str) -> dict[str, Any]:
    """A command's arguments, less its `own`, are those of the function of the same name."""
    return {name: value for name, value in arguments.items() if name not in own}


def unescape(separator: str | None) -> str | None:
    return separator and separator.replace("\\n", "\n").replace("\\t", "\t")

"""The options of every command, each declared once with its default and its help.

A command's settings are a dataclass, which inherits the groups that it shares with others. Its function's arguments
and docstring, its flags and the keys of configs are all made from that. Nothing here loads NumPy or Arrow, because
`--help` reads it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tokenloom.settings.declare import about, flag_of
from tokenloom.settings.inputs import HubSettings, ReadSettings
from tokenloom.settings.output import OUT_FOLDER, OutputSettings, RunSettings
from tokenloom.settings.tokens import RecordSettings, TokenSettings
from tokenloom.storage import PathLike, Paths

__all__ = [
    "HubSettings",
    "InputLike",
    "OutputSettings",
    "ReadSettings",
    "RecordSettings",
    "RunSettings",
    "Settings",
    "TokenSettings",
    "flag_of",
]

InputLike = PathLike | Iterable[Any]


@dataclass(frozen=True, eq=False, repr=False)
class Settings(TokenSettings, RecordSettings, ReadSettings, HubSettings, OutputSettings, RunSettings):
    """Of `prepare`."""

    inputs: InputLike = field(
        metadata=about(
            "Files, folders, globs, URLs or hf://org/dataset; or one prepared folder, selection or config.",
            repeatable=True,
            parse=Paths,
        )
    )
    out: PathLike = field(metadata=OUT_FOLDER)

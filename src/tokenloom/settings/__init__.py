"""The settings of `prepare`, each declared once with its default and its help.

`tl.prepare`'s arguments and `tokenloom prepare`'s flags are both made from `Settings`, and other functions take their
defaults from it. Nothing here loads NumPy or Arrow, because `--help` reads it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tokenloom.settings.declare import flag_of, setting
from tokenloom.settings.inputs import HubSettings, ReadSettings
from tokenloom.settings.output import OutputSettings, RunSettings
from tokenloom.settings.tokens import RecordSettings, TokenSettings
from tokenloom.storage import PathLike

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


# A dataclass lists its bases' fields from the last base to the first, and `--help` follows that order.
@dataclass(frozen=True)
class Settings(RunSettings, OutputSettings, HubSettings, ReadSettings, RecordSettings, TokenSettings):
    """All that a job is built from."""

    inputs: InputLike = setting(help="Files, folders, globs, URLs or hf://org/dataset.")
    out: PathLike = setting(help="The folder to write: a path or a URL.", metavar="DIR")

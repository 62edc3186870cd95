"""The error and warning types, and the phrases that their messages share."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType


class TokenloomError(Exception):
    """A fault that the user can mend. The message names the file, the place and the remedy."""


class TokenloomWarning(UserWarning):
    """The work went on, but the user should know."""


def warn(message: str) -> None:
    warnings.warn(message, TokenloomWarning, stacklevel=3)


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence naming the near miss, with a leading space; empty if there is none."""
    close = difflib.get_close_matches(str(word), list(known), n=1)
    return f' Did you mean "{close[0]}"?' if close else ""


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise TokenloomError(f"{name} must be one of {', '.join(choices)}; got {value!r}.{suggest(value, choices)}")


def check_integer(name: str, value: object, minimum: int | None = None) -> int:
    """`value` as a plain int. NumPy integers pass; floats and booleans do not."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TokenloomError(f"{name} must be a whole number; got {value!r}.")
    number: int = value.__index__()
    if minimum is not None and number < minimum:
        raise TokenloomError(f"{name} must be at least {minimum}; got {number}.")
    return number


def check_version(path: str, found: object, newest: int) -> None:
    """Refuse a stored format that only a later release can read."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise TokenloomError(
            f"{path}: format version {found!r} is not known to this release, which reads up to {newest}. "
            "Upgrade tokenloom."
        )


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TokenloomError(
            f'This needs the package "{module.partition(".")[0]}" ({error}). '
            f'Install tokenloom with its "{extra}" extra: pip install ".[{extra}]" in its checkout.'
        ) from error

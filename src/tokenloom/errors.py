"""The error and warning types, and the phrases that their messages share."""

import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType

from tokenloom.spelling import option, with_config_keys


class TokenloomError(Exception):
    """A fault that the user can mend. The message names the file, the place and the remedy."""


class TokenloomWarning(UserWarning):
    """The work went on, but the user should know."""


class RecordError(Exception):
    """Why one record cannot be used. Whoever catches it knows the file and the row.

    `flag_advice` is set where other arguments would read the record. Skipping it is then not suggested.
    `lines_before` counts the line ends in the record's text before the fault.
    """

    def __init__(self, reason: str, flag_advice: str = "", lines_before: int = 0) -> None:
        super().__init__(f"{reason} {flag_advice}".rstrip())
        self.reason, self.flag_advice, self.lines_before = reason, flag_advice, lines_before

    def __reduce__(self) -> tuple[object, ...]:
        return RecordError, (self.reason, self.flag_advice, self.lines_before)


def warn(message: str) -> None:
    warnings.warn(with_config_keys(message), TokenloomWarning, stacklevel=3)


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence naming the near miss, with a leading space; empty if there is none."""
    import difflib

    close = difflib.get_close_matches(str(word), list(known), n=1)
    return f' Did you mean "{close[0]}"?' if close else ""


def and_more(shown: int, total: int) -> str:
    """What ends a list that shows only its first items, with a leading space; empty if it shows all."""
    return f" and {total - shown:,} more" if total > shown else ""


def subject(name: str) -> str:
    """How a check names what it was given: a bare name is an option's, and a phrase stays as it is."""
    return option(name) if name.isidentifier() else name


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        listed = ", ".join(choices)
        raise TokenloomError(f"{subject(name)} must be one of {listed}; got {value!r}.{suggest(value, choices)}")


def check_integer(name: str, value: object, minimum: int | None = None) -> int:
    """`value` as a plain int. NumPy integers pass; floats and booleans do not."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TokenloomError(f"{subject(name)} must be a whole number; got {value!r}.")
    number: int = value.__index__()
    if minimum is not None and number < minimum:
        raise TokenloomError(f"{subject(name)} must be at least {minimum}; got {number}.")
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

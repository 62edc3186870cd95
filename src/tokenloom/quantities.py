"""Numbers as people write them: `1.4T` tokens, `256MB`, and decimals that mean exactly what they say."""

import re
from fractions import Fraction

from tokenloom.errors import TokenloomError, subject

_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SIZE_UNITS = {"": 1, "b": 1} | {
    letter + ending: base**power
    for power, letter in enumerate("kmgt", start=1)
    for ending, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_QUANTITY = re.compile(r"((?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:e[+-]?\d{1,2})?) *([a-z]*)")


def exact(number: float | Fraction) -> Fraction:
    """The decimal that a float prints as: 0.29 is 29/100."""
    return Fraction(str(number))


def _parse(name: str, value: object, units: dict[str, int], examples: str) -> Fraction:
    match = _QUANTITY.fullmatch(str(value).strip().lower().replace("_", ""))
    if not match or match[2] not in units:
        raise TokenloomError(f"{subject(name)}: cannot read {value!r}. Write it like {examples}.")
    return Fraction(match[1]) * units[match[2]]


def parse_count(name: str, value: float | str) -> int:
    count = _parse(name, value, _COUNT_UNITS, "5000, 1e9, 900B or 1.4T")
    if count.denominator != 1:
        raise TokenloomError(f"{subject(name)} must be a whole number; got {value!r}.")
    return int(count)


def parse_size(name: str, value: int | str) -> int:
    size = int(_parse(name, value, _SIZE_UNITS, "256MB or 2GiB"))
    if size < 1:
        raise TokenloomError(f"{subject(name)} must be at least one byte; got {value!r}.")
    return size


def short_count(count: float) -> str:
    """Three significant digits with K, M, B or T."""
    for letter, unit in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= unit * 0.9995:
            return f"{count / unit:.3g}{letter}" if count < unit * 999.5 else f"{count / unit:,.0f}{letter}"
    return f"{count:.0f}"

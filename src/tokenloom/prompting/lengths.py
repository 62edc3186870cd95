"""How long each prompt and each answer is: fixed, uniform or normal."""

import contextlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from tokenloom.arrays import Int64s
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.order.permutation import subkeys
from tokenloom.quantities import exact
from tokenloom.settings.prompts import RangeRatio

MAX_LENGTH = 2_000_000
MAX_PROMPTS = 1_000_000
MAX_TOKENS = 1_000_000_000


def check_number(name: str, value: object, below: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < below:
        raise TokenloomError(f"{name} must be a number from 0 to below {below:,}; got {value!r}.")
    return float(value)


def check_limit(name: str, value: object, minimum: int, maximum: int) -> int:
    if (number := check_integer(name, value, minimum)) > maximum:
        raise TokenloomError(f"{name} is {number:,}; the limit is {maximum:,}.")
    return number


def parse_range_ratio(given: RangeRatio) -> tuple[Fraction, Fraction]:
    """For inputs and for outputs."""
    value: Any = given
    if isinstance(given, str):
        with contextlib.suppress(ValueError):
            value = json.loads(given) if given.lstrip().startswith("{") else float(given)
    both = value if isinstance(value, Mapping) else {"input": value, "output": value}
    if set(both) != {"input", "output"} or isinstance(value, str):
        raise TokenloomError(f'`range_ratio`: write it like 0.2 or {{"input": 0.2, "output": 0.5}}; got {given!r}.')
    first, second = (exact(check_number("`range_ratio`", both[side], 1)) for side in ("input", "output"))
    return first, second


@dataclass(frozen=True)
class Floor:
    """The tokens of a prompt or an answer that are there whatever its text."""

    tokens: int = 0
    why: str = ""

    def check(self, name: str, length: int) -> None:
        check_limit(name, length, 1, MAX_LENGTH)
        if length <= self.tokens:
            raise TokenloomError(
                f"{name} is {length:,}, which leaves no room for text: {self.why}. "
                f"It must be at least {self.tokens + 1:,}."
            )


def spread(side: str, mean: int, ratio: Fraction, std: float, floor: Floor, count: int, key: int) -> Int64s:
    """`side` is "input" or "output". As in vLLM, the ratio applies to the text alone."""
    floor.check(f"`{side}_len`", mean)
    std, own = check_number(f"`{side}_std`", std, MAX_LENGTH), int(mean) - floor.tokens
    if ratio and std:
        raise TokenloomError(f"`range_ratio` and `{side}_std` both spread the {side} lengths. Pass one of them.")
    keys = subkeys(key, np.arange(count))
    if not std:
        low, high = max(math.floor(own * (1 - ratio)), 1), math.ceil(own * (1 + ratio))
        lengths = low + (keys % (high - low + 1)).astype(np.int64)
    else:
        lengths = np.zeros(count, np.int64)
        while len(short := np.flatnonzero(lengths < 1)):
            keys[short] = subkeys(keys[short], 12)
            # Twelve uniform numbers sum to a near-normal one, with no logarithm for machines to round differently.
            total = np.sum([subkeys(keys[short], number) >> 32 for number in range(12)], axis=0)
            lengths[short] = own + np.rint((total / 2**32 - 6) * std)
    check_limit(f"The longest {side}", lengths.max() + floor.tokens, 1, MAX_LENGTH)
    return lengths + floor.tokens

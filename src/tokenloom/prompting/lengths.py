"""How long each prompt and each answer is: fixed, uniform, normal, or as in a trace."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s
from tokenloom.errors import TokenloomError, check_integer, warn
from tokenloom.inputs.base import Input, numbered_blocks
from tokenloom.inputs.columns import ValueColumn
from tokenloom.inputs.file_search import find_inputs
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.order.permutation import subkeys
from tokenloom.quantities import exact

MAX_LENGTH = 2_000_000
MAX_PROMPTS = 1_000_000
MAX_TOKENS = 1_000_000_000

RangeRatio = float | str | Mapping[str, float]

_TRACE_COLUMNS = (
    ("input_len", "output_len"),
    ("input_length", "output_length"),  # Mooncake
    ("input_tokens", "output_tokens"),
    ("prompt_tokens", "completion_tokens"),
    ("ContextTokens", "GeneratedTokens"),  # Azure
    ("Request tokens", "Response tokens"),  # BurstGPT
)
_NUMBER = re.compile(r"[0-9]{1,15}(\.0{1,2}|(\.[0-9]{1,20})?[eE]\+?[0-9]{1,2})?")  # not 1.000, which may be a thousand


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
        raise TokenloomError(f'--range-ratio: write it like 0.2 or {{"input": 0.2, "output": 0.5}}; got {given!r}.')
    first, second = (exact(check_number("--range-ratio", both[side], 1)) for side in ("input", "output"))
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
    floor.check(f"--{side}-len", mean)
    std, own = check_number(f"--{side}-std", std, MAX_LENGTH), int(mean) - floor.tokens
    if ratio and std:
        raise TokenloomError(f"--range-ratio and --{side}-std both spread the {side} lengths. Pass one of them.")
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


def read_trace(path: storage.PathLike, count: int | None, floors: tuple[Floor, Floor]) -> tuple[Int64s, Int64s]:
    """The first `count` requests, or all of them."""
    pairs, failed = [], 0
    inputs = find_inputs(path, ReadOptions(), default_format="csv").inputs
    for place, names, values in (row for input in inputs for row in _rows(input)):
        found = list(map(_whole, values))
        pair = [each for each in found if each is not None]
        if len(pair) < 2:
            wrong = found.index(None)
            raise TokenloomError(f"{place}: {names[wrong]} must be a whole number; got {values[wrong]!r:.40}.")
        if 0 in pair:
            failed += 1
            continue
        for floor, name, length in zip(floors, names, pair, strict=True):
            floor.check(f"{place}: {name}", length)
        pairs.append(pair)
        if len(pairs) == count:
            break
        if len(pairs) > MAX_PROMPTS:
            raise TokenloomError(f"{path} has more requests than the limit of {MAX_PROMPTS:,}. Pass --num-prompts.")
    if len(pairs) < (count or 1):
        remedy = "Lower --num-prompts, or leave it out." if pairs else "Give a trace with a row for each."
        raise TokenloomError(f"{path} has {len(pairs):,} requests. {remedy}")
    if failed:
        warn(f"{path}: rows with a length of 0 were taken for failed requests and left out: {failed:,}.")
    inputs, outputs = np.array(pairs, np.int64).T
    return inputs, outputs


def _whole(value: object) -> int | None:
    number = Fraction(text) if _NUMBER.fullmatch(text := str(value).strip()) else None
    return int(number) if number is not None and number.denominator == 1 else None


def _rows(input: Input) -> Iterator[tuple[str, tuple[str, str], tuple[Any, Any]]]:
    """Each row's place, column names and values. The columns are the first known pair that the first row has."""
    fields = tuple(Field(name, name, is_optional=True) for names in _TRACE_COLUMNS for name in names)
    names = None
    for _, block in numbered_blocks(input, ReadOptions(fields=fields, block_bytes=1 << 16)):
        bad = min(block.bad, default=None)
        columns = {role: block.column(role, ValueColumn).values for role in block.columns}
        for index, row in enumerate(block.rows.tolist()):
            if bad and bad.row < row:
                break
            names = names or _known_pair(input, {name for name, values in columns.items() if values[index] is not None})
            yield f"{input.name}, {input.row_word} {row}", names, (columns[names[0]][index], columns[names[1]][index])
        if bad:
            raise input.error(bad)


def _known_pair(input: Input, present: set[str]) -> tuple[str, str]:
    for names in _TRACE_COLUMNS:
        if present.issuperset(names):
            return names
    known = "; ".join(" and ".join(names) for names in _TRACE_COLUMNS)
    raise TokenloomError(f"{input.name}: found no columns of lengths. Name them in one of these ways: {known}.")

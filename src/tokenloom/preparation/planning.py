"""What a run is asked to do, and how its inputs are cut into work units."""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.arrays import Int64s, digest
from tokenloom.errors import TokenloomError, check_choice, check_integer
from tokenloom.inputs.base import Input
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.inputs.shard_bounds import BLOCK_BYTES, FILES_PER_UNIT
from tokenloom.preparation.kept_columns import kept_fields
from tokenloom.quantities import parse_size
from tokenloom.recipes.base import Recipe
from tokenloom.settings import ReadSettings, Settings
from tokenloom.settings.declare import changed_values
from tokenloom.shards.formats import WRITTEN_FORMATS
from tokenloom.storage import overlapped

_MAX_UNITS = 10**6  # shard names have six digits for it
# Every plan records these. It records any other only where it is set, so that older folders keep their plans.
_ALWAYS_RECORDED = ("input_format", "encoding", "document_per", "separator")


class InputRange(NamedTuple):
    """An input, or what lies between two of its cuts."""

    input: Input
    start: int
    stop: int | None
    size: int  # stored bytes

    @property
    def recorded(self) -> list[object]:
        return [self.input.name, self.input.size, self.input.version, self.start, self.stop]


@dataclass(frozen=True)
class Unit:
    """Work that can be done anywhere, at any time, and always gives the same shards."""

    number: int
    ranges: list[InputRange]
    key: str  # changes with the settings and with any of its inputs

    @property
    def size(self) -> int:
        return sum(each.size for each in self.ranges)

    @property
    def name(self) -> str:
        return self.ranges[0].input.name


@dataclass(frozen=True)
class Preparation:
    """The settings of one `prepare`, checked and in the form that its workers use."""

    out: str
    recipe: Recipe
    options: ReadOptions
    splits: dict[str, Fraction]  # shares that sum to 1, in order of name
    seed: int
    skip_bad: bool
    shard_size: int
    format: str
    kept: tuple[Field, ...] = ()
    split_by: Field | None = None
    command: str = ""  # the command line that asks for it, less the flags that say how to read a record
    is_by_reference: bool = False  # set once the fast path has failed its audit

    @classmethod
    def of(cls, settings: Settings, recipe: Recipe, kept: tuple[Field, ...] = ()) -> "Preparation":
        """`kept` stands in for `keep` where the inputs have columns already."""
        check_choice("on_error", settings.on_error, ("fail", "skip"))
        check_choice("format", settings.format, WRITTEN_FORMATS)
        shard_size = parse_size("shard_size", settings.shard_size)
        kept, split_by = kept or kept_fields(settings.keep), None
        if settings.split_by is not None:
            split_by = Field("--split-by", settings.split_by, is_optional=True, is_extra=True, stored_as="text")
            if len(_shares(settings.splits)) == 1:
                raise TokenloomError('`split_by` needs several splits. Pass `splits="train=0.99,validation=0.01"` too.')
        fields = (*recipe.fields, *kept, *filter(None, [split_by]))
        return cls(
            out=storage.absolute(settings.out),
            recipe=recipe,
            options=ReadOptions.of(settings, fields=fields, block_bytes=min(BLOCK_BYTES, shard_size)),
            splits=_shares(settings.splits),
            seed=check_integer("seed", settings.seed),
            skip_bad=settings.on_error == "skip",
            shard_size=shard_size,
            format=settings.format,
            kept=(*kept, *(each for each in recipe.columns if each.role not in [field.role.lower() for field in kept])),
            split_by=split_by,
        )

    def by_reference(self) -> "Preparation":
        """The same, with the same plan, without the fast path."""
        return dataclasses.replace(self, recipe=self.recipe.by_reference(), is_by_reference=True)

    @property
    def recorded(self) -> dict[str, Any]:
        """All that decides the bytes of the shards, besides the inputs, as the folder's plan records it."""
        where_set = {
            "keep": [[field.role, field.name, field.stored_as] for field in self.kept],
            "split_by": self.split_by and self.split_by.name,
            "column_names": self.options.named_columns,
        }
        reading = changed_values(ReadSettings, self.options)
        return {
            **self.recipe.recorded,
            **{key: getattr(self.options, key) for key in _ALWAYS_RECORDED},
            **{key: value for key, value in reading.items() if key != "allow"},
            "fields": {field.flag: field.name for field in self.options.main_fields},
            "splits": {name: str(share) for name, share in self.splits.items()},
            "seed": self.seed if len(self.splits) > 1 else None,
            "shard_size": self.shard_size,
            "block_bytes": self.options.block_bytes,
            "format": self.format,
            **{key: value for key, value in where_set.items() if value},
        }

    def split_of(self, contents: list[Any]) -> Int64s:
        """By a seeded hash of each document's content: duplicates stay together, and new inputs move nothing."""
        bounds = [int(share * 2**64) for share in itertools.accumulate(self.splits.values())][:-1]
        seed = self.seed % 2**64
        hashes = np.array([xxhash.xxh3_64_intdigest(each, seed) for each in contents], np.uint64)
        return np.searchsorted(np.array(bounds, np.uint64), hashes, "right")

    def plan(self, inputs: list[Input]) -> list[Unit]:
        """Large files are cut where their format allows it, and small ones are gathered, to about `shard_size`."""
        large = [input for input in inputs if input.text_size > self.shard_size]
        if sum(input.text_size // self.shard_size for input in large) >= _MAX_UNITS:
            raise self._too_many_units()

        def cuts_of(input: Input) -> list[int]:
            return input.cuts(self.options, math.ceil(input.text_size / self.shard_size))

        remote = any(storage.is_url(input.name) for input in large)
        cuts = dict(zip(map(id, large), overlapped(cuts_of, large, remote), strict=True))
        groups: list[list[InputRange]] = []
        room = -1
        for input in inputs:
            if inner := cuts.get(id(input)):
                bounds = zip([0, *inner], [*inner, None], strict=True)
                groups += [[InputRange(input, start, stop, input.size // (len(inner) + 1))] for start, stop in bounds]
                room = -1
                continue
            if input.text_size > room or len(groups[-1]) == FILES_PER_UNIT:
                groups.append([])
                room = self.shard_size
            groups[-1].append(InputRange(input, 0, None, input.size))
            room -= input.text_size
        if len(groups) >= _MAX_UNITS:
            raise self._too_many_units()
        settings = digest(self.recorded)
        keys = (digest([settings, [each.recorded for each in group]]) for group in groups)
        return [Unit(number, group, key) for number, (group, key) in enumerate(zip(groups, keys, strict=True))]

    def _too_many_units(self) -> TokenloomError:
        return TokenloomError(f"These inputs would make over {_MAX_UNITS:,} shards. Raise `shard_size`.")


def _shares(splits: str | Mapping[str, float] | None) -> dict[str, Fraction]:
    example = "Write it like train=0.99,validation=0.01."
    if isinstance(splits, str):
        pairs = [(name.strip(), share) for name, _, share in (part.partition("=") for part in splits.split(","))]
    elif splits is not None and not isinstance(splits, Mapping):
        raise TokenloomError(f"`splits` needs a name for each share; got {splits!r}. {example}")
    else:
        pairs = [(name, str(share)) for name, share in (splits or {"train": 1}).items()]
    shares: dict[str, Fraction] = {}
    for name, share in pairs:
        is_number = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?\s*", share) and Fraction(share) > 0
        if not re.fullmatch(r"[\w-]{1,100}", name, re.ASCII) or name.lower() in map(str.lower, shares) or not is_number:
            raise TokenloomError(f'`splits`: "{name}={share}" needs a plain, new name and a share above 0. {example}')
        shares[name] = Fraction(share)
    return {name: shares[name] / sum(shares.values()) for name in sorted(shares)}

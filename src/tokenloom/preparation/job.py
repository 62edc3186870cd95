"""What a run is asked to do, how its inputs are cut into work units, and what it reports."""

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
from tokenloom.inputs.blocks import BLOCK_BYTES, ReadOptions, Source
from tokenloom.quantities import parse_size
from tokenloom.recipes.base import Recipe
from tokenloom.shards.writer import FORMATS
from tokenloom.storage.random_access import overlapped

_MAX_UNITS = 10**6  # shard names have six digits for it
_MAX_FILES_PER_UNIT = 10_000


class Piece(NamedTuple):
    source: Source
    start: int
    stop: int | None
    size: int  # stored bytes


@dataclass(frozen=True)
class Unit:
    number: int
    pieces: list[Piece]
    key: str  # changes with the settings and with any of its inputs

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


@dataclass(frozen=True)
class Job:
    out: str
    recipe: Recipe
    options: ReadOptions
    splits: dict[str, Fraction]  # shares that sum to 1, in order of name
    seed: int
    skip_bad: bool
    shard_size: int
    format: str

    @classmethod
    def of(
        cls,
        out: storage.PathLike,
        recipe: Recipe,
        options: ReadOptions,
        splits: str | Mapping[str, float] | None,
        seed: int,
        on_error: str,
        shard_size: int | str,
        format: str,
    ) -> "Job":
        check_choice("on_error", on_error, ("fail", "skip"))
        check_choice("format", format, FORMATS)
        size, seed = parse_size("shard_size", shard_size), check_integer("seed", seed)
        options = dataclasses.replace(options, block_bytes=min(BLOCK_BYTES, size))
        return cls(storage.absolute(out), recipe, options, _shares(splits), seed, on_error == "skip", size, format)

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides the bytes of the shards, besides the inputs."""
        reading = {key: getattr(self.options, key) for key in ("input_format", "encoding", "document_per", "separator")}
        return {
            **self.recipe.settings,
            **reading,
            "fields": {flag: name for name, flag in self.options.fields},
            "splits": {name: str(share) for name, share in self.splits.items()},
            "seed": self.seed if len(self.splits) > 1 else None,
            "shard_size": self.shard_size,
            "block_bytes": self.options.block_bytes,
            "format": self.format,
        }

    def split_of(self, contents: list[Any]) -> Int64s:
        """By a seeded hash of each document's content: duplicates stay together, and new inputs move nothing."""
        bounds = [int(share * 2**64) for share in itertools.accumulate(self.splits.values())][:-1]
        seed = self.seed % 2**64
        hashes = np.array([xxhash.xxh3_64_intdigest(each, seed) for each in contents], np.uint64)
        return np.searchsorted(np.array(bounds, np.uint64), hashes, "right")

    def plan(self, sources: list[Source]) -> list[Unit]:
        """Large files are cut where their format allows it, and small ones are gathered, to about `shard_size`."""
        large = [source for source in sources if source.text_size > self.shard_size]
        if sum(source.text_size // self.shard_size for source in large) >= _MAX_UNITS:
            raise self._too_many_units()

        def cuts_of(source: Source) -> list[int]:
            return source.cuts(self.options, math.ceil(source.text_size / self.shard_size))

        remote = any(storage.is_url(source.name) for source in large)
        cuts = dict(zip(map(id, large), overlapped(cuts_of, large, remote), strict=True))
        groups: list[list[Piece]] = []
        room = -1
        for source in sources:
            if inner := cuts.get(id(source)):
                bounds = zip([0, *inner], [*inner, None], strict=True)
                groups += [[Piece(source, start, stop, source.size // (len(inner) + 1))] for start, stop in bounds]
                room = -1
                continue
            if source.text_size > room or len(groups[-1]) == _MAX_FILES_PER_UNIT:
                groups.append([])
                room = self.shard_size
            groups[-1].append(Piece(source, 0, None, source.size))
            room -= source.text_size
        if len(groups) >= _MAX_UNITS:
            raise self._too_many_units()
        settings = digest(self.settings)
        keys = (digest([settings, [[s.name, s.size, s.version, a, b] for s, a, b, _ in group]]) for group in groups)
        return [Unit(number, group, key) for number, (group, key) in enumerate(zip(groups, keys, strict=True))]

    def _too_many_units(self) -> TokenloomError:
        return TokenloomError(f"These inputs would make over {_MAX_UNITS:,} shards. Raise --shard-size.")


def _shares(splits: str | Mapping[str, float] | None) -> dict[str, Fraction]:
    example = "Write it like train=0.99,validation=0.01."
    if isinstance(splits, str):
        pairs = [(name.strip(), share) for name, _, share in (part.partition("=") for part in splits.split(","))]
    elif splits is not None and not isinstance(splits, Mapping):
        raise TokenloomError(f"--splits needs a name for each share; got {splits!r}. {example}")
    else:
        pairs = [(name, str(share)) for name, share in (splits or {"train": 1}).items()]
    shares: dict[str, Fraction] = {}
    for name, share in pairs:
        is_number = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?\s*", share) and Fraction(share) > 0
        if not re.fullmatch(r"[\w-]{1,100}", name, re.ASCII) or name.lower() in map(str.lower, shares) or not is_number:
            raise TokenloomError(f'--splits: "{name}={share}" needs a plain, new name and a share above 0. {example}')
        shares[name] = Fraction(share)
    return {name: shares[name] / sum(shares.values()) for name in sorted(shares)}


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What `prepare` did. Always, `records == documents + skipped`."""

    out: str
    finished: bool  # False after a part, while other parts are still to do; the counts are then this part's
    records: int
    documents: int
    tokens: int
    skipped: int  # the empty and the bad
    empty: int
    bad: int  # listed in `skipped.jsonl`
    quoting_special_tokens: int
    unknown_characters: int = 0  # those that a character vocabulary turned into <unk>
    splits: dict[str, dict[str, int]]  # documents, tokens, trained_tokens, shards
    encoder: str  # which implementation tokenized, and why
    left_out: dict[str, str]  # files that were not taken for input, and why

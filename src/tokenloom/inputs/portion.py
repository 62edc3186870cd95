"""Some of the documents of other inputs: the first, the last, a random choice, or a slice of a split."""

import dataclasses
import itertools
import math
import operator
import re
import sys
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Int64s, digest, numbers_in_blocks
from tokenloom.errors import TokenloomError, and_more
from tokenloom.inputs.base import Input, RawBlock, numbered_blocks
from tokenloom.inputs.blocks import BadRecord, Block
from tokenloom.inputs.options import ReadOptions
from tokenloom.order.permutation import key_of, permute
from tokenloom.quantities import exact

_SLICE = re.compile(r"(?P<split>[^\[\]+]*)\[ *(?P<begin>-?\d[\d_]*%?)? *: *(?P<end>-?\d[\d_]*%?)? *\]")
_RANKED_AT_ONCE = 1 << 20


class SplitSlice(NamedTuple):
    """A part of a split, written as `datasets` writes it: `train[:10%]`, `test[100:200]`, `train[-500:]`."""

    begin: int | None
    end: int | None
    in_percent: bool

    @property
    def needs_total(self) -> bool:
        return self.in_percent or min(self.begin or 0, self.end or 0) < 0

    def of(self, name: str, total: int) -> range:
        """A percentage goes to the nearest row."""
        bounds = [round(each * total / 100) if self.in_percent and each else each for each in (self.begin, self.end)]
        if rows := range(total)[slice(*bounds)]:
            return rows
        raise TokenloomError(f"The split's slice holds nothing of {name}. Widen it.")


def parse_split(text: str | None) -> tuple[str | None, SplitSlice | None]:
    """The split's name, if it has one, and its slice."""
    if text is None or "[" not in text:
        return text, None
    found = _SLICE.fullmatch(text.strip())
    bounds = [found["begin"], found["end"]] if found else []
    units = {bound.endswith("%") for bound in bounds if bound and bound.strip("0")}
    numbers = [int(re.sub("[_%]", "", bound)) if bound else None for bound in bounds]
    if not found or len(units) > 1 or (True in units and any(abs(number or 0) > 100 for number in numbers)):
        raise TokenloomError(
            f"The split {text!r} cannot be read. Write one slice, in rows or in whole percentages up to 100: "
            "train[:1000] or train[10%:20%]."
        )
    return found["split"].strip() or None, SplitSlice(numbers[0], numbers[1], True in units)


@dataclass(frozen=True)
class Portion:
    n_documents: int | None
    fraction: float | None
    portion: str
    seed: int

    @property
    def prefix_length(self) -> int | None:
        """How many documents must be read, if not all."""
        return self.n_documents if self.portion == "first" else None

    def count(self, name: str, total: int) -> int:
        """How many of so many documents are wanted."""
        count = self.n_documents or math.floor(exact(self.fraction or 0) * total)
        if 0 < count <= total:
            return count
        if self.n_documents:
            asked = f"n_documents is {self.n_documents:,}. Ask for at most {total:,}"
        else:
            asked = f"a fraction of {self.fraction} is less than one. Raise it"
        raise TokenloomError(f"{name} has {total:,} documents, and {asked}.")

    def ranks(self, documents: Int64s, total: int) -> Int64s:
        """The documents whose rank is below `count` are the wanted ones."""
        if self.portion == "random":
            return permute(documents, total, key_of(self.seed))
        return documents if self.portion == "first" else total - 1 - documents

    def documents(self, name: str, total: int) -> Int64s:
        """The numbers of the wanted documents, ascending."""
        count = self.count(name, total)
        if self.portion != "random":
            return np.arange(count) if self.portion == "first" else np.arange(total - count, total)
        blocks = numbers_in_blocks(total, _RANKED_AT_ONCE)
        return np.concatenate([block[self.ranks(block, total) < count] for block in blocks])


class _SomeRecords(Input):
    """Passes on some of the records of other inputs, under those inputs' names."""

    row_word = "row"

    def __init__(self, inputs: list[Input], choice: list[object]) -> None:
        self._inputs = inputs
        self.name = inputs[0].name + and_more(1, len(inputs))
        self.size = 0
        self.version = digest([choice, [[input.name, input.size, input.version] for input in inputs]])

    @abstractmethod
    def _of(self, inputs: list[Input]) -> Input:
        """The same choice among other inputs."""

    @property
    def has_types(self) -> bool:
        return all(input.has_types for input in self._inputs)

    def has_changed(self) -> bool:
        return any(input.has_changed() for input in self._inputs)

    def up_to_damage(self) -> Input:
        sound = [input.up_to_damage() for input in self._inputs]
        return self if all(map(operator.is_, sound, self._inputs)) else self._of(sound)

    def _blocks(self, options: ReadOptions) -> Iterator[tuple[Input, int, Block]]:
        for input in self._inputs:
            for raw, block in numbered_blocks(input, options):
                origin = raw.origin or input
                if fatal := [bad for bad in block.bad if not bad.skippable]:
                    raise origin.error(fatal[0])
                yield origin, raw.size, block


def _passed_on(origin: Input, size: int, block: Block, chosen: Int64s, bad: list[BadRecord]) -> RawBlock:
    taken = block.take(chosen)
    taken.bad, taken.advance = bad, 0  # its rows already count from the top of their file
    return RawBlock.parsed(taken, size * len(taken) // max(len(block), 1), 0, origin)


class PortionInput(_SomeRecords):
    """Empty and bad records do not count."""

    def __init__(self, inputs: list[Input], wanted: Portion) -> None:
        seed = wanted.seed if wanted.portion == "random" else 0
        super().__init__(inputs, [wanted.n_documents, wanted.fraction, wanted.portion, seed])
        self._wanted = wanted

    def _of(self, inputs: list[Input]) -> Input:
        return PortionInput(inputs, self._wanted)

    def read(self, options: ReadOptions, start: int = 0, stop: int | None = None) -> Iterator[RawBlock]:
        wanted = self._wanted
        options = dataclasses.replace(options, enough_records=wanted.prefix_length)
        total = wanted.prefix_length or sum(int(block.is_filled().sum()) for *_, block in self._blocks(options))
        count, seen = wanted.count(self.name, total), 0
        for input, size, block in self._blocks(options):
            documents = np.flatnonzero(block.is_filled())
            ranks = wanted.ranks(np.arange(seen, seen + len(documents)), total)
            seen += len(documents)
            chosen, is_last = documents[ranks < count], wanted.portion == "first" and seen >= count
            bad = [each for each in block.bad if not is_last or each.row < block.rows[chosen[-1]]]
            yield _passed_on(input, size, block, chosen, bad)
            if is_last:
                return
        wanted.count(self.name, seen)  # the first ones were not counted beforehand, and may be too few


class SliceInput(_SomeRecords):
    """Every record counts, as in `datasets`."""

    def __init__(self, inputs: list[Input], wanted: SplitSlice) -> None:
        super().__init__(inputs, ["slice", *wanted])
        self._wanted = wanted

    def _of(self, inputs: list[Input]) -> Input:
        return SliceInput(inputs, self._wanted)

    def pinned(self, options: ReadOptions) -> Input:
        return self._of([input.pinned(self._as_far_as_needed(options)) for input in self._inputs])

    def _as_far_as_needed(self, options: ReadOptions) -> ReadOptions:
        return dataclasses.replace(options, enough_records=None if self._wanted.needs_total else self._wanted.end)

    def read(self, options: ReadOptions, start: int = 0, stop: int | None = None) -> Iterator[RawBlock]:
        options, total, seen = self._as_far_as_needed(options), sys.maxsize, 0
        if self._wanted.needs_total:
            total = sum(len(block) + len(block.bad) for *_, block in self._blocks(options))
        wanted = self._wanted.of(self.name, total)
        for input, size, block in self._blocks(options):
            rows = np.concatenate([block.rows, np.array([each.row for each in block.bad], np.int64)])
            numbers = seen + rows.argsort(kind="stable").argsort()
            is_wanted, seen = (wanted.start <= numbers) & (numbers < wanted.stop), seen + len(rows)
            bad = list(itertools.compress(block.bad, is_wanted[len(block) :]))
            if is_wanted.any():
                yield _passed_on(input, size, block, np.flatnonzero(is_wanted[: len(block)]), bad)
            if seen >= wanted.stop:
                return
        self._wanted.of(self.name, seen)  # the rows may not have been counted beforehand, and may be too few

"""Some of the documents of other inputs: the first, the last, or a random choice. Empty records do not count."""

import dataclasses
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import digest
from tokenloom.errors import TokenloomError, and_more
from tokenloom.inputs.base import Input, RawBlock, numbered_blocks
from tokenloom.inputs.blocks import Block
from tokenloom.inputs.options import ReadOptions
from tokenloom.order.permutation import key_of, permute
from tokenloom.quantities import exact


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


class PortionInput(Input):
    row_word = "row"

    def __init__(self, inputs: list[Input], wanted: Portion) -> None:
        self._inputs, self._wanted = inputs, wanted
        self.name = inputs[0].name + and_more(1, len(inputs))
        self.size = 0
        seed = wanted.seed if wanted.portion == "random" else 0
        choice = [wanted.n_documents, wanted.fraction, wanted.portion, seed]
        self.version = digest([choice, [[input.name, input.size, input.version] for input in inputs]])

    def has_changed(self) -> bool:
        return any(input.has_changed() for input in self._inputs)

    def up_to_damage(self) -> Input:
        sound = [input.up_to_damage() for input in self._inputs]
        return self if all(map(operator.is_, sound, self._inputs)) else PortionInput(sound, self._wanted)

    def read(self, options: ReadOptions, start: int = 0, stop: int | None = None) -> Iterator[RawBlock]:
        wanted = self._wanted
        options = dataclasses.replace(options, enough_records=wanted.prefix_length)
        total = wanted.prefix_length or sum(int(block.is_filled().sum()) for *_, block in self._blocks(options))
        count = wanted.n_documents or math.floor(exact(wanted.fraction or 0) * total)
        if not 0 < count <= total:
            raise self._too_few(total)
        seen = 0
        for input, size, block in self._blocks(options):
            documents = np.flatnonzero(block.is_filled())
            ranks = np.arange(seen, seen + len(documents))
            if wanted.portion != "first":
                ranks = total - 1 - ranks if wanted.portion == "last" else permute(ranks, total, key_of(wanted.seed))
            seen += len(documents)
            chosen, is_last = documents[ranks < count], wanted.portion == "first" and seen >= count
            taken = block.take(chosen)
            taken.bad = [each for each in block.bad if not is_last or each.row < taken.rows[-1]]
            taken.advance = 0  # its rows already count from the top of their file
            yield RawBlock.parsed(taken, size * len(taken) // max(len(block), 1), 0, input)
            if is_last:
                return
        if seen < total:
            raise self._too_few(seen)

    def _blocks(self, options: ReadOptions) -> Iterator[tuple[Input, int, Block]]:
        for input in self._inputs:
            for raw, block in numbered_blocks(input, options):
                if fatal := [bad for bad in block.bad if not bad.skippable]:
                    raise input.error(fatal[0])
                yield input, raw.size, block

    def _too_few(self, total: int) -> TokenloomError:
        if self._wanted.n_documents:
            asked = f"n_documents is {self._wanted.n_documents:,}. Ask for at most {total:,}"
        else:
            asked = f"a fraction of {self._wanted.fraction} is less than one. Raise it"
        return TokenloomError(f"{self.name} has {total:,} documents, and {asked}.")

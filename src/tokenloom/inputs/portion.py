"""Some of the documents of other sources: the first, the last, or a random choice. Empty records do not count."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Bools, digest, text_buffers
from tokenloom.arrow_buffers import as_arrow
from tokenloom.errors import TokenloomError
from tokenloom.inputs.blocks import Block, RawBlock, ReadOptions, Source, numbered_blocks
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


def is_document(block: Block) -> Bools:
    if isinstance(block.values, pa.Array):
        return np.diff(text_buffers(block.values)[1]) > 0
    return np.array([not hasattr(first, "__len__") or len(first) > 0 for first, *_ in block.values], np.bool_)


class Selection(Source):
    row_word = "row"

    def __init__(self, sources: list[Source], wanted: Portion) -> None:
        self._sources, self._wanted = sources, wanted
        self.name = sources[0].name + f" and {len(sources) - 1} more" * (len(sources) > 1)
        self.size = 0
        seed = wanted.seed * (wanted.portion == "random")
        choice = [wanted.n_documents, wanted.fraction, wanted.portion, seed]
        self.version = digest([choice, [[source.name, source.size, source.version] for source in sources]])

    def has_changed(self) -> bool:
        return any(source.has_changed() for source in self._sources)

    def read(self, options: ReadOptions, start: int = 0, stop: int | None = None) -> Iterator[RawBlock]:
        wanted = self._wanted
        options = dataclasses.replace(options, enough_records=wanted.prefix_length)
        total = wanted.prefix_length or sum(int(is_document(block).sum()) for *_, block in self._blocks(options))
        count = wanted.n_documents or math.floor(exact(wanted.fraction or 0) * total)
        if not 0 < count <= total:
            raise self._too_few(total)
        seen = 0
        for source, size, block in self._blocks(options):
            documents = np.flatnonzero(is_document(block))
            ranks = np.arange(seen, seen + len(documents))
            if wanted.portion != "first":
                ranks = total - 1 - ranks if wanted.portion == "last" else permute(ranks, total, key_of(wanted.seed))
            seen += len(documents)
            chosen, is_last = documents[ranks < count], wanted.portion == "first" and seen >= count
            values = (
                block.values.take(as_arrow(chosen))
                if isinstance(block.values, pa.Array)
                else [block.values[k] for k in chosen]
            )
            bad = [each for each in block.bad if not is_last or each.row < block.rows[chosen[-1]]]
            parse = functools.partial(Block, values, block.rows[chosen], bad)
            yield RawBlock(parse, size * len(chosen) // max(len(block.rows), 1), 0, source)
            if is_last:
                return
        if seen < total:
            raise self._too_few(seen)

    def _blocks(self, options: ReadOptions) -> Iterator[tuple[Source, int, Block]]:
        for source in self._sources:
            for raw, block in numbered_blocks(source, options):
                if fatal := [bad for bad in block.bad if not bad.skippable]:
                    raise source.error(fatal[0])
                yield source, raw.size, block

    def _too_few(self, total: int) -> TokenloomError:
        if self._wanted.n_documents:
            asked = f"n_documents is {self._wanted.n_documents:,}. Ask for at most {total:,}"
        else:
            asked = f"a fraction of {self._wanted.fraction} is less than one. Raise it"
        return TokenloomError(f"{self.name} has {total:,} documents, and {asked}.")

"""The work that any thread may do: parse some blocks, tokenize them, and sort their documents into splits.

Small blocks, as small files give, share a task, since each call of the tokenizer has a fixed cost.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Int64s, groups
from tokenloom.documents import Documents
from tokenloom.inputs.base import RawBlock
from tokenloom.inputs.blocks import BadRecord, Block
from tokenloom.inputs.shard_bounds import BLOCKS_PER_TASK, FULL_TASK
from tokenloom.preparation.job import Job
from tokenloom.recipes.base import Tokenized


class PlacedBlock(NamedTuple):
    """A block, and where it stands in its unit."""

    range_number: int
    block_number: int
    raw: RawBlock


class Task(NamedTuple):
    blocks: list[PlacedBlock]
    size: int  # bytes of text; 0 for a fault, which must not wait while the reader looks for more


class BlockResult(NamedTuple):
    placed: PlacedBlock
    rows: dict[str, Int64s]  # of its documents, by split
    bad: list[BadRecord]
    advance: int


class TaskResult(NamedTuple):
    blocks: list[BlockResult]
    documents: dict[str, Documents]  # by split
    counts: Counter[str]


def gather(blocks: Iterable[PlacedBlock], most_bytes: int) -> Iterator[Task]:
    gathered: list[PlacedBlock] = []
    size = 0
    for placed in blocks:
        if gathered and not 0 < placed.raw.size <= most_bytes - size:
            yield Task(gathered, size)
            gathered, size = [], 0
        gathered.append(placed)
        size += placed.raw.size
        if not size or size > FULL_TASK * most_bytes or len(gathered) == BLOCKS_PER_TASK:
            yield Task(gathered, size)
            gathered, size = [], 0
    if gathered:
        yield Task(gathered, size)


def run_task(job: Job, task: Task) -> TaskResult:
    blocks = [placed.raw.parse() for placed in task.blocks]
    tokenized = job.recipe.tokenize(Block.join([block.without_stored() for block in blocks]))
    chosen = _by_split(job, tokenized)
    records = {split: tokenized.records[indices] for split, indices in chosen.items()}
    results, first = [], 0  # `first` is the index of a block's first record among those of all blocks
    for placed, block in zip(task.blocks, blocks, strict=True):
        end = first + len(block)
        rows = {split: block.rows[each[(first <= each) & (each < end)] - first] for split, each in records.items()}
        refused = [
            BadRecord.of(block.row_of(index - first, error.lines_before), error)
            for index, error in tokenized.refused.items()
            if first <= index < end
        ]
        results.append(BlockResult(placed, rows, sorted(block.bad + refused), block.advance))
        first = end
    counts = tokenized.counts + Counter(records=sum(len(block) + len(block.bad) for block in blocks))
    return TaskResult(results, {split: tokenized.documents.take(each) for split, each in chosen.items()}, counts)


def _by_split(job: Job, tokenized: Tokenized) -> dict[str, Int64s]:
    """The indices of each split's documents, for the splits that have any."""
    names, count = list(job.splits), len(tokenized.documents)
    if not count:
        return {}
    if len(names) == 1:
        return {names[0]: np.arange(count)}
    return {names[number]: indices for number, indices in groups(job.split_of(tokenized.contents()))}

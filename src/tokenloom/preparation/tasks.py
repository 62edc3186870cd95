"""The work that any thread may do: parse some blocks, tokenize them, and sort their documents into splits.

Small blocks, as small files give, share a task, since each call of the tokenizer has a fixed cost.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Int64s, groups
from tokenloom.arrow_buffers import as_arrow, as_flags
from tokenloom.documents import Documents
from tokenloom.inputs.base import RawBlock
from tokenloom.inputs.blocks import BadRecord, Block
from tokenloom.inputs.options import Field
from tokenloom.inputs.shard_bounds import BLOCKS_PER_TASK, FULL_TASK
from tokenloom.preparation.planning import Preparation, Unit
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
    placed: PlacedBlock  # without its content
    rows: dict[str, Int64s]  # of its documents, by split
    kept: dict[str, list[pa.Array]]  # their values of each kept field, by split
    bad: list[BadRecord]
    advance: int


class TaskResult(NamedTuple):
    blocks: list[BlockResult]
    documents: dict[str, Documents]  # by split
    counts: Counter[str]
    encoder: str  # asked for here, so that a process which only writes builds none


def unit_blocks(
    preparation: Preparation, unit: Unit, first_range: int = 0, first_block: int = 0
) -> Iterator[PlacedBlock]:
    """A unit's blocks, from a place in it on."""
    for number, (input, start, stop, _) in enumerate(unit.ranges[first_range:], first_range):
        for block, raw in enumerate(input.read(preparation.options, start, stop)):
            if (number, block) >= (first_range, first_block):
                yield PlacedBlock(number, block, raw)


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


def run_task(preparation: Preparation, task: Task) -> TaskResult:
    blocks = [placed.raw.parse() for placed in task.blocks]
    if preparation.split_by:
        blocks = [_with_a_value_of(preparation.split_by, block) for block in blocks]
    opens_unit = (task.blocks[0].range_number, task.blocks[0].block_number) == (0, 0)
    tokenize = preparation.recipe.tokenize_first if opens_unit else preparation.recipe.tokenize
    tokenized = tokenize(Block.join([block.without_stored() for block in blocks]))
    chosen = _by_split(preparation, task, blocks, tokenized)
    records = {split: tokenized.records[indices] for split, indices in chosen.items()}
    results, first = [], 0  # `first` is the index of a block's first record among those of all blocks
    for placed, block in zip(task.blocks, blocks, strict=True):
        end = first + len(block)
        own = {split: each[(first <= each) & (each < end)] - first for split, each in records.items()}
        rows = {split: block.rows[indices] for split, indices in own.items()}
        made = {field: pa.array(values[first:end], pa.string()) for field, values in tokenized.columns.items()}
        columns = [made[field] if field in made else block.stored(field) for field in preparation.kept]
        kept = {split: [column.take(as_arrow(own[split])) for column in columns] for split in own}
        refused = [
            BadRecord.of(block.row_of(index - first, error.lines_before), error)
            for index, error in tokenized.refused.items()
            if first <= index < end
        ]
        place = placed._replace(raw=placed.raw._replace(parse=_let_go))
        results.append(BlockResult(place, rows, kept, sorted(block.bad + refused), block.advance))
        first = end
    counts = tokenized.counts + Counter(records=sum(len(block) + len(block.bad) for block in blocks))
    for block in blocks:
        counts += block.counts
    documents = {split: tokenized.documents.take(each) for split, each in chosen.items()}
    return TaskResult(results, documents, counts, preparation.recipe.description)


def _let_go() -> Block:
    raise AssertionError("a result does not carry its input back")


def _with_a_value_of(field: Field, block: Block) -> Block:
    """The block, in which the records that have none are bad."""
    values = block.stored(field)
    if not values.null_count:
        return block
    has_one = as_flags(values.is_valid())
    taken = block.take(np.flatnonzero(has_one))
    reason = f'field "{field.name}", which `split_by` names, is missing or null.'
    taken.bad = block.bad + [BadRecord(row, reason) for row in block.rows[~has_one].tolist()]
    return taken


def _by_split(preparation: Preparation, task: Task, blocks: list[Block], tokenized: Tokenized) -> dict[str, Int64s]:
    """The indices of each split's documents, for the splits that have any."""
    names, count = list(preparation.splits), len(tokenized.documents)
    if not count:
        return {}
    if len(names) == 1:
        return {names[0]: np.arange(count)}
    if kept := [names.index(placed.raw.split) for placed in task.blocks if placed.raw.split]:
        numbers = np.repeat(kept, list(map(len, blocks)))[tokenized.records]
        return {names[number]: indices for number, indices in groups(numbers)}
    if preparation.split_by:
        values = [value for block in blocks for value in block.stored(preparation.split_by).to_pylist()]
        contents = [values[index].encode() for index in tokenized.records.tolist()]
    else:
        contents = tokenized.contents()
    return {names[number]: indices for number, indices in groups(preparation.split_of(contents))}

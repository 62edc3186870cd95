"""The work that any thread may do: parse some blocks, tokenize them, and sort their documents into splits.

Small blocks, as small files give, share a task, since each call of the tokenizer has a fixed cost. Their rows are kept
apart by adding `k * _ROWS_PER_PART` to those of the k-th.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Int64s
from tokenloom.documents import Documents
from tokenloom.inputs.blocks import BadRecord, Block, RawBlock
from tokenloom.preparation.job import Job

_ROWS_PER_PART = 1 << 48
_MOST_PARTS = 64


class Part(NamedTuple):
    piece: int
    block: int
    raw: RawBlock


class Task(NamedTuple):
    parts: list[Part]
    size: int  # bytes of text; 0 for a fault, which must not wait while the reader looks for more


class PartResult(NamedTuple):
    part: Part
    rows: dict[str, Int64s]  # of its documents, by split
    bad: list[BadRecord]
    advance: int


class Result(NamedTuple):
    parts: list[PartResult]
    documents: list[tuple[str, Documents]]  # with their split
    counts: Counter[str]


def gather(parts: Iterable[Part], most_bytes: int) -> Iterator[Task]:
    gathered: list[Part] = []
    size = 0
    for part in parts:
        if gathered and not 0 < part.raw.size <= most_bytes - size:
            yield Task(gathered, size)
            gathered, size = [], 0
        gathered.append(part)
        size += part.raw.size
        if not size or 4 * size > 3 * most_bytes or len(gathered) == _MOST_PARTS:
            yield Task(gathered, size)
            gathered, size = [], 0
    if gathered:
        yield Task(gathered, size)


def run_task(job: Job, task: Task) -> Result:
    result = Result([], [], Counter())
    parsed = [(part, part.raw.parse()) for part in task.parts]
    for _, alike in itertools.groupby(parsed, lambda pair: _kind(pair[1])):
        parts, blocks = zip(*alike, strict=True)
        tokenized = job.recipe.tokenize(_joined(blocks))
        documents, names = tokenized.documents, list(job.splits)
        by_split = {names[0]: (documents, tokenized.rows)}
        if len(names) > 1 and len(documents):
            numbers = job.split_of(tokenized.contents())
            chosen = {name: numbers == number for number, name in enumerate(names)}
            by_split = {name: (documents.select(keep), tokenized.rows[keep]) for name, keep in chosen.items()}
        result.documents.extend((name, each) for name, (each, _) in by_split.items() if len(each))
        result.counts.update(tokenized.counts, records=sum(len(block.rows) + len(block.bad) for block in blocks))
        for number, (part, block) in enumerate(zip(parts, blocks, strict=True)):
            rows = {name: _rows_of_part(each, number) for name, (_, each) in by_split.items()}
            refused = [bad for bad in tokenized.bad if bad.row // _ROWS_PER_PART == number]
            bad = sorted(block.bad + [each._replace(row=each.row % _ROWS_PER_PART) for each in refused])
            result.parts.append(PartResult(part, rows, bad, block.advance))
    return result


def _rows_of_part(rows: Int64s, number: int) -> Int64s:
    first, end = np.searchsorted(rows, [number * _ROWS_PER_PART, (number + 1) * _ROWS_PER_PART])
    return rows[first:end] - number * _ROWS_PER_PART


def _kind(block: Block) -> object:
    """Equal for blocks that can be joined. Only columns of text gain by it."""
    return block.plain_text if isinstance(block.values, pa.Array) else object()


def _joined(blocks: tuple[Block, ...]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    rows = np.concatenate([block.rows + number * _ROWS_PER_PART for number, block in enumerate(blocks)])
    return Block(pa.concat_arrays([block.values for block in blocks]), rows, plain_text=blocks[0].plain_text)

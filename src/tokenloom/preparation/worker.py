"""Run one work unit: read its blocks, have them tokenized, and commit shards each `shard_size` bytes of text."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from tokenloom.errors import TokenloomError
from tokenloom.preparation.engines.work import Mapper
from tokenloom.preparation.job import Job, Unit
from tokenloom.preparation.receipts import Cursor, Receipt, latest_receipt
from tokenloom.preparation.tasks import BlockResult, PlacedBlock, TaskResult, gather, run_task
from tokenloom.shards.description import shard_name
from tokenloom.shards.writer import ShardWriter
from tokenloom.tokenization.base import AuditMismatch

_MAX_COMMITS = 10**5  # shard names have five digits for it
_SKIP_ADVICE = "To leave out such records, pass --on-error skip."


def run_unit(job: Job, unit: Unit, mapper: Mapper, report: Callable[[int], None]) -> None:
    """Goes on from the unit's last commit. `report` is told how many of its stored bytes are done."""
    mismatches = 0
    while not (latest := latest_receipt(job.out, unit.number, unit.key)) or not latest.last:
        try:
            _Run(job, unit, latest, mismatches).run(mapper, report)
            break
        except AuditMismatch:  # the shards in hand are suspect; the encoder has turned to the reference
            mismatches = 1
    report(unit.size)


class _Run:
    def __init__(self, job: Job, unit: Unit, latest: Receipt | None, mismatches: int) -> None:
        self._job, self._unit = job, unit
        self._cursor = latest.cursor if latest else Cursor()
        self._receipt = Receipt(unit.number, latest.commit + 1 if latest else 0, unit.key)
        self._counts = Counter(audit_mismatches=mismatches)
        self._writers: dict[str, ShardWriter] = {}

    def run(self, mapper: Mapper, report: Callable[[int], None]) -> None:
        ranges, size = self._unit.ranges, 0
        before = np.cumsum([0, *(each.size for each in ranges)]).tolist()
        tasks = gather(self._blocks(dataclasses.replace(self._cursor)), self._job.options.block_bytes)
        try:
            for result in mapper(functools.partial(run_task, self._job), tasks):
                first, last = result.blocks[0].placed, result.blocks[-1].placed
                if size >= self._job.shard_size and self._receipt.commit + 1 < _MAX_COMMITS:
                    self._commit(first.range_number, last=False)
                    size = 0
                self._add(result)
                size += sum(each.placed.raw.size for each in result.blocks)
                report(min(before[last.range_number] + last.raw.position, before[last.range_number + 1]))
            self._commit(len(ranges), last=True)
        finally:
            for writer in self._writers.values():
                writer.discard()

    def _blocks(self, resume: Cursor) -> Iterator[PlacedBlock]:
        for number, (input, start, stop, _) in enumerate(self._unit.ranges[resume.range_number :], resume.range_number):
            for block, raw in enumerate(input.read(self._job.options, start, stop)):
                if (number, block) >= (resume.range_number, resume.blocks):
                    yield PlacedBlock(number, block, raw)

    def _add(self, result: TaskResult) -> None:
        for each in result.blocks:
            self._note_origins(each)
        for split, documents in result.documents.items():
            self._writer(split).add(documents)
        self._counts += result.counts

    def _writer(self, split: str) -> ShardWriter:
        if split not in self._writers:
            stem = f"{self._job.out}/{shard_name(split, self._unit.number, self._receipt.commit)}"
            self._writers[split] = ShardWriter(stem, split, self._job.format, self._job.recipe.facts)
        return self._writers[split]

    def _note_origins(self, result: BlockResult) -> None:
        """Where each document and each bad record came from. Unless it may be skipped, a bad record is an error."""
        placed = result.placed
        read = self._unit.ranges[placed.range_number]
        input = placed.raw.origin or read.input
        rows_before = self._cursor.rows if placed.range_number == self._cursor.range_number else 0
        after_unit = self._unit.number if read.start and input.row_word == "line" else None
        for bad in result.bad:
            if not (self._job.skip_bad and bad.skippable):
                remedy = _SKIP_ADVICE if bad.skippable and not bad.flag_advice else ""
                raise input.error(bad, rows_before + input.rows_before(read.start), remedy)
            place = {"source": input.name, "row_word": input.row_word, "row": rows_before + bad.row}
            self._receipt.bad.append(place | {"after_unit": after_unit, "reason": bad.message})
        for split, rows in result.rows.items():
            if len(rows):
                self._writer(split).origins.add(input.name, input.row_word, after_unit, rows + rows_before)
        self._cursor = Cursor(placed.range_number, placed.block_number + 1, rows_before + result.advance)

    def _commit(self, up_to_range: int, last: bool) -> None:
        for read in self._unit.ranges[: up_to_range + 1]:
            if read.input.has_changed():
                raise TokenloomError(f"{read.input.name} changed while it was read. Run again once it is complete.")
        receipt = self._receipt
        for split, writer in sorted(self._writers.items()):
            description, files = writer.commit()
            counts = {"documents": description.num_documents, "tokens": description.num_tokens}
            counts["trained_tokens"] = description.num_trained_tokens
            named = {"name": description.name, "split": split, "fingerprint": description.fingerprint}
            receipt.shards.append(named | {"counts": counts, "files": files})
        receipt.last, receipt.cursor, receipt.encoder = last, self._cursor, self._job.recipe.description
        receipt.counts = dict(sorted((+self._counts).items()))
        receipt.write(self._job.out)
        self._receipt = Receipt(receipt.unit, receipt.commit + 1, receipt.key)
        self._writers, self._counts = {}, Counter()

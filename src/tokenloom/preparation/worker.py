"""Run one work unit: read its blocks, have them tokenized, and commit a chunk each `shard_size` bytes of text."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from tokenloom.errors import TokenloomError
from tokenloom.preparation.job import Job, Unit
from tokenloom.preparation.receipts import Cursor, Receipt, latest_receipt
from tokenloom.preparation.tasks import Part, PartResult, Result, Task, gather, run_task
from tokenloom.shards.description import shard_name
from tokenloom.shards.writer import ShardWriter
from tokenloom.tokenization.base import AuditMismatch

_MAX_CHUNKS = 10**5  # shard names have five digits for it


# Like `map`. An engine may call the function on other threads, but keeps the order.
Mapper = Callable[[Callable[[Task], Result], Iterator[Task]], Iterator[Result]]


def run_unit(job: Job, unit: Unit, mapper: Mapper = map, report: Callable[[int], None] = lambda done: None) -> None:
    """Goes on from the unit's committed chunks. `report` is told how many of its stored bytes are done."""
    mismatches = 0
    while not (latest := latest_receipt(job.out, unit.number, unit.key)) or not latest.last:
        try:
            _Run(job, unit, latest, mismatches).run(mapper, report)
            break
        except AuditMismatch:  # the chunk in hand is suspect; the encoder has turned to the reference
            mismatches = 1
    report(unit.size)


class _Run:
    def __init__(self, job: Job, unit: Unit, latest: Receipt | None, mismatches: int) -> None:
        self._job, self._unit = job, unit
        self._cursor = latest.cursor if latest else Cursor()
        self._receipt = Receipt(unit.number, latest.chunk + 1 if latest else 0, unit.key)
        self._counts = Counter(audit_mismatches=mismatches)
        self._writers: dict[str, ShardWriter] = {}

    def run(self, mapper: Mapper, report: Callable[[int], None]) -> None:
        pieces, size = self._unit.pieces, 0
        before = np.cumsum([0, *(piece.size for piece in pieces)]).tolist()
        tasks = gather(self._parts(dataclasses.replace(self._cursor)), self._job.options.block_bytes)
        try:
            for result in mapper(functools.partial(run_task, self._job), tasks):
                first, last = result.parts[0].part, result.parts[-1].part
                if size >= self._job.shard_size and self._receipt.chunk + 1 < _MAX_CHUNKS:
                    self._commit(first.piece, last=False)
                    size = 0
                self._add(result)
                size += sum(each.part.raw.size for each in result.parts)
                report(min(before[last.piece] + last.raw.position, before[last.piece + 1]))
            self._commit(len(pieces), last=True)
        finally:
            for writer in self._writers.values():
                writer.discard()

    def _parts(self, resume: Cursor) -> Iterator[Part]:
        for number, piece in enumerate(self._unit.pieces[resume.piece :], resume.piece):
            for block, raw in enumerate(piece.source.read(self._job.options, piece.start, piece.stop)):
                if (number, block) >= (resume.piece, resume.blocks):
                    yield Part(number, block, raw)

    def _add(self, result: Result) -> None:
        for each in result.parts:
            self._note_origins(each)
        for split, documents in result.documents:
            self._writer(split).add(documents)
        self._counts += result.counts

    def _writer(self, split: str) -> ShardWriter:
        if split not in self._writers:
            stem = f"{self._job.out}/{shard_name(split, self._unit.number, self._receipt.chunk)}"
            self._writers[split] = ShardWriter(stem, split, self._job.format, self._job.recipe.facts)
        return self._writers[split]

    def _note_origins(self, result: PartResult) -> None:
        """Where each document and each bad record came from. Unless it may be skipped, a bad record is an error."""
        job, part = self._job, result.part
        piece = self._unit.pieces[part.piece]
        source = part.raw.origin or piece.source
        rows_before = self._cursor.rows if part.piece == self._cursor.piece else 0
        after_unit = self._unit.number if piece.start and source.row_word == "line" else None
        for bad in result.bad:
            if not (job.skip_bad and bad.skippable):
                remedy = "To leave out such records, pass --on-error skip." * (
                    bad.skippable and "Pass --" not in bad.reason
                )
                raise source.error(bad, rows_before + source.rows_before(piece.start), remedy)
            place = {"source": source.name, "row_word": source.row_word, "row": rows_before + bad.row}
            self._receipt.bad.append(place | {"after_unit": after_unit, "reason": bad.reason})
        for split, rows in result.rows.items():
            if len(rows):
                self._writer(split).origins.add(source.name, source.row_word, after_unit, rows + rows_before)
        self._cursor = Cursor(part.piece, part.block + 1, rows_before + result.advance)

    def _commit(self, up_to_piece: int, last: bool) -> None:
        for piece in self._unit.pieces[: up_to_piece + 1]:
            if piece.source.has_changed():
                raise TokenloomError(f"{piece.source.name} changed while it was read. Run again once it is complete.")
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
        self._receipt = Receipt(receipt.unit, receipt.chunk + 1, receipt.key)
        self._writers, self._counts = {}, Counter()

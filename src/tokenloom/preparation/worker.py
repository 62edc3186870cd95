"""Run one work unit: read its blocks, have them tokenized, and commit shards each `shard_size` bytes of text."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable

import numpy as np

from tokenloom.arrays import digest
from tokenloom.errors import TokenloomError
from tokenloom.inputs.base import Input
from tokenloom.inputs.blocks import BadRecord
from tokenloom.jobs.ledger import Ledger
from tokenloom.jobs.work import Mapper
from tokenloom.preparation.advice import command_for
from tokenloom.preparation.kept_columns import KeptRows, schema_text, tables_by_split
from tokenloom.preparation.planning import Preparation, Unit
from tokenloom.preparation.receipts import AUDIT_MISMATCHES, Cursor, ShardReceipt, SkipLog
from tokenloom.preparation.tasks import BlockResult, TaskResult, gather, run_task, unit_blocks
from tokenloom.shards.description import shard_name
from tokenloom.shards.writer import ShardWriter
from tokenloom.tokenization.base import AuditMismatch

_MAX_COMMITS = 10**5  # shard names have five digits for it
_SKIP_ADVICE = 'To leave out such records, pass `on_error="skip"`.'


class NeedsOtherFlags(TokenloomError):
    """A record has stopped the run, and the remedy may be to read all records in another way."""


class _Damaged(Exception):
    """Records that were read earlier may be garbled. `unit` reads only those that are not."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit


class UnitWork:
    """What an engine runs. Once the fast path has failed an audit, the units that follow leave it alone too."""

    def __init__(self, preparation: Preparation) -> None:
        self._preparation = preparation

    def __call__(self, unit: Unit, mapper: Mapper, report: Callable[[int], None]) -> None:
        """Goes on from the unit's last commit. `report` is told how many of its stored bytes are done."""
        ledger, is_checked = Ledger(self._preparation.out, ShardReceipt), False
        while not (latest := ledger.latest(unit)) or not latest.last:
            if latest and latest.is_by_reference and not self._preparation.is_by_reference:
                self._preparation = self._preparation.by_reference()
            try:
                _UnitWriter(self._preparation, unit, latest, is_checked).run(mapper, report)
                break
            except AuditMismatch:
                if not self._preparation.is_by_reference:
                    self._preparation = self._preparation.by_reference()
            except _Damaged as damaged:
                unit, is_checked = damaged.unit, True
            ledger.withdraw({unit.number})
        report(unit.size)


def check_again(preparation: Preparation, unit: Unit) -> None:
    """Read a unit that an earlier release committed, and stop at its first hazard."""
    lines = 0
    for placed in unit_blocks(preparation, unit):
        read, block = unit.ranges[placed.range_number], placed.raw.parse()
        input, lines = placed.raw.origin or read.input, lines if placed.block_number else 0
        for index, hazard in preparation.recipe.hazards_in(block.without_stored()).items():
            raise input.error(BadRecord.of(block.row_of(index, 0), hazard), lines + input.rows_before(read.start))
        lines += block.advance


class _Commit:
    """What has been written since the last commit."""

    def __init__(self, preparation: Preparation, receipt: ShardReceipt) -> None:
        self._preparation, self.receipt = preparation, receipt
        self.size = 0
        self.counts = Counter({AUDIT_MISMATCHES: int(preparation.is_by_reference)})
        self.checksums: list[str] = []
        self.kept: list[KeptRows] = []
        self.skips = SkipLog(f"{preparation.out}/{receipt.skip_log_name}")
        self._writers: dict[str, ShardWriter] = {}

    def writer(self, split: str) -> ShardWriter:
        if split not in self._writers:
            stem = f"{self._preparation.out}/{shard_name(split, self.receipt.unit, self.receipt.commit)}"
            self._writers[split] = ShardWriter(stem, split, self._preparation.format, self._preparation.recipe.facts)
        return self._writers[split]

    def write(self, cursor: Cursor, last: bool) -> None:
        receipt, tables = self.receipt, tables_by_split(self._preparation.kept, self.kept)
        for split, writer in sorted(self._writers.items()):
            description, files = writer.commit(tables.get(split))
            counts = {"documents": description.num_documents, "tokens": description.num_tokens}
            counts["trained_tokens"] = description.num_trained_tokens
            named = {"name": description.name, "split": split, "fingerprint": description.fingerprint}
            columns = {"columns": schema_text(tables[split])} if tables else {}
            receipt.shards.append(named | {"counts": counts, "files": files} | columns)
        receipt.last, receipt.cursor = last, cursor
        receipt.counts = dict(sorted((+self.counts).items()))
        receipt.skip_log, receipt.read = self.skips.commit(), digest(self.checksums)
        Ledger(self._preparation.out, ShardReceipt).write(receipt)

    def discard(self) -> None:
        self.skips.discard()
        for writer in self._writers.values():
            writer.discard()


class _UnitWriter:
    """One try at a unit, from its latest commit to its end."""

    def __init__(self, preparation: Preparation, unit: Unit, latest: ShardReceipt | None, is_checked: bool) -> None:
        """`is_checked` says that the unit's inputs already end before any damage."""
        self._preparation, self._unit, self._is_checked = preparation, unit, is_checked
        self._cursor = latest.cursor if latest else Cursor()
        self._open = _Commit(preparation, ShardReceipt(unit.number, latest.commit + 1 if latest else 0, unit.key))

    def run(self, mapper: Mapper, report: Callable[[int], None]) -> None:
        preparation, ranges = self._preparation, self._unit.ranges
        before = np.cumsum([0, *(each.size for each in ranges)]).tolist()
        blocks = unit_blocks(preparation, self._unit, self._cursor.range_number, self._cursor.blocks)
        try:
            for result in mapper(
                functools.partial(run_task, preparation), gather(blocks, preparation.options.block_bytes)
            ):
                first, last = result.blocks[0].placed, result.blocks[-1].placed
                if self._open.size >= preparation.shard_size and self._open.receipt.commit + 1 < _MAX_COMMITS:
                    self._commit(first.range_number, last=False)
                self._add(result)
                report(min(before[last.range_number] + last.raw.position, before[last.range_number + 1]))
            self._commit(len(ranges), last=True)
        finally:
            self._open.discard()

    def _add(self, result: TaskResult) -> None:
        for each in result.blocks:
            self._note_origins(each)
            self._open.size += each.placed.raw.size
            self._open.checksums.append(each.placed.raw.checksum)
        for split, documents in result.documents.items():
            self._open.writer(split).add(documents)
        self._open.counts += result.counts
        self._open.receipt.encoder = result.encoder

    def _note_origins(self, result: BlockResult) -> None:
        """Where each document and each bad record came from. Unless it may be skipped, a bad record is an error."""
        placed = result.placed
        read = self._unit.ranges[placed.range_number]
        input = placed.raw.origin or read.input
        rows_before = self._cursor.rows if placed.range_number == self._cursor.range_number else 0
        after_unit = self._unit.number if read.start and input.row_word == "line" else None
        for bad in result.bad:
            if not (self._preparation.skip_bad and bad.skippable):
                raise self._error(input, bad, rows_before + input.rows_before(read.start), result)
            if bad.ends_the_input:
                self._check_for_damage()
        self._open.skips.add(input, result.bad, rows_before, after_unit)
        for split, rows in result.rows.items():
            if len(rows):
                for name, row_word, stretch in input.origins(rows + rows_before):
                    self._open.writer(split).origins.add(name, row_word, after_unit, stretch)
                if self._preparation.kept:
                    self._open.kept.append(KeptRows(split, result.kept[split], input, read.start, rows + rows_before))
        self._cursor = Cursor(placed.range_number, placed.block_number + 1, rows_before + result.advance)

    def _error(self, input: Input, bad: BadRecord, rows_before: int, result: BlockResult) -> TokenloomError:
        reads_none = not result.placed.block_number and not any(map(len, result.rows.values()))
        if reads_none and not bad.is_a_hazard and (command := command_for(self._preparation, input)):
            bad = bad._replace(flag_advice=command)
        if bad.flag_advice:
            return NeedsOtherFlags(str(input.error(bad, rows_before)))
        return input.error(bad, rows_before, _SKIP_ADVICE if bad.skippable else "")

    def _check_for_damage(self) -> None:
        """Start the unit again if an input is damaged. All are checked at once, so that happens only one time."""
        if self._is_checked:
            return
        self._is_checked = True
        sound = [each._replace(input=each.input.up_to_damage()) for each in self._unit.ranges]
        if any(new.input is not old.input for new, old in zip(sound, self._unit.ranges, strict=True)):
            raise _Damaged(dataclasses.replace(self._unit, ranges=sound))

    def _commit(self, up_to_range: int, last: bool) -> None:
        for read in self._unit.ranges[: up_to_range + 1]:
            if read.input.has_changed():
                raise TokenloomError(f"{read.input.name} changed while it was read. Run again once it is complete.")
        self._open.write(self._cursor, last)
        self._open = _Commit(
            self._preparation, ShardReceipt(self._unit.number, self._open.receipt.commit + 1, self._unit.key)
        )

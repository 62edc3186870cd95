"""A source of very many documents, packed by best fit a group at a time. `order/grouping.py` says which and when."""

from collections.abc import Iterator
from dataclasses import astuple

import numpy as np

from tokenloom.arrays import Int64s, groups, offsets_of, ranges
from tokenloom.corpus.document_list import ArrayInMemory
from tokenloom.corpus.mix import Source
from tokenloom.corpus.stream import Stream
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.order import grouping
from tokenloom.order.draws import Epochs
from tokenloom.order.grouping import GROUP_ROWS, DocumentGroups, GroupedRows
from tokenloom.order.packing import best_fit_rows
from tokenloom.order.runs import Places, Runs
from tokenloom.sampling.packed import KeptWidths, Packed, PackingRules, Waste
from tokenloom.storage import overlapped


def may_be_grouped(source: Source, packing: str) -> bool:
    return packing == "best_fit" and source.stream.num_documents > grouping.MOST_DOCUMENTS_AT_ONCE


class _Group:
    """Some stretches of a source, as a stream of their own whose index is in memory."""

    def __init__(self, source: Stream, firsts: Int64s, ends: Int64s) -> None:
        stretches = zip(firsts.tolist(), ends.tolist(), strict=True)
        bounds = overlapped(lambda stretch: source.offset_range(*stretch), stretches, source.is_remote)
        self.documents = ranges(firsts, ends - firsts)
        ours = offsets_of(np.concatenate([each[1:] - each[:-1] for each in bounds]))
        self.stream = source.listed(ArrayInMemory(self.documents), ArrayInMemory(ours), fingerprint="")
        # For each stretch, what turns the place of a token here into its place in the source.
        self.shifts = np.array([each[0] for each in bounds]) - ours[:-1][:: grouping.STRETCH_DOCUMENTS]


class PackedInGroups(PicklesLightly):
    """It answers as `Packed` does. It holds the latest two groups, and a few counts of the others."""

    num_without_a_partner = 0  # in a group of this size, next to none

    def __init__(self, stream: Stream, seq_len: int, rules: PackingRules) -> None:
        self._stream, self._seq_len, self._rules = stream, seq_len, rules
        self.groups = DocumentGroups(stream.num_documents, stream.num_tokens // seq_len)
        self._counted: dict[int, tuple[Waste, int]] = {}
        self.rows = GroupedRows(self.groups.count, self._rows_in)

    @property
    def waste(self) -> Waste:
        wastes = (astuple(self._count(number)[0]) for number in range(self.groups.count))
        return Waste(*map(sum, zip(*wastes, strict=True)))

    @property
    def num_untrained(self) -> int:
        if self._rules.overlong != "truncate" or not any(shard.has_loss_mask for shard in self._stream.shards):
            return 0
        return sum(self._count(number)[1] for number in range(self.groups.count))

    def pieces(self, epochs: Epochs, rows: Int64s, within_documents: bool = False) -> tuple[Runs, Int64s]:
        parts, documents = [], [np.zeros(0, np.int64)]
        for number, places in groups(rows // GROUP_ROWS):
            group, packing = self._packed(number)
            runs, theirs = packing.pieces(epochs.pick(places), rows[places] % GROUP_ROWS, within_documents)
            shifts = 0 if within_documents else group.shifts[theirs // grouping.STRETCH_DOCUMENTS]
            parts.append(runs._replace(row=places[runs.row], start=runs.start + shifts))
            documents.append(group.documents[theirs])
        return Runs.join(parts), np.concatenate(documents)

    def places(self, epochs: Epochs, documents: Int64s, begins: Int64s, ends: Int64s) -> Places:
        numbers, within = self.groups.locate(documents)
        parts = []
        for number, at in groups(numbers):
            found = self._packed(number)[1].places(epochs.pick(at), within[at], begins[at], ends[at])
            parts.append(found._replace(which=at[found.which], row=number * GROUP_ROWS + found.row))
        return Places.join(parts)

    def cut_by(self, part: int) -> Iterator[Int64s]:
        for group, packing in map(self._packed, range(self.groups.count)):
            yield from (group.documents[documents] for documents in packing.cut_by(part))

    def _rows_in(self, number: int) -> int:
        return self._count(number)[0].rows

    def _count(self, number: int) -> tuple[Waste, int]:
        """A group's waste and its `num_untrained`. They take a fraction of the time that packing it does."""
        if number not in self._counted:
            kept = KeptWidths.of(self._group(number).stream, self._seq_len, self._rules)
            whole, rests = np.divmod(kept.widths, self._seq_len)
            rows = int(whole.sum(dtype=np.int64)) + best_fit_rows(rests, self._seq_len)
            self._counted[number] = kept.waste(rows, self._seq_len), kept.num_untrained
        return self._counted[number]

    def _group(self, number: int) -> _Group:
        return _Group(self._stream, *self.groups.stretches_of(number))

    def _packed(self, number: int) -> tuple[_Group, Packed]:
        held = self._held  # replaced whole and never changed, so threads need no lock
        if number not in held:
            group = self._group(number)
            latest = group, Packed(group.stream, self._seq_len, self._rules)
            held = vars(self)["_held"] = dict([*list(held.items())[-1:], (number, latest)])
        return held[number]

    @lazy
    def _held(self) -> dict[int, tuple[_Group, Packed]]:
        return {}

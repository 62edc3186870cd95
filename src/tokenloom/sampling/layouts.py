"""How a source's tokens are laid out in rows: cut from the joined stream, or packed as whole documents.

All sources of a mix share one address space, their streams back to back, so that a batch is planned in a few NumPy
calls however many sources it draws on. Each layout goes both ways: `runs` from rows to tokens, and `places` back.
"""

import copy
from abc import ABC, abstractmethod

import numpy as np

from tokenloom.arrays import Int64s, groups, offsets_of
from tokenloom.corpus.stream import Stream
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.order.document_shuffle import DocumentShuffle
from tokenloom.order.draws import Epochs
from tokenloom.order.permutation import Keys
from tokenloom.order.runs import Places, Runs, windows_over
from tokenloom.sampling.packed import KeptWidths, Packed, PackingRules, Waste
from tokenloom.sampling.packed_in_groups import PackedInGroups

_DOCUMENTS_PER_SEARCH = 64  # to read the bounds of so many costs as much as to search for one


class Layout(PicklesLightly, ABC):
    rows_per_epoch: Int64s  # of each source; 0 for one that is packed in groups, whose rows are counted on demand

    def __init__(self, streams: list[Stream], seq_len: int) -> None:
        self._streams, self._seq_len = streams, seq_len
        self._sizes = np.array([stream.num_tokens for stream in streams], np.int64)
        self._bases = offsets_of(self._sizes)

    @abstractmethod
    def runs(self, epochs: Epochs, rows: Int64s) -> Runs:
        """The runs of a row of each epoch. The result numbers the rows by their place in `rows`."""

    @abstractmethod
    def places(self, source: int, epochs: Epochs, documents: Int64s, begins: Int64s, ends: Int64s) -> Places:
        """Where tokens `[begin, end)` of each of a source's documents lie, each in its own epoch."""

    @abstractmethod
    def inputs(self, source: int, epochs: Epochs, rows: Int64s) -> tuple[Runs, Int64s]:
        """The inputs of rows as runs that each count from the start of one of the source's documents; and those.

        Where an epoch is concatenated, the row after its last stands for its tail: the tokens that are no input.
        """

    def kept_lengths(self, source: int, documents: Int64s) -> Int64s:
        """How many tokens of these documents each epoch has, its tail included."""
        return self._streams[source].lengths_of(documents)

    def tracing_order(self, source: int, documents: Int64s) -> Int64s:
        """In which order to give these documents to `places`, if that is done a block at a time."""
        return np.arange(len(documents))

    @abstractmethod
    def keeping_tails(self) -> "Layout":
        """For one pass in order: the same, with a last window that takes the tokens which fill no whole one."""

    @property
    def packed(self) -> dict[int, Packed | PackedInGroups]:
        """The sources that are packed whole."""
        return {}


class Concat(Layout):
    """Windows of `seq_len + 1` tokens that overlap by one. A later epoch starts at another token and wraps round."""

    def __init__(self, streams: list[Stream], seq_len: int, keep_tail: bool = False) -> None:
        super().__init__(streams, seq_len)
        self._keep_tail = keep_tail
        rounding_up = seq_len - 1 if keep_tail else 0
        self.rows_per_epoch = np.maximum(self._sizes - 1 + rounding_up, 0) // seq_len

    def runs(self, epochs: Epochs, rows: Int64s) -> Runs:
        sizes, bases = self._sizes[epochs.source], self._bases[epochs.source]
        start = (self._rotations(epochs) + rows * self._seq_len) % sizes
        length = np.minimum(sizes - start, self._seq_len + 1)
        places = np.arange(len(rows))
        runs = Runs(places, np.zeros_like(places), bases + start, length)
        wrapped = np.flatnonzero(length <= self._seq_len)
        if self._keep_tail or not len(wrapped):
            return runs
        return Runs.join([runs, Runs(places, length, bases, self._seq_len + 1 - length).pick(wrapped)])

    def places(self, source: int, epochs: Epochs, documents: Int64s, begins: Int64s, ends: Int64s) -> Places:
        size, rows = int(self._sizes[source]), int(self.rows_per_epoch[source])
        low = (self._positions(source, epochs, documents) + begins) % size
        high = low + ends - begins
        before_the_end = windows_over(low, np.minimum(high, size), self._seq_len, rows)
        return Places.join([before_the_end, windows_over(np.zeros_like(low), high - size, self._seq_len, rows)])

    def inputs(self, source: int, epochs: Epochs, rows: Int64s) -> tuple[Runs, Int64s]:
        size, windows = int(self._sizes[source]), self._input_windows(source, rows)
        runs, _ = windows._replace(start=windows.start + self._rotations(epochs)).cut_at(np.arange(3) * size)
        runs = runs._replace(start=runs.start % size)
        return _by_document(self._streams[source], runs)

    def keeping_tails(self) -> "Concat":
        return Concat(self._streams, self._seq_len, keep_tail=True)

    def waste(self, source: int) -> Waste:
        bounds, rows = offsets_of(self._streams[source].compact_lengths()), int(self.rows_per_epoch[source])
        cut = np.count_nonzero(bounds[:-1] // self._seq_len < (bounds[1:] - 1) // self._seq_len)
        return Waste(rows, 0, int(cut), 0, max(int(bounds[-1]) - 1 - rows * self._seq_len, 0))

    def _input_windows(self, source: int, rows: Int64s) -> Runs:
        """Counted in the tokens of the epoch."""
        starts, places = rows * self._seq_len, np.arange(len(rows))
        return Runs(places, np.zeros_like(places), starts, np.minimum(self._sizes[source] - starts, self._seq_len))

    def _rotations(self, epochs: Epochs) -> Int64s:
        is_rotated = epochs.is_shuffled & (epochs.number > 0)
        return np.where(is_rotated, (epochs.key >> 1).astype(np.int64) % self._sizes[epochs.source], 0)

    def _positions(self, source: int, epochs: Epochs, documents: Int64s) -> Int64s:
        """How many tokens of its epoch come before each document, modulo the size of the source."""
        return self._streams[source].offsets(documents) - self._rotations(epochs)


def _by_document(stream: Stream, runs: Runs) -> tuple[Runs, Int64s]:
    """Runs of a stream as `inputs` gives them. Where they lie close together, no document is searched for."""
    if not len(runs.start):
        return runs, runs.start
    first, last = stream.document_at(np.array([runs.start.min(), (runs.start + runs.length).max() - 1])).tolist()
    if last - first > _DOCUMENTS_PER_SEARCH * len(runs.start):
        runs, documents = runs.cut(stream.document_at, stream.offsets)
        return runs._replace(start=runs.start - stream.offsets(documents)), documents
    bounds = stream.offset_range(first, last + 1)
    runs, documents = runs.cut_at(bounds)
    return runs._replace(start=runs.start - bounds[documents]), first + documents


class ShuffledConcat(Concat):
    """The same windows, cut from documents that each shuffled epoch joins in an order of its own."""

    def __init__(self, streams: list[Stream], seq_len: int, keys: Keys) -> None:
        super().__init__(streams, seq_len)
        self._keys = keys

    def runs(self, epochs: Epochs, rows: Int64s) -> Runs:
        in_order = np.flatnonzero(~epochs.is_shuffled)
        plain = super().runs(epochs.pick(in_order), rows[in_order])
        parts = [plain._replace(row=in_order[plain.row])]
        for source, key, places in epochs.shuffled():
            width = np.full_like(places, self._seq_len + 1)
            windows = Runs(places, np.zeros_like(places), rows[places] * self._seq_len, width)
            runs, documents = self._shuffle(source).pieces(windows, key)
            firsts = self._bases[source] + self._streams[source].offsets(documents)
            parts.append(runs._replace(start=firsts + runs.start))
        return Runs.join(parts)

    def inputs(self, source: int, epochs: Epochs, rows: Int64s) -> tuple[Runs, Int64s]:
        in_order, windows = np.flatnonzero(~epochs.is_shuffled), self._input_windows(source, rows)
        plain, documents = super().inputs(source, epochs.pick(in_order), rows[in_order])
        parts = [(plain._replace(row=in_order[plain.row]), documents)]
        parts += [self._shuffle(source).pieces(windows.pick(places), key) for _, key, places in epochs.shuffled()]
        return Runs.join([runs for runs, _ in parts]), np.concatenate([documents for _, documents in parts])

    def _positions(self, source: int, epochs: Epochs, documents: Int64s) -> Int64s:
        positions = self._streams[source].offsets(documents)
        for _, key, places in epochs.shuffled():
            positions[places] = self._shuffle(source).positions(documents[places], key)
        return positions

    def _shuffle(self, source: int) -> DocumentShuffle:
        if source not in self._shuffles:
            self._shuffles[source] = DocumentShuffle(self._streams[source].compact_lengths(), int(self._keys[source]))
        return self._shuffles[source]

    @lazy
    def _shuffles(self) -> dict[int, DocumentShuffle]:
        """Of the sources drawn so far."""
        return {}


class WholeDocuments(Layout):
    """Rows of whole documents for the sources that have `rules`, and the windows of `others` for the rest."""

    def __init__(self, streams: list[Stream], seq_len: int, rules: dict[int, PackingRules], others: Concat) -> None:
        super().__init__(streams, seq_len)
        self._rules, self._others = rules, others
        self._is_packed = np.array([source in rules for source in range(len(streams))])
        # These go into a pickle, as they are small and know the rows that were counted.
        self._in_groups = {n: PackedInGroups(streams[n], seq_len, each) for n, each in rules.items() if each.in_groups}
        self.rows_per_epoch = self._rows_beside(others)

    @lazy
    def _packed(self) -> dict[int, Packed | PackedInGroups]:
        return {
            source: self._in_groups.get(source) or Packed(self._streams[source], self._seq_len, rules)
            for source, rules in self._rules.items()
        }

    @property
    def packed(self) -> dict[int, Packed | PackedInGroups]:
        return self._packed

    def keeping_tails(self) -> Layout:
        layout = copy.copy(self)
        vars(layout)["_packed"] = self._packed  # a copy leaves out what is lazy, as a pickle does
        layout._others = self._others.keeping_tails()
        layout.rows_per_epoch = self._rows_beside(layout._others)
        return layout

    def runs(self, epochs: Epochs, rows: Int64s) -> Runs:
        is_packed, parts = self._is_packed[epochs.source], []
        whole, cut = np.flatnonzero(is_packed), np.flatnonzero(~is_packed)
        if len(cut):
            runs = self._others.runs(epochs.pick(cut), rows[cut])
            parts.append(runs._replace(row=cut[runs.row]))
        for source, of_source in groups(epochs.source[whole]):
            places = whole[of_source]
            runs, _ = self._packed[source].pieces(epochs.pick(places), rows[places])
            parts.append(runs._replace(row=places[runs.row], start=self._bases[source] + runs.start))
        return Runs.join(parts)

    def places(self, source: int, epochs: Epochs, documents: Int64s, begins: Int64s, ends: Int64s) -> Places:
        if source in self._rules:
            return self._packed[source].places(epochs, documents, begins, ends)
        return self._others.places(source, epochs, documents, begins, ends)

    def inputs(self, source: int, epochs: Epochs, rows: Int64s) -> tuple[Runs, Int64s]:
        if source not in self._rules:
            return self._others.inputs(source, epochs, rows)
        runs, documents = self._packed[source].pieces(epochs, rows, within_documents=True)
        return runs._replace(length=np.minimum(runs.length, self._seq_len)), documents

    def kept_lengths(self, source: int, documents: Int64s) -> Int64s:
        lengths = super().kept_lengths(source, documents)
        if source not in self._rules or self._rules[source].overlong == "split":
            return lengths
        kept = KeptWidths.of(self._streams[source].select(documents), self._seq_len, self._rules[source])
        return np.minimum(lengths, kept.widths.astype(np.int64))

    def tracing_order(self, source: int, documents: Int64s) -> Int64s:
        if source not in self._in_groups:
            return super().tracing_order(source, documents)
        return np.argsort(self._in_groups[source].groups.locate(documents)[0], kind="stable")  # each is packed once

    def _rows_beside(self, others: Concat) -> Int64s:
        rows = others.rows_per_epoch.copy()
        for source, each in self._packed.items():
            rows[source] = 0 if source in self._in_groups else each.waste.rows
        return rows

"""One source's documents, packed whole into rows.

A document's width is the room that it takes: its tokens, and the padding that rounds them up to a multiple. A wide
document fills whole rows, and what is left of it is its rest. Only rests share rows; a short document is all rest.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, distinct, groups, numbers_in_blocks, offsets_of, ranges
from tokenloom.corpus.stream import Stream
from tokenloom.lazy import lazy
from tokenloom.order.draws import Epochs
from tokenloom.order.packing import Trades, best_fit, compact_offsets, next_fit
from tokenloom.order.runs import Places, Runs, rounded_up, windows_over

_AT_ONCE = 1 << 16  # documents or rows, in a pass over all of them
_TOKENS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Waste:
    """What a packing does to one epoch of a source."""

    rows: int
    padding_tokens: int
    cut_documents: int
    dropped_documents: int
    dropped_tokens: int


class PackingRules(NamedTuple):
    """How one source is packed."""

    in_order: bool  # or else by best fit
    overlong: str
    multiple: int  # of which every width is one
    keep_untrained: bool
    shuffle_documents: bool
    in_groups: bool


def documents_in(stream: Stream, is_wanted_shard: list[bool], documents: Int64s) -> Int64s:
    """The places in `documents` of those that lie in a wanted shard. A joined one does if any of its parts does."""
    if all(is_wanted_shard) or not any(is_wanted_shard):
        return np.arange(len(documents) if any(is_wanted_shard) else 0)
    if stream.has_parts:
        parts = stream.parts_of(documents)
        return distinct(parts.owner[np.array(is_wanted_shard)[parts.place]])
    return np.flatnonzero(np.array(is_wanted_shard)[stream.locate(documents)[0]])


def chosen_lengths(stream: Stream, documents: Int64s) -> Int64s:
    """The tokens in the first half of each preference pair; 0 for any other document."""
    lengths = np.zeros_like(documents)
    places, numbers = stream.locate(documents)
    for place, at in groups(places):
        if stream.shards[place].holds_pairs:
            lengths[at] = stream.shards[place].pair_bounds(numbers[at])
    return lengths


def widths_of(stream: Stream, documents: Int64s, multiple: int) -> Int64s:
    """The room that each document takes. Each half of a pair is a sequence, and so is padded by itself."""
    lengths = stream.lengths_of(documents)
    chosen = chosen_lengths(stream, documents) if _has_padded_halves(stream, multiple) else np.zeros_like(lengths)
    return rounded_up(chosen, multiple) + rounded_up(lengths - chosen, multiple)


def _has_padded_halves(stream: Stream, multiple: int) -> bool:
    return multiple > 1 and any(shard.holds_pairs for shard in stream.shards)


class KeptWidths(NamedTuple):
    """What the rules for long documents leave of a stream."""

    widths: Array  # of each document; 0 if it is dropped
    tokens: int
    dropped_tokens: int
    cut_documents: int
    dropped_documents: int
    num_untrained: int  # documents that `overlong="truncate"` leaves with no target

    @classmethod
    def of(cls, stream: Stream, seq_len: int, rules: PackingRules) -> "KeptWidths":
        widths = stream.compact_lengths()
        widest = max(int(widths.max(initial=0)) + 2 * (rules.multiple - 1), seq_len)
        widths = widths.astype(np.min_scalar_type(widest), copy=False)
        tokens = cut = dropped = num_untrained = 0
        for first in range(0, len(widths), _AT_ONCE):
            block = widths[first : first + _AT_ONCE]
            lengths = block.copy()
            if rules.multiple > 1:
                block[:] = widths_of(stream, first + np.arange(len(block)), rules.multiple)
            long = np.flatnonzero(block > seq_len)
            left_out = long if rules.overlong == "drop" else long[:0]
            if rules.overlong == "truncate":
                block[long] = lengths[long] = seq_len
                untrained = _without_a_target(stream, first + long, seq_len)
                left_out = left_out if rules.keep_untrained else untrained - first
                num_untrained += len(untrained)
            block[left_out] = lengths[left_out] = 0
            cut, dropped = cut + len(long) - len(left_out), dropped + len(left_out)
            tokens += int(lengths.sum(dtype=np.int64))
        return cls(widths, tokens, stream.num_tokens - tokens, cut, dropped, num_untrained)

    def waste(self, rows: int, seq_len: int) -> Waste:
        padding = rows * seq_len - self.tokens
        return Waste(rows, padding, self.cut_documents, self.dropped_documents, self.dropped_tokens)


def _without_a_target(stream: Stream, documents: Int64s, seq_len: int) -> Int64s:
    """Of these long documents, those that take no loss within their first row."""
    step = _TOKENS_AT_ONCE // seq_len + 1
    masked = documents[documents_in(stream, [shard.has_loss_mask for shard in stream.shards], documents)]
    has_target = np.zeros(len(masked), np.bool_)
    for first in range(0, len(masked), step):
        some = masked[first : first + step]
        begins = stream.offsets(some)
        kept = stream.take_parts(some, begins, begins + seq_len, masks=True)
        has_target[first : first + step] = kept.trained.reshape(-1, seq_len)[:, 1:].any(axis=1)
    return masked[~has_target]


class Packed:
    """By best fit, all whole rows come before the rows of rests. In order, each stands where its document does.

    Only numbers of documents are held. Where each lies is looked up in the stream when its row is read.
    """

    def __init__(self, stream: Stream, seq_len: int, rules: PackingRules) -> None:
        self._stream, self._seq_len, self._rules = stream, seq_len, rules
        self._has_padded_halves = _has_padded_halves(stream, rules.multiple)
        kept = KeptWidths.of(stream, seq_len, rules)
        widths, kept = kept.widths, kept._replace(widths=np.zeros(0))  # so that their memory can be given back
        self._whole_bounds = compact_offsets(widths // seq_len)  # the running count of each document's whole rows
        self._whole_rows = int(self._whole_bounds[-1])
        rests = (widths % seq_len).astype(np.min_scalar_type(seq_len))
        in_order = next_fit(widths, seq_len) if rules.in_order else None
        del widths
        self._row_bounds, self._documents = in_order or best_fit(rests, seq_len)
        self._trades = Trades(rests) if rules.shuffle_documents else None
        self.num_without_a_partner = self._trades.num_without_a_partner if self._trades else 0
        self.waste = kept.waste(self._whole_rows + len(self._row_bounds) - 1, seq_len)
        self.num_untrained = kept.num_untrained

    def pieces(self, epochs: Epochs, rows: Int64s, within_documents: bool = False) -> tuple[Runs, Int64s]:
        """The runs of these rows, which are numbered by their place in `rows`, and the document of each.

        They count the stream's tokens, or with `within_documents`, those of their documents.
        """
        is_whole, numbers = self._numbers_of(rows)
        whole, packed = np.flatnonzero(is_whole), np.flatnonzero(~is_whole)
        long_documents = _interval_of(self._whole_bounds, numbers[whole])
        begin, end = self._extents(long_documents)
        start = begin + (numbers[whole] - self._whole_bounds[long_documents].astype(np.int64)) * self._seq_len
        # Where a document goes on, its next token is a target.
        longest = self._seq_len + 1 if self._rules.overlong == "split" else self._seq_len
        whole_runs = Runs(whole, np.zeros_like(start), start, np.minimum(end - start, longest))

        runs, slots, rests = self._rests_in(numbers[packed])
        runs, documents = runs._replace(row=packed[runs.row]), self._documents[slots].astype(np.int64)
        if self._trades:
            documents = self._traded(documents, rests, epochs.pick(runs.row))
            runs = Runs(runs.row, runs.column, *self._rest_tokens(documents))
        runs, documents = Runs.join([whole_runs, runs]), np.append(long_documents, documents)
        if within_documents:
            runs = runs._replace(start=runs.start - self._stream.offsets(documents))
        return self._with_halves_apart(runs, documents) if self._has_padded_halves else (runs, documents)

    def places(self, epochs: Epochs, documents: Int64s, begins: Int64s, ends: Int64s) -> Places:
        """Where tokens `[begin, end)` of each document lie in its epoch."""
        if not self._has_padded_halves:
            return self._places(epochs, documents, begins, ends)
        chosen = chosen_lengths(self._stream, documents)
        gaps = -chosen % self._rules.multiple
        first_halves = self._places(epochs, documents, begins, np.minimum(ends, chosen))
        second_halves = self._places(epochs, documents, np.maximum(begins, chosen) + gaps, ends + gaps)
        return Places.join([first_halves, second_halves])

    def cut_by(self, part: int) -> Iterator[Int64s]:
        """The documents that a row's being served in parts of this length would cut, each once."""
        found = [np.flatnonzero(np.diff(self._whole_bounds))]
        for rows in numbers_in_blocks(len(self._row_bounds) - 1, _AT_ONCE):
            runs, slots, _ = self._rests_in(rows)
            found.append(self._documents[slots[runs.column % part + runs.length > part]].astype(np.int64))
        yield np.unique(np.concatenate(found))

    def _places(self, epochs: Epochs, documents: Int64s, begins: Int64s, ends: Int64s) -> Places:
        """`places`, for ranges that are counted within each document's width."""
        first_rows, end_rows = self._whole_bounds[np.stack([documents, documents + 1])].astype(np.int64)
        before_the_rest = (end_rows - first_rows) * self._seq_len
        widths = widths_of(self._stream, documents, self._rules.multiple)
        if self._rules.overlong != "split":
            widths = np.where(widths > self._seq_len, before_the_rest, widths)
        ends, rests = np.minimum(ends, widths), widths - before_the_rest
        whole = windows_over(begins, ends, self._seq_len, end_rows - first_rows)
        whole = whole._replace(row=self._rows_of_whole(whole.row + first_rows[whole.which]))

        low, high = np.maximum(begins - before_the_rest, 0), ends - before_the_rest
        which = np.flatnonzero(low < high)
        slots = self._slot_of[self._traded(documents[which], rests[which], epochs.pick(which), backwards=True)]
        numbers = _interval_of(self._row_bounds, slots)
        runs, their_slots, _ = self._rests_in(np.unique(numbers))
        columns = runs.column[np.searchsorted(their_slots, slots)]
        rows = self._rows_of_rests[numbers] if self._rules.in_order else self._whole_rows + numbers
        return Places.join([whole, Places(which, rows, columns + low[which], columns + high[which])])

    def _numbers_of(self, rows: Int64s) -> tuple[Bools, Int64s]:
        """Whether each row is a whole one, and its number among the rows of its kind."""
        if not self._rules.in_order:
            return rows < self._whole_rows, np.where(rows < self._whole_rows, rows, rows - self._whole_rows)
        rests_before = self._rows_of_rests.searchsorted(rows)
        is_whole = self._rows_of_rests.searchsorted(rows, "right") == rests_before
        return is_whole, np.where(is_whole, rows - rests_before, rests_before)

    def _rows_of_whole(self, numbers: Int64s) -> Int64s:
        if not self._rules.in_order:
            return numbers
        return numbers + self._whole_rows_before.searchsorted(numbers, "right")

    @lazy
    def _whole_rows_before(self) -> Int64s:
        """In order: how many come before each row of rests."""
        return self._whole_bounds[1:][self._documents[self._row_bounds[:-1]]].astype(np.int64)

    @lazy
    def _rows_of_rests(self) -> Int64s:
        """In order: where each stands among all rows."""
        return self._whole_rows_before + np.arange(len(self._whole_rows_before))

    def _rests_in(self, numbers: Int64s) -> tuple[Runs, Int64s, Int64s]:
        """The runs of rows of rests before any trade, and each one's place in `_documents` and width."""
        first, end = self._row_bounds[np.stack([numbers, numbers + 1])].astype(np.int64)
        owners, slots = np.repeat(np.arange(len(numbers)), end - first), ranges(first, end - first)
        documents = self._documents[slots].astype(np.int64)
        starts, lengths = self._rest_tokens(documents)
        multiple = self._rules.multiple
        widths = lengths if multiple == 1 else widths_of(self._stream, documents, multiple) % self._seq_len
        running = offsets_of(widths)
        columns = running[:-1] - running[offsets_of(end - first)[owners]]
        return Runs(owners, columns, starts, lengths), slots, widths

    def _rest_tokens(self, documents: Int64s) -> tuple[Int64s, Int64s]:
        """Where the rest of each document starts in the stream, and its length."""
        begins, ends = self._extents(documents)
        lengths = (ends - begins) % self._seq_len
        return ends - lengths, lengths

    def _with_halves_apart(self, runs: Runs, documents: Int64s) -> tuple[Runs, Int64s]:
        """Each pair's run as two, of which the second begins at a multiple."""
        chosen = chosen_lengths(self._stream, documents)
        columns = runs.column + rounded_up(chosen, self._rules.multiple)
        second_halves = Runs(runs.row, columns, runs.start + chosen, runs.length - chosen)
        pairs = np.flatnonzero(chosen)
        halves = Runs.join([runs._replace(length=chosen).pick(pairs), second_halves])
        return halves, np.append(documents[pairs], documents)

    def _traded(self, documents: Int64s, rests: Int64s, epochs: Epochs, backwards: bool = False) -> Int64s:
        if not self._trades:
            return documents
        return np.where(epochs.is_shuffled, self._trades.partners(documents, rests, epochs.key, backwards), documents)

    def _extents(self, documents: Int64s) -> Int64s:
        return self._stream.offsets(np.stack([documents, documents + 1]))

    @lazy
    def _slot_of(self) -> Array:
        """The inverse of `_documents`. Training never needs it."""
        slots = np.zeros(self._stream.num_documents, self._documents.dtype)
        slots[self._documents] = np.arange(len(self._documents), dtype=slots.dtype)
        return slots


def _interval_of(bounds: Array, numbers: Array) -> Int64s:
    # With numbers of a wider type, NumPy would convert all the bounds at each call.
    return bounds.searchsorted(numbers.astype(bounds.dtype), "right") - 1

"""Sample i as a pure function of the data, the seed and i; and from a token back to the samples that hold it.

The order is one of windows. A window is a sample, unless `max_seq_len` makes it longer: then consecutive samples are
its consecutive parts, so the same tokens come in the same order at every `seq_len`.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from tokenloom.arrays import Bools, Int64s, numbers_in_blocks, offsets_of
from tokenloom.corpus.address_space import AddressSpace
from tokenloom.corpus.document_set import overlap_test
from tokenloom.corpus.mix import Mix, Source
from tokenloom.corpus.stream import Stream
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.hazards import Allowed
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.order.draws import Drawing, Epochs
from tokenloom.order.interleaving import MAX_SAMPLES, Schedule
from tokenloom.order.permutation import key_of
from tokenloom.order.runs import Places, windows_over
from tokenloom.sampling import checks
from tokenloom.sampling.layouts import Concat, Layout, ShuffledConcat, WholeDocuments
from tokenloom.sampling.packed import PackingRules
from tokenloom.sampling.packed_in_groups import PackedInGroups, may_be_grouped
from tokenloom.sampling.provenance import Piece, Provenance
from tokenloom.sampling.rows import Rows
from tokenloom.settings.datasets import Sampling

_AT_ONCE = 1 << 16  # documents, each in one epoch, that are traced to their samples in one step
_MAX_TRACED = 1 << 28


class _ShutOut(PicklesLightly):
    """Excluded documents. Like a stage, an exclusion holds from the first sample that starts at or after its token."""

    def __init__(self, stream: Stream, exclusions: list[tuple[int, Stream]], seq_len: int) -> None:
        self._stream = stream
        self._exclusions = [(min(-(-tokens // seq_len), MAX_SAMPLES), shut_out) for tokens, shut_out in exclusions]
        self.first_sample = min((first for first, _ in self._exclusions), default=MAX_SAMPLES)

    def first_samples(self, documents: Int64s) -> Int64s:
        """For each document of the stream, the sample from which it is shut out; `MAX_SAMPLES` if it never is."""
        firsts = np.full(len(documents), MAX_SAMPLES)
        for first, is_shut_out in self._tests:
            firsts[is_shut_out(documents) & (firsts > first)] = first
        return firsts

    @lazy
    def _tests(self) -> list[tuple[int, Callable[[Int64s], Bools]]]:
        return [(first, overlap_test(self._stream, shut_out)) for first, shut_out in self._exclusions]


class Order(PicklesLightly):
    """The machinery behind `Samples`, which the loader and the planner also use.

    `sources` are those that some stage draws on. `stages`, `schedule` and `layout` count windows.

    Attributes:
        packings: of each source. `given_packing` is the argument, and `packing` the one that all have, or "mixed".
    """

    def __init__(self, mix: Mix, seq_len: int, sampling: Sampling) -> None:
        packing, overlong, max_seq_len = sampling.packing, sampling.overlong, sampling.max_seq_len
        drawn = [n for n in range(len(mix.sources)) if any(weights[n] for _, weights in mix.stages)]
        self.mix, self.sources, self._places_in_mix = mix, [mix.sources[n] for n in drawn], np.array(drawn, np.int64)
        self.seq_len, self.seed = checks.checked_length("seq_len", seq_len), check_integer("seed", sampling.seed)
        self.max_seq_len = None if max_seq_len is None else checks.checked_max_seq_len(max_seq_len, self.seq_len)
        self.window = self.max_seq_len or self.seq_len
        self._parts = self.window // self.seq_len
        shuffle = checks.checked_shuffle(sampling.shuffle, packing)
        # Each of these two pairs of choices gives the same samples. They differ only in what is refused.
        self.shuffle, self.overlong = "documents" if shuffle == "equal_lengths" else shuffle, overlong or "split"
        self.given_packing, self.packings = packing, [checks.packing_of(source, packing) for source in self.sources]
        self.packing = self.packings[0] if len(set(self.packings)) == 1 else "mixed"
        self._is_packed = np.array([each != "concat" for each in self.packings])
        multiple = sampling.pad_documents_to
        self._multiple = 1 if multiple is None else checks.checked_multiple(multiple, self.seq_len)
        self.pad_documents_to = self._multiple if self._multiple > 1 else None
        self.keep_untrained, self.pack_in_groups = bool(sampling.keep_untrained), bool(sampling.pack_in_groups)
        self._given_overlong = overlong
        # Of stages that begin within one window, the last holds.
        by_start = {
            min(-(-tokens // self.window), MAX_SAMPLES): [weights[n] for n in drawn] for tokens, weights in mix.stages
        }
        self.stages: list[tuple[int, list[Fraction]]] = list(by_start.items())
        self.schedule = Schedule(self.stages)
        seeds = [self.seed if source.seed is None else source.seed for source in self.sources]
        fingerprints = [source.stream.fingerprint for source in self.sources]
        self._keys = np.array([key_of(*each) for each in zip(seeds, fingerprints, strict=True)], np.uint64)
        checks.check_run_draws_no_bad_answers(mix, Allowed(sampling.allow))
        overrides, default = [source.first_shuffled_epoch for source in self.sources], 0 if shuffle else math.inf
        self._first_shuffled = np.array([default if each is None else each for each in overrides], np.float64)
        self._lay_out()
        if shuffle == "documents":
            checks.check_documents_can_trade(list(self.layout.packed.values()), self.sources, packing)
        self.space = AddressSpace([source.stream for source in self.sources])
        self.exclusions = mix.exclusions
        self._shut_out = _ShutOut(self.space.stream, mix.exclusions, self.seq_len)
        self._in_turn = False

    @property
    def one_pass(self) -> int:
        """The samples in one epoch of every source."""
        return int(self.samples_per_epoch.sum())

    @property
    def samples_per_epoch(self) -> Int64s:
        """Of each source."""
        return self.drawing.rows_per_epoch(np.arange(len(self.sources))) * self._parts

    @property
    def fewest_in_one_pass(self) -> int:
        """`one_pass`, as far as it is known without counting the rows of a source that is packed in groups."""
        return int(self.drawing.rows_per_epoch(np.arange(len(self.sources)), beyond=0).sum()) * self._parts

    def stop_packing_in_groups(self) -> None:
        """For a run that began without groups. All that share this order follow, so `locate` stays true to it."""
        self.pack_in_groups = False
        self._lay_out()

    def samples_drawn(self, num_samples: int) -> Int64s:
        """How many of the first `num_samples` each source gives. The last window may be drawn only in part."""
        windows, rest = divmod(num_samples, self._parts)
        whole = self.schedule.counts(windows)
        return whole * self._parts + ((self.schedule.counts(windows + 1) - whole) * rest if rest else 0)

    def rules_for(self, source: Source, packing: str) -> PackingRules:
        overlong, shuffles = source.overlong or self.overlong, self.shuffle == "documents"
        in_groups = self.pack_in_groups and may_be_grouped(source, packing)
        return PackingRules(packing == "in_order", overlong, self._multiple, self.keep_untrained, shuffles, in_groups)

    def for_evaluation(self) -> "Order":
        """Every source once, in order and to its last token, whatever its weight. It is only for reading rows.

        Stages mean nothing here, so what any of them excludes is shut out from the start.
        """
        order = copy.copy(self)
        order._in_turn = True
        order._shut_out = _ShutOut(self.space.stream, [(0, each) for _, each in self.exclusions], self.seq_len)
        order.layout = self.layout.keeping_tails()
        order.drawing = dataclasses.replace(self.drawing, sizes=order.layout.rows_per_epoch)
        return order

    def rows(self, indices: Int64s, separate_documents: bool = False) -> Rows:
        """Planned, but not yet read. Index -1 gives a row of padding."""
        return self._rows(indices, *self._draw(indices[indices >= 0] // self._parts), separate_documents)

    def rows_in_blocks(self, indices: Int64s, size: int, separate_documents: bool) -> Iterator[Rows]:
        """`rows` of `size` indices at a time. They are drawn together, as a shuffle takes hundreds of NumPy calls."""
        epochs, rows = self._draw(indices[indices >= 0] // self._parts)
        real_before = offsets_of(indices >= 0)
        for first in range(0, len(indices), size):
            ours = np.arange(real_before[first], real_before[min(first + size, len(indices))])
            yield self._rows(indices[first : first + size], epochs.pick(ours), rows[ours], separate_documents)

    def _rows(self, indices: Int64s, epochs: Epochs, rows: Int64s, separate_documents: bool) -> Rows:
        real, runs = np.flatnonzero(indices >= 0), self.layout.runs(epochs, rows)
        if self._parts > 1:
            runs = runs.cropped(indices[real] % self._parts * self.seq_len, self.seq_len + 1)
        sources = np.full(len(indices), -1)
        sources[real] = self._places_in_mix[epochs.source]
        is_packed = np.zeros(len(indices), np.bool_)
        is_packed[real] = self._is_packed[epochs.source]

        def is_excluded(rows: Int64s, documents: Int64s) -> Bools:
            return indices[rows] >= self._shut_out.first_samples(documents)

        return Rows(
            self.space,
            runs._replace(row=real[runs.row]),
            sources,
            self.seq_len,
            is_packed=is_packed,
            separate_documents=separate_documents,
            multiple=self._multiple,
            is_shuffled=bool(epochs.is_shuffled.any()),
            is_excluded=is_excluded if indices.max(initial=-1) >= self._shut_out.first_sample else None,
        )

    def pieces(self, indices: Int64s) -> list[list[Piece]]:
        return self._provenance.pieces_of(self.rows(indices))

    def indices_of(
        self, documents: Int64s, num_samples: int, begins: Int64s | None = None, ends: Int64s | None = None
    ) -> tuple[Int64s, Int64s]:
        """The inverse of `pieces`: the samples below `num_samples` that hold tokens `[begin, end)` of each document.

        Documents are numbered as in `Mix.documents`. The result has a place in `documents` and a sample's index for
        each time that one holds the other, sorted by both.
        """
        found = [np.zeros((2, 0), np.int64)]
        for number, source in enumerate(self.sources):
            for first in source.first_documents:
                asked = np.flatnonzero((documents >= first) & (documents < first + source.stream.num_documents))
                if not len(asked):
                    continue
                ours = documents[asked] - first
                lengths = source.stream.lengths_of(ours)
                low = np.zeros_like(ours) if begins is None else np.minimum(begins[asked], lengths)
                high = lengths if ends is None else np.clip(ends[asked], low, lengths)
                shut_out_from = self._shut_out.first_samples(ours + self.space.first_documents[number])
                for places in self._trace(number, ours, low, high, num_samples):
                    kept = places.row < shut_out_from[places.which]
                    found.append(np.stack([asked[places.which], places.row])[:, kept])
        pairs = np.concatenate(found, axis=1)
        pairs = pairs[:, np.lexsort(pairs[::-1])]
        which, indices = pairs[:, np.diff(pairs, prepend=-1).any(axis=0)]  # two parts of a document may share a sample
        return which, indices

    def excluded_tokens(self, num_samples: int) -> Int64s:
        """For each source, how many of its inputs in the first `num_samples` samples exclusions turn into padding."""
        totals = np.zeros(len(self.sources), np.int64)
        for number, source in enumerate(self.sources if self._shut_out.first_sample < num_samples else []):
            for documents, firsts in self._shut_out_before(number, num_samples):
                lengths = source.stream.lengths_of(documents)
                for places in self._trace(number, documents, np.zeros_like(lengths), lengths, num_samples):
                    inputs = np.minimum(places.high, self.seq_len) - places.low
                    totals[number] += inputs[places.row >= firsts[places.which]].sum()
        return totals

    def _shut_out_before(self, source: int, num_samples: int) -> Iterator[Int64s]:
        """Blocks of a source's documents that are excluded before `num_samples`, and the sample from which each is."""
        count, found = self.sources[source].stream.num_documents, np.zeros((2, 0), np.int64)
        for block in numbers_in_blocks(count, _AT_ONCE):
            firsts = self._shut_out.first_samples(block + self.space.first_documents[source])
            found = np.concatenate([found, np.stack([block, firsts])[:, firsts < num_samples]], axis=1)
            if found.shape[1] >= _AT_ONCE or block[-1] == count - 1:
                yield found
                found = found[:, :0]

    def _trace(self, source: int, documents: Int64s, low: Int64s, high: Int64s, num_samples: int) -> Iterator[Places]:
        """Where in the run's samples tokens `[low, high)` of each of a source's documents lie, over all its epochs."""
        drawn = int(self.schedule.counts(-(-num_samples // self._parts))[source])
        num_epochs = -(-drawn // int(self.drawing.rows_per_epoch(np.array([source]))[0]))
        if (total := num_epochs * len(documents)) > _MAX_TRACED:
            raise TokenloomError(
                f'"{self.sources[source].name}" is repeated {num_epochs:,} times in this run, and at most 2^28 draws '
                f"of documents can be traced; {len(documents):,} document(s) have more. Ask of a shorter run."
            )
        in_turn = self.layout.tracing_order(source, documents)
        for block in numbers_in_blocks(total, _AT_ONCE):
            numbers, asked = block // len(documents), in_turn[block % len(documents)]
            epochs = self.drawing.epochs(np.full_like(numbers, source), numbers)
            rows = self.layout.places(source, epochs, documents[asked], low[asked], high[asked])
            draws = self.drawing.draws_of(epochs.pick(rows.which), rows.row)
            rows = rows.pick(np.flatnonzero(draws < drawn))
            windows = self.schedule.indices_of(source, draws[draws < drawn])
            parts = windows_over(rows.low, rows.high, self.seq_len, self._parts)
            indices = windows[parts.which] * self._parts + parts.row
            places = Places(asked[rows.which[parts.which]], indices, parts.low, parts.high)
            yield places.pick(np.flatnonzero(indices < num_samples))

    def _draw(self, windows: Int64s) -> tuple[Epochs, Int64s]:
        if not self._in_turn:
            return self.drawing.at(windows)
        bounds = offsets_of(self.samples_per_epoch // self._parts)
        sources = np.searchsorted(bounds, windows, "right") - 1
        epochs = self.drawing.epochs(sources, np.zeros_like(sources))
        epochs = epochs._replace(is_shuffled=np.zeros(len(sources), np.bool_))
        return epochs, self.drawing.rows_at(epochs, windows - bounds[sources])

    def _lay_out(self) -> None:
        """Sets `layout` and `drawing`, and refuses data that they cannot serve."""
        keys, given_overlong = self._keys, self._given_overlong
        length_name = "seq_len" if self.max_seq_len is None else "max_seq_len"
        checks.check_whole_documents(self.sources, self.packings, given_overlong, self._multiple)
        overlong, rules = [source.overlong or given_overlong for source in self.sources], {}
        for number, (source, packing) in enumerate(zip(self.sources, self.packings, strict=True)):
            checks.check_has_targets(source)
            checks.check_pairs_stay_whole(source, packing, overlong[number], self.seq_len, self.window, self._multiple)
            if packing != "concat":
                rules[number] = self.rules_for(source, packing)
                if overlong[number] is None:
                    checks.check_masked_documents_fit(
                        source, length_name, self.window, self._multiple, self.given_packing
                    )
        streams, shuffles = [source.stream for source in self.sources], self.shuffle == "documents"
        windows = ShuffledConcat(streams, self.window, keys) if shuffles else Concat(streams, self.window)
        layout = WholeDocuments(streams, self.window, rules, windows) if rules else windows
        grouped = {number: each.rows for number, each in layout.packed.items() if isinstance(each, PackedInGroups)}
        self.layout: Layout = layout
        self.drawing = Drawing(self.schedule, layout.rows_per_epoch, keys, self._first_shuffled, grouped)
        fewest_rows = self.drawing.rows_per_epoch(np.arange(len(self.sources)), beyond=0)
        for number, source in enumerate(self.sources):
            if not fewest_rows[number]:
                raise checks.too_short(source, self.packings[number], length_name, self.window)
            if number in rules and self._parts > 1 and overlong[number] != "split":
                checks.check_parts_cut_no_masks(
                    source, layout.packed[number], self.seq_len, self.window, self.given_packing, overlong[number]
                )

    @lazy
    def _provenance(self) -> Provenance:
        return Provenance(self.space, self.sources)

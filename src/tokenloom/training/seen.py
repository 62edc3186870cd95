"""How many times a run has trained on each document so far. No token is read."""

from collections.abc import Callable

import numpy as np

from tokenloom.arrays import Array, Int64s, groups, numbers_in_blocks
from tokenloom.corpus.document_set import overlap_test, stand_ins
from tokenloom.corpus.stream import Stream
from tokenloom.order.runs import Runs
from tokenloom.sampling.consumed import Consumed, consumed
from tokenloom.sampling.sample_order import Order
from tokenloom.training.state import ExclusionRecord, State

_DOCUMENTS_AT_ONCE = 1 << 18
_ROUNDING_ERROR = 1e-6  # of a token


class Seen:
    """The counts of the run that has this order and saved this state.

    Counts go by the documents of the run's shards, at 8 bytes each. So copies add up, whichever source they were in.
    """

    def __init__(self, order: Order, saved: State) -> None:
        self._shards = order.space.stream.shards
        self._originals = Stream.join(map(Stream.of, self._shards))
        self._firsts = dict(zip(self._shards, self._originals.document_bounds.tolist(), strict=False))
        self._tokens = np.zeros(self._originals.num_documents)  # of each document, how many have been inputs
        exclusions = []
        for start, excluded in order.exclusions:
            if (record := ExclusionRecord.of(start, excluded)) in saved.exclusions:  # or else it has not begun
                exclusions.append((saved.late.get(record, start), excluded))
        for source in range(len(order.sources)):
            self._count(order, source, saved, exclusions)

    def in_stream(self, stream: Stream) -> Callable[[Int64s], Array]:
        """A function that gives `seen` for documents of a stream, which may share any of the run's shards."""
        firsts = [self._originals.document_bounds[each].tolist() for each in stand_ins(stream.shards, self._shards)]

        def tokens_of(places: Int64s, numbers: Int64s, lengths: Int64s | None = None) -> Array:
            """With `lengths`, the same share of so many tokens."""
            tokens = np.zeros(len(numbers))
            for place, at in groups(places):
                for first in firsts[place]:
                    originals = first + numbers[at]
                    scale = 1 if lengths is None else lengths[at] / self._lengths_of(originals)
                    tokens[at] += self._tokens[originals] * scale
            return tokens

        def times_seen(documents: Int64s) -> Array:
            if stream.is_edited:
                parts = stream.parts_of(documents)
                tokens = np.bincount(parts.owner, tokens_of(parts.place, parts.number, parts.length), len(documents))
            else:
                tokens = tokens_of(*stream.locate(documents))
            met = np.flatnonzero(tokens)
            whole = tokens[met].round()  # scaling to and from an edited length leaves a rounding error
            whole = np.where(abs(tokens[met] - whole) < _ROUNDING_ERROR, whole, tokens[met])
            seen = np.zeros(len(documents))
            seen[met] = whole / np.maximum(stream.lengths_of(documents[met]), 1)
            return seen

        return times_seen

    def _count(self, order: Order, source: int, saved: State, exclusions: list[tuple[int, Stream]]) -> None:
        """Each document is counted up to the first exclusion that has it, or else up to the state."""
        stream = order.sources[source].stream
        exclusions = [(at, each) for at, each in exclusions if any(stand_ins(stream.shards, each.shards))]
        ends = sorted({saved.tokens, *(start for start, _ in exclusions)}, reverse=True)
        end_of = np.zeros(stream.num_documents, np.min_scalar_type(len(ends)))  # a place in `ends`
        for start, excluded in sorted(exclusions, key=lambda each: -each[0]):
            is_shut_out = overlap_test(stream, excluded)
            for block in numbers_in_blocks(stream.num_documents, _DOCUMENTS_AT_ONCE):
                end_of[block[is_shut_out(block)]] = ends.index(start)
        for place, end in enumerate(ends):
            only = np.flatnonzero(end_of == place) if place else None
            if only is None or len(only):
                for term in consumed(order, source, saved.trained_before(end), only):
                    ours = term.pick(np.flatnonzero(end_of[term.documents] == place)) if exclusions else term
                    self._add(stream, ours)

    def _add(self, stream: Stream, term: Consumed) -> None:
        firsts = np.array([self._firsts[shard] for shard in stream.shards])
        if stream.is_edited:  # a share of what the edits left counts as that share of the original
            term = term.pick(np.flatnonzero(term.lengths))
            runs = Runs(term.documents, term.begins, stream.offsets(term.documents) + term.begins, term.lengths)
            runs, _, parts = stream.by_part(runs, term.documents)
            originals = firsts[parts.place] + parts.number
            tokens = runs.length / parts.length * self._lengths_of(originals)
        else:
            places, numbers = stream.locate(term.documents)
            originals, tokens = firsts[places] + numbers, term.lengths.astype(np.float64)
        np.add.at(self._tokens, originals, tokens * term.times)

    def _lengths_of(self, originals: Int64s) -> Int64s:
        return np.maximum(self._originals.lengths_of(originals), 1)

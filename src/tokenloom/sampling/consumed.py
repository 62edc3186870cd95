"""Which tokens of which documents are the inputs of a part of a run, by arithmetic on its order.

An epoch has the same tokens as any other, but for the tail that fills no row. So whole epochs cost one pass over the
documents together, and then a tail each. An epoch that was drawn in part costs the rows that were drawn, or those that
were not if they are fewer. Where only some documents are asked about, each is traced to its rows instead.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Int64s, numbers_in_blocks, ranges
from tokenloom.order.runs import Runs
from tokenloom.sampling.sample_order import Order

_DOCUMENTS_AT_ONCE = 1 << 18
_ROWS_AT_ONCE = 1 << 16
_TOKENS_AT_ONCE = 1 << 26  # which bounds the pieces, however short the documents are
_SORTED_ROWS = 1 << 24  # rows that are looked up in their order find their documents close together


class Consumed(NamedTuple):
    """`lengths` tokens of each of these documents of a source were inputs `times` more often."""

    documents: Int64s
    begins: Int64s  # in the document; close enough to tell which parts of a joined one the tokens lie in
    lengths: Int64s
    times: int  # negative where an earlier term has counted too many

    def pick(self, places: Int64s) -> "Consumed":
        return Consumed(self.documents[places], self.begins[places], self.lengths[places], self.times)


def consumed(order: Order, source: int, stretches: list[range], only: Int64s | None = None) -> Iterator[Consumed]:
    """What ascending stretches of the run's tokens take from a source, as terms of a sum. It ignores exclusions.

    With `only`, the sums are right for those documents alone.
    """
    draws = []
    for tokens in stretches:
        first, end = -(-tokens.start // order.window), tokens.stop // order.window
        if first < end:
            draws.append(range(*(int(order.schedule.counts(window)[source]) for window in (first, end))))
        for window in {tokens.start // order.window, end}:
            low, high = (np.clip(each - window * order.window, 0, order.window) for each in (tokens.start, tokens.stop))
            if 0 < high - low < order.window:
                yield from _part_of_a_window(order, source, window, low, high)
    if draws := list(filter(None, draws)):
        yield from _of_draws(order, source, draws, only)


def _part_of_a_window(order: Order, source: int, window: int, low: int, high: int) -> Iterator[Consumed]:
    epochs, rows = order.drawing.at(np.array([window]))
    if epochs.source[0] == source:
        runs, documents = order.layout.inputs(source, epochs, rows)
        # Each run gets a row of its own, which then tells its document.
        runs = runs._replace(row=np.arange(len(documents))).cropped(np.full(len(documents), low), high - low)
        yield _term(runs, documents[runs.row], 1)


def _of_draws(order: Order, source: int, draws: list[range], only: Int64s | None) -> Iterator[Consumed]:
    # Of a first epoch that is less than half drawn, it does not matter how long it is.
    size = int(order.drawing.rows_per_epoch(np.array([source]), beyond=2 * draws[-1].stop)[0])
    whole, turns_by_epoch = _by_epoch(draws, size)
    for epoch, turns in turns_by_epoch.items():
        edges = [edge for each in turns for edge in (each.start, each.stop)]
        if only is not None:
            yield from _of_documents(order, source, epoch, epoch * size + np.array(edges), only)
        elif 2 * sum(map(len, turns)) <= size:
            yield from _of_turns(order, source, epoch, turns, 1)
        else:
            whole.append(range(epoch, epoch + 1))
            left = list(map(range, [0, *edges[1::2]], [*edges[::2], size]))
            yield from _of_turns(order, source, epoch, left, -1)
    if count := sum(map(len, whole)):
        num_documents = order.sources[source].stream.num_documents if only is None else len(only)
        for block in numbers_in_blocks(num_documents, _DOCUMENTS_AT_ONCE):
            documents = block if only is None else only[block]
            yield Consumed(documents, np.zeros_like(block), order.layout.kept_lengths(source, documents), count)
        if order.packings[source] == "concat":
            for numbers in _in_blocks(whole, _rows_at_once(order)):
                epochs = order.drawing.epochs(np.full_like(numbers, source), numbers)
                yield _term(*order.layout.inputs(source, epochs, np.full_like(numbers, size)), -1)


def _by_epoch(draws: list[range], size: int) -> tuple[list[range], dict[int, list[range]]]:
    """The epochs that lie within one of the stretches of draws, and the turns that were drawn of any other."""
    whole, turns = [], defaultdict(list)
    for each in draws:
        whole.append(range(-(-each.start // size), each.stop // size))
        for epoch in {each.start // size, (each.stop - 1) // size}:
            if epoch not in whole[-1]:
                turns[epoch].append(range(max(each.start - epoch * size, 0), min(each.stop - epoch * size, size)))
    return whole, turns


def _of_documents(order: Order, source: int, epoch: int, edges: Int64s, documents: Int64s) -> Iterator[Consumed]:
    """`edges` holds the first draw and the end of each stretch that was drawn."""
    in_turn = documents[order.layout.tracing_order(source, documents)]
    for block in np.split(in_turn, range(_DOCUMENTS_AT_ONCE, len(in_turn), _DOCUMENTS_AT_ONCE)):
        parts = order.sources[source].stream.parts_of(block)  # each by itself, as a row does not tell them apart
        owners = block[parts.owner]
        epochs = order.drawing.epochs(np.full_like(owners, source), np.full_like(owners, epoch))
        places = order.layout.places(source, epochs, owners, parts.begin, parts.begin + parts.length)
        draws = order.drawing.draws_of(epochs.pick(places.which), places.row)
        places = places.pick(np.flatnonzero(edges.searchsorted(draws, "right") % 2))
        inputs = np.minimum(places.high, order.window) - places.low
        yield Consumed(owners[places.which], parts.begin[places.which], inputs, 1)


def _of_turns(order: Order, source: int, epoch: int, turns: list[range], times: int) -> Iterator[Consumed]:
    step, the_epoch = _rows_at_once(order), order.drawing.epochs(np.array([source]), np.array([epoch]))
    for rows in _in_blocks(turns, _SORTED_ROWS):
        blocks = np.split(rows, range(step, len(rows), step))  # views, so that the turns become rows in place
        for block in blocks:
            block[:] = order.drawing.rows_at(the_epoch.pick(np.zeros_like(block)), block)
        rows.sort()
        for block in blocks:
            yield _term(*order.layout.inputs(source, the_epoch.pick(np.zeros_like(block)), block), times)


def _in_blocks(stretches: list[range], size: int) -> Iterator[Int64s]:
    """Their numbers, `size` at a time."""
    starts, lengths = np.array([(each.start, len(each)) for each in stretches]).T
    ends = np.cumsum(lengths)
    for first in range(0, int(ends[-1]), size):
        low, high = (np.clip(each - (ends - lengths), 0, lengths) for each in (first, first + size))
        yield ranges(starts + low, high - low)


def _rows_at_once(order: Order) -> int:
    return min(_ROWS_AT_ONCE, _TOKENS_AT_ONCE // order.window + 1)


def _term(runs: Runs, documents: Int64s, times: int) -> Consumed:
    return Consumed(documents, runs.start, runs.length, times)

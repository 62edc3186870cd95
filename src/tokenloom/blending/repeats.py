"""How often a run draws each document, whichever sources and selections it is reached through."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from tokenloom.arrays import Array, groups
from tokenloom.corpus.stream import Stream
from tokenloom.shards.base import Shard, ShardIdentity

_BLOCK_DOCUMENTS = 1 << 18


def documents_by_epochs(passes: list[tuple[Stream, float]]) -> dict[float, int]:
    """For each number of epochs, to two decimals, how many distinct documents have it. Each stream has its passes.

    Ranges of a shard take no memory. A shard that a selection lists takes 8 bytes a document.
    """
    spans: dict[ShardIdentity, list[tuple[int, int, float]]] = defaultdict(list)
    listed: dict[ShardIdentity, Array] = {}
    for stream, times in passes:
        for segment in stream.segments if times else []:
            if isinstance(segment.holder, Shard):
                spans[segment.holder.identity].append((segment.first_document, segment.end_document, times))
                continue
            for shard, numbers in _listed_documents(Stream([segment])):
                if shard.identity not in listed:
                    listed[shard.identity] = np.zeros(shard.num_documents)
                np.add.at(listed[shard.identity], numbers, times)
    counts: Counter[float] = Counter()

    def add(epochs: Array, sizes: Array) -> None:
        for value, size in zip(epochs.tolist(), sizes.tolist(), strict=True):
            counts[round(value, 2)] += size

    for identity, epochs in listed.items():
        for first, end, times in spans.pop(identity, []):
            epochs[first:end] += times
        values, sizes = np.unique(epochs[epochs > 0], return_counts=True)
        add(values, sizes)
    for of_shard in spans.values():
        bounds = np.unique([bound for first, end, _ in of_shard for bound in (first, end)])
        epochs = np.zeros(len(bounds) - 1)
        for first, end, times in of_shard:
            epochs[bounds.searchsorted(first) : bounds.searchsorted(end)] += times
        add(epochs[epochs > 0], np.diff(bounds)[epochs > 0])
    return dict(sorted(counts.items()))


def _listed_documents(stream: Stream) -> Iterator[tuple[Shard, Array]]:
    for first in range(0, stream.num_documents, _BLOCK_DOCUMENTS):
        places, numbers = stream.locate(np.arange(first, min(first + _BLOCK_DOCUMENTS, stream.num_documents)))
        for place, at in groups(places):
            yield stream.shards[place], numbers[at]

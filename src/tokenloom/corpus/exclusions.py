"""Documents that a run shuts out from some sample on."""

from collections.abc import Callable

import numpy as np

from tokenloom.arrays import Bools, Int64s
from tokenloom.corpus.stream import Stream
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.order.interleaving import MAX_SAMPLES


class Exclusions(PicklesLightly):
    """Like a stage, an exclusion holds from the first sample that starts at or after its token."""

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
        return [(first, self._stream.matches(shut_out)) for first, shut_out in self._exclusions]

"""Which row of which source, in which of its epochs, is the n-th of a run? And the other way round."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from tokenloom.arrays import Bools, Int64s
from tokenloom.order.interleaving import Schedule
from tokenloom.order.permutation import Keys, permute, subkeys, unpermute


class Epochs(NamedTuple):
    """Epochs of sources, with what a layout needs to know of each."""

    source: Int64s
    number: Int64s
    key: Keys
    is_shuffled: Bools

    def pick(self, places: Int64s) -> "Epochs":
        return Epochs(self.source[places], self.number[places], self.key[places], self.is_shuffled[places])


@dataclass(frozen=True)
class Drawing:
    """The schedule picks the source. Each source gives the rows of one epoch after another. Arrays are per source."""

    schedule: Schedule
    rows_per_epoch: Int64s
    keys: Keys
    first_shuffled_epochs: npt.NDArray[np.float64]

    def epochs(self, sources: Int64s, numbers: Int64s) -> Epochs:
        is_shuffled = numbers >= self.first_shuffled_epochs[sources]
        return Epochs(sources, numbers, subkeys(self.keys[sources], numbers), is_shuffled)

    def at(self, indices: Int64s) -> tuple[Epochs, Int64s]:
        """For each place in the run, the epoch and the row of it."""
        sources, draws = self.schedule.locate(indices)
        sizes = self.rows_per_epoch[sources]
        numbers, rows = np.divmod(draws, sizes)
        epochs = self.epochs(sources, numbers)
        shuffled = epochs.is_shuffled
        rows[shuffled] = permute(rows[shuffled], sizes[shuffled], epochs.key[shuffled])
        return epochs, rows

    def draws_of(self, epochs: Epochs, rows: Int64s) -> Int64s:
        """How many rows each one's source has given before it."""
        sizes, shuffled, turns = self.rows_per_epoch[epochs.source], epochs.is_shuffled, rows.copy()
        turns[shuffled] = unpermute(rows[shuffled], sizes[shuffled], epochs.key[shuffled])
        return epochs.number * sizes + turns

"""Which row of which source, in which of its epochs, is the n-th of a run? And the other way round."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from tokenloom.arrays import Bools, Int64s, groups
from tokenloom.order.grouping import GroupedRows
from tokenloom.order.interleaving import MAX_SAMPLES, Schedule
from tokenloom.order.permutation import Keys, permute, subkeys, unpermute


class Epochs(NamedTuple):
    """Epochs of sources, with what a layout needs to know of each."""

    source: Int64s
    number: Int64s
    key: Keys
    is_shuffled: Bools

    def pick(self, places: Int64s) -> "Epochs":
        return Epochs(self.source[places], self.number[places], self.key[places], self.is_shuffled[places])

    def distinct(self, among: Bools) -> Iterator[tuple[int, int | None, Int64s]]:
        """Each epoch among these once: its source, its key if it is shuffled, and the places where it stands."""
        chosen = np.flatnonzero(among)
        for source, of_source in groups(self.source[chosen]):
            for _, of_epoch in groups(self.number[chosen[of_source]]):
                places = chosen[of_source[of_epoch]]
                yield source, int(self.key[places[0]]) if self.is_shuffled[places[0]] else None, places

    def shuffled(self) -> Iterator[tuple[int, int, Int64s]]:
        return ((source, key, at) for source, key, at in self.distinct(self.is_shuffled) if key is not None)


@dataclass(frozen=True)
class Drawing:
    """The schedule picks the source. Each source gives the rows of one epoch after another. Arrays are per source.

    A draw is a row's number among all that its source gives, and a turn its number among those of its epoch.
    """

    schedule: Schedule
    sizes: Int64s  # the rows in an epoch; 0 for a source in `grouped`, which counts its own
    keys: Keys
    first_shuffled_epochs: npt.NDArray[np.float64]
    grouped: dict[int, GroupedRows] = field(default_factory=dict)

    def epochs(self, sources: Int64s, numbers: Int64s) -> Epochs:
        is_shuffled = numbers >= self.first_shuffled_epochs[sources]
        return Epochs(sources, numbers, subkeys(self.keys[sources], numbers), is_shuffled)

    def rows_per_epoch(self, sources: Int64s, beyond: Int64s | int = MAX_SAMPLES) -> Int64s:
        """Those of a source in groups are counted only until there are more than `beyond`."""
        sizes = self.sizes[sources]
        for source, rows in self.grouped.items():
            if (is_asked := sources == source).any():
                key = int(subkeys(self.keys[source], 0)[0]) if self.first_shuffled_epochs[source] == 0 else None
                sizes[is_asked] = rows.rows_beyond(key, int(np.broadcast_to(beyond, sizes.shape)[is_asked].max()))
        return sizes

    def at(self, indices: Int64s) -> tuple[Epochs, Int64s]:
        """For each place in the run, the epoch and the row of it."""
        sources, draws = self.schedule.locate(indices)
        numbers, turns = np.divmod(draws, self.rows_per_epoch(sources, draws))
        epochs = self.epochs(sources, numbers)
        return epochs, self.rows_at(epochs, turns)

    def rows_at(self, epochs: Epochs, turns: Int64s) -> Int64s:
        sizes, rows = self.sizes[epochs.source], turns.copy()
        shuffled = epochs.is_shuffled & (sizes > 0)
        rows[shuffled] = permute(turns[shuffled], sizes[shuffled], epochs.key[shuffled])
        for source, key, places in epochs.distinct(sizes == 0):
            rows[places] = self.grouped[source].rows_at(key, turns[places])
        return rows

    def draws_of(self, epochs: Epochs, rows: Int64s) -> Int64s:
        """How many rows each one's source has given before it."""
        sizes, turns = self.sizes[epochs.source], rows.copy()
        shuffled = epochs.is_shuffled & (sizes > 0)
        turns[shuffled] = unpermute(rows[shuffled], sizes[shuffled], epochs.key[shuffled])
        for source, key, places in epochs.distinct(sizes == 0):
            turns[places] = self.grouped[source].turns_of(key, rows[places])
        return epochs.number * self.rows_per_epoch(epochs.source) + turns

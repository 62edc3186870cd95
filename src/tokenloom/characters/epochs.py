"""The epoch of each file, in memory that a loader's workers share with the process that started them.

A plain attribute would not do: persistent workers never see it change, and what a worker counts dies with it.
"""

import multiprocessing
import os
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any


class Epochs:
    def __init__(self, epochs: Sequence[int]) -> None:
        self._own(epochs)

    def _own(self, epochs: Sequence[int]) -> None:
        self._shared, self._owner = multiprocessing.RawArray("q", epochs), os.getpid()

    def __getitem__(self, file: int) -> int:
        return int(self._shared[file])

    def advance(self, file: int) -> None:
        """It needs no lock, as a loader gives each file to one worker."""
        self._shared[file] += 1

    def set_all(self, epoch: int) -> None:
        epochs = [epoch] * len(self._shared)
        if self._owner == os.getpid():
            self._shared[:] = epochs
        else:  # another rank, which must not move its siblings on
            self._own(epochs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Shared memory can only be pickled for a process that is being started. Any other pickle is a copy."""
        return super().__reduce_ex__(protocol) if get_spawning_popen() else (Epochs, (list(self._shared),))

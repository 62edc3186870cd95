"""What the adapters for trainers share: a `Loader` whose batches take the trainer's form."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tokenloom.training.batch import Batch
from tokenloom.training.loader import Loader


class ConvertedLoader:
    """Yields `convert(batch)` for each batch of `loader`, and has its state.

    It is no `DataLoader`, so trainers neither shard it nor give it a sampler. It needs no worker processes.
    """

    def __init__(self, loader: Loader, convert: Callable[[Batch], Any]) -> None:
        self._loader, self._convert = loader, convert

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return map(self._convert, self._loader)

    def skip(self, steps: int) -> None:
        """As `Loader.skip`."""
        self._loader.skip(steps)

    def close(self) -> None:
        """As `Loader.close`."""
        self._loader.close()

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)

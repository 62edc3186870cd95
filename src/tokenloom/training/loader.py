"""The training loader. A step's global batch is the next `global_batch_size` samples, whoever reads them."""

import os
import weakref
from collections.abc import Generator, Iterator, Mapping
from typing import Any, Self

import numpy as np

from tokenloom.arrays import Int64s
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.sampling.rows import Rows
from tokenloom.sampling.samples import Samples, is_one_pass, order_of
from tokenloom.training.batch import Batch
from tokenloom.training.prefetch import prefetched
from tokenloom.training.state import RunIdentity

# Steps are planned and read in groups, so that NumPy's cost per call is shared by many rows.
_GROUP_TOKENS = 1 << 23
_REMOTE_GROUP_ROWS = 512


def _from_environment(name: str, value: int | None, variable: str, default: int, minimum: int) -> int:
    if value is not None:
        return check_integer(name, value, minimum)
    text = os.environ.get(variable, str(default))
    return check_integer(f"${variable}", int(text) if text.isdecimal() else text, minimum)


class Loader:
    """Yields this rank's consecutive rows of each global batch.

    Args:
        samples: from `Dataset.samples`.
        global_batch_size: rows per step over all ranks; a multiple of `world_size`.
        rank, world_size: by default from torchrun's `RANK` and `WORLD_SIZE`, or else 0 and 1.
        loss_across_documents: False takes no loss on the first token of a document that follows another.
        evaluate: cover each token once, in order, padding the last batch; each `iter()` after the end starts over.
            If `samples` has a `num_samples`, cover just those samples.
        prefetch: groups of steps that a background thread keeps ready; 0 for no thread.
    """

    def __init__(
        self,
        samples: Samples,
        global_batch_size: int,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        loss_across_documents: bool = True,
        evaluate: bool = False,
        prefetch: int = 2,
    ) -> None:
        if not isinstance(samples, Samples):
            raise TokenloomError(f"Loader takes `dataset.samples(seq_len=...)`; got a {type(samples).__name__}.")
        self._batch_size = check_integer("global_batch_size", global_batch_size, 1)
        self._rank = _from_environment("rank", rank, "RANK", 0, 0)
        world_size = _from_environment("world_size", world_size, "WORLD_SIZE", 1, 1)
        if world_size > 1 and rank is None and "RANK" not in os.environ:
            raise TokenloomError(f"world_size is {world_size}, but no rank is known. Pass rank, or set $RANK.")
        if self._rank >= world_size:
            raise TokenloomError(f"rank {self._rank} is not below world_size {world_size}. Ranks count from 0.")
        if self._batch_size % world_size:
            raise TokenloomError(f"global_batch_size {self._batch_size} must be a multiple of world_size {world_size}.")
        self._rows_per_rank = self._batch_size // world_size
        self._order, self._length = order_of(samples), len(samples)
        if evaluate and is_one_pass(samples):
            self._order = self._order.for_evaluation()
            self._length = self._order.one_pass
        elif not evaluate and self._length < self._batch_size:
            raise TokenloomError(
                f"There are {self._length:,} samples, too few for one batch of {self._batch_size:,}. "
                "Pass num_samples to repeat the data, or evaluate=True to pad the batch."
            )
        self._evaluate, self._separate_documents = evaluate, not loss_across_documents
        self._prefetch = check_integer("prefetch", prefetch, 0)
        self._identity = RunIdentity(self._order, evaluate and ("all" if is_one_pass(samples) else "some"))
        self._position = self._step = 0
        self._running: weakref.ref[Generator[Batch, None, None]] | None = None

    def __len__(self) -> int:
        """The steps of the whole run, those already taken included."""
        return self._step + self._steps_left()

    def __iter__(self) -> Iterator[Batch]:
        """Goes on after the last batch yielded, and ends any earlier iteration."""
        return self._start(first=0, stride=1)

    def state_dict(self) -> dict[str, Any]:
        """Small, plain JSON, and the same on every rank. It counts the batches yielded, not those read ahead."""
        return self._identity.state(self._position, self._step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state saved with any world size and global batch size."""
        position, step = self._identity.check(state)
        if position > self._length:
            raise TokenloomError(f"The state is at sample {position:,} of {self._length:,}. Raise num_samples.")
        self.close()
        self._position, self._step = position, step

    def close(self) -> None:
        """Stop reading ahead. Dropping the iterator does the same."""
        if self._running and (batches := self._running()):
            batches.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    def _steps_left(self) -> int:
        whole, rest = divmod(self._length - self._position, self._batch_size)
        return whole + 1 if rest and self._evaluate else whole

    def _start(self, first: int, stride: int) -> Iterator[Batch]:
        """Every `stride`-th of the steps to come, from the `first`: worker processes share them out so."""
        self.close()
        if self._evaluate and not self._steps_left():
            self._position = self._step = 0
        batches = self._batches(range(first, self._steps_left(), stride))
        self._running = weakref.ref(batches)
        return batches

    def _batches(self, steps: range) -> Generator[Batch, None, None]:
        position, step, size = self._position, self._step, self._rows_per_rank
        wants_bounds: list[bool] = []  # once the consumer has asked for document bounds, they are read ahead too
        groups = prefetched(self._groups(position, steps, wants_bounds), self._prefetch)
        try:
            for group, indices, rows in groups:
                for number, ahead in enumerate(group):
                    batch = Batch(rows, number * size, indices[number], step + ahead)
                    self._position = min(position + (ahead + 1) * self._batch_size, self._length)
                    self._step = step + ahead + 1
                    yield batch
                wants_bounds[:] = [True] if rows.has_sequence_starts else []
        finally:
            groups.close()

    def _groups(self, position: int, steps: range, wants_bounds: list[bool]) -> Iterator[tuple[range, Int64s, Rows]]:
        size = self._rows_per_rank
        most_rows = _REMOTE_GROUP_ROWS if self._order.space.stream.is_remote else _GROUP_TOKENS // self._order.seq_len
        ours = position + self._rank * size + np.arange(size)
        count = 1  # small at first, so that the first batch comes at once
        while steps:
            group, steps = steps[:count], steps[count:]
            indices = np.array(group)[:, None] * self._batch_size + ours
            indices[indices >= self._length] = -1
            rows = self._order.rows(indices.ravel(), self._separate_documents)
            _ = rows.tokens, rows.untrained, wants_bounds and rows.sequence_starts
            yield group, indices, rows
            count = max(min(4 * count, most_rows // size), 1)


class WorkerShare:
    """What an adapter needs in order to share a loader's steps out among worker processes."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    @property
    def global_batch_size(self) -> int:
        return self._loader._batch_size

    @property
    def steps_left(self) -> int:
        return self._loader._steps_left()

    def batches(self, first: int, stride: int) -> Iterator[Batch]:
        """Every `stride`-th of the steps to come, from the `first`."""
        return self._loader._start(first, stride)

"""The training loader. A step's global batch is the next `global_batch_size` samples, whoever reads them."""

import copy
import queue
import sys
import threading
import weakref
from collections.abc import Generator, Iterator, Mapping
from typing import Any, Self, TypeVar

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.order.dealing import dealt
from tokenloom.order.interleaving import MAX_SAMPLES
from tokenloom.sampling.rows import Rows
from tokenloom.sampling.samples import Samples, is_one_pass, order_of
from tokenloom.training.batch import Batch
from tokenloom.training.ranks import ALONE, Ranks, alone, find_ranks
from tokenloom.training.sample_reader import checked_samples, row_fields
from tokenloom.training.state import Late, OrderSignature, State
from tokenloom.training.timeline import BatchSize, Timeline, batch_schedule

# Steps are drawn, and then read, in groups, so that NumPy's cost per call is shared by many rows.
_DRAWN_ROWS = 1 << 14  # planning a row takes some hundred bytes, however short it is
_GROUP_BYTES = 1 << 24  # of tokens. At twice this, the system would have to clear fresh memory for each group
_REMOTE_GROUP_ROWS = 512

T = TypeVar("T")


class Loader:
    """Yields this rank's consecutive rows of each global batch.

    Args:
        samples: from `Dataset.samples`.
        global_batch_size: rows per step over all ranks; a multiple of `world_size`. A dict such as
            `{0: 64, "10B": 512}` gives the size by the tokens consumed before the step.
        rank, world_size: by default from torchrun's `RANK` and `WORLD_SIZE`, or else from torch's process group, or
            else 0 and 1. Under a launcher of several tasks, such as `srun`, that last is an error.
        loss_across_documents: False takes no loss on the first token of a document that follows another.
        evaluate: cover each token once, in order, padding the last batch. Each `iter()` starts over, unless a state
            was just loaded. If `samples` has a `num_samples`, cover just those samples.
        balance: deal each step's rows to the ranks by the cost of attention within their documents, and not in
            order. Set it alike on all ranks.
        prefetch: groups of steps that a background thread keeps ready; 0 for no thread.
    """

    _timeline: Timeline
    _step: int
    _late: Late

    def __init__(
        self,
        samples: Samples,
        global_batch_size: BatchSize,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        loss_across_documents: bool = True,
        evaluate: bool = False,
        balance: bool = False,
        prefetch: int = 2,
    ) -> None:
        checked_samples("Loader", samples)
        self._schedule = batch_schedule(global_batch_size)
        self._ranks = self._checked(find_ranks(rank, world_size))
        self._samples, self._evaluate, self._separate_documents = samples, evaluate, not loss_across_documents
        self._take_order()
        first_size = self._schedule[0][1]
        if not evaluate and self._length < first_size:
            raise TokenloomError(
                f"There are {self._length:,} samples, too few for one batch of {first_size:,}. "
                "Pass `num_samples` to repeat the data, or `evaluate=True` to pad the batch."
            )
        self._balance, self._prefetch = balance, check_integer("prefetch", prefetch, 0)
        self._running: weakref.ref[Generator[Batch, None, None]] | None = None
        self._start_over()

    def __len__(self) -> int:
        """The steps of the whole run, those already taken included."""
        return self._timeline.steps_within(self._length, pad_last=self._evaluate)

    def __iter__(self) -> Iterator[Batch]:
        """Goes on after the last batch yielded, and ends any earlier iteration."""
        self._begin_pass()
        if self._step == len(self) and not self._was_placed:
            raise TokenloomError(
                f"This loader has given all its {len(self):,} batches. A run is one loop, over all its epochs: for 3 "
                f"of them, pass `num_samples={3 * self._order.one_pass}` to samples(). To read the same data again, "
                "as validation does, pass `evaluate=True`."
            )
        return self._start(first=0, stride=1)

    def skip(self, steps: int) -> None:
        """Pass over the next steps without reading them. Call it on every rank.

        Args:
            steps: how many. They count as taken, but not as `seen`. A running loop goes on after them.
        """
        left = len(self) - self._step
        if check_integer("steps", steps, 0) > left:
            raise TokenloomError(f"Cannot skip {steps:,} steps: the run has {left:,} left. Raise `num_samples`.")
        self._timeline = self._timeline.skipping(self._step, self._step + int(steps))
        self._step += int(steps)
        self._was_placed = True

    def state_dict(self) -> dict[str, Any]:
        """Small, plain JSON, and the same on every rank. It counts the batches yielded, not those read ahead."""
        position = min(self._timeline.samples_of(self._step).start, self._length)
        num_samples = None if self._length == MAX_SAMPLES else self._length
        return self._signature.state(position, self._step, num_samples, self._timeline, self._late).as_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from where another loader of the same run stood.

        Args:
            state: from `state_dict`, at any world size and batch size, and any `seq_len` that divides `max_seq_len`.
        """
        saved, seq_len = State.from_dict(state), self._order.seq_len
        position = self._signature.position_of(saved)
        if self._signature.needs_no_groups(saved):
            self.close()
            order_of(self._samples).stop_packing_in_groups()
            self._take_order()
        if position > self._length:
            raise TokenloomError(f"The state is at sample {position:,} of {self._length:,}. Raise `num_samples`.")
        self.close()
        past = saved.timeline
        if not past.legs and self._planned.samples_of(saved.step).start == saved.position:
            past = self._planned  # the state records no sizes, but ours lead to where it stands
        self._timeline = past.going_on(saved.step, position, seq_len, self._schedule)
        self._step, self._was_placed, self._late = saved.step, True, self._signature.late_after(saved)

    def close(self) -> None:
        """Stop reading ahead. Dropping the iterator does the same."""
        if self._running and (batches := self._running()):
            batches.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None, "_ranks": self._current_ranks()}

    def _take_order(self) -> None:
        self._order, self._length = order_of(self._samples), len(self._samples)
        covers_all = is_one_pass(self._samples)
        if self._evaluate and covers_all:
            self._order = self._order.for_evaluation()
            self._length = self._order.one_pass
        self._signature = OrderSignature(self._order, self._evaluate and ("all" if covers_all else "some"))

    def _checked(self, ranks: Ranks | None) -> Ranks | None:
        for _, size in self._schedule:
            if ranks and size % ranks.world_size:
                raise TokenloomError(f"global_batch_size {size} must be a multiple of world_size {ranks.world_size}.")
        return ranks

    def _current_ranks(self) -> Ranks | None:
        """A trainer may start its process group after the loader is made."""
        return self._ranks or self._checked(find_ranks(None, None))

    @property
    def _planned(self) -> Timeline:
        return Timeline().going_on(0, 0, self._order.seq_len, self._schedule)

    def _start_over(self) -> None:
        self._timeline, self._step = self._planned, 0
        self._late = {}
        self._was_placed = False  # by a state or by `skip`, with no batch yielded since

    def _begin_pass(self) -> None:
        self.close()
        if self._evaluate and (not self._was_placed or self._step == len(self)):
            self._start_over()

    def _start(self, first: int, stride: int) -> Iterator[Batch]:
        """Every `stride`-th of the steps to come, from the `first`: worker processes share them out so."""
        self.close()
        batches = self._batches(self._current_ranks() or alone(), first, stride)
        self._running = weakref.ref(batches)
        return batches

    def _batches(self, ranks: Ranks, first: int, stride: int) -> Generator[Batch, None, None]:
        was_skipped = True
        while was_skipped:  # what was read ahead is then of no use
            was_skipped = yield from self._until_skipped(ranks, range(self._step + first, len(self), stride))
        self._was_placed = False  # a state of the run's end gives one empty loop, and not one for each epoch

    def _until_skipped(self, ranks: Ranks, steps: range) -> Generator[Batch, None, bool]:
        wants_bounds = threading.Event()  # once the consumer has asked for document bounds, they are read ahead too
        groups = _prefetched(self._groups(ranks, steps, wants_bounds), self._prefetch)
        try:
            for group, indices, rows in groups:
                for number, step in enumerate(group):
                    batch = Batch(rows, number * indices.shape[1], indices[number], step)
                    self._step, self._was_placed = step + 1, False
                    yield batch
                    if self._step != step + 1:
                        return True
                if rows.has_sequence_starts:
                    wants_bounds.set()
        finally:
            groups.close()
        return False

    def _groups(
        self, ranks: Ranks, steps: range, wants_bounds: threading.Event
    ) -> Iterator[tuple[range, Int64s, Rows]]:
        """Some steps, this rank's samples in each, and their rows, already read."""
        space = self._order.space
        row_bytes = self._order.seq_len * space.dtype.itemsize
        most_rows = _REMOTE_GROUP_ROWS if space.stream.is_remote else _GROUP_BYTES // row_bytes
        for drawn, indices in self._indices(ranks, steps, most_rows):
            size = indices.shape[1]
            count = max(most_rows // size, 1)
            blocks = self._order.rows_in_blocks(indices.ravel(), count * size, self._separate_documents)
            for first, rows in zip(range(0, len(drawn), count), blocks, strict=True):
                _ = rows.tokens, rows.untrained, wants_bounds.is_set() and rows.sequence_starts
                yield drawn[first : first + count], indices[first : first + count], rows

    def _indices(self, ranks: Ranks, steps: range, group_rows: int) -> Iterator[tuple[range, Int64s]]:
        """Some steps, and this rank's samples in each."""
        balances = self._balance and ranks.world_size > 1
        count = 1  # small at first, so that the first batch comes at once
        for leg, left in self._timeline.steps_by_leg(steps):
            size = leg.batch_size // ranks.world_size
            planned = np.arange(leg.batch_size) if balances else ranks.rank * size + np.arange(size)
            most_steps = _DRAWN_ROWS // len(planned)
            if balances:  # which looks up documents, as reading does
                most_steps = min(most_steps, group_rows // size)
            while left:
                count = max(min(count, most_steps), 1)
                some, left = left[:count], left[count:]
                indices = (np.array(some) - leg.first_step)[:, None] * leg.batch_size + leg.first_sample + planned
                indices[indices >= self._length] = -1
                if balances:
                    costs = self._order.rows(indices.ravel()).attention_costs.reshape(indices.shape)
                    indices = indices[dealt(costs, ranks.world_size) == ranks.rank].reshape(len(some), size)
                yield some, indices
                count *= 4


def endless(samples: Samples) -> Samples:
    """The same samples, going on for as many epochs as a trainer asks for."""
    return Samples(order_of(samples), MAX_SAMPLES)


class LoaderPass:
    """One pass over a copy of a loader, for adapters that share its steps out among worker processes."""

    def __init__(self, loader: Loader) -> None:
        self.loader = copy.copy(loader)
        self.loader._begin_pass()
        self.steps_left = len(self.loader) - self.loader._step
        self.schedule, self.row_fields = loader._schedule, row_fields(loader._order)
        self.world_size = (loader._current_ranks() or ALONE).world_size

    def batches(self, first: int, stride: int) -> Iterator[Batch]:
        """Every `stride`-th of the steps to come, from the `first`."""
        return self.loader._start(first, stride)


def _prefetched(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """The same items, made ahead in a thread. An error is raised in its turn; closing or dropping them stops it."""
    if not depth:
        yield from items
        return
    ready: queue.SimpleQueue[tuple[T] | BaseException] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(depth), threading.Event()

    def produce() -> None:
        storage.stop_waiting_when(stopped)
        try:
            while room.acquire() and not stopped.is_set():
                ready.put((next(items),))
        except BaseException as error:  # StopIteration included
            ready.put(error)

    thread = threading.Thread(target=produce, name="tokenloom-prefetch", daemon=True)
    thread.start()
    is_exiting, current_thread = sys.is_finalizing, threading.current_thread  # at exit, the modules' names are gone
    try:
        while not isinstance(item := ready.get(), BaseException):
            room.release()
            yield item[0]
        if not isinstance(item, StopIteration):
            raise item
    finally:
        if not is_exiting():
            stopped.set()
            room.release()
            if thread is not current_thread():  # the collector may run on any thread
                thread.join(timeout=5)  # a read that hangs must not hang the caller

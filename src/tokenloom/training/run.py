"""A training run as `show` and `find` see it: which samples each step has, from a state or from the run's settings."""

import dataclasses
import json
from collections.abc import Mapping

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s
from tokenloom.corpus.mix import Mix
from tokenloom.datasets.dataset import Dataset, node_of
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.order.interleaving import MAX_SAMPLES
from tokenloom.quantities import parse_count
from tokenloom.sampling.sample_order import Order
from tokenloom.sampling.samples import Samples
from tokenloom.settings.datasets import BatchSize, Sampling, StateLike, TokenCount, TrainingSettings
from tokenloom.settings.declare import changed_values, values_of
from tokenloom.spelling import option
from tokenloom.training.state import OrderSignature, State
from tokenloom.training.timeline import Timeline, batch_schedule

_LARGEST_STATE_FILE = 1 << 24
_CHECKPOINT_STARTS = (b"PK\x03\x04", b"\x80")  # a zip file, and a pickle


class TrainingRun:
    """The steps of a run over a dataset. Made by `run_of`."""

    def __init__(
        self,
        dataset: Dataset,
        seq_len: int,
        sampling: Sampling,
        timeline: Timeline,
        tokens: int | None,
        state: State | None,
    ) -> None:
        self._dataset, self._seq_len, self._sampling, self._timeline = dataset, seq_len, sampling, timeline
        self._orders: dict[int, Order] = {}
        order = self._order_at(seq_len)
        if state:
            OrderSignature(order, evaluate=False).position_of(state)
        self.steps_taken = state.step if state else None  # the steps below this one have passed
        self.tokens_taken = state.tokens if state else None
        if tokens is None:
            epoch = order.one_pass * order.seq_len
            tokens = ((state.tokens if state else 0) // epoch + 1) * epoch
        self.samples = Samples(order, -(-tokens // order.seq_len))  # of the whole run, at its latest `seq_len`
        self.num_steps = timeline.steps_within(len(self.samples), pad_last=False)

    def step(self, step: int) -> tuple[Order, range]:
        """The samples of a step, and the order that they belong to. The step may lie past the run's end."""
        first_known = self._timeline.legs[0].first_step
        if check_integer("step", step, 0) < first_known:
            raise TokenloomError(
                f"The state records the sizes of steps from {first_known:,} on. For step {step:,}, leave the state "
                "out, and pass the run's `seed`, `seq_len` and `global_batch_size` of that time."
            )
        leg = self._timeline.leg_of(step)
        samples = leg.samples_of(step)
        if samples.stop > MAX_SAMPLES:
            raise TokenloomError(f"Step {step:,} ends at sample {samples.stop:,}; the limit is 2^52.")
        return self._order_at(leg.seq_len), samples

    def steps_of(
        self, documents: Int64s, begins: Int64s | None = None, ends: Int64s | None = None
    ) -> tuple[Int64s, Int64s]:
        """Every step that holds a part of each document, or of its tokens `[begin, end)`.

        Returns places in `documents` and steps, sorted by both. Steps whose sizes are not recorded are left out.
        """
        found = [np.zeros((0, 2), np.int64)]
        for leg, steps in self._timeline.steps_by_leg(range(self._timeline.legs[0].first_step, self.num_steps)):
            end = leg.samples_of(steps[-1]).stop
            places, indices = self._order_at(leg.seq_len).indices_of(documents, end, begins, ends)
            pairs = np.stack([places, leg.first_step + (indices - leg.first_sample) // leg.batch_size], axis=1)
            found.append(pairs[indices >= leg.first_sample])
        places, steps_found = np.unique(np.concatenate(found), axis=0).T
        return places, steps_found

    def _order_at(self, seq_len: int) -> Order:
        if seq_len not in self._orders:
            sampling = self._sampling
            if seq_len != self._seq_len:
                sampling = dataclasses.replace(sampling, max_seq_len=sampling.max_seq_len or self._seq_len)
            self._orders[seq_len] = _order(node_of(self._dataset).mix(), seq_len, sampling)
        return self._orders[seq_len]


def run_of(dataset: Dataset, settings: TrainingSettings, tokens: TokenCount | None = None) -> TrainingRun:
    """The run that a loader's state describes, or else the one with these settings.

    The state of another dataset is refused. `tokens` is the length of the run: by default the state's, or else up to
    the end of the current pass.
    """
    length, batch_size = None if tokens is None else parse_count("tokens", tokens), settings.global_batch_size
    if settings.state is None:
        if settings.seq_len is None:
            raise TokenloomError("Pass the loader's `state`, or the run's `seq_len`, `global_batch_size` and `seed`.")
        schedule = batch_schedule(1 if batch_size is None else batch_size)
        timeline = Timeline().going_on(0, 0, check_integer("seq_len", settings.seq_len, 1), schedule)
        return TrainingRun(dataset, settings.seq_len, Sampling(**values_of(Sampling, settings)), timeline, length, None)
    saved = training_state(settings.state)
    recorded = {name: value for name, value in saved.settings.items() if value is not None}
    for name, value in {**changed_values(Sampling, settings), "seq_len": settings.seq_len}.items():
        if name != "allow" and value not in (None, recorded.get(name)):
            raise TokenloomError(f"{option(name)} is {recorded.get(name)!r} in the state, not {value!r}. Leave it out.")
    seq_len, timeline = recorded["seq_len"], saved.timeline
    if length is None and saved.num_samples:
        length = saved.num_samples * seq_len
    if not timeline.legs:
        timeline = _unrecorded_timeline(saved, batch_size)
    elif batch_size is not None:
        timeline = timeline.going_on(saved.step, saved.position, seq_len, batch_schedule(batch_size))
    return TrainingRun(dataset, seq_len, _sampling_of(saved), timeline, length, saved)


def order_behind(saved: State, mix: Mix) -> Order:
    """The order of the run that saved the state. It is refused if that run did not draw on this mix."""
    order = _order(mix, saved.settings["seq_len"], _sampling_of(saved))
    OrderSignature(order, evaluate=False).position_of(saved)
    return order


def training_state(state: StateLike) -> State:
    """The state in a file or a dict. That of an evaluation loader is refused."""
    saved = _read_state(state)
    if saved.evaluate:
        raise TokenloomError("This is the state of an evaluation loader. Pass that of the training loader.")
    return saved


def _sampling_of(saved: State) -> Sampling:
    recorded = {name: value for name, value in saved.settings.items() if value is not None and name != "seq_len"}
    return Sampling(**recorded, allow="bad-answers")  # the run has been, and is only looked at


def _order(mix: Mix, seq_len: int, sampling: Sampling) -> Order:
    if sampling.shuffle == "documents":  # the same samples, and a run may have had either
        sampling = dataclasses.replace(sampling, shuffle="equal_lengths")
    return Order(mix, seq_len, sampling)


def _read_state(state: StateLike) -> State:
    if isinstance(state, Mapping):
        return State.from_dict(state)
    path = storage.absolute(state)
    _refuse_checkpoint(path)
    remedy = "Write it with json.dump(loader.state_dict(), file)."
    try:
        content = json.loads(storage.read_text(path, _LARGEST_STATE_FILE, remedy))
    except (ValueError, RecursionError) as error:
        raise TokenloomError(f"{path}: not JSON ({error}). {remedy}") from None
    try:
        return State.from_dict(content)
    except TokenloomError as error:
        raise TokenloomError(f"{path}: {error}") from None


def _refuse_checkpoint(path: str) -> None:
    """Opening a checkpoint takes torch and may run its code, so that is left to the user."""
    if storage.is_folder(path):
        raise TokenloomError(
            f"{path} is a folder, and `state` takes a JSON file. If it is a checkpoint, load it as you do to resume, "
            'and write the state with: json.dump(loader.state_dict(), open("loader.json", "w"))'
        )
    if storage.read_ends(path, 4)[1].startswith(_CHECKPOINT_STARTS):
        raise TokenloomError(
            f"{path} is a torch checkpoint or a pickle, and `state` takes JSON. Write out the loader's state, with the "
            f'key that you saved it under in place of "loader", and pass loader.json:\n'
            f'json.dump(torch.load({path!r}, map_location="cpu")["loader"], open("loader.json", "w"))'
        )


def _unrecorded_timeline(saved: State, global_batch_size: BatchSize | None) -> Timeline:
    """A state of version 1 says where the run stands, but not by steps of what size it got there."""
    if global_batch_size is None:
        raise TokenloomError("This state does not record the batch size. Pass the run's latest as `global_batch_size`.")
    schedule, seq_len = batch_schedule(global_batch_size), saved.settings["seq_len"]
    timeline = Timeline().going_on(0, 0, seq_len, schedule)
    if timeline.samples_of(saved.step).start == saved.position:
        return timeline
    return Timeline().going_on(saved.step, saved.position, seq_len, schedule)

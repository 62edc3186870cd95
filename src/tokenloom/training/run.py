"""A training run as `show` and `find` see it: which samples each step has, from a state or from the run's settings."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s
from tokenloom.datasets.dataset import Dataset
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.order.interleaving import MAX_SAMPLES
from tokenloom.quantities import parse_count
from tokenloom.sampling.sample_order import Order
from tokenloom.sampling.samples import Samples, order_of
from tokenloom.training.state import RunIdentity, State
from tokenloom.training.timeline import BatchSize, Timeline, batch_schedule

StateLike = storage.PathLike | Mapping[str, Any]

_LARGEST_STATE_FILE = 1 << 24
_CHECKPOINT_STARTS = (b"PK\x03\x04", b"\x80")  # a zip file, and a pickle
_DEFAULTS = {name: each.default for name, each in inspect.signature(Dataset.samples).parameters.items()}


class Run:
    """The steps of a run over a dataset. Made by `run_of`."""

    def __init__(
        self, dataset: Dataset, settings: dict[str, Any], timeline: Timeline, tokens: int | None, state: State | None
    ) -> None:
        self._dataset, self._settings, self._timeline = dataset, settings, timeline
        self._orders: dict[int, Order] = {}
        order = self._order_at(settings["seq_len"])
        if state:
            RunIdentity(order, evaluate=False).position_of(state)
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
                "out, and pass the run's --seed, --seq-len and --global-batch-size of that time."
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
            settings: dict[str, Any] = self._settings | {"seq_len": seq_len}
            if seq_len != self._settings["seq_len"]:
                settings["max_seq_len"] = settings.get("max_seq_len") or self._settings["seq_len"]
            if settings.get("shuffle") == "documents":
                settings["shuffle"] = "equal_lengths"  # the same samples, and a run may have had either
            self._orders[seq_len] = order_of(self._dataset.samples(**settings))
        return self._orders[seq_len]


def run_of(
    dataset: Dataset,
    state: StateLike | None = None,
    *,
    global_batch_size: BatchSize | None = None,
    tokens: int | float | str | None = None,
    **settings: Any,
) -> Run:
    """The run that a loader's state describes, or else the one with these settings.

    Args:
        dataset: what the run draws on. The state of another dataset is refused.
        state: what `Loader.state_dict()` returned, or a JSON file of it.
        global_batch_size: 1 by default. Beside a state, it is that of the steps to come.
        tokens: the length of the run. By default the state's, or else up to the end of the current pass.
        settings: arguments of `Dataset.samples`, where None counts as not given. A state has its own.
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    length = None if tokens is None else parse_count("tokens", tokens)
    if state is None:
        if "seq_len" not in settings:
            raise TokenloomError("Pass the loader's --state, or the run's --seq-len, --global-batch-size and --seed.")
        schedule = batch_schedule(1 if global_batch_size is None else global_batch_size)
        timeline = Timeline().going_on(0, 0, check_integer("seq_len", settings["seq_len"], 1), schedule)
        return Run(dataset, settings, timeline, length, None)
    saved = _read_state(state)
    if saved.evaluate:
        raise TokenloomError("This is the state of an evaluation loader. Pass that of the training loader.")
    if length is None and saved.num_samples:
        length = saved.num_samples * saved.settings["seq_len"]
    for name, value in settings.items():
        if value not in (_DEFAULTS.get(name), saved.settings.get(name)):
            raise TokenloomError(f"{name} is {saved.settings.get(name)!r} in the state, not {value!r}. Leave it out.")
    settings = {name: value for name, value in saved.settings.items() if value is not None}
    timeline = saved.timeline
    if not timeline.legs:
        timeline = _unrecorded_timeline(saved, global_batch_size)
    elif global_batch_size is not None:
        timeline = timeline.going_on(saved.step, saved.position, settings["seq_len"], batch_schedule(global_batch_size))
    return Run(dataset, settings, timeline, length, saved)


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
            f"{path} is a folder, and --state takes a JSON file. If it is a checkpoint, load it as you do to resume, "
            'and write the state with: json.dump(loader.state_dict(), open("loader.json", "w"))'
        )
    if storage.read_ends(path, 4)[1].startswith(_CHECKPOINT_STARTS):
        raise TokenloomError(
            f"{path} is a torch checkpoint or a pickle, and --state takes JSON. Write out the loader's state, with the "
            f'key that you saved it under in place of "loader", and pass loader.json:\n'
            f'json.dump(torch.load({path!r}, map_location="cpu")["loader"], open("loader.json", "w"))'
        )


def _unrecorded_timeline(saved: State, global_batch_size: BatchSize | None) -> Timeline:
    """A state of version 1 says where the run stands, but not by steps of what size it got there."""
    if global_batch_size is None:
        raise TokenloomError("This state does not record the batch size. Pass the run's latest as --global-batch-size.")
    schedule, seq_len = batch_schedule(global_batch_size), saved.settings["seq_len"]
    timeline = Timeline().going_on(0, 0, seq_len, schedule)
    if timeline.samples_of(saved.step).start == saved.position:
        return timeline
    return Timeline().going_on(saved.step, saved.position, seq_len, schedule)

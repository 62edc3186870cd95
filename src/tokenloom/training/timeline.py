"""Which samples make up which step, in a run whose batch size and sequence length may change.

A run is a few legs. Within a leg the sizes are fixed, so a step's samples follow by arithmetic.
"""

import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenloom.errors import TokenloomError, check_integer
from tokenloom.quantities import parse_count
from tokenloom.settings.datasets import BatchSize as BatchSize

BatchSchedule = list[tuple[int, int]]  # each size's first token, ascending from 0, and the size


def batch_schedule(global_batch_size: BatchSize) -> BatchSchedule:
    """The user's `global_batch_size`, checked."""
    if not isinstance(global_batch_size, Mapping):
        return [(0, check_integer("global_batch_size", global_batch_size, 1))]
    schedule = sorted(
        (parse_count("A key of global_batch_size", tokens), check_integer(f"global_batch_size[{tokens!r}]", size, 1))
        for tokens, size in global_batch_size.items()
    )
    starts = [tokens for tokens, _ in schedule]
    if starts[:1] != [0] or len(set(starts)) < len(starts):
        raise TokenloomError(
            '`global_batch_size` must give one size for each number of tokens, from 0, as in {0: 64, "10B": 512}; '
            f"got {dict(global_batch_size)!r}."
        )
    return schedule


class Leg(NamedTuple):
    """Consecutive steps of equal size."""

    first_step: int
    first_sample: int  # among the samples of this leg's `seq_len`
    seq_len: int
    batch_size: int

    def samples_of(self, step: int) -> range:
        first = self.first_sample + (step - self.first_step) * self.batch_size
        return range(first, first + self.batch_size)


class Timeline:
    """The legs of a run, past and planned. The last has no end.

    The first begins after step 0 if the run went on from a state that did not record its sizes.
    """

    def __init__(self, legs: Sequence[Leg] = (), skipped: Sequence[tuple[int, int]] = ()) -> None:
        self.legs = list(legs)
        self.skipped = list(skipped)  # the first step and the end of each stretch that was passed over, ascending

    def skipping(self, first: int, end: int) -> "Timeline":
        """The same, with steps `[first, end)` passed over. No later one may have been."""
        if self.skipped and self.skipped[-1][1] == first:
            return Timeline(self.legs, [*self.skipped[:-1], (self.skipped[-1][0], end)])
        return Timeline(self.legs, [*self.skipped, (first, end)]) if first < end else self

    def going_on(self, step: int, position: int, seq_len: int, schedule: BatchSchedule) -> "Timeline":
        """The same steps before `step`, and from there steps of these sizes, beginning at sample `position`.

        A step has the size that the schedule gives for the tokens consumed before it.
        """
        legs = [leg for leg in self.legs if leg.first_step < step]
        ends = [tokens for tokens, _ in schedule[1:]]
        for (_, size), end in zip(schedule, [*ends, None], strict=True):
            if end is not None and end <= position * seq_len:
                continue
            is_same_leg = (
                legs and legs[-1].seq_len == seq_len and legs[-1].samples_of(step) == range(position, position + size)
            )
            if not is_same_leg:
                legs.append(Leg(step, position, seq_len, size))
            if end is not None:
                steps = -(-(end - position * seq_len) // (size * seq_len))
                step, position = step + steps, position + steps * size
        return Timeline(legs, self.skipped)

    def leg_of(self, step: int) -> Leg:
        """The leg that holds a step, which must not come before the first."""
        return self.legs[self.number_of(step)]

    def samples_of(self, step: int) -> range:
        return self.leg_of(step).samples_of(step)

    def steps_by_leg(self, steps: range) -> list[tuple[Leg, range]]:
        """Share out ascending steps among the legs that hold any."""
        parts = []
        while steps:
            number = self.number_of(steps.start)
            end = self.legs[number + 1].first_step if number + 1 < len(self.legs) else steps.stop
            count = len(range(steps.start, end, steps.step))
            parts.append((self.legs[number], steps[:count]))
            steps = steps[count:]
        return parts

    def steps_within(self, num_samples: int, pad_last: bool) -> int:
        """How many steps the run has if it ends after `num_samples` samples of its last `seq_len`."""
        tokens = num_samples * self.legs[-1].seq_len
        begun = [leg for leg in self.legs if leg.first_sample * leg.seq_len <= tokens]
        if not begun:
            return self.legs[0].first_step
        leg = begun[-1]
        whole, rest = divmod(tokens // leg.seq_len - leg.first_sample, leg.batch_size)
        return leg.first_step + (whole + 1 if rest and pad_last else whole)

    def number_of(self, step: int) -> int:
        """The place in `legs` of the one that holds a step."""
        return bisect.bisect_right(self.legs, step, key=lambda leg: leg.first_step) - 1

"""Samples by index, as batches: what the map-style datasets of all frameworks are made of."""

import numpy.typing as npt

from tokenloom.arrays import Int64s
from tokenloom.errors import TokenloomError
from tokenloom.sampling.sample_order import Order
from tokenloom.sampling.samples import ReadAhead, Samples, checked_indices, has_stages, order_of
from tokenloom.training.batch import Batch

# A shuffled order turns back at every second index, and an order that is kept only once in each pass.
_FEWEST_TURNS = 4
_MOST_INDICES_PER_TURN = 5


def checked_samples(taker: str, samples: object) -> Samples:
    if not isinstance(samples, Samples):
        raise TokenloomError(f"{taker} takes `dataset.samples(seq_len=...)`; got a {type(samples).__name__}.")
    return samples


def row_fields(order: Order) -> tuple[str, ...]:
    """The arrays of a `Batch` that have an entry for each row, and that say something about this data."""
    fields = ("input_ids", "targets", "position_ids", "indices", "sources")
    return (*fields, "pair_ids", "is_chosen") if order.space.holds_pairs else fields


def refuse_pairs(taker: str, samples: Samples) -> None:
    """For batches that cannot say which side of a preference pair a token is on."""
    if any(shard.has_rejected_answers for shard in order_of(samples).space.stream.shards):
        raise TokenloomError(
            f"These samples hold preference pairs, and {taker} would train on the rejected answers as on the chosen "
            'ones. Use dataset.to_dataset("dpo") with DPOTrainer, or for pairs that tokenloom prepared, tl.Loader. To '
            'train on the chosen answers alone, prepare the records with `completion_field="chosen"`.'
        )


class SampleReader:
    """`taker` is the class that the user made, for messages."""

    def __init__(self, taker: str, samples: Samples, loss_across_documents: bool) -> None:
        order, self._length = order_of(checked_samples(taker, samples)), len(samples)
        self._order, self._read_ahead = order, ReadAhead(order, self._length, not loss_across_documents)
        self._has_stages = has_stages(samples)
        self._last_index = self._indices_seen = self._turns = 0

    def __len__(self) -> int:
        return self._length

    def batch(self, indices: npt.ArrayLike) -> Batch:
        checked = checked_indices(indices, self._length, "samples")
        rows, first = self._read_ahead.rows(checked.tolist()) if len(checked) else (self._order.rows(checked), 0)
        return Batch(rows, first, checked, step=0)

    def refuse_shuffling(self, indices: Int64s) -> None:
        """Watch what a sampler asks for. Several trainers shuffle by default, which would undo a blend's stages."""
        if not self._has_stages:
            return
        for index in indices.tolist():
            if index < self._last_index:
                self._turns += 1
            self._last_index = index
        self._indices_seen += len(indices)
        if self._turns >= max(_FEWEST_TURNS, self._indices_seen / _MOST_INDICES_PER_TURN):
            self._indices_seen = self._turns = 0
            raise TokenloomError(
                "A sampler is shuffling these samples, which would undo the stages of their blend. They are shuffled "
                "already, so read them in order: shuffle=False in a DataLoader or DistributedSampler, "
                'train_sampling_strategy="sequential" in Trainer, --dataloader-type single in Megatron, and '
                "tokenloom.integrations.lightning.DataModule under Lightning. If you mean to shuffle, pass "
                "`allow_shuffle=True` to the dataset."
            )

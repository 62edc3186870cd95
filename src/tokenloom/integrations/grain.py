"""A data source for Grain, the input library of JAX trainers. It needs only NumPy."""

from typing import Any, SupportsIndex

import numpy as np

from tokenloom.sampling.samples import Samples, order_of
from tokenloom.training.batch import IGNORED
from tokenloom.training.sample_reader import SampleReader, row_fields
from tokenloom.training.state import OrderSignature

__all__ = ["SampleSource"]


class SampleSource:
    """Item i is sample i's arrays, as in `Batch`, with the two masks that JAX trainers take.

    `loss_mask` is True where loss is taken. JAX's losses do not leave out -100, so elsewhere `targets` is 0.
    `segment_ids` numbers the row's documents from 1, for attention that stays within them.

    Args:
        samples: from `Dataset.samples`.
        loss_across_documents: False takes no loss on the first token of a document that follows another.
    """

    def __init__(self, samples: Samples, *, loss_across_documents: bool = True) -> None:
        self._reader = SampleReader(type(self).__name__, samples, loss_across_documents)
        self._fields = row_fields(order_of(samples))
        self._signature = OrderSignature(order_of(samples), evaluate=False).describe()

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        batch = self._reader.batch([index.__index__()])
        item = {name: getattr(batch, name)[0] for name in self._fields}
        is_trained = item["targets"] != IGNORED
        masks = {"loss_mask": is_trained, "segment_ids": np.cumsum(item["position_ids"] == 0)}
        return item | masks | {"targets": np.where(is_trained, item["targets"], 0)}

    def __repr__(self) -> str:
        """Grain refuses a checkpoint whose source had another `repr`. So this names the data, and no path."""
        return f"SampleSource({self._signature})"

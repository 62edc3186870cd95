"""A dataset for Hugging Face's `Trainer`, whose models shift `labels` themselves."""

from typing import Any

import numpy as np

from tokenloom.integrations.torch import SampleDataset, torch
from tokenloom.training.batch import IGNORED, Batch

__all__ = ["TrainerDataset"]


class TrainerDataset(SampleDataset):
    """Item i is sample i's `input_ids`, `position_ids` and unshifted `labels`, -100 where no loss is taken.

    A row's last target has no place among `seq_len` labels, so it is not trained on. With `packing="best_fit"` there
    is such a target only where a document was split.
    """

    def _items(self, batch: Batch) -> list[dict[str, Any]]:
        labels = np.full_like(batch.targets, IGNORED)
        labels[:, 1:] = batch.targets[:, :-1]
        columns = map(torch.from_numpy, (batch.input_ids, batch.position_ids, labels))
        names = ("input_ids", "position_ids", "labels")
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

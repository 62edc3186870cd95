"""A dataset and a collator for Hugging Face's `Trainer`, whose models shift `labels` themselves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokenloom.integrations.torch import SampleDataset, bounds_of, torch
from tokenloom.training.batch import IGNORED, Batch

__all__ = ["TrainerDataset", "collate_documents"]

_FIELDS = ("input_ids", "position_ids", "labels")


class TrainerDataset(SampleDataset):
    """Item i is sample i's `input_ids`, `position_ids` and unshifted `labels`, -100 where no loss is taken.

    A row's last target has no place among `seq_len` labels, so it is not trained on. With `packing="best_fit"` there
    is such a target only where a document was split.

    Args:
        samples, loss_across_documents, allow_shuffle: as in `SampleDataset`.
    """

    _tells_pairs_apart = False

    def _items(self, batch: Batch) -> list[dict[str, Any]]:
        labels = np.full_like(batch.targets, IGNORED)
        labels[:, 1:] = batch.targets[:, :-1]
        columns = map(torch.from_numpy, (batch.input_ids, batch.position_ids, labels))
        return [dict(zip(_FIELDS, row, strict=True)) for row in zip(*columns, strict=True)]


def collate_documents(items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A `data_collator` under which no token attends to another document.

    Models find the documents from `position_ids`, but only with no attention mask and no cache, and under
    FlashAttention only in a batch of one row. So this switches the cache off, and gives FlashAttention the bounds.

    Args:
        items: of a `TrainerDataset`.
    """
    batch = {name: torch.stack([item[name] for item in items]) for name in items[0]}
    bounds, longest = bounds_of(batch["position_ids"])
    flash = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
    return batch | flash | {"use_cache": False}

"""A dataset with the keys of Megatron's `GPTDataset`, for its dataset provider."""

from enum import Enum
from typing import Any

import numpy as np

from tokenloom.errors import TokenloomError
from tokenloom.integrations.torch import SampleDataset, torch
from tokenloom.sampling.samples import Samples, order_of
from tokenloom.training.batch import IGNORED, Batch

__all__ = ["MegatronDataset"]


class MegatronDataset(SampleDataset):
    """Item i is sample i's `tokens`, `labels`, `loss_mask`, `position_ids` and, if asked for, `attention_mask`.

    Megatron's loss does not leave out -100, so where no loss is taken the label is 0 and `loss_mask` is 0.

    Args:
        samples: from `Dataset.samples`.
        split: Megatron's `Split`, by which it gives validation and test data their own batch size and sampler.
        within_documents: restart positions and attention at each document. Items then have `cu_seqlens` and
            `max_seqlen`, for `--dataloader-inter-document-masking`. By default wherever documents are packed whole.
        create_attention_mask: as in Megatron, where it is on by default. True hides a token.
        loss_across_documents: False is Megatron's `--eod-mask-loss`.
        allow_shuffle: let a sampler shuffle a blend with stages. That undoes them, so it is otherwise an error.
    """

    _tells_pairs_apart = False

    def __init__(
        self,
        samples: Samples,
        *,
        split: Enum | None = None,
        within_documents: bool | None = None,
        create_attention_mask: bool = True,
        loss_across_documents: bool = True,
        allow_shuffle: bool = False,
    ) -> None:
        super().__init__(samples, loss_across_documents=loss_across_documents, allow_shuffle=allow_shuffle)
        if not isinstance(split, Enum | None):
            raise TokenloomError(f"split must be one of megatron.core.datasets.utils.Split; got {split!r}.")
        self.index_split = split
        is_packed = order_of(samples).packing != "concat"
        self._within_documents = is_packed if within_documents is None else within_documents
        self._create_attention_mask = create_attention_mask

    def _items(self, batch: Batch) -> list[dict[str, Any]]:
        is_trained = batch.targets != IGNORED
        places = np.arange(batch.input_ids.shape[1])
        positions = batch.position_ids if self._within_documents else np.tile(places, (len(batch), 1))
        columns = {
            "tokens": batch.input_ids,
            "labels": np.where(is_trained, batch.targets, 0),
            "loss_mask": is_trained.astype(np.float32),
            "position_ids": positions,
        }
        if self._within_documents:
            # Rows stack only if their bounds have one length, so Megatron repeats the last of them.
            starts = np.sort(np.where(positions == 0, places, len(places)), axis=1)
            columns["cu_seqlens"] = np.pad(starts, ((0, 0), (0, 1)), constant_values=len(places)).astype(np.int32)
            columns["max_seqlen"] = np.diff(columns["cu_seqlens"]).max(axis=1)
        if self._create_attention_mask:
            first_visible = (places - positions)[:, None, :, None]
            columns["attention_mask"] = (places > places[:, None]) | (places < first_visible)
        return [{name: torch.as_tensor(rows[n]) for name, rows in columns.items()} for n in range(len(batch))]

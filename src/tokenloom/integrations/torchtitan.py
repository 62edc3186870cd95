"""A data loader for torchtitan 0.4."""

from dataclasses import dataclass
from typing import Any

import grain
import numpy as np
from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence
from torchtitan.components.data.loader import BaseDataLoader

from tokenloom.errors import TokenloomError
from tokenloom.integrations.converted_loader import ConvertedLoader
from tokenloom.loading.load import load
from tokenloom.settings.datasets import Sampling
from tokenloom.settings.declare import values_of
from tokenloom.training.batch import Batch
from tokenloom.training.loader import Loader, endless
from tokenloom.training.sample_reader import refuse_pairs

__all__ = ["DataLoader"]


class DataLoader(ConvertedLoader, BaseDataLoader):  # type: ignore[misc]
    """Built by torchtitan from a `DataLoader.Config`. Its state loads on any number of data-parallel ranks.

    Args:
        config: the data, and how to sample it.
        dp_world_size, dp_rank: from torchtitan's own settings.
        max_context_length: the samples' `seq_len`.
        num_tokens_per_microbatch: a multiple of that. A microbatch is so many rows, back to back.
        unused: torchtitan's tokenizer, as the data is tokenized already.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        """`dataset_path` is a prepared folder or a config. The rest is as in `tl.load`, `samples` and `Loader`."""

        dataset_path: str
        split: str | None = None
        seed: int = 0
        shuffle: bool | str = True
        packing: str | None = None
        overlong: str | None = None
        max_seq_len: int | None = None
        pad_documents_to: int | None = None
        keep_untrained: bool = False
        allow: str | None = None
        loss_across_documents: bool = True
        balance: bool = False
        repeat: bool = True
        """False covers each token once, in order. torchtitan's validator sets it so when it has no number of steps."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **unused: Any,
    ) -> None:
        rows, rest = divmod(num_tokens_per_microbatch, max_context_length)
        if rest:
            raise TokenloomError(
                f"A microbatch of {num_tokens_per_microbatch:,} tokens is no whole number of rows. Make "
                f"num_tokens_per_microbatch_per_dp_rank a multiple of max_context_length, {max_context_length:,}."
            )
        samples = load(config.dataset_path, split=config.split).samples(
            max_context_length, **values_of(Sampling, config)
        )
        refuse_pairs("torchtitan", samples)
        loader = Loader(
            endless(samples) if config.repeat else samples,
            rows * dp_world_size,
            rank=dp_rank,
            world_size=dp_world_size,
            loss_across_documents=config.loss_across_documents,
            balance=config.balance,
            evaluate=not config.repeat,
        )
        context = DatasetBuildContext(
            tokenizer=None,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=grain.ReadOptions(),
            num_mtp_layers=config.num_mtp_layers,
        )
        self.max_num_documents, self._collate = config.max_num_documents, TextCollator.Config().build(context=context)
        super().__init__(loader, self._microbatch)

    def _microbatch(self, batch: Batch) -> Any:
        """torchtitan finds documents by their positions, and has room for one stretch of padding in each row."""
        is_padding, places = batch.is_padding, np.arange(batch.input_ids.shape[1])
        is_start = (batch.position_ids == 0) & ~is_padding
        if self.max_num_documents is not None and (count := int(is_start.sum())) > self.max_num_documents:
            raise TokenloomError(
                f"Microbatch {batch.step:,} has {count:,} documents, and max_num_documents is "
                f"{self.max_num_documents:,}. Raise it in DataLoader.Config, or set it to None."
            )
        positions = places - np.maximum.accumulate(np.where(is_start, places, 0), axis=1)
        arrays = {
            "input_ids": batch.input_ids,
            "labels": batch.targets,
            "positions": positions,
            "padding_mask": is_padding,
        }
        return self._collate([TextSequence(**{name: array.ravel() for name, array in arrays.items()})])

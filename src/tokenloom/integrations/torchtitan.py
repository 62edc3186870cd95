"""A data loader for torchtitan 0.3."""

from dataclasses import dataclass
from typing import Any

from torchtitan.components.dataloader import BaseDataLoader

from tokenloom.datasets.load import load
from tokenloom.errors import TokenloomError
from tokenloom.integrations.converted_loader import ConvertedLoader
from tokenloom.integrations.torch import torch
from tokenloom.training.batch import Batch
from tokenloom.training.loader import Loader, endless
from tokenloom.training.sample_reader import refuse_pairs

__all__ = ["DataLoader"]


class DataLoader(ConvertedLoader, BaseDataLoader):  # type: ignore[misc]
    """Built by torchtitan from a `DataLoader.Config`. Its state loads on any number of data-parallel ranks.

    Args:
        config: the data, and how to sample it.
        dp_world_size, dp_rank, seq_len, local_batch_size: from torchtitan's own settings.
        unused: torchtitan's tokenizer, as the data is tokenized already, and its snapshot interval.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        """`dataset_path` is a prepared folder or a config. The rest is as in `tl.load`, `samples` and `Loader`."""

        split: str | None = None
        seed: int = 0
        shuffle: bool | str = True
        packing: str = "concat"
        overlong: str = "split"
        max_seq_len: int | None = None
        loss_across_documents: bool = True
        infinite: bool = True
        """False covers each token once, in order. torchtitan's validator sets it so when it has no number of steps."""

    def __init__(
        self, config: Config, *, dp_world_size: int, dp_rank: int, seq_len: int, local_batch_size: int, **unused: Any
    ) -> None:
        if not config.dataset_path:
            raise TokenloomError("Set dataset_path in DataLoader.Config to a prepared folder or a config.")
        settings = {name: getattr(config, name) for name in ("seed", "shuffle", "packing", "overlong", "max_seq_len")}
        samples = load(config.dataset_path, split=config.split).samples(seq_len, **settings)
        refuse_pairs("torchtitan", samples)
        loader = Loader(
            endless(samples) if config.infinite else samples,
            local_batch_size * dp_world_size,
            rank=dp_rank,
            world_size=dp_world_size,
            loss_across_documents=config.loss_across_documents,
            evaluate=not config.infinite,
        )
        super().__init__(loader, _inputs_and_labels)


def _inputs_and_labels(batch: Batch) -> tuple[dict[str, Any], Any]:
    """torchtitan builds its attention masks from `positions`, and its loss leaves out -100."""
    inputs = {"input": torch.from_numpy(batch.input_ids), "positions": torch.from_numpy(batch.position_ids)}
    return inputs, torch.from_numpy(batch.targets)

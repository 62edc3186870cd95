"""Batches for a loop that runs under Hugging Face's Accelerate."""

from typing import Any, NoReturn

from tokenloom.errors import TokenloomError
from tokenloom.integrations.converted_loader import ConvertedLoader
from tokenloom.integrations.torch import tensors_of, torch
from tokenloom.sampling.samples import Samples, order_of
from tokenloom.training.batch import Batch
from tokenloom.training.loader import Loader
from tokenloom.training.sample_reader import row_fields
from tokenloom.training.timeline import BatchSize

__all__ = ["prepare_loader"]


def prepare_loader(accelerator: Any, samples: Samples, global_batch_size: BatchSize, **options: Any) -> ConvertedLoader:
    """This process's batches as dicts of tensors on its device. `accelerator.save_state` saves where they stand.

    Args:
        accelerator: an `accelerate.Accelerator`. Its `prepare` leaves the result as it is.
        samples: from `Dataset.samples`.
        global_batch_size: rows per forward pass over all processes, as in `Loader`.
        options: other arguments of `Loader`. One with `evaluate=True` is left out of checkpoints.
    """
    layout = accelerator.parallelism_config
    sharing = layout.tp_size * layout.cp_size if layout else 1  # neighbouring processes that work on the same rows
    ranks = {"rank": accelerator.process_index // sharing, "world_size": accelerator.num_processes // sharing}
    loader = Loader(samples, global_batch_size, **ranks | options)
    fields = row_fields(order_of(samples))

    def on_device(batch: Batch) -> dict[str, Any]:
        values = tensors_of(batch, fields).items()
        return {name: value.to(accelerator.device) if torch.is_tensor(value) else value for name, value in values}

    prepared = _PreparedLoader(loader, on_device)
    if not options.get("evaluate"):
        accelerator.register_for_checkpointing(prepared)
    return prepared


class _PreparedLoader(ConvertedLoader):
    @property
    def dataset(self) -> NoReturn:
        """The first thing that `skip_first_batches` asks for."""
        raise TokenloomError("accelerator.load_state already puts this loader in place. Leave out skip_first_batches.")

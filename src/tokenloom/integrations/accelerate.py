"""Batches for a loop that runs under Hugging Face's Accelerate."""

from collections.abc import Iterator
from typing import Any, NoReturn

from tokenloom.errors import TokenloomError
from tokenloom.integrations.converted_loader import ConvertedLoader
from tokenloom.integrations.torch import tensors_of
from tokenloom.sampling.samples import Samples, order_of
from tokenloom.training.loader import Loader
from tokenloom.training.sample_reader import checked_samples, row_fields
from tokenloom.training.timeline import BatchSize

__all__ = ["prepare_loader"]


def prepare_loader(
    accelerator: Any,
    samples: Samples,
    global_batch_size: BatchSize,
    *,
    allow_attention_across_documents: bool = False,
    **options: Any,
) -> ConvertedLoader:
    """This process's batches as dicts of tensors on its device. `accelerator.save_state` saves where they stand.

    Args:
        accelerator: an `accelerate.Accelerator`. Its `prepare` leaves the result as it is.
        samples: from `Dataset.samples`.
        global_batch_size: rows per forward pass over all processes, or a dict of sizes by the tokens consumed.
        allow_attention_across_documents: serve packed masked data under context parallelism, which has no masks.
        options: passed on to `Loader`, such as `balance`. One with `evaluate=True` is left out of checkpoints.
    """
    order, layout = order_of(checked_samples("prepare_loader", samples)), accelerator.parallelism_config
    if layout and layout.sp_size > 1:
        raise TokenloomError(
            "With sp_size above 1, Accelerate splits the rows of a DataLoader only, so these would stay whole. Set "
            "sp_size to 1. To split long rows, use cp_size."
        )
    if layout and layout.cp_size > 1 and order.space.has_loss_mask and not allow_attention_across_documents:
        raise TokenloomError(
            "With cp_size above 1, Accelerate removes attention masks, so each answer would see the other documents "
            "of its row. Train without it, or pass `allow_attention_across_documents=True`."
        )
    sharing = _processes_that_share_rows(accelerator)
    ranks = {"rank": accelerator.process_index // sharing, "world_size": accelerator.num_processes // sharing}
    loader, fields = Loader(samples, global_batch_size, **ranks | options), row_fields(order)
    if options.get("evaluate"):
        return ConvertedLoader(loader, lambda batch: tensors_of(batch, fields, accelerator.device))
    prepared = _TrainingLoader(accelerator, loader, fields)
    accelerator.register_for_checkpointing(prepared)
    return prepared


def _processes_that_share_rows(accelerator: Any) -> int:
    """They are neighbours. DeepSpeed has its tensor parallelism in a config of its own."""
    layout, deepspeed = accelerator.parallelism_config, accelerator.deepspeed_plugin
    by_deepspeed = deepspeed.deepspeed_config.get("tensor_parallel", {}).get("autotp_size", 0) if deepspeed else 0
    return int(max(layout.tp_size * layout.cp_size if layout else 1, by_deepspeed))


class _TrainingLoader(ConvertedLoader):
    def __init__(self, accelerator: Any, loader: Loader, fields: tuple[str, ...]) -> None:
        super().__init__(loader, lambda batch: tensors_of(batch, fields, accelerator.device))
        self._accelerator = accelerator

    def __iter__(self) -> Iterator[Any]:
        """By now any scheduler is prepared."""
        accelerator = self._accelerator
        steps_per_process = accelerator.step_scheduler_with_optimizer and not accelerator.split_batches
        if accelerator._schedulers and steps_per_process and accelerator.num_processes > 1:
            raise TokenloomError(
                f"Accelerate would advance the scheduler {accelerator.num_processes} times in each step, and "
                "len(loader) counts global steps. Make the scheduler for those, and use "
                "Accelerator(dataloader_config=DataLoaderConfiguration(split_batches=True))."
            )
        return super().__iter__()

    @property
    def dataset(self) -> NoReturn:
        """The first thing that `skip_first_batches` asks for."""
        raise TokenloomError("accelerator.load_state already puts this loader in place. Leave out skip_first_batches.")

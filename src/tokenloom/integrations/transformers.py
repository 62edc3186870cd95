"""A dataset and a collator for Hugging Face's `Trainer`, and a check that a model keeps packed documents apart."""

import os
from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from tokenloom.errors import TokenloomError
from tokenloom.integrations.torch import SampleDataset, accelerate_state, bounds_of, torch
from tokenloom.sampling.samples import Samples
from tokenloom.training.batch import Batch, transformers_arguments

__all__ = ["TrainerDataset", "check_documents_stay_apart", "collate_documents"]

_OR_ONE_TEXT = "If documents may see each other, pass within_documents=False"


class TrainerDataset(SampleDataset):
    """Item i is sample i's `input_ids`, `position_ids`, `labels` and `shift_labels`, for `collate_documents`.

    Args:
        samples: from `Dataset.samples`.
        loss_across_documents: False takes no loss on the first token of a document that follows another.
        allow_shuffle: let a sampler shuffle a blend with stages. That undoes them, so it is otherwise an error.
        within_documents: False leaves the positions out, so a row is read as one text. Any collator then serves.
    """

    _tells_pairs_apart = False

    def __init__(
        self,
        samples: Samples,
        *,
        within_documents: bool = True,
        loss_across_documents: bool = True,
        allow_shuffle: bool = False,
    ) -> None:
        super().__init__(samples, loss_across_documents=loss_across_documents, allow_shuffle=allow_shuffle)
        self._within_documents = within_documents

    def _items(self, batch: Batch) -> list[Any]:
        """No item is a `dict`, from which `Trainer` would remove `shift_labels`."""
        arguments = batch.for_transformers(within_documents=self._within_documents)
        names = [name for name in ("input_ids", "position_ids", "labels", "shift_labels") if name in arguments]
        guard = {"collator": _OtherCollatorsFail()} if self._within_documents else {}
        return [UserDict({name: arguments[name][row] for name in names} | guard) for row in range(len(batch))]


class _OtherCollatorsFail:
    """`Trainer`'s own collators let documents attend to each other. They make a tensor of every value in an item."""

    def __len__(self) -> NoReturn:
        raise TokenloomError(
            "This collator would let packed documents attend to each other. Pass data_collator=collate_documents to "
            f"the Trainer. {_OR_ONE_TEXT} to TrainerDataset."
        )

    def __getitem__(self, index: int) -> NoReturn:
        self.__len__()


def collate_documents(items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The `data_collator` that gives a model the arguments of `Batch.for_transformers`.

    Args:
        items: of a `TrainerDataset`.
    """
    columns = {name: torch.stack([item[name] for item in items]) for name in items[0] if name != "collator"}
    tensors = columns | {"targets": columns["shift_labels"]}
    if within_documents := "position_ids" in columns:
        _refuse_what_would_lose_the_bounds()
        tensors["cu_seqlens"], tensors["max_seqlen"] = bounds_of(columns["position_ids"])
    return columns | transformers_arguments(tensors, within_documents)


def _refuse_what_would_lose_the_bounds() -> None:
    if torch.cuda.device_count() > 1 and "LOCAL_RANK" not in os.environ:
        raise TokenloomError(
            "With several GPUs and no launcher, Trainer uses DataParallel, which splits the documents' bounds as if "
            "they were rows. Start the script with torchrun: --nproc-per-node gpu for a process on each GPU, or "
            "--nproc-per-node 1 for a model that device_map spreads over them."
        )
    state = accelerate_state()
    if state and state.parallelism_config and state.parallelism_config.cp_size > 1:
        raise TokenloomError(
            f"With cp_size above 1, Accelerate removes the masks between documents. {_OR_ONE_TEXT} to TrainerDataset."
        )


def check_documents_stay_apart(model: Any) -> None:
    """Raise an error if one packed document can change the next one's logits, as in BLOOM, Jamba and RWKV.

    Such models ignore the bounds that they are given. This runs a row of 16 tokens forward and back.

    Args:
        model: a Hugging Face language model on its device, before it is wrapped or sharded.
    """
    positions = torch.arange(8).repeat(1, 2)
    bounds, longest = bounds_of(positions)
    tensors = {"input_ids": positions + 8, "targets": positions, "position_ids": positions, "cu_seqlens": bounds}
    tensors = {name: tensor.to(model.device) for name, tensor in tensors.items()} | {"max_seqlen": longest}
    embedded = []

    def watch(module: Any, inputs: Any, output: Any) -> Any:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    modes = {module: module.training for module in model.modules()}
    try:
        with model.eval().get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
            second = model(**transformers_arguments(tensors, within_documents=True)).logits[:, 8:]
            (gradient,) = torch.autograd.grad(second.float().square().sum(), embedded[0])
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    if gradient[:, :8].any():
        raise TokenloomError(
            f"In {type(model).__name__}, a packed document changes the logits of the next. Give it a row for each "
            f'document: dataset.to_dataset("sft") with SFTTrainer. {_OR_ONE_TEXT} and leave this check out.'
        )

"""A dataset and a collator for Hugging Face's `Trainer`, and checks that a trainer and its model fit the data."""

import os
from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from tokenloom.errors import TokenloomError
from tokenloom.integrations.torch import SampleDataset, accelerate_state, bounds_of, torch
from tokenloom.sampling.made_for import MadeFor, recorded_in
from tokenloom.sampling.samples import Samples
from tokenloom.training.batch import Batch, transformers_arguments

__all__ = ["TrainerDataset", "check_documents_stay_apart", "check_trainer", "collate_documents"]

_OR_ONE_TEXT = "If documents may see each other, pass `within_documents=False`"
# For each kind of rows, the trainers of TRL that read it, named as their configs are.
_METHODS = {"sft": ["SFT"], "dpo": ["DPO", "KTO", "Reward"], "reward": ["Reward"], "kto": ["KTO"]}
_PROBE_LENGTH = 8  # of each of the two documents on which a model is tried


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
    arguments = columns | transformers_arguments(tensors, within_documents)
    del arguments["num_items_in_batch"]  # `Trainer` counts them itself, over all of a step
    return arguments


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


def check_trainer(trainer: Any) -> None:
    """Raise an error if this trainer would cut, drop, shuffle or misread its rows, or let packed documents mix.

    Args:
        trainer: before `train`: one of TRL's with rows from `to_dataset`, or a `Trainer` with a `TrainerDataset`.
    """
    rows = trainer.train_dataset
    if isinstance(rows, TrainerDataset):
        if rows._within_documents:
            check_documents_stay_apart(trainer.model)
        return
    if not (records := _records_of(rows)):
        raise TokenloomError(
            "The train_dataset does not record what it was made for, so it cannot be checked. Use the rows of "
            "to_dataset, and keep them with save_to_disk."
        )
    config, held_out = trainer.args, trainer.eval_dataset
    for each in [rows, *(held_out.values() if isinstance(held_out, dict) else [held_out])]:
        for made_for in _records_of(each):
            _check_rows_fit(made_for, config)
    if any(made_for.is_in_order for made_for in records) and (
        config.train_sampling_strategy != "sequential" or config.shuffle_dataset
    ):
        raise TokenloomError(
            "These rows were made to be read in order, and the trainer would shuffle them. Set "
            'train_sampling_strategy="sequential" in its config, and leave out shuffle_dataset.'
        )
    if any(made_for.is_packed for made_for in records):
        # TRL tells the model less of the bounds than `for_transformers` does, so the row goes through its collator.
        row = {"input_ids": list(range(_PROBE_LENGTH, 2 * _PROBE_LENGTH)) * 2, "seq_lengths": [_PROBE_LENGTH] * 2}
        arguments = trainer.data_collator([row]) | {"use_cache": False}
        _check_second_document_is_alone(trainer.model, arguments)


def _records_of(rows: Any) -> list[MadeFor]:
    return recorded_in(getattr(rows, "description", None) or "")


def _check_rows_fit(made_for: MadeFor, config: Any) -> None:
    classes, methods = {each.__name__ for each in type(config).__mro__}, _METHODS.get(made_for.kind)
    if methods and classes.isdisjoint(f"{method}Config" for method in methods):
        raise TokenloomError(
            f'These rows are of the kind "{made_for.kind}", which a trainer with a {type(config).__name__} would '
            f"misread. Use {methods[0]}Trainer, or give to_dataset this trainer's kind."
        )
    if (limit := getattr(config, "max_length", None)) is not None and limit < made_for.longest:
        raise TokenloomError(
            f"These rows have up to {made_for.longest:,} tokens, and the trainer cuts or drops those past its "
            f"max_length, {limit:,}. Set max_length={made_for.longest} in its config."
        )


def check_documents_stay_apart(model: Any) -> None:
    """Raise an error if one packed document can change the next one's logits, as in BLOOM, Jamba and RWKV.

    Such models ignore the bounds that they are given. This runs a row of 16 tokens forward and back.

    Args:
        model: a Hugging Face language model on its device, before it is wrapped or sharded.
    """
    positions = torch.arange(_PROBE_LENGTH).repeat(1, 2)
    ids = positions + _PROBE_LENGTH
    tensors = {"input_ids": ids, "targets": ids, "position_ids": positions}
    tensors["cu_seqlens"], tensors["max_seqlen"] = bounds_of(positions)
    _check_second_document_is_alone(model, transformers_arguments(tensors, within_documents=True))


def _check_second_document_is_alone(model: Any, arguments: Mapping[str, Any]) -> None:
    """`arguments` are of a row of two documents. Given labels, some models would give no logits."""
    arguments = {
        name: value.to(model.device) if torch.is_tensor(value) else value
        for name, value in arguments.items()
        if name not in ("labels", "shift_labels", "num_items_in_batch")
    }
    remedy = (
        'Give it a row for each document: dataset.to_dataset("sft") with SFTTrainer. '
        f"{_OR_ONE_TEXT} to for_transformers or TrainerDataset, and leave this check out."
    )
    embedded = []

    def watch(module: Any, inputs: Any, output: Any) -> Any:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    modes = {module: module.training for module in model.modules()}
    try:
        with model.eval().get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
            second = model(**arguments).logits[:, _PROBE_LENGTH : 2 * _PROBE_LENGTH]
            (gradient,) = torch.autograd.grad(second.float().square().sum(), embedded[0])
    except ValueError as error:  # from a layer that lacks the kernel which heeds the bounds
        raise TokenloomError(f"{type(model).__name__} refuses a packed row: {error} {remedy}") from error
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    if gradient[:, :_PROBE_LENGTH].any():
        raise TokenloomError(f"In {type(model).__name__}, a packed document changes the logits of the next. {remedy}")

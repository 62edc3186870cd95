"""A data module for Lightning's `Trainer`, for Fabric, and for litgpt's pretraining."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tokenloom.errors import TokenloomError, import_extra
from tokenloom.integrations.converted_loader import ConvertedLoader
from tokenloom.integrations.torch import tensors_of, torch
from tokenloom.sampling.samples import Samples, order_of
from tokenloom.training.batch import IGNORED, Batch
from tokenloom.training.loader import Loader, endless
from tokenloom.training.ranks import ALONE, Ranks, alone, find_ranks
from tokenloom.training.sample_reader import checked_samples, row_fields
from tokenloom.training.state import State
from tokenloom.training.timeline import BatchSize, Timeline, batch_schedule

__all__ = ["DataModule"]

lightning = import_extra("lightning", "lightning")


class DataModule(lightning.LightningDataModule):  # type: ignore[name-defined,misc]
    """Gives each rank its batches as dicts of tensors, and puts the loader's state into the trainer's checkpoints.

    Args:
        train: from `Dataset.samples`. They are one of the trainer's epochs, and the next goes on with fresh samples.
        global_batch_size: rows per forward pass over all ranks, or a dict of sizes by the tokens consumed. litgpt
            sets it by `connect`.
        validation: samples that each validation covers once, at the first batch size.
        loss_across_documents: False takes no loss on the first token of a document that follows another.
        balance: deal each step's rows to the ranks by the cost of attention within their documents.
        rank, world_size: the data-parallel ones. By default the `Trainer`'s, and under Fabric torchrun's or the
            process group's.
    """

    def __init__(
        self,
        train: Samples,
        global_batch_size: BatchSize | None = None,
        *,
        validation: Samples | None = None,
        loss_across_documents: bool = True,
        balance: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        super().__init__()
        self._train = checked_samples("DataModule", train)
        self._validation = None if validation is None else checked_samples("DataModule", validation)
        self._global_batch_size, self._loss_across_documents = global_batch_size, loss_across_documents
        self._balance, self._given_ranks, self._is_for_litgpt = balance, (rank, world_size), False
        self._fitting: ConvertedLoader | None = None  # one for all epochs, however often a `Trainer` asks

    def connect(self, tokenizer: Any = None, batch_size: int = 1, max_seq_length: int | None = None) -> None:
        """How litgpt gives its sizes. Batches are then tensors of `seq_len + 1` ids a row.

        Args:
            tokenizer: not used, as the data is tokenized already.
            batch_size: rows per rank.
            max_seq_length: must be the samples' `seq_len`.
        """
        if self._validation is None:
            raise TokenloomError("litgpt always validates. Pass `validation` to the DataModule.")
        for samples in (self._train, self._validation):
            if max_seq_length not in (None, samples.seq_len):
                raise TokenloomError(
                    f"litgpt trains on {max_seq_length} tokens a row, and these samples have seq_len "
                    f"{samples.seq_len}. Use samples(seq_len={max_seq_length}), or change train.max_seq_length."
                )
            order = order_of(samples)
            if order.space.has_loss_mask or order.packing != "concat" or order.exclusions:
                raise TokenloomError(
                    "litgpt takes loss on every token, so it would train on what is masked, padded or excluded. Use "
                    'plain text with `packing="concat"`, and `tokenloom select --without` in place of `exclude`.'
                )
        if not self._loss_across_documents:
            raise TokenloomError("litgpt takes loss on every token. Leave `loss_across_documents` out.")
        self._global_batch_size, self._is_for_litgpt = batch_size * self._ranks().world_size, True

    def setup(self, stage: str = "") -> None:
        """Start the run, or go on with it if this trainer has fitted before.

        Args:
            stage: Lightning's, of which only "fit" matters. litgpt gives none.
        """
        if stage == "fit" and self.trainer and not (self._fitting and self.trainer.global_step):
            self._fitting = self._training_batches()

    def train_dataloader(self) -> Any:
        """This rank's training batches. It has `state_dict`, `load_state_dict` and `skip`, as `Loader` does."""
        return self._fitting or self._as_taken(self._training_batches())

    def state_dict(self) -> dict[str, Any]:
        """The loader's state. Lightning saves that itself too, but does not restore it at the end of an epoch."""
        return self._fitting.state_dict() if self._fitting else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Lightning calls this when it resumes.

        Args:
            state_dict: from `state_dict`.
        """
        if self._fitting:
            self._fitting.load_state_dict(state_dict)
            self._refuse_shifted_epochs(State.from_dict(state_dict))

    def val_dataloader(self) -> Any:
        """This rank's validation batches; none without `validation`."""
        samples = self._validation
        if samples is None:
            return []
        size = batch_schedule(self._batch_size())[0][1]
        if self._is_for_litgpt:  # it would score padding, so it gets whole batches only
            samples = Samples(order_of(samples), max(len(samples) // size, 1) * size)
        loader, convert = self._loader(samples, size, evaluate=True), self._conversion(samples)
        if self._is_for_litgpt or order_of(samples).space.holds_pairs:  # the targets of a pair belong together
            return self._as_taken(ConvertedLoader(loader, convert))

        order = order_of(samples)

        def with_targets(batch: Batch) -> Any:
            if order.exclusions or order.space.has_loss_mask or batch.step == len(loader) - 1:
                whole = self._loader(samples, size, evaluate=True, ranks=ALONE)
                whole.skip(batch.step)
                batch = _shared_with_idle_ranks(next(iter(whole)).micro_batches(len(batch)))[self._ranks().rank]
            return convert(batch) if (batch.targets != IGNORED).any() else None

        return self._as_taken(_WithoutIdleSteps(loader, with_targets))

    def _refuse_shifted_epochs(self, saved: State) -> None:
        seq_len = self._train.seq_len
        unbroken = Timeline().going_on(0, 0, seq_len, batch_schedule(self._batch_size()))
        ends_by_epochs = self.trainer.max_steps < 0 and self.trainer.max_epochs != -1
        if ends_by_epochs and unbroken.samples_of(saved.step).start * seq_len != saved.tokens:
            raise TokenloomError(
                "The run goes on with steps of another size. Lightning counts an epoch in steps, so max_epochs would "
                "end it at another sample. Pass max_steps to the Trainer in its place."
            )

    def _training_batches(self) -> ConvertedLoader:
        steps_per_epoch = len(self._loader(self._train, self._batch_size()))
        loader = self._loader(endless(self._train), self._batch_size())
        return _Epochs(loader, self._conversion(self._train), steps_per_epoch)

    def _batch_size(self) -> BatchSize:
        if self._global_batch_size is None:
            raise TokenloomError("Pass `global_batch_size` to the DataModule: the rows per step over all ranks.")
        return self._global_batch_size

    def _ranks(self) -> Ranks:
        if self.trainer is None or self._given_ranks != (None, None):
            return find_ranks(*self._given_ranks) or alone()
        shared = self.trainer.distributed_sampler_kwargs  # the data-parallel ranks, under any strategy
        return Ranks(shared["rank"], shared["num_replicas"]) if shared else ALONE

    def _loader(self, samples: Samples, size: BatchSize, evaluate: bool = False, ranks: Ranks | None = None) -> Loader:
        return Loader(
            samples,
            size,
            **(ranks or self._ranks())._asdict(),
            loss_across_documents=self._loss_across_documents,
            evaluate=evaluate,
            balance=self._balance and not evaluate,
        )

    def _conversion(self, samples: Samples) -> Callable[[Batch], Any]:
        if self._is_for_litgpt:
            return lambda batch: torch.from_numpy(np.hstack([batch.input_ids, batch.targets[:, -1:]]))
        return functools.partial(tensors_of, fields=row_fields(order_of(samples)))

    def _as_taken(self, batches: ConvertedLoader) -> Any:
        return batches if self.trainer else _ForFabric(batches)


def _shared_with_idle_ranks(batches: list[Batch]) -> list[Batch]:
    """The ranks' batches of a step, none without a target: it has no mean loss, and would spoil Lightning's average.

    Ranks that have only padding get the fullest rank's rows, and they divide its targets among them. So each target
    still counts once, unless there are fewer of them than of these ranks.
    """
    counts = [np.count_nonzero(batch.targets != IGNORED) for batch in batches]
    fullest = int(np.argmax(counts))
    sharing = [rank for rank, count in enumerate(counts) if rank == fullest or not count]
    source, shared = batches[fullest], list(batches)
    places = np.flatnonzero(source.targets != IGNORED)
    for turn, rank in enumerate(sharing if len(places) else []):
        (shared[rank],) = source.micro_batches(len(source))
        np.put(shared[rank].targets, np.setdiff1d(places, places[turn % len(places) :: len(sharing)]), IGNORED)
    return shared


class _WithoutIdleSteps(ConvertedLoader):
    """Leaves out the steps that are converted to None, in which no rank has a target."""

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch in super().__iter__() if batch is not None)


class _Epochs(ConvertedLoader):
    """An endless run, of which each iteration gives the rest of the current epoch."""

    def __init__(self, loader: Loader, convert: Callable[[Batch], Any], steps_per_epoch: int) -> None:
        super().__init__(loader, convert)
        self._steps_per_epoch = steps_per_epoch

    def __len__(self) -> int:
        return self._steps_per_epoch

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(super().__iter__(), len(self) - self.state_dict()["step"] % len(self))


class _ForFabric(torch.utils.data.DataLoader):  # type: ignore[name-defined,misc]
    """Fabric takes only a `DataLoader`, and adds no sampler to one whose dataset is iterable."""

    def __init__(self, batches: ConvertedLoader) -> None:
        super().__init__(torch.utils.data.ChainDataset([]), batch_size=None)
        self._batches = batches
        self.state_dict, self.load_state_dict, self.skip = batches.state_dict, batches.load_state_dict, batches.skip

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


def _restoring_loaders(load_checkpoint: Callable[..., Any]) -> Callable[..., Any]:
    """From a sharded checkpoint Fabric puts a loader's state in the loader's place, in a copy of the caller's dict.

    The loader would start over, and nothing tells it of the checkpoint. So this hands it the state.
    """

    @functools.wraps(load_checkpoint)
    def restoring(strategy: Any, path: Any, state: Any = None, *arguments: Any, **keywords: Any) -> Any:
        entries = state.items() if isinstance(state, dict) else []
        loaders = {key: each for key, each in entries if isinstance(each, _ForFabric | Loader)}
        remainder = load_checkpoint(strategy, path, state, *arguments, **keywords)
        for key, loader in loaders.items():
            if state[key] is not loader:
                loader.load_state_dict(state[key])
                state[key] = loader
        return remainder

    return restoring


for _sharded in (lightning.fabric.strategies.FSDPStrategy, lightning.fabric.strategies.ModelParallelStrategy):
    _sharded.load_checkpoint = _restoring_loaders(_sharded.load_checkpoint)

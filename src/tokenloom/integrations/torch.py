"""Datasets for `torch.utils.data.DataLoader` and torchdata's `StatefulDataLoader`. Both yield dicts of tensors."""

import copy
import sys
from collections import UserList
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from tokenloom.errors import TokenloomError, check_version, import_extra
from tokenloom.lazy import lazy
from tokenloom.sampling.samples import Samples, order_of
from tokenloom.training.batch import Batch, transformers_arguments
from tokenloom.training.loader import Loader, LoaderPass
from tokenloom.training.sample_reader import SampleReader, refuse_pairs, row_fields

__all__ = ["BatchDataset", "SampleDataset"]

torch = import_extra("torch", "torch")

_STATE_VERSION = 1


class Tensors(dict[str, Any]):
    """A batch as the adapters give it: a dict of the fields of `Batch`, as tensors."""

    def for_transformers(self, *, within_documents: bool = True) -> dict[str, Any]:
        """The keyword arguments of a Hugging Face model, on the device of these tensors.

        Args:
            within_documents: False leaves the documents' positions and bounds out, so a row is read as one text.
        """
        return transformers_arguments(self, within_documents)


def tensors_of(batch: Batch, fields: Sequence[str], device: Any = None) -> Tensors:
    """A whole batch: these fields of its rows, its document bounds and its step."""
    names = (*fields, "cu_seqlens", "cu_seqlens_unpadded")
    tensors = {name: torch.as_tensor(getattr(batch, name), device=device) for name in names}
    return Tensors(tensors, max_seqlen=batch.max_seqlen, step=batch.step)


def accelerate_state() -> Any:
    """The `AcceleratorState` of this process; None if it has made no `Accelerator`."""
    module = sys.modules.get("accelerate.state")
    return module.AcceleratorState() if module and module.is_initialized() else None


def bounds_of(position_ids: Any) -> tuple[Any, int]:
    """`cu_seqlens` and `max_seqlen` of stacked rows."""
    positions = position_ids.numpy()  # NumPy finds the zeros several times faster
    bounds = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
    return torch.from_numpy(bounds), int(np.diff(bounds).max())


class _Row(dict[str, Any]):
    """A type of its own, so that default collation can add the fields that only a whole batch has."""


class _Rows(UserList[_Row]):
    """The items of one batch, as views of its arrays.

    Default collation looks only at the first item's type and then takes the arrays whole. So the items are made only
    for a collator that asks for them, and are then stacked as any others are.
    """

    def __init__(self, columns: dict[str, Any]) -> None:
        self._columns = columns
        self._first_views = {name: column[0] for name, column in columns.items()}
        self._first = _Row(self._first_views)

    @lazy
    def data(self) -> list[_Row]:
        rest = zip(*(column[1:] for column in self._columns.values()), strict=True)
        return [self._first, *(_Row(zip(self._columns, views, strict=True)) for views in rest)]

    def __getitem__(self, index: Any) -> Any:
        return self._first if index == 0 and "data" not in vars(self) else self.data[index]

    def stacked(self) -> dict[str, Any] | None:
        """None if a collator may have added, moved or replaced anything."""
        first, views = self._first, self._first_views
        is_unchanged = first.keys() == views.keys() and all(first[name] is view for name, view in views.items())
        return dict(self._columns) if is_unchanged and "data" not in vars(self) else None

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Collators check for a list. Sums, copies and pickles are plain lists too."""
        return list

    def __copy__(self) -> Any:
        return list(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _collate(rows: Sequence[_Row], *, collate_fn_map: Any = None) -> dict[str, Any]:
    batch = rows.stacked() if isinstance(rows, _Rows) else None
    if batch is None:
        batch = torch.utils.data.default_collate([dict(row) for row in rows])
        if "pair_ids" in batch:
            batch["pair_ids"] = _numbered_afresh(batch["pair_ids"])
    if "position_ids" in batch:
        batch["cu_seqlens"], batch["max_seqlen"] = bounds_of(batch["position_ids"])
    return Tensors(batch)


def _numbered_afresh(pair_ids: Any) -> Any:
    """Rows that were fetched apart have each numbered their pairs from 0."""
    starts = (pair_ids >= 0) & (pair_ids.diff(prepend=torch.full_like(pair_ids[:, :1], -1)) != 0)
    return torch.where(pair_ids >= 0, starts.flatten().cumsum(0).view_as(pair_ids) - 1, -1)


torch.utils.data._utils.collate.default_collate_fn_map[_Row] = _collate  # the way that `default_collate` documents


class SampleDataset(torch.utils.data.Dataset):  # type: ignore[name-defined,misc]
    """Map-style: item i is sample i's `input_ids`, `targets`, `position_ids`, `indices` and `sources`, as in `Batch`.

    Preference data also has `pair_ids` and `is_chosen`. Default collation adds `cu_seqlens` and `max_seqlen`.

    Args:
        samples: from `Dataset.samples`.
        loss_across_documents: False takes no loss on the first token of a document that follows another.
        allow_shuffle: let a sampler shuffle a blend with stages. That undoes them, so it is otherwise an error.
    """

    _tells_pairs_apart = True

    def __init__(self, samples: Samples, *, loss_across_documents: bool = True, allow_shuffle: bool = False) -> None:
        self._reader = SampleReader(type(self).__name__, samples, loss_across_documents)
        self._fields, self._allow_shuffle = row_fields(order_of(samples)), allow_shuffle
        if not self._tells_pairs_apart:
            refuse_pairs(type(self).__name__, samples)

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._items(self._reader.batch([index]))[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[dict[str, Any]]:
        batch = self._reader.batch(indices)
        if not self._allow_shuffle:
            self._reader.refuse_shuffling(batch.indices)
        return self._items(batch)

    def _items(self, batch: Batch) -> Sequence[dict[str, Any]]:
        return _Rows({name: torch.from_numpy(getattr(batch, name)) for name in self._fields})


class BatchDataset(torch.utils.data.IterableDataset):  # type: ignore[name-defined,misc]
    """Iterable: the loader's batches in their order, with any number of workers. Pass `batch_size=None`.

    Each pass starts where `loader` stands and does not move it. `StatefulDataLoader` saves the progress.

    Args:
        loader: a `tl.Loader`, which knows this rank's share.
    """

    def __init__(self, loader: Loader) -> None:
        if not isinstance(loader, Loader):
            raise TokenloomError(f"BatchDataset takes a `tokenloom.Loader`; got a {type(loader).__name__}.")
        self._loader = loader

    def __len__(self) -> int:
        return LoaderPass(self._loader).steps_left

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return _Share(LoaderPass(self._loader))

    def set_epoch(self, epoch: int) -> None:
        """Accelerate calls this on a dataset that it is about to shard again, which is refused.

        Args:
            epoch: changes nothing.
        """
        if accelerate_state() and LoaderPass(self._loader).world_size > 1:
            raise TokenloomError(
                "These batches are this rank's share already, and `accelerator.prepare` would shard them again and "
                "lose samples. Use tokenloom.integrations.accelerate.prepare_loader(accelerator, samples, "
                "global_batch_size) in place of the DataLoader, or with Trainer, a TrainerDataset."
            )


class _Share:
    """One worker's steps. Its state is where the pass began and how many it has yielded, which no rank differs in."""

    def __init__(self, one_pass: LoaderPass) -> None:
        worker = torch.utils.data.get_worker_info()
        self._worker: int = worker.id if worker else 0
        self._workers: int = worker.num_workers if worker else 1
        self._pass, self._loader, self._yielded = one_pass, one_pass.loader, 0
        self._origin = self._latest = self._loader.state_dict()
        self._batches: Iterator[Batch] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        if self._batches is None:
            self._batches = self._pass.batches(self._worker + self._yielded * self._workers, self._workers)
        batch = next(self._batches)
        self._yielded, self._latest = self._yielded + 1, self._loader.state_dict()
        return tensors_of(batch, self._pass.row_fields)

    @property
    def _sharing(self) -> dict[str, Any]:
        schedule = self._pass.schedule
        sizes = schedule[0][1] if len(schedule) == 1 else [list(change) for change in schedule]
        return {"global_batch_size": sizes, "num_workers": self._workers}

    def state_dict(self) -> dict[str, Any]:
        # The latest state serves only to refuse a change to a stage that was entered since the origin.
        # They are copies, because `torch.distributed.checkpoint` loads into them in place.
        states = {"origin": copy.deepcopy(self._origin), "latest": copy.deepcopy(self._latest)}
        return {"version": _STATE_VERSION, "yielded": self._yielded, **self._sharing, **states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version("The BatchDataset state", state.get("version"), _STATE_VERSION)
        self._loader.load_state_dict(state["latest"])
        latest = self._loader.state_dict()
        saved = {**state, "seq_len": state["latest"]["seq_len"]}
        for name, value in (self._sharing | {"seq_len": latest["seq_len"]}).items():
            if saved[name] != value:
                raise TokenloomError(
                    f"The BatchDataset state has {name} {saved[name]}, not {value}. Restore that. To be free to "
                    "change it, iterate over the Loader itself and save its state."
                )
        self._loader.load_state_dict(state["origin"])
        self._origin, self._latest = self._loader.state_dict(), latest
        self._yielded, self._batches = state["yielded"], None

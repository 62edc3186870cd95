"""Datasets for `torch.utils.data.DataLoader` and torchdata's `StatefulDataLoader`. Both yield dicts of tensors."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from tokenloom.errors import TokenloomError, check_version, import_extra
from tokenloom.sampling.samples import Samples, checked_indices, order_of
from tokenloom.training.batch import Batch
from tokenloom.training.loader import Loader, LoaderPass

__all__ = ["BatchDataset", "SampleDataset"]

torch = import_extra("torch", "torch")

_ROW_FIELDS = ("input_ids", "targets", "position_ids", "indices")
_STATE_VERSION = 1


class _Row(dict[str, Any]):
    """A type of its own, so that default collation can add the fields that only a whole batch has."""


def _collate(rows: Sequence[_Row], *, collate_fn_map: Any = None) -> dict[str, Any]:
    batch: dict[str, Any] = torch.utils.data.default_collate([dict(row) for row in rows])
    if "position_ids" not in batch:
        return batch
    positions = batch["position_ids"].flatten()
    bounds = torch.cat([(positions == 0).nonzero().flatten(), torch.tensor([len(positions)])])
    return batch | {"cu_seqlens": bounds.int(), "max_seqlen": int(bounds.diff().max())}


torch.utils.data._utils.collate.default_collate_fn_map[_Row] = _collate  # the way that `default_collate` documents


class SampleDataset(torch.utils.data.Dataset):  # type: ignore[name-defined,misc]
    """Map-style: item i is sample i's `input_ids`, `targets`, `position_ids` and `indices`, as in `Batch`.

    Default collation stacks them, and adds `cu_seqlens` and `max_seqlen`. `loss_across_documents` is as in `Loader`.
    """

    def __init__(self, samples: Samples, *, loss_across_documents: bool = True) -> None:
        if not isinstance(samples, Samples):
            name = type(self).__name__
            raise TokenloomError(f"{name} takes `dataset.samples(seq_len=...)`; got a {type(samples).__name__}.")
        self._samples, self._separate_documents = samples, not loss_across_documents

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        checked = checked_indices(indices, len(self), "samples")
        return self._items(Batch(order_of(self._samples).rows(checked, self._separate_documents), 0, checked, step=0))

    def _items(self, batch: Batch) -> list[dict[str, Any]]:
        columns = (torch.from_numpy(getattr(batch, name)) for name in _ROW_FIELDS)
        return [_Row(zip(_ROW_FIELDS, row, strict=True)) for row in zip(*columns, strict=True)]


class BatchDataset(torch.utils.data.IterableDataset):  # type: ignore[name-defined,misc]
    """Iterable: the loader's batches in their order, with any number of workers. Pass `batch_size=None`.

    Each pass starts where `loader` stands and does not move it. `StatefulDataLoader` saves the progress.
    """

    def __init__(self, loader: Loader) -> None:
        if not isinstance(loader, Loader):
            raise TokenloomError(f"BatchDataset takes a `tokenloom.Loader`; got a {type(loader).__name__}.")
        self._loader = loader

    def __len__(self) -> int:
        return LoaderPass(self._loader).steps_left

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return _Share(LoaderPass(self._loader))


class _Share:
    """One worker's steps. Its state is where the pass began and how many it has yielded, which no rank differs in."""

    def __init__(self, one_pass: LoaderPass) -> None:
        worker = torch.utils.data.get_worker_info()
        self._worker: int = worker.id if worker else 0
        self._workers: int = worker.num_workers if worker else 1
        self._pass, self._loader, self._yielded = one_pass, one_pass.loader, 0
        self._origin = self._loader.state_dict()
        self._latest = self._loader.state_dict()
        self._batches: Iterator[Batch] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        if self._batches is None:
            self._batches = self._pass.batches(self._worker + self._yielded * self._workers, self._workers)
        batch = next(self._batches)
        self._yielded, self._latest = self._yielded + 1, self._loader.state_dict()
        arrays = {name: torch.from_numpy(getattr(batch, name)) for name in (*_ROW_FIELDS, "cu_seqlens")}
        return arrays | {"max_seqlen": batch.max_seqlen, "step": batch.step}

    @property
    def _sharing(self) -> dict[str, Any]:
        schedule = self._pass.schedule
        sizes = schedule[0][1] if len(schedule) == 1 else [list(change) for change in schedule]
        return {"global_batch_size": sizes, "num_workers": self._workers}

    def state_dict(self) -> dict[str, Any]:
        # The latest state serves only to refuse a change to a stage that was entered since the origin.
        states = {"origin": copy.deepcopy(self._origin), "latest": copy.deepcopy(self._latest)}
        return {"version": _STATE_VERSION, "yielded": self._yielded, **self._sharing, **states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version("The BatchDataset state", state.get("version"), _STATE_VERSION)
        for name, value in self._sharing.items():
            if state[name] != value:
                raise TokenloomError(
                    f"The BatchDataset state has {name} {state[name]}, not {value}. Restore that. To be free to "
                    "change it, iterate over the Loader itself and save its state."
                )
        self._loader.load_state_dict(state["latest"])
        self._loader.load_state_dict(state["origin"])
        self._origin, self._latest = state["origin"], state["latest"]
        self._yielded, self._batches = state["yielded"], None

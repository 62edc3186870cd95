"""One rank's share of a training step, and the same as the keyword arguments of a Hugging Face model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from tokenloom.arrays import Bools, Int64s, ranges
from tokenloom.errors import TokenloomError, check_integer, import_extra
from tokenloom.lazy import lazy
from tokenloom.sampling.rows import IGNORED as IGNORED
from tokenloom.sampling.rows import Rows

_LONG_SEQUENCE = 128


class Batch:
    """One rank's rows of a step, as NumPy arrays of shape (rows, seq_len) unless said otherwise. Made by `Loader`.

    Attributes:
        input_ids: the tokens that the model reads.
        targets: the token after each input; -100 where no loss is taken.
        indices: each row's sample, for `samples.locate`; -1 for a row of padding.
        step: counted from 0.
    """

    input_ids: Int64s
    targets: Int64s
    indices: Int64s
    step: int

    def __init__(self, rows: Rows, first: int, indices: Int64s, step: int) -> None:
        self._rows, self._first = rows, first
        self.indices, self.step = indices, step
        # One call makes both, as each call hands the GIL to the thread that reads ahead, and waits to have it back.
        both = rows.inputs_and_targets[:, first : first + len(indices)].astype(np.int64, order="C")
        self.input_ids, self.targets = both[0], both[1]
        if rows.untrained is not None:
            np.copyto(self.targets, IGNORED, where=rows.untrained[first : first + len(indices), 1:])

    def __len__(self) -> int:
        return len(self.indices)

    @lazy
    def sources(self) -> Int64s:
        """Each row's source, as a place in `samples.source_names`; -1 for a row of padding."""
        return self._rows.sources[self._first : self._first + len(self)].copy()

    @lazy
    def cu_seqlens(self) -> npt.NDArray[np.int32]:
        """FlashAttention's layout: the bounds of the documents in the flattened rows. Padding is a sequence too."""
        seq_len = self._shape[1]
        return _bounds_within(self._rows.sequence_starts, self._first * seq_len, len(self) * seq_len)

    @property
    def cu_seqlens_unpadded(self) -> npt.NDArray[np.int32]:
        """The running lengths of the same sequences, less the padding that `pad_documents_to` adds to each.

        TransformerEngine and Megatron take this as `cu_seqlens_q`, and `cu_seqlens` as `cu_seqlens_q_padded`.
        """
        gaps = self._rows.gaps_before(self._first * self._shape[1] + self.cu_seqlens.astype(np.int64))
        bounds: npt.NDArray[np.int32] = (self.cu_seqlens - (gaps - gaps[0])).astype(np.int32)
        return bounds

    @property
    def max_seqlen(self) -> int:
        """The length of the longest sequence in `cu_seqlens`."""
        return int(np.diff(self.cu_seqlens).max())

    @lazy
    def position_ids(self) -> Int64s:
        """From 0 at the start of each row and of each document."""
        lengths = np.diff(self.cu_seqlens).astype(np.int64)
        if len(lengths) * _LONG_SEQUENCE > self.cu_seqlens[-1]:
            return ranges(np.zeros_like(lengths), lengths).reshape(self._shape)
        counting = np.arange(self._shape[1])  # a few large copies beat arithmetic on every token
        return np.concatenate([counting[:length] for length in lengths.tolist()]).reshape(self._shape)

    @property
    def is_padding(self) -> Bools:
        """True for each input that is no token of a document, and so for an excluded document's too."""
        row, column, _, length = self._rows.pieces[0]
        ours, seq_len = (row >= self._first) & (row < self._first + len(self)), self._shape[1]
        starts, lengths = (row[ours] - self._first) * seq_len + column[ours], length[ours]
        padding = np.ones(self._shape, np.bool_)
        np.put(padding, ranges(starts, np.minimum(lengths, seq_len - column[ours])), False)
        return padding

    @lazy
    def pair_ids(self) -> Int64s:
        """The preference pair that each input token belongs to, counted from 0 in this batch; -1 outside any."""
        ids = np.full(self._shape, -1, np.int64)
        for starts, ends in (self._pairs[:2], self._pairs[2:]):
            np.put(ids, ranges(starts, ends - starts), np.repeat(np.arange(len(starts)), ends - starts))
        return ids

    @lazy
    def is_chosen(self) -> Bools:
        """True on the chosen side of a pair, prompt included. The rest of the pair is its rejected side."""
        starts, ends = self._pairs[:2]
        chosen = np.zeros(self._shape, np.bool_)
        np.put(chosen, ranges(starts, ends - starts), True)
        return chosen

    def for_transformers(self, device: Any = None, *, within_documents: bool = True) -> dict[str, Any]:
        """The keyword arguments of a Hugging Face model, as torch tensors: `model(**batch.for_transformers()).loss`.

        Preference pairs have no labels, so the model gives only logits.

        Args:
            device: where the tensors go; the CPU by default.
            within_documents: False leaves the documents' positions and bounds out, so a row is read as one text.
        """
        torch = import_extra("torch", "torch")
        names = ["input_ids", "targets", "position_ids", "cu_seqlens"] + ["pair_ids"] * self._rows.space.holds_pairs
        tensors = {name: torch.as_tensor(getattr(self, name), device=device) for name in names}
        return transformers_arguments(tensors | {"max_seqlen": self.max_seqlen}, within_documents)

    def micro_batches(self, size: int) -> list["Batch"]:
        """Consecutive smaller batches, for gradient accumulation. They have any edits made to the arrays.

        Args:
            size: the rows of each. It must divide this batch's rows.
        """
        if len(self) % check_integer("size", size, 1):
            raise TokenloomError(f"This rank's {len(self)} rows do not divide into micro-batches of {size}.")
        return [self._part(first, size) for first in range(0, len(self), size)]

    def _part(self, first: int, size: int) -> "Batch":
        part = Batch.__new__(Batch)
        part._rows, part._first, part.step = self._rows, self._first + first, self.step
        made = vars(self)  # what nobody has asked for yet has no edits, so the part works it out for itself
        for name in made.keys() & {"input_ids", "targets", "indices", "sources", "position_ids", "is_chosen"}:
            setattr(part, name, made[name][first : first + size].copy())
        if "cu_seqlens" in made:
            seq_len = self._shape[1]
            bounds = _bounds_within(self.cu_seqlens, first * seq_len, size * seq_len)
            vars(part)["cu_seqlens"] = np.union1d(np.zeros(1, np.int32), bounds)  # an edit may have joined rows
        if "pair_ids" in made:
            ids = self.pair_ids[first : first + size]
            earlier_pairs = self.pair_ids[:first].max(initial=-1) + 1
            vars(part)["pair_ids"] = np.where(ids < 0, ids, ids - earlier_pairs)
        return part

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self), self._rows.tokens.shape[1] - 1

    @property
    def _pairs(self) -> Int64s:
        """Where each pair's chosen side starts and ends, and where its rejected side does, in the flattened inputs."""
        rows, *columns = self._rows.pairs
        rows, seq_len = rows - self._first, self._shape[1]
        places: Int64s = (rows * seq_len + np.minimum(columns, seq_len))[:, (rows >= 0) & (rows < len(self))]
        return places

    def __getstate__(self) -> dict[str, Any]:
        raise TokenloomError("A Batch refers to open shards and cannot be pickled. Send its arrays instead.")

    def __repr__(self) -> str:
        return f"<Batch: step {self.step}, shape {self.input_ids.shape}>"


def _bounds_within(starts: npt.NDArray[Any], begin: int, size: int) -> npt.NDArray[np.int32]:
    """The ascending starts that lie in `size` places from `begin`, counted from there, and then `size`."""
    low, high = np.searchsorted(starts, (begin, begin + size))
    bounds = np.full(high - low + 1, size, np.int32)
    bounds[:-1] = starts[low:high] - begin
    return bounds


def transformers_arguments(tensors: Mapping[str, Any], within_documents: bool) -> dict[str, Any]:
    """`tensors` are named as in `Batch`. With `pair_ids` there are no labels, as both answers would take loss."""
    torch = import_extra("torch", "torch")
    # Models find the documents from `position_ids` only if they have no cache, and by default they make one.
    arguments = {"input_ids": tensors["input_ids"], "use_cache": False}
    if "pair_ids" not in tensors:
        # A model computes a loss if it has `labels`. It would shift those, and so lose each row's last target.
        labels = torch.nn.functional.pad(tensors["targets"][:, :-1], (1, 0), value=IGNORED)
        # It divides the summed loss by this count. Its own mean would be NaN for a batch with no target.
        count = (tensors["targets"] != IGNORED).sum().clamp(min=1)
        arguments |= {"labels": labels, "shift_labels": tensors["targets"], "num_items_in_batch": count}
    elif not within_documents:
        raise TokenloomError(
            "With `within_documents=False`, the rejected answer of a preference pair would attend to the chosen one. "
            'Leave it out, or use dataset.to_dataset("dpo") with DPOTrainer.'
        )
    elif (tensors["targets"][tensors["pair_ids"] < 0] != IGNORED).any():
        raise TokenloomError(
            "This data holds both preference pairs and other documents, and no loss of the model fits both. Load each "
            "kind apart. For losses of your own, give the model input_ids, position_ids and use_cache=False."
        )
    if not within_documents:
        return arguments
    positions, bounds, longest = tensors["position_ids"], tensors["cu_seqlens"], tensors["max_seqlen"]
    return arguments | {
        "position_ids": positions,
        # For FlashAttention and linear attention.
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
        # For convolutions and Mamba layers, which raise an error if they lack the kernel that heeds it.
        "seq_idx": (positions == 0).flatten().cumsum(0, dtype=torch.int32).view_as(positions) - 1,
    }

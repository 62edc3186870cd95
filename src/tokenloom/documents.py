"""Tokenized documents in bulk: what tokenizers yield and shard writers take."""

import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, offsets_of


@dataclass
class Documents:
    """Document k is `tokens[offsets[k]:offsets[k + 1]]`."""

    tokens: Array
    offsets: Int64s
    loss_mask: Bools | None = None  # per token; True where loss is taken
    spans: dict[str, list[Int64s]] = field(default_factory=dict)  # other named `[begin, end)` pairs, per document

    @classmethod
    def from_lists(cls, documents: list[Any]) -> Self:
        """Each document is a list or an array of ids."""
        tokens = array.array("I")  # it takes in a list three times as fast as NumPy does
        for ids in documents:
            if isinstance(ids, list):
                tokens.fromlist(ids)
            else:
                tokens.frombytes(ids.astype(np.uint32).tobytes())
        return cls(np.frombuffer(tokens, np.uint32), offsets_of(list(map(len, documents))))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Array:
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    @property
    def lengths(self) -> Int64s:
        return np.diff(self.offsets)

    def select(self, keep: Bools) -> "Documents":
        if keep.all():
            return self
        kept = np.repeat(keep, self.lengths)
        mask = None if self.loss_mask is None else self.loss_mask[kept]
        return Documents(self.tokens[kept], offsets_of(self.lengths[keep]), mask)

    def replace(self, indices: Int64s, others: "Documents") -> "Documents":
        """These documents, with `others` in the place of those at the ascending `indices`."""
        parts, done = [], 0
        for number, index in enumerate(indices.tolist()):
            parts += [self.tokens[done : self.offsets[index]], others[number]]
            done = self.offsets[index + 1]
        lengths = self.lengths
        lengths[indices] = others.lengths
        return Documents(np.concatenate([*parts, self.tokens[done:]]), offsets_of(lengths))

    def framed(self, before: Sequence[int], after: Sequence[int], dtype: Any) -> "Documents":
        """With markers round each document. Loss is taken on a closing marker, never on an opening one."""
        from tokenloom.arrow_buffers import between  # it loads Arrow, which reading shards does not need

        tokens, mask = between(before, np.ascontiguousarray(self.tokens, dtype), self.offsets, after), self.loss_mask
        if mask is not None:
            mask = between([False] * len(before), mask, self.offsets, [True] * len(after))
        return Documents(tokens, self.offsets + (len(before) + len(after)) * np.arange(len(self) + 1), mask)

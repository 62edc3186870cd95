"""Tokenized documents in bulk: what tokenizers yield and shard writers take."""

import array
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, offsets_of

NO_SPANS = np.zeros((0, 2), np.int64)


@dataclass
class Documents:
    """Document k is `tokens[offsets[k]:offsets[k + 1]]`. Every method keeps masks and spans with their documents."""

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

    @classmethod
    def join(cls, parts: Sequence["Documents"]) -> Self:
        """The parts' documents in order. Where only some have a mask, the others take loss on every token."""
        mask = None
        if any(part.loss_mask is not None for part in parts):
            mask = np.concatenate([part.trained for part in parts])
        spans = {
            name: [pairs for part in parts for pairs in part.spans.get(name, [NO_SPANS] * len(part))]
            for name in dict.fromkeys(itertools.chain(*(part.spans for part in parts)))
        }
        offsets = offsets_of(np.concatenate([part.lengths for part in parts]))
        return cls(np.concatenate([part.tokens for part in parts]), offsets, mask, spans)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Array:
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    @property
    def lengths(self) -> Int64s:
        return np.diff(self.offsets)

    @property
    def trained(self) -> Bools:
        """The loss mask, also where none is stored."""
        return np.ones(len(self.tokens), np.bool_) if self.loss_mask is None else self.loss_mask

    def is_filled(self) -> Bools:
        return self.lengths > 0

    def take(self, indices: Int64s) -> "Documents":
        """The documents at these indices, in that order."""
        if np.array_equal(indices, np.arange(len(self))):
            return self
        from tokenloom.arrow_buffers import take_runs  # it loads Arrow, which reading shards does not need

        mask = None if self.loss_mask is None else take_runs(self.loss_mask, self.offsets, indices)
        spans = {name: [each[index] for index in indices.tolist()] for name, each in self.spans.items()}
        return Documents(take_runs(self.tokens, self.offsets, indices), offsets_of(self.lengths[indices]), mask, spans)

    def replace(self, indices: Int64s, others: "Documents") -> "Documents":
        """These documents, with `others` in the place of those at the ascending `indices`."""
        parts, done = [], 0
        for number, index in enumerate(indices.tolist()):
            parts += [self._stretch(done, index), others._stretch(number, number + 1)]
            done = index + 1
        return Documents.join([*parts, self._stretch(done, len(self))])

    def framed(self, before: Sequence[int], after: Sequence[int], dtype: Any) -> "Documents":
        """With markers round each document. Loss is taken on a closing marker, never on an opening one."""
        from tokenloom.arrow_buffers import between  # as in `take`

        tokens, mask = between(before, np.ascontiguousarray(self.tokens, dtype), self.offsets, after), self.loss_mask
        if mask is not None:
            mask = between([False] * len(before), mask, self.offsets, [True] * len(after))
        offsets = self.offsets + (len(before) + len(after)) * np.arange(len(self) + 1)
        spans = {name: [pairs + len(before) for pairs in each] for name, each in self.spans.items()}
        return Documents(tokens, offsets, mask, spans)

    def trimmed(self, before: Int64s, after: Int64s) -> "Documents":
        """Without so many tokens at the start of each and at its end, and without their named spans."""
        from tokenloom.arrow_buffers import trimmed_runs  # as in `take`

        mask = None if self.loss_mask is None else trimmed_runs(self.loss_mask, self.offsets, before, after)[0]
        return Documents(*trimmed_runs(self.tokens, self.offsets, before, after), mask)

    def _stretch(self, first: int, end: int) -> "Documents":
        """Documents `[first, end)`, without a copy of their tokens."""
        offsets = self.offsets[first : end + 1]
        tokens = slice(offsets[0], offsets[-1])
        mask = None if self.loss_mask is None else self.loss_mask[tokens]
        spans = {name: each[first:end] for name, each in self.spans.items()}
        return Documents(self.tokens[tokens], offsets - offsets[0], mask, spans)

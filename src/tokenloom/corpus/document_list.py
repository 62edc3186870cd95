"""A selection's list of documents. It answers as a shard's index does, so a stream can be made of either."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
import xxhash

from tokenloom.arrays import Array, Int64s, digest
from tokenloom.errors import TokenloomError
from tokenloom.order.runs import Runs
from tokenloom.storage.random_access import StoredArray


class _Indexed(Protocol):
    """What a list needs of the stream that it points into."""

    @property
    def num_documents(self) -> int: ...

    def offsets(self, documents: Int64s) -> Int64s: ...


Parent = TypeVar("Parent", bound=_Indexed)


class ListFingerprint:
    """Keys a selection's shuffle. It depends on the parent and the numbers, and not on the blocks that they come in."""

    def __init__(self, parent_fingerprint: str) -> None:
        self._parent, self._numbers = parent_fingerprint, xxhash.xxh3_64()

    def add(self, documents: Int64s) -> None:
        self._numbers.update(np.ascontiguousarray(documents, "<i8").data)

    @property
    def value(self) -> str:
        return digest(["selection", self._parent, self._numbers.hexdigest()])


class ArrayInMemory:
    """What `DocumentList` needs of a `StoredArray`, for a selection that is not stored."""

    def __init__(self, numbers: Int64s) -> None:
        self.view, self.count = numbers, len(numbers)

    def take(self, indices: Int64s) -> Array:
        return self.view[indices]


@dataclass(eq=False)
class DocumentList(Generic[Parent]):
    """Document k of the list is document `documents[k]` of the parent. A stored list is never read whole."""

    parent: Parent
    documents: StoredArray | ArrayInMemory
    token_bounds: StoredArray | ArrayInMemory  # running token counts, from 0
    fingerprint: str

    @property
    def num_documents(self) -> int:
        return self.documents.count

    def in_parent(self, documents: Int64s) -> Int64s:
        """The parent's number for each document."""
        numbers = self.documents.take(documents)
        if len(numbers) and (numbers.min() < 0 or numbers.max() >= self.parent.num_documents):
            raise self.damaged("it lists a document that its parent does not have")
        return numbers

    def runs_in_parent(self, runs: Runs, documents: Int64s | None) -> tuple[Runs, Int64s]:
        """Runs of the list's tokens as runs of the parent's, with the parent's document that holds each.

        `documents` are those of the list that hold the runs, if that is known.
        """
        if documents is None:
            runs, documents = runs.cut(self.document_at, self.offsets)
        numbers = self.in_parent(documents)
        ours = self.offsets(np.stack([documents, documents + 1]))
        at_begin, at_end = self.parent.offsets(np.stack([numbers, numbers + 1])) - ours
        if (at_begin != at_end).any():
            raise self.damaged("its token counts are not those of its parent's documents")
        return runs._replace(start=runs.start + at_begin), numbers

    def offsets(self, documents: Int64s) -> Int64s:
        """The first token of each document; `num_documents` stands for the end."""
        return self.token_bounds.take(documents.ravel()).reshape(documents.shape)

    def offset_range(self, first: int, end: int) -> Int64s:
        """The bounds of documents `[first, end)`."""
        offsets = self.offsets(np.arange(first, end + 1))
        if (offsets[1:] < offsets[:-1]).any():
            raise self.damaged("its token counts run backwards")
        return offsets

    def document_at(self, positions: Int64s) -> Int64s:
        """The document that holds each token."""
        bounds = self.token_bounds.view
        if bounds is not None and bounds.flags.aligned:  # NumPy would copy all of a misaligned array
            return np.clip(bounds.searchsorted(positions, "right") - 1, 0, self.num_documents - 1)
        found, span = np.zeros_like(positions), self.num_documents
        while span > 1:
            half = span // 2
            found += half * (self.offsets(found + half) <= positions)
            span -= half
        return found

    def damaged(self, what: str) -> TokenloomError:
        where = self.documents.file.path if isinstance(self.documents, StoredArray) else "A selection in memory"
        return TokenloomError(f"{where}: damaged ({what}). Copy the selection again, or make it again.")

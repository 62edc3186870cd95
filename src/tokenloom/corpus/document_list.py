"""A selection's list: documents of another stream, by their numbers alone."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
import xxhash

from tokenloom.arrays import Array, Int64s, digest
from tokenloom.corpus.edits import IN_SEAMS, Edits, interval_at
from tokenloom.errors import TokenloomError
from tokenloom.order.runs import Runs
from tokenloom.storage.random_access import StoredArray


class _Indexed(Protocol):
    """What a list needs of the stream that it points into."""

    @property
    def num_documents(self) -> int: ...

    @property
    def num_tokens(self) -> int: ...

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

    def read(self, begin: int, end: int) -> Array:
        return self.view[begin:end].copy()


@dataclass(eq=False)
class DocumentList(Generic[Parent]):
    """Document k of the list is document `documents[k]` of the parent. A stored list is never read whole.

    It answers as a shard's index does, so a stream can be made of either. With `edits`, those say what its tokens are,
    and `documents[k]` is only what document k was made from: of several that were joined, the first.
    """

    parent: Parent
    documents: StoredArray | ArrayInMemory
    token_bounds: StoredArray | ArrayInMemory  # running token counts, from 0
    fingerprint: str
    edits: Edits | None = None
    first_token: int = 0  # among those of the `edits`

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

    def edited_runs(self, runs: Runs) -> tuple[Runs, Int64s]:
        """Runs of an edited list's tokens as runs of the parent's or of the seams, with the kind of each."""
        assert self.edits is not None
        runs, kinds = self.edits.resolved(runs._replace(start=runs.start + self.first_token))
        limits = np.where(kinds & IN_SEAMS, self.edits.seams.num_tokens, self.parent.num_tokens)
        if ((runs.start < 0) | (runs.start + runs.length > limits)).any():
            raise self.edits.damaged("a run lies outside the tokens that it is taken from")
        return runs, kinds

    def offsets(self, documents: Int64s) -> Int64s:
        """The first token of each document; `num_documents` stands for the end."""
        return self.token_bounds.take(documents.ravel()).reshape(documents.shape)

    def offset_range(self, first: int, end: int) -> Int64s:
        """The bounds of documents `[first, end)`."""
        offsets = self.token_bounds.read(first, end + 1)
        if (offsets[1:] < offsets[:-1]).any():
            raise self.damaged("its token counts run backwards")
        return offsets

    def document_at(self, positions: Int64s) -> Int64s:
        """The document that holds each token."""
        return interval_at(self.token_bounds, positions)

    def damaged(self, what: str) -> TokenloomError:
        where = self.documents.file.path if isinstance(self.documents, StoredArray) else "A selection in memory"
        return TokenloomError(f"{where}: damaged ({what}). Copy the selection again, or make it again.")

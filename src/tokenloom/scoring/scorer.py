"""The part of `score` that differs from one way of scoring to another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from tokenloom.arrays import Int64s
from tokenloom.documents import Documents
from tokenloom.scanning.scan import Pace
from tokenloom.scanning.selection_writer import SelectionWriter

DEFAULT_NAME = "score"
MADE_BY = "made by this function"  # a column that a kernel may add to its rows, which is no part of the result


class DocumentsToScore(NamedTuple):
    numbers: Int64s  # in the dataset; they ascend
    documents: Documents  # without their markers, so one may be empty


ScoreKernel = Callable[[DocumentsToScore], pa.Table]  # gives a row for each document, and must be able to be pickled


class Scorer(ABC):
    question: object  # all that decides the values but the data, as plain JSON data
    columns: Sequence[str] = ()  # as far as they are known before any work
    column_of_classes: str | None = None  # the report counts the documents of each
    pace = Pace()
    made_by: int | None = None  # its value in the column `MADE_BY`, if its `question` does not pin it down

    def fit(self) -> bytes:
        """Learn or count what the kernel needs. A resumed run, and every part, gets the bytes of the first."""
        return b""

    @abstractmethod
    def kernel(self, fitted: bytes) -> ScoreKernel: ...

    def conclude(self, fitted: bytes, writer: SelectionWriter) -> dict[str, Any]:
        """What to add to the report, as plain JSON data."""
        return {}

    def reuse_key(self, fitted: bytes) -> object:
        """All that decides a document's values but the document and `update`, as plain JSON data."""
        return self.question

    def update(self, fitted: bytes) -> Callable[[DocumentsToScore, pa.Table], pa.Table] | None:
        """For a column that depends on the other documents: a function, to be pickled, that updates kept rows."""
        return None

    def still_gives(self, batch: DocumentsToScore, rows: pa.Table) -> bool:
        """For a scorer that its `reuse_key` does not pin down: whether it would give these kept rows again."""
        return True

    def check_earlier(self, batch: DocumentsToScore, rows: pa.Table) -> None:  # noqa: B027
        """For a scorer that its `question` does not pin down: raise if it would not give these stored rows again."""

    def check_makers(self, makers: Collection[int]) -> None:  # noqa: B027
        """Raise unless rows with these values of `MADE_BY` may be kept."""


def column_name(name: str, one_of_several: str) -> str:
    """Several columns have names of their own, and a `name` that was chosen goes in front."""
    return one_of_several if name == DEFAULT_NAME else f"{name}_{one_of_several}"

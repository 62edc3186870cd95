"""What lies beside each shard that we write: a small description, and the origin of each document.

The description is written last, so a shard of ours without one is unfinished.
"""

import re
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s, offsets_of
from tokenloom.errors import TokenloomError

VERSION, _VERSION_WITH_PAIRS = 1, 2
DESCRIPTION, ORIGINS = ".tokenloom.json", ".origins.json"
OUR_NAME = re.compile(r"(?P<split>[\w-]+)-\d{6}-\d{5}")


def shard_name(split: str, unit: int, commit: int) -> str:
    return f"{split}-{unit:06d}-{commit:05d}"


@dataclass(frozen=True)
class Description:
    name: str
    split: str
    format: str
    dtype: str
    num_documents: int
    num_tokens: int
    num_trained_tokens: int
    fingerprint: str  # of the tokens, document bounds and loss mask; the same in either format
    tokenizer: dict[str, Any] | None  # name, fingerprint, vocab_size, eos_id
    markers: dict[str, list[int]]  # the ids put before ("bos") and after ("eos") each document
    files: dict[str, dict[str, Any]]  # by suffix: size, xxh3
    pairs: bool = False  # each document is a preference pair

    def to_bytes(self) -> bytes:
        content = asdict(self)
        if not self.pairs:
            del content["pairs"]
        # A release that knows no pairs would cut them apart, so it is told to upgrade. It can read all other shards.
        return storage.json_bytes({"version": _VERSION_WITH_PAIRS if self.pairs else VERSION, **content})

    @classmethod
    def read(cls, path: str) -> Self:
        content = storage.read_json(path, _VERSION_WITH_PAIRS)
        del content["version"]
        try:
            return cls(**content)
        except TypeError as error:
            raise TokenloomError(f"{path}: damaged ({error}). Delete it and prepare again.") from error


class Origin(NamedTuple):
    file: str
    row_word: str
    row: int | None


class OriginRecorder:
    """Rows are stored as runs of consecutive numbers, so a file read whole costs two numbers."""

    def __init__(self) -> None:
        self._inputs: list[tuple[dict[str, Any], list[Int64s]]] = []

    def add(self, name: str, row_word: str, after_unit: int | None, rows: Int64s) -> None:
        """`after_unit` is set where rows count from a unit's start in mid-file, not from the top of the file."""
        input = {"name": name, "row_word": row_word, "after_unit": after_unit}
        if not self._inputs or self._inputs[-1][0] != input:
            self._inputs.append((input, []))
        self._inputs[-1][1].append(rows)

    def to_bytes(self) -> bytes:
        inputs = []
        for input, parts in self._inputs:
            rows = np.concatenate(parts)
            starts = np.flatnonzero(np.diff(rows, prepend=rows[0] - 2) != 1)
            counts = np.diff(starts, append=len(rows))
            inputs.append(input | {"first_rows": rows[starts].tolist(), "counts": counts.tolist()})
        return storage.json_bytes({"version": VERSION, "sources": inputs}, indent=None)


class Origins:
    def __init__(self, path: str, rows_before: dict[str, int]) -> None:
        self._inputs = storage.read_json(path, VERSION)["sources"]
        self._rows_before = rows_before
        self._input_of_run = np.repeat(np.arange(len(self._inputs)), [len(each["counts"]) for each in self._inputs])
        self._first_rows = [row for each in self._inputs for row in each["first_rows"]]
        self._bounds = offsets_of([count for each in self._inputs for count in each["counts"]])

    def __getitem__(self, document: int) -> Origin:
        run = int(np.searchsorted(self._bounds, document, "right")) - 1
        input = self._inputs[self._input_of_run[run]]
        before = 0 if input["after_unit"] is None else self._rows_before.get(str(input["after_unit"]))
        row = None if before is None else before + self._first_rows[run] + document - int(self._bounds[run])
        return Origin(input["name"], input["row_word"], row)

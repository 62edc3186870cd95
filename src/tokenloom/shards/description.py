"""What lies beside each shard that we write: a small description, and the origin of each document.

The description is written last, so a shard of ours without one is unfinished.
"""

import re
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Int64s, offsets_of
from tokenloom.errors import TokenloomError

VERSION, _VERSION_WITH_PAIRS, _VERSION_WITH_PROMPTS = 1, 2, 3
DESCRIPTION, ORIGINS = ".tokenloom.json", ".origins.json"
OUR_NAME = re.compile(r"(?P<split>[\w-]+)-\d{6}-\d{5}")
UNKNOWN_ROW = -1  # in a unit that starts in mid-file, without the manifest that says where
MEND = "Restore it from a copy, or delete it and run the same `tokenloom prepare` again."

FILES_SHAPE = {str: {"size": int, "xxh3": str}}
_DESCRIPTION_SHAPE = {
    **dict.fromkeys(["name", "split", "format", "dtype", "fingerprint"], str),
    **dict.fromkeys(["num_documents", "num_tokens", "num_trained_tokens"], int),
    "tokenizer": ({"name": str, "fingerprint": str, "vocab_size": int, "eos_id": (int, None)}, None),
    "markers": {str: [int]},
    "files": FILES_SHAPE,
    "pairs?": bool,
    "prompts?": bool,
}
_ORIGINS_SHAPE = {
    "sources": [{"name": str, "row_word": str, "after_unit": (int, None), "first_rows": [int], "counts": [int]}]
}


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
    prompts: bool = False  # each document is a prompt without its answer

    def to_bytes(self) -> bytes:
        content = {key: value for key, value in asdict(self).items() if value or key not in ("pairs", "prompts")}
        # A release that does not know the kind would misuse it, so it is told to upgrade. It can read all other shards.
        version = _VERSION_WITH_PROMPTS if self.prompts else _VERSION_WITH_PAIRS if self.pairs else VERSION
        return storage.json_bytes({"version": version, **content})

    @classmethod
    def read(cls, path: str) -> Self:
        return cls.from_bytes(path, storage.read_bytes(path))

    @classmethod
    def from_bytes(cls, path: str, data: bytes) -> Self:
        content = storage.parse_json(path, data, _VERSION_WITH_PROMPTS, _DESCRIPTION_SHAPE, MEND)
        del content["version"]
        try:
            return cls(**content)
        except TypeError as error:
            unknown = min(content.keys() - {each.name for each in fields(cls)})
            raise TokenloomError(f'{path}: damaged (it has the unknown key "{unknown}"). {MEND}') from error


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
    def __init__(self, path: str, rows_before: dict[str, int], data: bytes | None = None) -> None:
        """`rows_before` is the manifest's. `data` is the file's bytes, if the caller has them."""
        data = storage.read_bytes(path) if data is None else data
        inputs = storage.parse_json(path, data, VERSION, _ORIGINS_SHAPE, MEND)["sources"]
        self._names = [each["name"] for each in inputs]
        self.row_words = [each["row_word"] for each in inputs]
        self._input_of_run = np.repeat(np.arange(len(inputs)), [len(each["counts"]) for each in inputs])
        self._first_rows = np.array([row for each in inputs for row in each["first_rows"]], np.int64)
        self._bounds = offsets_of([count for each in inputs for count in each["counts"]])
        if len(self._first_rows) != len(self._input_of_run):
            raise TokenloomError(f"{path}: damaged (its first_rows and counts differ in number). {MEND}")
        units = [each["after_unit"] for each in inputs]
        before = [0 if unit is None else rows_before.get(str(unit), UNKNOWN_ROW) for unit in units]
        self._rows_before = np.array(before, np.int64)

    def take(self, documents: Int64s) -> tuple[list[str], Int64s, Int64s]:
        """The names of the inputs; and for each document, its input's place among them, and its row."""
        runs = self._bounds.searchsorted(documents, "right") - 1
        inputs = self._input_of_run[runs]
        before = self._rows_before[inputs]
        rows = before + self._first_rows[runs] + documents - self._bounds[runs]
        return self._names, inputs, np.where(before == UNKNOWN_ROW, UNKNOWN_ROW, rows)

    def __getitem__(self, document: int) -> Origin:
        names, (input,), (row,) = self.take(np.array([document]))
        return Origin(names[input], self.row_words[input], None if row == UNKNOWN_ROW else int(row))

"""The files of `--join`, as clean local copies. DuckDB may open those, and nothing else."""

import contextlib
import csv
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tokenloom import storage
from tokenloom.curation.sql import literal
from tokenloom.errors import TokenloomError
from tokenloom.inputs.base import Input, numbered_blocks
from tokenloom.inputs.blocks import BadRecord
from tokenloom.inputs.columns import ValueColumn
from tokenloom.inputs.file_search import find_inputs
from tokenloom.inputs.formats import format_of
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.settings import ReadSettings
from tokenloom.storage import text
from tokenloom.storage.compression import BrokenArchive, unpacked
from tokenloom.storage.files import naming_failures

_BUFFER_BYTES = 1 << 20
# With `sample_size = -1`, a file is read whole before its types are settled.
_READ_OPTIONS = {
    "parquet": [],
    "json": ["sample_size = -1", "records = true"],
    "csv": ["sample_size = -1", "header = true", "skip = 0", "delim = ','", "quote = '\"'", "escape = '\"'"],
}


class TableFile(NamedTuple):
    input: Input
    format: str
    copy: str

    @property
    def name(self) -> str:
        return self.input.name

    def raise_first_fault(self) -> None:
        """For JSON that DuckDB refused, whose own line numbers are off. `prepare`'s reader finds the right one."""
        if self.format == "json" and not sum(1 for _ in _records(self.input, ())):
            raise _no_rows(self.input)

    def reader(self, types: dict[str, str] | None = None) -> str:
        """SQL that reads it. `types` gives every column its SQL type, in a format that records none."""
        options = [literal(self.copy), "hive_partitioning = false", *_READ_OPTIONS[self.format]]
        if types and self.format != "parquet":
            pairs = ", ".join(f"{literal(name)}: {literal(kind)}" for name, kind in types.items())
            options.append(f"columns = {{{pairs}}}")
        return f"read_{self.format}({', '.join(options)})"


@contextlib.contextmanager
def local_copies(path: storage.PathLike, keys: Sequence[str]) -> Iterator[list[TableFile]]:
    """One for each file that `path` stands for. The names of the `keys` show which line of a CSV is its header."""
    with tempfile.TemporaryDirectory(prefix="tokenloom-join-") as folder:
        files = []
        for number, input in enumerate(find_inputs(path, ReadSettings()).inputs):
            kind = "csv" if format_of(input.name) == "tsv" else format_of(input.name)
            if kind not in _READ_OPTIONS:
                raise TokenloomError(f"{input.name}: --join reads files that end in .parquet, .csv, .tsv or .jsonl.")
            file = TableFile(input, kind, f"{folder}/{number}.{kind}")
            with naming_failures(file.copy):
                if kind == "csv":
                    _copy_cells(input, keys, file.copy)
                else:
                    _copy_bytes(file)
            files.append(file)
        yield files


def _copy_bytes(file: TableFile) -> None:
    with storage.open_stream(file.name) as stream, open(file.copy, "wb") as copy:
        if file.format == "parquet":
            shutil.copyfileobj(stream, copy, _BUFFER_BYTES)
            return
        try:
            buffers = unpacked(stream, _BUFFER_BYTES)
            head = next(buffers, b"")
            copy.writelines(text.to_utf8(itertools.chain([head], buffers), text.encoding_of(head, None)))
        except BrokenArchive as error:
            raise TokenloomError(f"{file.name}: {error}") from None


def _copy_cells(input: Input, keys: Sequence[str], path: str) -> None:
    """Through the reader that `prepare` uses, so that both understand the same files in the same way."""
    records = _records(input, keys)
    first = next(records, None)
    if first is None:
        raise _no_rows(input)
    with open(path, "w", encoding="utf-8", newline="") as copy:
        writer, line = csv.writer(copy, quoting=csv.QUOTE_ALL), 1
        try:
            writer.writerow(first[1].keys())
            for line, cells in itertools.chain([first], records):  # noqa: B007
                writer.writerow(cells.values())
        except UnicodeEncodeError:
            raise input.error(BadRecord(line, "the text is not valid UTF-8. Save the file as UTF-8.")) from None


def _records(input: Input, keys: Sequence[str]) -> Iterator[tuple[int, Any]]:
    """Each line's number and whole record, which must have the keys."""
    whole = Field.whole_record()
    for _, block in numbered_blocks(input, ReadOptions(fields=(*(Field(f"key {key}", key) for key in keys), whole))):
        if block.bad:
            remedy = "--join takes no flags for reading: mend the file, or check --on."
            raise input.error(min(block.bad)._replace(flag_advice=remedy))
        yield from zip(block.rows.tolist(), block.column(whole.key, ValueColumn).values, strict=True)


def _no_rows(input: Input) -> TokenloomError:
    return TokenloomError(f"{input.name} has no rows to join. Check the path.")

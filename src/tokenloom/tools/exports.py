"""Formats that other programs read as a folder of plain files: llm.c's `.bin`, and Parquet.

Nothing else that is visible lies in the folder, since those programs take all that they find. A file appears whole or
not at all, and its name says how many there should be.
"""

import functools
import io
import math
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from tokenloom import storage
from tokenloom.arrays import Array, digest
from tokenloom.documents import NO_SPANS, Documents
from tokenloom.errors import TokenloomError
from tokenloom.preparation.engines.threads import run_on_threads
from tokenloom.preparation.engines.work import Mapper
from tokenloom.preparation.output_folder import foreign_file
from tokenloom.preparation.progress import progress_bar
from tokenloom.shards.formats.llmc import LLMC_DTYPES
from tokenloom.tools.converted import Converted

_VERSION = 1
_RECORD = ".tokenloom-export-{split}.json"  # written first: files without it are someone else's
_BLOCK_TOKENS = 1 << 22
_LLMC_HEADER_BYTES, _LLMC_MAX_TOKENS = 1024, 2**31 - 1


class ExportedFile(NamedTuple):
    number: int
    name: str  # its path
    first: int  # document
    end: int
    size: int  # bytes of tokens


def _blocks(content: Converted, file: ExportedFile) -> Iterator[tuple[int, int, Documents]]:
    for first, end in content.ranges(file.first, file.end, _BLOCK_TOKENS):
        yield first, end, content.read(first, end)


def _write_llmc(content: Converted, file: ExportedFile, new: storage.NewFile) -> None:
    dtype = "<u4" if content.dtype == "int32" else "<u2"
    count = content.offset(file.end) - content.offset(file.first)
    if count > _LLMC_MAX_TOKENS:
        raise TokenloomError(f"{file.name} would hold {count:,} tokens, and llm.c's limit is 2^31. Lower --shard-size.")
    magic = next(magic for magic, each in LLMC_DTYPES.items() if each == dtype)
    new.write((magic + struct.pack("<i", count)).ljust(_LLMC_HEADER_BYTES, b"\0"))
    for _, _, documents in _blocks(content, file):
        new.write(np.ascontiguousarray(documents.tokens, dtype).data)


class _Sink(io.RawIOBase):
    """A new file, as Arrow wants to write to one."""

    def __init__(self, new: storage.NewFile) -> None:
        self._new = new

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._new.write(data)
        return len(data)


def _write_parquet(content: Converted, file: ExportedFile, new: storage.NewFile) -> None:
    tables = (_with_tokens(content, content.table(first, end), each) for first, end, each in _blocks(content, file))
    first_table = next(tables)
    with pyarrow.parquet.ParquetWriter(_Sink(new), first_table.schema, compression="zstd") as writer:
        writer.write_table(first_table)
        for table in tables:
            writer.write_table(table)


def _with_tokens(content: Converted, table: pa.Table, documents: Documents) -> pa.Table:
    def per_document(values: Array) -> pa.Array:
        return pa.ListArray.from_arrays(pa.array(documents.offsets, pa.int32()), pa.array(values))

    added = {"input_ids": per_document(documents.tokens.astype(np.int32))}
    if content.has_loss_mask:
        added["loss_mask"] = per_document(documents.trained)
    for name in content.span_names:
        spans = documents.spans.get(name, [NO_SPANS] * len(documents))
        added[name] = pa.array([pairs.tolist() for pairs in spans], pa.list_(pa.list_(pa.int64())))
    for name, column in added.items():
        if name in table.column_names:
            raise TokenloomError(f'"{content.name}" has a column "{name}" of its own. Rename it in --keep.')
        table = table.append_column(name, column)
    return table


class ExportFormat(NamedTuple):
    suffix: str
    write: Callable[[Converted, ExportedFile, storage.NewFile], None]
    keeps_masks: bool


EXPORTS = {"llm.c": ExportFormat(".bin", _write_llmc, False), "parquet": ExportFormat(".parquet", _write_parquet, True)}


def export(content: Converted, out: str, format: str, split: str, size: int, overwrite: bool, progress: bool) -> int:
    """Write the files that are not there yet, of about `size` bytes of tokens each. Returns how many there are."""
    kind, width = EXPORTS[format], np.dtype(content.dtype).itemsize
    if (content.has_loss_mask or content.span_names) and not kind.keeps_masks:
        raise TokenloomError(
            f'"{content.name}" has loss masks or padding, for which {format} files have no place, so every token would '
            "be trained on. Pass --format parquet or megatron."
        )
    if math.ceil(content.offset(content.num_documents) * width / size) >= 10**5:
        raise TokenloomError("That would make over 100,000 files. Raise --shard-size.")
    bounds = list(content.ranges(0, content.num_documents, max(size // width, 1)))
    files = [
        ExportedFile(
            number,
            f"{out}/{split}-{number:05d}-of-{len(bounds):05d}{kind.suffix}",
            first,
            end,
            (content.offset(end) - content.offset(first)) * width,
        )
        for number, (first, end) in enumerate(bounds)
    ]
    present = _claim(out, split, digest([content.version, format, size]), overwrite)
    missing = [file for file in files if file.name not in present]
    with progress_bar(sum(file.size for file in missing), progress) as report:
        run_on_threads(functools.partial(_write, content, kind), missing, report, None)
    return len(files)


def _write(
    content: Converted, kind: ExportFormat, file: ExportedFile, mapper: Mapper, report: Callable[[int], None]
) -> None:
    with storage.NewFile(file.name) as new:
        kind.write(content, file, new)
    report(file.size)


def _claim(out: str, split: str, plan: str, overwrite: bool) -> set[str]:
    """The paths of the files that an earlier run of the same export wrote. Other splits may share the folder."""
    suffixes = "|".join(re.escape(kind.suffix) for kind in EXPORTS.values())
    ours = re.compile(rf"{re.escape(split)}-\d+-of-\d+({suffixes})")
    present = {f"{out}/{name}" for name in storage.list_folder(out) if ours.fullmatch(name)}
    record = f"{out}/{_RECORD.format(split=split)}"
    earlier = (
        storage.read_json(record, _VERSION, {"plan": str}, "Empty the folder.")["plan"]
        if storage.exists(record)
        else None
    )
    if earlier == plan and not overwrite:
        return present
    if present and earlier is None:
        raise foreign_file(min(present))
    if present and not overwrite:
        raise TokenloomError(
            f'{out} holds "{split}" as it was converted from other data or by other settings. Pick another --out, or '
            "pass --overwrite to replace what tokenloom wrote there."
        )
    for path in present:
        storage.remove(path)
    storage.write_json(record, {"version": _VERSION, "plan": plan})
    return set()

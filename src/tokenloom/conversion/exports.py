"""Formats that other programs read as a folder of plain files: llm.c's `.bin`, Parquet, and JSON Lines of text.

Nothing else that is visible lies in the folder, since those programs take all that they find. A file's name says how
many there should be.
"""

import itertools
import math
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pydantic_core

from tokenloom import storage
from tokenloom.arrays import Array, digest
from tokenloom.conversion.converted import Converted, DrawnSamples
from tokenloom.corpus.texts import texts_of
from tokenloom.documents import NO_SPANS, Documents
from tokenloom.errors import TokenloomError
from tokenloom.hazards import Allowed, Hazard
from tokenloom.jobs.job import Job, foreign_file, remove_all
from tokenloom.jobs.ledger import Ledger, Plan, Receipt, ended_units
from tokenloom.jobs.work import Mapper, Work
from tokenloom.shards.formats.llmc import EXPORTED_FILE, LLMC_DTYPES, VERSION_1_EXPORT
from tokenloom.tree.evidence import ArrowSink
from tokenloom.tree.recorded_tokenizers import tokenizers_of
from tokenloom.tree.table import nan_as_null

_BLOCK_TOKENS = 1 << 22
_LLMC_HEADER_BYTES, _LLMC_MAX_TOKENS = 1024, 2**31 - 1


class ExportedFile(NamedTuple):
    number: int
    name: str  # in the folder
    first: int  # document
    end: int
    size: int  # bytes of tokens
    key: str


def _blocks(content: Converted, file: ExportedFile) -> Iterator[tuple[int, int, Documents]]:
    for first, end in content.ranges(file.first, file.end, _BLOCK_TOKENS):
        yield first, end, content.read(first, end)


def _write_llmc(content: Converted, file: ExportedFile, new: storage.NewFile, columns: list[str] | None) -> None:
    dtype = "<u4" if content.dtype == "int32" else "<u2"
    count = content.offset(file.end) - content.offset(file.first)
    if count > _LLMC_MAX_TOKENS:
        raise TokenloomError(f"{file.name} would hold {count:,} tokens, and llm.c's limit is 2^31. Lower `shard_size`.")
    magic = next(magic for magic, each in LLMC_DTYPES.items() if each == dtype)
    new.write((magic + struct.pack("<i", count)).ljust(_LLMC_HEADER_BYTES, b"\0"))
    for _, _, documents in _blocks(content, file):
        new.write(np.ascontiguousarray(documents.tokens, dtype).data)


def llmc_readers(content: Converted) -> str:
    if content.dtype == "int32":
        return "llm.c's train_llama3.py alone, as the ids have 32 bits"
    return "llm.c's C trainers and train_gpt2.py, as the ids have 16 bits"


def _write_parquet(content: Converted, file: ExportedFile, new: storage.NewFile, columns: list[str] | None) -> None:
    tables = (_with_tokens(content, content.table(first, end), each) for first, end, each in _blocks(content, file))
    tables = (table.select(columns or table.column_names) for table in tables)
    first_table = next(tables)
    with pyarrow.parquet.ParquetWriter(ArrowSink(new), first_table.schema, compression="zstd") as writer:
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
    return _with_columns(content, table, added)


def _write_jsonl(content: Converted, file: ExportedFile, new: storage.NewFile, columns: list[str] | None) -> None:
    for first, end in content.ranges(file.first, file.end, _BLOCK_TOKENS):
        table = content.table(first, end)
        table = pa.Table.from_arrays(list(map(_for_json, table.columns)), table.column_names)
        texts = pa.chunked_array(texts_of(content.node.stream, np.arange(first, end), content.node.tokenizer))
        rows = _with_columns(content, table, {"text": texts}).to_pylist()
        lines = (pydantic_core.to_json(row, bytes_mode="base64", inf_nan_mode="strings") for row in rows)
        new.write(b"\n".join([*lines, b""]))


def _for_json(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Python's times have no nanoseconds, and JSON has no NaN."""
    return values.cast(pa.string()) if pa.types.is_timestamp(values.type) else nan_as_null(values)


def _check_has_text(content: Converted) -> None:
    if isinstance(content, DrawnSamples):
        raise TokenloomError(
            'Samples begin and end in mid-text, so they are written only as ids. Pass `format="parquet"`, or leave out '
            "`tokens` and `seq_len`."
        )
    if not tokenizers_of(content.node.shards):
        raise TokenloomError(
            f'"{content.name}" does not record its tokenizer, so its text is not known. Pass `format="parquet"`.'
        )


def _with_columns(content: Converted, table: pa.Table, added: dict[str, pa.Array]) -> pa.Table:
    for name, column in added.items():
        if name in table.column_names:
            raise TokenloomError(
                f'"{content.name}" has a column "{name}" of its own, and the files need that name. Give it another '
                "where it was made: in `tokenloom score --name`, in `tokenloom prepare --keep`, or in a joined file."
            )
        table = table.append_column(name, column)
    return table


class ExportFormat(NamedTuple):
    suffix: str
    write: Callable[[Converted, ExportedFile, storage.NewFile, list[str] | None], None]
    keeps_masks: bool
    least_share: float  # of the size asked for, that a file must have


EXPORTS = {
    # llm.c stops unless every file holds a batch for all of its processes.
    "llm.c": ExportFormat(".bin", _write_llmc, keeps_masks=False, least_share=0.5),
    "parquet": ExportFormat(".parquet", _write_parquet, keeps_masks=True, least_share=0),
    "jsonl": ExportFormat(".jsonl", _write_jsonl, keeps_masks=False, least_share=0),
}


class Export(Job[ExportedFile, Receipt, int]):
    """Files of about `size` bytes of tokens each. Its result is their number. Other splits may share the folder."""

    def __init__(
        self, content: Converted, out: str, format: str, split: str, size: int, overwrite: bool, allowed: Allowed
    ) -> None:
        self._content, self._format, self._split = content, EXPORTS[format], split
        if format == "jsonl":
            _check_has_text(content)
        if (content.has_loss_mask or content.span_names) and not self._format.keeps_masks:
            cause = (
                f'"{content.name}" has loss masks, pairs or padding, for which {format} files have no place, so every '
                'token would be trained on. Pass `format="parquet"` or `format="megatron"`.'
            )
            if format != "jsonl" or any(shard.holds_pairs for shard in content.node.shards):
                raise TokenloomError(cause)
            allowed.check([Hazard("ignored-masks", cause)])
        key, width = digest([content.version, format, size]), np.dtype(content.dtype).itemsize
        if math.ceil(content.offset(content.num_documents) * width / size) >= 10**5:
            raise TokenloomError("That would make over 100,000 files. Raise `shard_size`.")
        bounds = _file_bounds(content, max(size // width, 1), self._format.least_share)
        self.units = [
            ExportedFile(
                number,
                f"{split}-{number:05d}-of-{len(bounds) - 1:05d}{self._format.suffix}",
                first,
                end,
                (content.offset(end) - content.offset(first)) * width,
                key,
            )
            for number, (first, end) in enumerate(itertools.pairwise(bounds))
        ]
        self.plan = Plan(key, len(self.units), {"format": format, "shard_size": size}, "convert", last_file=None)
        self.ledger = Ledger(out, Receipt, section=f"export-{split}")
        self._old_record = VERSION_1_EXPORT.format(split)
        self._old_key = None if overwrite else digest([content.version_in_old_plans, format, size])
        self._columns: list[str] | None = None

    def work(self) -> Work[ExportedFile]:
        return self._write

    def _write(self, unit: ExportedFile, mapper: Mapper, report: Callable[[int], None]) -> None:
        if not self.ledger.latest(unit):
            with storage.NewFile(f"{self.ledger.out}/{unit.name}") as new:
                self._format.write(self._content, unit, new, self._columns)
            self.ledger.write_whole(unit, {new.path: new.size})
        report(unit.size)

    def result(self, share: Sequence[ExportedFile]) -> int | None:
        if (recorded := self.ledger.plan()) is None or recorded.key != self.plan.key:
            return None
        return (
            len(self.units) if len(self.ledger.complete(self.units, self.ledger.names())) == len(self.units) else None
        )

    def finished_plan(self) -> Plan | None:
        if recorded := self.ledger.plan():
            return recorded if len(ended_units(self.ledger.names())) == recorded.units else None
        if not storage.exists(path := f"{self.ledger.out}/{self._old_record}"):
            return None
        key = storage.read_json(path, 1, {"plan": str}, "Empty the folder.")["plan"]
        return self.plan if key == self._old_key else self.plan._replace(key=f"of version 1: {key}")

    def leftovers(self, names: Collection[str], earlier: Plan | None) -> list[Collection[str]]:
        files = self._files_among(names)
        if files and earlier is None:
            raise foreign_file(f"{self.ledger.out}/{min(files)}")
        if earlier is self.plan:  # that of version 1, whose files `begin` takes over
            return []
        return [{self._old_record}.intersection(names), files]

    def begin(self, missing: Sequence[ExportedFile], done: list[Receipt]) -> None:
        out = self.ledger.out
        names = storage.list_folder(out)
        present = [unit for unit in self.units if unit.name in names]
        if self._old_record in names:
            remove_all(f"{out}/{name}" for name in self._files_among(names) - {unit.name for unit in present})
            for unit in present:
                self.ledger.write_whole(unit, {f"{out}/{unit.name}": storage.size_of(f"{out}/{unit.name}")})
            storage.remove(f"{out}/{self._old_record}")
        whole = next(filter(self.ledger.latest, present), None)
        if whole and self._format.suffix == ".parquet":  # all files must have the same, whichever release began them
            with storage.open_stream(f"{out}/{whole.name}") as file:
                self._columns = pyarrow.parquet.read_schema(file).names

    def _files_among(self, names: Collection[str]) -> set[str]:
        return {name for name in names if (match := EXPORTED_FILE.fullmatch(name)) and match["split"] == self._split}

    def finish(self, receipts: list[Receipt]) -> int:
        return len(receipts)


def _file_bounds(content: Converted, most_tokens: int, least_share: float) -> list[int]:
    """The first document of each file, and the end. A file that would be too small joins a neighbour."""
    bounds = [0]
    for _, end in content.ranges(0, content.num_documents, most_tokens):
        if content.offset(end) - content.offset(bounds[-1]) >= least_share * most_tokens:
            bounds.append(end)
    return [*(bounds[:-1] or [0]), content.num_documents]

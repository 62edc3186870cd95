"""A file as a source: tell its format, and hand it to that format's reader."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import pyarrow as pa

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.inputs import streams
from tokenloom.inputs.blocks import BadRecord, RawBlock, ReadOptions, Source, only_bad
from tokenloom.inputs.formats import columnar
from tokenloom.inputs.formats.delimited import delimited_records
from tokenloom.inputs.formats.json_lines import read_json_lines
from tokenloom.inputs.formats.json_values import json_values
from tokenloom.inputs.formats.plain_text import text_block, text_documents
from tokenloom.inputs.records import in_blocks

_SUFFIXES = {
    "json": (".json", ".jsonl", ".ndjson", ".jsonlines"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather", ".ipc"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "text": (".txt", ".text", ".md", ".rst"),
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes}
_USUAL_COMPRESSION = 3


def format_of(path: str) -> str | None:
    stem, suffix = os.path.splitext(path.lower())
    return _FORMATS.get(os.path.splitext(stem)[1] if suffix in streams.COMPRESSION_SUFFIXES else suffix)


def _has_only_returns(head: bytes) -> bool:
    return b"\r" in head.strip() and b"\n" not in head


def _holds_json_lines(head: bytes) -> bool:
    """Told by content. One bad first line does not turn JSON Lines into something else."""
    first, *others = [line.rstrip() for line in head.lstrip().split(b"\n") if line.strip()] or [b""]
    if 2 * sum(line.startswith(b"{") and line.endswith(b"}") for line in others) > len(others):
        return True
    if first.startswith(b"["):
        return False
    return not first.startswith(b"{") or first.endswith(b"}") or not others or others[0].startswith(b"{")


@dataclass(slots=True)
class FileSource(Source):
    name: str
    size: int
    version: str
    format: str

    @property
    def row_word(self) -> str:
        return "row" if self.format in ("parquet", "arrow") else "line"

    @property
    def text_size(self) -> int:
        packed = self.format == "parquet" or self.name.lower().endswith(streams.COMPRESSION_SUFFIXES)
        return self.size * (_USUAL_COMPRESSION if packed else 1)

    def has_changed(self) -> bool:
        entry = storage.stat(self.name)
        return entry is None or (entry.size, entry.version) != (self.size, self.version)

    def cuts(self, options: ReadOptions, pieces: int) -> list[int]:
        """Byte offsets in plain UTF-8 JSON Lines, row groups in Parquet."""
        if self.format not in ("json", "parquet") or self.name.lower().endswith(streams.COMPRESSION_SUFFIXES):
            return []
        head = storage.read_ends(self.name, streams.SNIFF_BYTES)[1]
        encoding, mark_length = streams.detect_encoding(head, options.encoding)
        length = 0
        if self.format == "parquet":
            with storage.open_stream(self.name) as file, contextlib.suppress(pa.ArrowException):
                length = columnar.open_parquet(file).num_row_groups  # damage is reported by `read`
        elif encoding == "utf-8" and not streams.decompressor_for(head) and not _has_only_returns(head):
            length = self.size * _holds_json_lines(head[mark_length:])
        return sorted({length * piece // pieces for piece in range(1, pieces)} - {0})

    def rows_before(self, start: int) -> int:
        if self.format != "json" or not start:
            return 0
        with storage.open_stream(self.name) as file:
            return sum(chunk.count(b"\n") for chunk in _whole_lines(file, 0, start, 1 << 20))

    def read(self, options: ReadOptions, start: int = 0, stop: int | None = None) -> Iterator[RawBlock]:
        with storage.open_stream(self.name) as file:
            if not self.size and self.name.lower().endswith(streams.COMPRESSION_SUFFIXES):
                yield only_bad(BadRecord(1, str(streams.BrokenArchive("it has no bytes"))), options, 0)
            elif self.format in ("parquet", "arrow"):
                yield from self._read_columns(file, options, start, stop)
            elif start or stop is not None:
                chunks = _whole_lines(file, start, self.size if stop is None else stop, options.block_bytes)
                yield from read_json_lines(chunks, options, lambda: file.tell() - start)
            else:
                yield from self._read_text(file, options)

    def _read_text(self, file: BinaryIO, options: ReadOptions) -> Iterator[RawBlock]:
        chunks = streams.utf8_chunks(file, options)
        if self.format == "json":
            head, chunks = streams.peek(chunks, streams.SNIFF_BYTES)
            if _has_only_returns(head):
                head, chunks = head.replace(b"\r", b"\n"), streams.unix_newlines(chunks)
            if _holds_json_lines(head):
                return read_json_lines(chunks, options, file.tell)
            return in_blocks(json_values(chunks), options, file.tell)
        chunks = streams.unix_newlines(chunks)
        if self.format != "text":
            return in_blocks(delimited_records(chunks, options, self.format == "tsv"), options, file.tell)
        if options.record_fields:
            raise TokenloomError(f"{self.name}: plain text has no fields for {options.fields[0][1]}. Use JSON Lines.")
        return in_blocks(text_documents(chunks, options), options, file.tell, text_block)

    def _read_columns(self, file: BinaryIO, options: ReadOptions, start: int, stop: int | None) -> Iterator[RawBlock]:
        with contextlib.ExitStack() as stack:
            compressed = streams.decompressor_for(file.read(16))
            file.seek(0)
            if compressed:  # these formats need to seek
                packed, file = file, stack.enter_context(tempfile.TemporaryFile())
                try:
                    file.writelines(streams.plain_chunks(packed, 1 << 20))
                except streams.BrokenArchive as error:
                    yield only_bad(BadRecord(1, str(error)), options, self.size)
                    return
                file.seek(0)
            if self.format == "parquet":
                yield from columnar.read_parquet(file, options, self.size, start, stop)
            else:
                yield from columnar.read_arrow(file, options)


def _whole_lines(file: BinaryIO, start: int, stop: int, size: int) -> Iterator[bytes]:
    """The lines that begin in `[start, stop)`."""
    if start:
        file.seek(start - 1)
        while file.tell() < stop and (skipped := file.readline(size)) and not skipped.endswith(b"\n"):
            pass
    chunk = b"\n"
    while file.tell() < stop and (chunk := file.read(min(size, stop - file.tell()))):
        yield chunk
    while chunk and not chunk.endswith(b"\n"):
        yield (chunk := file.readline(size))

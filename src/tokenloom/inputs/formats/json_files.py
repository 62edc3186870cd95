"""JSON in any layout. Its first lines tell whether it has a record per line; only then can it be cut.

Arrow parses a block of such lines when that is provably the same as parsing each line; otherwise Python does.
"""

import codecs
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from tokenloom import storage
from tokenloom.arrow_buffers import is_valid, strings_over
from tokenloom.errors import RecordError
from tokenloom.inputs import blocks, content
from tokenloom.inputs.base import RawBlock
from tokenloom.inputs.blocks import ArrowColumn, BadRecord, Block, Column, TextColumn, ValueColumn, too_large
from tokenloom.inputs.formats import json_columns
from tokenloom.inputs.formats.base import InputFormat, even_cuts, utf8_buffers
from tokenloom.inputs.formats.json_values import json_values, malformed
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.inputs.records import block_of, decode_utf8, in_blocks, only_bad
from tokenloom.storage import compression, text
from tokenloom.storage.compression import BrokenArchive

_SNIFF_BYTES = 1 << 16
_EXAMPLE_RECORDS = 100  # of a block, from which the types of its fields are read


class JsonFormat(InputFormat):
    def read(self, file: BinaryIO, options: ReadOptions, start: int, stop: int | None) -> Iterator[RawBlock]:
        if start or stop is not None:
            buffers = _whole_lines(file, start, self.size if stop is None else stop, options.block_bytes)
            return read_json_lines(buffers, options, lambda: file.tell() - start)
        head, buffers = compression.peek(utf8_buffers(self.path, file, options), _SNIFF_BYTES)
        if _has_only_returns(head):
            head, buffers = head.replace(b"\r", b"\n"), text.unix_newlines(buffers)
        if _holds_json_lines(head) and not options.records_field:
            return read_json_lines(buffers, options, file.tell)
        return in_blocks(json_values(buffers, options.records_field), options, file.tell)

    def cuts(self, options: ReadOptions, count: int) -> list[int]:
        """A cut is a byte offset. A line belongs to the range in which it starts."""
        head = storage.read_ends(self.path, _SNIFF_BYTES)[1]
        start = text.utf8_start(text.encoding_of(head, options.encoding))
        if start is None or compression.decompressor_for(head) or _has_only_returns(head):
            return []
        content.refuse_all_but_text(self.path, head, options)  # no range would look at the head
        if options.records_field:
            return []
        return even_cuts(self.size, count) if _holds_json_lines(head[start:]) else []

    def rows_before(self, start: int) -> int:
        if not start:
            return 0
        with storage.open_stream(self.path) as file:
            return sum(buffer.count(b"\n") for buffer in _whole_lines(file, 0, start, 1 << 20))


def _has_only_returns(head: bytes) -> bool:
    return b"\r" in head.strip() and b"\n" not in head


def _holds_json_lines(head: bytes) -> bool:
    """Told by content. One bad first line does not turn JSON Lines into something else."""
    first, *others = [line.rstrip() for line in head.lstrip().split(b"\n") if line.strip()] or [b""]
    are_objects = [line.startswith(b"{") and line.endswith(b"}") for line in others]
    # Within one value, no object follows another without a comma.
    if 2 * sum(are_objects) > len(others) and any(map(all, itertools.pairwise(are_objects))):
        return True
    if first.startswith(b"[") or (first.startswith(b"{") and first.endswith(b"[")):
        return False
    return not first.startswith(b"{") or first.endswith(b"}") or not others or others[0].startswith(b"{")


def _whole_lines(file: BinaryIO, start: int, stop: int, size: int) -> Iterator[bytes]:
    """The lines that begin in `[start, stop)`."""
    if start:
        file.seek(start - 1)
        while file.tell() < stop and (skipped := file.readline(size)) and not skipped.endswith(b"\n"):
            pass
    buffer = b"\n"
    while file.tell() < stop and (buffer := file.read(min(size, stop - file.tell()))):
        yield buffer
    while buffer and not buffer.endswith(b"\n"):
        yield (buffer := file.readline(size))


def read_json_lines(buffers: Iterator[bytes], options: ReadOptions, position: Callable[[], int]) -> Iterator[RawBlock]:
    pending: list[bytes] = []  # the start of a line
    pending_size = 0
    try:
        for buffer in buffers:
            end = buffer.rfind(b"\n") + 1
            line_size = pending_size + (buffer.find(b"\n") if end else len(buffer))
            if line_size > blocks.MAX_RECORD_BYTES:
                if pending_size <= blocks.MAX_RECORD_BYTES:
                    yield only_bad(too_large(1), options, position())
                pending, pending_size = [], line_size
                if not end:
                    continue
                buffer = buffer[buffer.find(b"\n") :]  # the rest is read on, with a blank line in the record's place
                end = buffer.rfind(b"\n") + 1
            if end:
                # The start of the next line goes along, as a join of whole `bytes` releases the GIL.
                lines, size = b"".join([*pending, buffer]), sum(map(len, pending)) + end
                pending, pending_size = [], 0
                yield RawBlock(functools.partial(_parse, lines, options), size, position())
            if end < len(buffer):
                pending.append(buffer[end:])
                pending_size += len(buffer) - end
    except BrokenArchive as error:
        yield only_bad(BadRecord.rest_of_input(1, error), options, position())
        return
    if pending:
        lines = b"".join([*pending, b"\n"])
        pending.clear()
        yield RawBlock(functools.partial(_parse, lines, options), len(lines), position())


def _parse(lines: bytes, options: ReadOptions) -> Block:
    """What follows the last line end belongs to the next block."""
    suits_arrow = options.wants_only_text or options.takes_structs or _starts_with_strings(lines, options.fields)
    block = _parse_with_arrow(lines, options) if suits_arrow else None
    if block is None:
        split = lines.split(b"\n")[:-1]
        # Files joined with `cat` carry their byte order marks into the middle.
        numbered = ((row, line.removeprefix(codecs.BOM_UTF8)) for row, line in enumerate(split, start=1))
        block = block_of(((row, line) for row, line in numbered if line.strip()), options, _load)
        block.advance = len(split)
    return block


def _starts_with_strings(lines: bytes, fields: tuple[Field, ...]) -> bool:
    """Whether the first record has a string or nothing in each field that may hold any value, as plain pairs do."""
    loose = [field for field in fields if not field.stored_as]
    if fields[0].stored_as or any(field.is_text or not field.name or "." in field.name for field in loose):
        return False
    first = json_columns.first_record(lines)
    return bool(first) and all(isinstance(first.get(field.name), str | None) for field in loose)


def _load(line: bytes) -> Any:
    try:
        return json.loads(decode_utf8(line))
    except (ValueError, RecursionError) as error:
        raise RecordError(malformed(error)) from None


def _parse_with_arrow(lines: bytes, options: ReadOptions) -> Block | None:
    data = np.frombuffer(lines, np.uint8)
    ends = np.flatnonzero(data == ord("\n"))
    starts = np.concatenate(([0], ends[:-1] + 1))
    lasts = ends - 1 - (data[ends - 1] == ord("\r"))
    filled = np.flatnonzero(lasts >= starts)
    # Arrow ignores line ends. But "}" then "{" cannot stand inside a value, so if every line starts and ends so,
    # and there are as many records as lines, then each line is one record.
    braced = (data[starts[filled]] == ord("{")).all() and (data[lasts[filled]] == ord("}")).all()
    whole_lines = data[: ends[-1] + 1]
    if not len(filled) or not braced or not is_valid(strings_over(whole_lines, np.array([0, len(whole_lines)]))):
        return None
    fields = options.fields
    if options.takes_structs:
        examples = (lines[starts[line] : ends[line]] for line in filled[:: len(filled) // _EXAMPLE_RECORDS + 1])
        records = json_columns.parse_records(lines, len(whole_lines), examples)
        if records is None or len(records) != len(filled):
            return None
        return Block({fields[0].key: ArrowColumn(records)}, filled + 1, advance=len(ends))
    arrays = json_columns.parse(lines, len(whole_lines), fields)
    if arrays is None or len(arrays[0]) != len(filled):
        return None
    columns: dict[str, Column] = {}
    for field, array in zip(fields, arrays, strict=True):
        if field.stored_as:
            columns[field.key] = ArrowColumn(array)
        elif array.null_count and (field.is_text or not field.is_optional):  # Python tells null from missing
            return None
        else:
            columns[field.key] = TextColumn(array) if field.is_text else ValueColumn(array)
    return Block(columns, filled + 1, advance=len(ends))

"""JSON Lines. Arrow parses a block when that is provably the same as parsing each line; otherwise Python does."""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tokenloom.arrow_buffers import is_valid, strings_over
from tokenloom.errors import RecordError
from tokenloom.inputs import blocks
from tokenloom.inputs.base import RawBlock
from tokenloom.inputs.blocks import BadRecord, Block, too_large
from tokenloom.inputs.columns import ArrowColumn
from tokenloom.inputs.formats import json_columns
from tokenloom.inputs.options import ReadOptions
from tokenloom.inputs.records import block_of, decode_utf8, only_bad
from tokenloom.storage.compression import BrokenArchive

_BOM = b"\xef\xbb\xbf"
_EXAMPLE_RECORDS = 100  # of a block, from which the types of its fields are read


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
    block = _parse_with_arrow(lines, options) if options.wants_only_text or options.takes_structs else None
    if block is None:
        split = lines.split(b"\n")[:-1]
        # Files joined with `cat` carry their byte order marks into the middle.
        numbered = ((row, line.removeprefix(_BOM)) for row, line in enumerate(split, start=1))
        block = block_of(((row, line) for row, line in numbered if line.strip()), options, _load)
        block.advance = len(split)
    return block


def _load(line: bytes) -> Any:
    try:
        return json.loads(decode_utf8(line))
    except (ValueError, RecursionError) as error:
        raise RecordError(malformed(error)) from None


def malformed(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"malformed JSON ({error.msg.removesuffix(' at')} at column {error.colno})."
    return "malformed JSON (nested too deeply, or a number too long)."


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
    if arrays is None or len(arrays[0]) != len(filled) or arrays[0].null_count:
        return None
    block = Block.of_texts(arrays[0], filled + 1)
    block.columns |= {field.key: ArrowColumn(array) for field, array in zip(fields[1:], arrays[1:], strict=True)}
    block.advance = len(ends)
    return block

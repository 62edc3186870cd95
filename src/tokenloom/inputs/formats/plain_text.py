"""Plain text: a document per file, line, paragraph or separator."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenloom.arrow_buffers import is_valid, strings_of
from tokenloom.inputs import blocks
from tokenloom.inputs.blocks import BadRecord, Block, ReadOptions, too_large
from tokenloom.inputs.records import INVALID_UTF8, is_utf8
from tokenloom.inputs.streams import BrokenArchive


def split_at(chunks: Iterator[bytes], separator: bytes | None) -> Iterator[tuple[int, bytes | BadRecord]]:
    """`bytes.split` over a stream, with the line on which each piece starts."""
    line, separator_lines = 1, (separator or b"").count(b"\n")
    held: list[bytes] = []  # the open piece, short of its last bytes: those may begin a separator
    edge, held_size, held_lines = b"", 0, 0
    try:
        for chunk in chunks:
            *closed, rest = (edge + chunk).split(separator) if separator else [chunk]
            for piece in closed:
                if held_size + len(piece) <= blocks.MAX_RECORD_BYTES:
                    yield line, b"".join([*held, piece]) if held else piece
                elif held_size <= blocks.MAX_RECORD_BYTES:
                    yield line, too_large(line)
                line += held_lines + piece.count(b"\n") + separator_lines
                held, held_size, held_lines = [], 0, 0
            keep = max(len(rest) - len(separator) + 1, 0) if separator else len(rest)
            held.append(rest[:keep])
            edge = rest[keep:]
            held_lines += held[-1].count(b"\n")
            if held_size <= blocks.MAX_RECORD_BYTES < held_size + keep:
                yield line, too_large(line)
            held_size += keep
            if held_size > blocks.MAX_RECORD_BYTES:
                held.clear()
    except BrokenArchive as error:
        yield line, BadRecord(line, str(error))
        return
    if held_size <= blocks.MAX_RECORD_BYTES:
        last = b"".join([*held, edge])
        held.clear()
        yield line, last


def _paragraphs(lines: Iterator[tuple[int, bytes | BadRecord]]) -> Iterator[tuple[int, bytes | BadRecord]]:
    held: list[bytes] = []
    first = size = 0
    for number, line in lines:
        if isinstance(line, bytes) and not line.strip():
            if held:
                yield first, b"\n".join(held)
            held, size = [], 0
        elif size <= blocks.MAX_RECORD_BYTES:
            first = first if size else number
            size += len(line) + 1
            if isinstance(line, BadRecord) or size > blocks.MAX_RECORD_BYTES + 1:
                yield first, line if isinstance(line, BadRecord) else too_large(first)
                held, size = [], blocks.MAX_RECORD_BYTES + 1
            else:
                held.append(line)
        elif isinstance(line, BadRecord):
            yield number, line
    if held:
        yield first, b"\n".join(held)


def text_documents(chunks: Iterator[bytes], options: ReadOptions) -> Iterator[tuple[int, Any, int]]:
    """`(line, document or BadRecord, size)`. Blank space between documents is not a record."""
    whole_file = options.separator is None and options.document_per == "file"
    separator = (options.separator or "\n").replace("\r\n", "\n").encode()
    pieces = split_at(chunks, None if whole_file else separator)
    for line, piece in _paragraphs(pieces) if options.document_per == "paragraph" else pieces:
        if isinstance(piece, BadRecord):
            yield line, piece, 0
        elif whole_file or (piece and not piece.isspace()):
            yield line, piece, len(piece) + 1


def text_block(documents: list[tuple[int, Any]], options: ReadOptions) -> Block:
    bad = [text for _, text in documents if isinstance(text, BadRecord)]
    good = [(line, text) for line, text in documents if isinstance(text, bytes)]
    texts = strings_of([text for _, text in good])
    if is_valid(texts):
        return Block(texts, np.array([line for line, _ in good], np.int64), bad, plain_text=True)
    return text_block([(line, _checked(line, text)) for line, text in documents], options)


def _checked(line: int, text: bytes | BadRecord) -> bytes | BadRecord:
    if isinstance(text, BadRecord) or is_utf8(text):
        return text
    valid = text.decode(errors="surrogateescape")
    fault = re.search("[\udc80-\udcff]", valid)
    return BadRecord(line + valid.count("\n", 0, fault.start() if fault else 0), INVALID_UTF8)

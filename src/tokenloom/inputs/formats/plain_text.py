"""Plain text: a document per file, line, paragraph or separator."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from tokenloom.arrow_buffers import is_valid, strings_of
from tokenloom.errors import TokenloomError
from tokenloom.inputs import blocks
from tokenloom.inputs.base import RawBlock
from tokenloom.inputs.blocks import BadRecord, Block, too_large
from tokenloom.inputs.formats.base import InputFormat, utf8_buffers
from tokenloom.inputs.options import ReadOptions
from tokenloom.inputs.records import INVALID_UTF8, Record, in_blocks, is_utf8
from tokenloom.inputs.text_splitter import each_text
from tokenloom.spelling import option
from tokenloom.storage.text import unix_newlines


class PlainTextFormat(InputFormat):
    def read(self, file: BinaryIO, options: ReadOptions, start: int, stop: int | None) -> Iterator[RawBlock]:
        if not options.wants_only_text:
            setting = option(options.fields[0].setting)
            raise TokenloomError(f"{self.path}: plain text has no fields for {setting}. Use JSON Lines.")
        buffers = unix_newlines(utf8_buffers(self.path, file, options))
        return in_blocks(_documents(buffers, options), options, file.tell, _block)


def _documents(buffers: Iterator[bytes], options: ReadOptions) -> Iterator[Record]:
    """Blank space between documents is not a record."""
    whole_file = options.separator is None and options.document_per == "file"
    separator = "" if whole_file else (options.separator or "\n").replace("\r\n", "\n")
    texts = each_text(buffers, separator.encode())
    for line, text in _paragraphs(texts) if options.document_per == "paragraph" else texts:
        if isinstance(text, BadRecord):
            yield Record.bad(text)
        elif whole_file or (text and not text.isspace()):
            yield Record(line, text, len(text) + 1)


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


def _block(documents: list[tuple[int, Any]], options: ReadOptions) -> Block:
    good = [(line, text) for line, text in documents if isinstance(text, bytes)]
    texts = strings_of([text for _, text in good])
    if not is_valid(texts):
        return _block([(line, _checked(line, text)) for line, text in documents], options)
    block = Block.of_texts(texts, np.array([line for line, _ in good], np.int64), plain_text=True)
    block.bad = [text for _, text in documents if isinstance(text, BadRecord)]
    return block


def _checked(line: int, text: bytes | BadRecord) -> bytes | BadRecord:
    return text if isinstance(text, BadRecord) else (utf8_fault(line, text) or text)


def utf8_fault(line: int, text: bytes) -> BadRecord | None:
    """The first bad byte of a text that starts on this line, if it has one."""
    try:
        if not is_utf8(text):
            text.decode()
    except UnicodeDecodeError as error:
        return BadRecord(line + text.count(b"\n", 0, error.start), INVALID_UTF8)
    return None

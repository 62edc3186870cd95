"""A file's documents as flair sees them: none is empty, and each ends with the delimiter.

Plain text is divided here and not by `sources.plain_text`, which drops lines of white space (flair keeps them) and
makes an object for each line.
"""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow.compute as pc

from tokenloom import storage
from tokenloom.arrays import Int64s, text_buffers
from tokenloom.arrow_buffers import as_arrow, strings_of, strings_over
from tokenloom.errors import TokenloomError, warn
from tokenloom.inputs import blocks, streams
from tokenloom.inputs.blocks import BadRecord, Block, ReadOptions, Source, read_blocks, too_large
from tokenloom.inputs.file_input import FileSource
from tokenloom.inputs.file_search import find_inputs
from tokenloom.inputs.records import INVALID_UTF8, is_utf8

Paths = storage.PathLike | Iterable[storage.PathLike]


def find_files(paths: Paths, options: ReadOptions) -> list[Source]:
    found = find_inputs(paths, options, default_format="text")
    if found.left_out:
        listed = ", ".join(f"{path} ({why})" for path, why in list(found.left_out.items())[:3])
        warn(f"Left out {listed}" + f" and {len(found.left_out) - 3:,} more" * (len(found.left_out) > 3))
    return found.sources


def check_delimiter(delimiter: object) -> str:
    if not isinstance(delimiter, str) or not delimiter or re.search("[\ud800-\udfff]", delimiter):
        raise TokenloomError(f"document_delimiter must be text of at least one character; got {delimiter!r}.")
    return delimiter


def document_blocks(source: Source, options: ReadOptions, delimiter: str) -> Iterator[Block]:
    """Plain text is divided at the delimiter. In the other formats each record is one document."""
    if isinstance(source, FileSource) and source.format == "text":
        yield from _divided(source, options, delimiter.encode())
        return
    nothing, ending = strings_of(["", delimiter])
    for _, block in read_blocks([source], options):
        filled = np.flatnonzero(np.diff(text_buffers(block.values)[1]))
        yield Block(
            pc.binary_join_element_wise(block.values.take(as_arrow(filled)), nothing, ending), block.rows[filled]
        )


def _divided(source: Source, options: ReadOptions, delimiter: bytes) -> Iterator[Block]:
    held, line = bytearray(), 1  # the open document, and where it starts

    def closed(ends: Int64s) -> Block:
        nonlocal line
        data = bytes(memoryview(held)[: ends[-1]])
        del held[: ends[-1]]
        if not is_utf8(data):
            try:
                data.decode()
            except UnicodeDecodeError as error:
                raise source.error(BadRecord(line + data.count(b"\n", 0, error.start), INVALID_UTF8)) from None
        offsets = np.concatenate([[0], ends])
        filled = np.flatnonzero(np.diff(offsets) > len(delimiter))
        line_ends = ends if delimiter == b"\n" else _ends(data, 0, b"\n")
        rows = line + (filled if line_ends is ends else line_ends.searchsorted(offsets[filled], "right"))
        line += len(line_ends)
        return Block(strings_over(data, offsets).take(as_arrow(filled)), rows, plain_text=True)

    with storage.open_stream(source.name) as file:
        try:
            for chunk in streams.unix_newlines(streams.utf8_chunks(file, options)):
                searched = max(len(held) - len(delimiter) + 1, 0)
                held += chunk
                if len(ends := _ends(held, searched, delimiter)):
                    yield closed(ends)
                elif len(held) > blocks.MAX_RECORD_BYTES:
                    raise source.error(too_large(line))
        except streams.BrokenArchive as error:
            raise source.error(BadRecord(line, str(error))) from error
    if held:
        held += delimiter
        yield closed(np.array([len(held)]))


def _ends(data: bytes | bytearray, start: int, delimiter: bytes) -> Int64s:
    """Where each delimiter ends. Of two that overlap the first counts, as in `str.split`."""
    if len(delimiter) == 1:
        return np.flatnonzero(np.frombuffer(data, np.uint8)[start:] == delimiter[0]) + (start + 1)
    return np.fromiter(map(re.Match.end, re.compile(re.escape(delimiter)).finditer(data, start)), np.int64)

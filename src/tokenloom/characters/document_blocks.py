"""A file's documents as flair sees them: none is empty, and each ends with the delimiter.

Unlike `prepare`, flair keeps a line that holds only white space.
"""

import dataclasses
import re
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from tokenloom import storage
from tokenloom.arrow_buffers import strings_of, strings_over
from tokenloom.errors import TokenloomError, and_more, warn
from tokenloom.inputs.base import Input, read_blocks
from tokenloom.inputs.blocks import BadRecord, Block
from tokenloom.inputs.file_input import FileInput
from tokenloom.inputs.file_search import find_inputs
from tokenloom.inputs.formats.base import utf8_buffers
from tokenloom.inputs.formats.plain_text import utf8_fault
from tokenloom.inputs.options import ReadOptions
from tokenloom.inputs.text_splitter import split_text
from tokenloom.settings.characters import PathOrPaths
from tokenloom.storage.text import unix_newlines


def find_files(paths: PathOrPaths, options: ReadOptions) -> list[Input]:
    found = find_inputs(paths, options, default_format="text")
    if found.left_out:
        listed = ", ".join(f"{path} ({why})" for path, why in list(found.left_out.items())[:3])
        warn(f"Left out {listed}{and_more(3, len(found.left_out))}")
    return found.inputs


def check_delimiter(delimiter: object) -> str:
    """None reads each text whole. From here on that is the empty delimiter."""
    if delimiter is None:
        return ""
    if not isinstance(delimiter, str) or not delimiter or re.search("[\ud800-\udfff]", delimiter):
        raise TokenloomError(f"`document_delimiter` must be at least one character, or None; got {delimiter!r}.")
    return delimiter


def document_blocks(input: Input, options: ReadOptions, delimiter: str) -> Iterator[Block]:
    """Plain text is divided at the delimiter. In the other formats each record is one document."""
    if isinstance(input, FileInput) and input.format == "text":
        yield from _divided(input, dataclasses.replace(options, separator=delimiter or None), delimiter.encode())
        return
    nothing, ending = strings_of(["", delimiter])
    for _, block in read_blocks([input], options):
        filled = block.take(np.flatnonzero(block.is_filled()))
        yield Block.of_texts(pc.binary_join_element_wise(filled.texts(), nothing, ending), filled.rows)


def _divided(input: Input, options: ReadOptions, delimiter: bytes) -> Iterator[Block]:
    with storage.open_stream(input.name) as file:
        for found in split_text(unix_newlines(utf8_buffers(input.name, file, options)), delimiter):
            if isinstance(found, BadRecord):
                raise input.error(found)
            if bad := utf8_fault(int(found.lines[0]), found.data):
                raise input.error(bad)
            block = Block.of_texts(strings_over(found.data, found.offsets), found.lines, plain_text=True)
            yield block.take(np.flatnonzero(np.diff(found.offsets) > len(delimiter)))

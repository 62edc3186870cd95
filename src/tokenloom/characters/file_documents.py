"""A file's documents as flair sees them: none is empty, and each ends with the delimiter.

Unlike `prepare`, flair keeps a line that holds only white space.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow.compute as pc
import xxhash

from tokenloom import storage
from tokenloom.arrays import Int64s, offsets_of, text_buffers
from tokenloom.arrow_buffers import as_arrow, strings_of, strings_over
from tokenloom.errors import TokenloomError, and_more, warn
from tokenloom.inputs.base import Input, read_blocks
from tokenloom.inputs.blocks import BadRecord, Block
from tokenloom.inputs.file_input import FileInput
from tokenloom.inputs.file_search import find_inputs
from tokenloom.inputs.formats.base import utf8_buffers
from tokenloom.inputs.formats.plain_text import utf8_fault
from tokenloom.inputs.options import ReadOptions
from tokenloom.inputs.text_splitter import split_text
from tokenloom.order.permutation import Keys, key_of, subkeys
from tokenloom.settings.characters import PathOrPaths
from tokenloom.storage.text import unix_newlines

_RUN_BYTES = 3 << 20
_DRAW_BITS = 53
_DRAW_STEP = 1 << 14  # keeps the temporaries of `subkeys` in the cache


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


class FileDocuments:
    """One file in memory, and what an epoch does to it: which documents change case, and in what order they come.

    The text stays UTF-8 in one buffer. Documents are gathered from it a block at a time, so nothing wider than the text
    and its ids is ever held for the whole file. Document k is entry `_slots[k]` of the buffer: its own, or that of its
    flipped copy at the end.
    """

    def __init__(self, blocks: Iterable[Block], seed: int, epoch: int) -> None:
        self._data, offsets, rows = bytearray(), bytearray(8), bytearray()  # these grow without a second copy
        self._plain_text = False
        for block in blocks:
            content, bounds = text_buffers(block.texts())
            offsets += (bounds[1:] + len(self._data)).data
            self._data += content.data
            rows += block.rows.tobytes()
            self._plain_text = block.plain_text
        self._offsets, self._rows = np.frombuffer(offsets, np.int64), np.frombuffer(rows, np.int64)
        self._slots = np.arange(len(self), dtype=np.min_scalar_type(2 * len(self)))
        # Keyed by content, so that moving, renaming or compressing a file changes nothing.
        self._identity = seed, epoch, xxhash.xxh3_64_hexdigest(self._data)

    def __len__(self) -> int:
        return len(self._rows)

    def _draws(self, purpose: str) -> Keys:
        """A uniform 64-bit number for each document."""
        key, draws = key_of(purpose, *self._identity), np.arange(len(self), dtype=np.uint64)
        for begin in range(0, len(draws), _DRAW_STEP):
            part = draws[begin : begin + _DRAW_STEP]
            part[:] = subkeys(key, part)
        return draws

    def flip(self, lower_rate: Fraction, upper_rate: Fraction, delimiter: str) -> None:
        """Python does the flipping, as Arrow maps one character to one and would leave `ß` or a final sigma wrong."""
        draws = self._draws("case")
        draws >>= 64 - _DRAW_BITS
        chosen = np.flatnonzero(draws < int((lower_rate + upper_rate) * 2**_DRAW_BITS))
        lowered = draws[chosen] < int(lower_rate * 2**_DRAW_BITS)
        data, ending, ends = self._data, delimiter.encode(), np.empty(len(chosen), np.int64)
        spans = zip(self._offsets[chosen].data, (self._offsets[chosen + 1] - len(ending)).data, strict=True)
        for number, ((begin, end), lower) in enumerate(zip(spans, lowered.data, strict=True)):
            text = data[begin:end].decode()
            data += (text.lower() if lower else text.upper()).encode() + ending
            ends[number] = len(data)
        self._slots[chosen] = len(self) + np.arange(len(chosen))
        self._offsets = np.concatenate([self._offsets, ends])

    def shuffled(self) -> Int64s:
        """The whole order is wanted at once, and sorting random numbers gives that far sooner than `permute`."""
        draws, bits = self._draws("order"), len(self).bit_length()
        draws <<= bits  # with its index in the low bits, a draw needs no argsort and has no ties
        draws |= np.arange(len(self), dtype=np.uint64)
        draws.sort()
        draws &= (1 << bits) - 1
        return draws.view(np.int64)

    def runs(self, order: Int64s) -> list[Int64s]:
        """The order, in parts of about a block of text."""
        totals = offsets_of(np.diff(self._offsets).take(order))
        cuts = {*totals.searchsorted(np.arange(0, totals[-1], _RUN_BYTES)).tolist(), len(order)}
        return [order[begin:end] for begin, end in itertools.pairwise(sorted(cuts))]

    def take(self, indices: Int64s) -> Any:
        """These documents, as an Arrow array."""
        return strings_over(self._data, self._offsets).take(as_arrow(self._slots.take(indices)))

    def is_flipped(self, index: int) -> bool:
        return bool(self._slots[index] != index)

    def row(self, index: int, lines_before: int) -> int:
        """The line or row in the file of a place in a document."""
        return int(self._rows[index]) + (lines_before if self._plain_text else 0)

"""Split a stream of UTF-8 at a separator, as `bytes.split` would split all of it, a buffer at a time."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Int64s
from tokenloom.inputs import blocks
from tokenloom.inputs.blocks import BadRecord, too_large
from tokenloom.storage.compression import BrokenArchive


class SplitText(NamedTuple):
    """Consecutive texts. Text k, with the separator after it, is `data[offsets[k]:offsets[k + 1]]`."""

    data: bytes
    offsets: Int64s
    lines: Int64s  # on which each starts


def split_text(buffers: Iterator[bytes], separator: bytes) -> Iterator[SplitText | BadRecord]:
    """The last text is given a separator too. With an empty separator, the whole stream is one text."""
    held, line = bytearray(), 1  # the open text, and the line on which what is held starts
    is_too_large = False  # if so, the open text is dropped as it comes
    edge = max(len(separator) - 1, 0)  # so many last bytes may be the start of a separator
    try:
        for buffer in buffers:
            searched = max(len(held) - edge, 0)
            held += buffer
            ends = _ends(held, searched, separator)
            open_size = int(ends[0]) - len(separator) if len(ends) else len(held) - edge
            if open_size > blocks.MAX_RECORD_BYTES and not is_too_large:
                is_too_large = True
                yield too_large(line)
            if is_too_large:
                dropped = int(ends[0]) if len(ends) else max(open_size, 0)
                line += held.count(b"\n", 0, dropped)
                del held[:dropped]
                is_too_large, ends = not len(ends), ends[1:] - dropped
            if len(ends):
                closed, line = _close(held, ends, separator, line)
                yield closed
    except BrokenArchive as error:
        yield BadRecord.rest_of_input(line, error)
        return
    if not is_too_large:
        held += separator
        yield _close(held, np.array([len(held)]), separator, line)[0]


def each_text(buffers: Iterator[bytes], separator: bytes) -> Iterator[tuple[int, bytes | BadRecord]]:
    """The same one at a time: each text's line, and the text without its separator."""
    for found in split_text(buffers, separator):
        if isinstance(found, BadRecord):
            yield found.row, found
            continue
        bounds = zip(found.offsets[:-1].tolist(), (found.offsets[1:] - len(separator)).tolist(), strict=True)
        yield from zip(found.lines.tolist(), [found.data[begin:end] for begin, end in bounds], strict=True)


def _close(held: bytearray, ends: Int64s, separator: bytes, line: int) -> tuple[SplitText, int]:
    """Take the texts that end at `ends` out of `held`. Also returns the line that follows them."""
    data = bytes(memoryview(held)[: ends[-1]])
    del held[: ends[-1]]
    offsets = np.concatenate([[0], ends])
    if separator == b"\n" or len(ends) == 1:
        lines_before = np.arange(len(ends))
    else:
        lines_before = _ends(data, 0, b"\n").searchsorted(offsets[:-1], "right")
    next_line = line + int(lines_before[-1]) + data.count(b"\n", offsets[-2])
    return SplitText(data, offsets, line + lines_before), next_line


def _ends(data: bytes | bytearray, start: int, separator: bytes) -> Int64s:
    """Where each separator ends. Of two that overlap the first counts, as in `bytes.split`."""
    if not separator:
        return np.zeros(0, np.int64)
    if len(separator) == 1:
        return np.flatnonzero(np.frombuffer(data, np.uint8)[start:] == separator[0]) + (start + 1)
    return np.fromiter(map(re.Match.end, re.compile(re.escape(separator)).finditer(data, start)), np.int64)

"""JSON in any layout. Its first lines tell whether it has a record per line; only then can it be cut."""

import itertools
from collections.abc import Iterator
from typing import BinaryIO

from tokenloom import storage
from tokenloom.inputs import content
from tokenloom.inputs.base import RawBlock
from tokenloom.inputs.formats.base import InputFormat, even_cuts, utf8_buffers
from tokenloom.inputs.formats.json_lines import read_json_lines
from tokenloom.inputs.formats.json_values import json_values
from tokenloom.inputs.options import ReadOptions
from tokenloom.inputs.records import in_blocks
from tokenloom.storage import compression, text

_SNIFF_BYTES = 1 << 16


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

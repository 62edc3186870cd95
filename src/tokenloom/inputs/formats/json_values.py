"""JSON that is not a record per line: one array of records, or indented records one after another. It streams."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from tokenloom.inputs import blocks
from tokenloom.inputs.blocks import BadRecord, too_large
from tokenloom.inputs.formats.json_lines import malformed
from tokenloom.inputs.records import INVALID_UTF8, Record
from tokenloom.storage.compression import BrokenArchive

_SPACE = re.compile(r"[ \t\r\n]*")
# A string cannot hold a raw line end, so a missing quote spoils one line only.
_STRUCTURE = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|[\[\]{},]')
_OPEN_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+\\?')
_UNDECODABLE = re.compile("[\udc80-\udcff]")
_decode = json.JSONDecoder().raw_decode


class _Window:
    """A window on the file that moves forward and knows its line."""

    def __init__(self, buffers: Iterator[bytes]) -> None:
        self._buffers = buffers
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._failure: BrokenArchive | None = None
        self.text, self.at, self.line = "", 0, 1

    def grow(self) -> bool:
        """Double what lies ahead, so that a huge record is parsed a few times and not once per buffer."""
        wanted, parts = max(len(self.text) - self.at, 1), []
        try:
            while wanted > 0 and (buffer := next(self._buffers, None)) is not None:
                parts.append(self._decoder.decode(buffer))
                wanted -= len(parts[-1])
        except BrokenArchive as error:
            self._failure = error
        if not any(parts):
            if self._failure:
                raise self._failure
            return False
        self.text, self.at = "".join([self.text[self.at :], *parts]), 0
        return True

    def move_to(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def next_character(self) -> str:
        """Skip white space and look at what follows; empty at the end of the file."""
        while True:
            self.move_to(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.grow():
                return self.text[self.at : self.at + 1]

    def end_of_value(self) -> int | None:
        """Where the value ends by its brackets alone, whatever is wrong inside it."""
        closers: list[str] = []
        for token in _STRUCTURE.finditer(self.text, self.at):
            mark = token[0][0]
            if not closers and mark in ",]}":
                return max(token.start(), self.at + 1)
            if mark in "[{":
                closers.append("]" if mark == "[" else "}")
            elif mark in "]}":
                if mark != closers.pop():
                    return None
                if not closers:
                    return token.end()
        return None


def json_values(buffers: Iterator[bytes]) -> Iterator[Record]:
    window = _Window(buffers)
    in_array = False
    try:
        while character := window.next_character():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                window.move_to(window.at + 1)
            elif character == ",":
                window.move_to(window.at + 1)
            else:
                line = window.line
                value, end = _next_value(window)
                yield Record(line, value, (end or window.at) - window.at)
                if end is None:
                    return
                window.move_to(end)
        if in_array:
            yield Record.bad(BadRecord(window.line, 'the file ends before its closing "]". Fetch it again.'))
    except BrokenArchive as error:
        yield Record.bad(BadRecord.rest_of_input(window.line, error))


def _next_value(window: _Window) -> tuple[Any, int | None]:
    """The record and its end. There is no end where reading cannot go on."""
    while True:
        try:
            value, end = _decode(window.text, window.at)
        except (ValueError, RecursionError) as error:
            fault = error
        else:
            if end == len(window.text) and not isinstance(value, dict) and window.grow():
                continue  # a number may go on in the next buffer
            if end - window.at > blocks.MAX_RECORD_BYTES:
                return too_large(window.line), end
            undecodable = not window.text.isascii() and _UNDECODABLE.search(window.text, window.at, end)
            return (BadRecord(window.line, INVALID_UTF8) if undecodable else value), end
        is_syntax = isinstance(fault, json.JSONDecodeError)
        at = getattr(fault, "pos", window.at)
        cut_off = is_syntax and (at >= len(window.text) - 6 or _OPEN_STRING.fullmatch(window.text, at))
        line = window.line + window.text.count("\n", window.at, at)
        if not cut_off and (known_end := window.end_of_value()) is not None:
            return BadRecord(line, malformed(fault)), known_end
        if len(window.text) - window.at > blocks.MAX_RECORD_BYTES:
            return too_large(window.line, skippable=False), None
        if not window.grow():
            if (known_end := window.end_of_value()) is not None:
                return BadRecord(line, malformed(fault)), known_end
            if cut_off:
                return BadRecord(window.line, "the file ends inside this record. Fetch it again."), None
            reason = f"{malformed(fault)} The records after it cannot be told apart, so mend the file."
            return BadRecord(line, reason, skippable=False), None

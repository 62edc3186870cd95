"""JSON that is not a record per line: an array, perhaps inside an object, or indented records in a row. It streams."""

import codecs
import collections
import json
import re
from collections.abc import Iterator
from typing import Any

from tokenloom.inputs import blocks
from tokenloom.inputs.blocks import BadRecord, too_large
from tokenloom.inputs.records import INVALID_UTF8, UNDECODABLE, Record
from tokenloom.storage.compression import BrokenArchive

_SPACE = re.compile(r"[ \t\r\n]*")
# A string cannot hold a raw line end, so a missing quote spoils one line only.
_STRUCTURE = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|[\[\]{},]')
_OPEN_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+\\?')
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


def json_values(buffers: Iterator[bytes], records_field: str | None = None) -> Iterator[Record]:
    """With `records_field`, each outer value is an object, and the records are the list in that field."""
    window = _Window(buffers)
    try:
        while character := window.next_character():
            if character == ",":
                window.move_to(window.at + 1)
            elif records_field:
                yield from _wrapped(window, records_field)
            elif character == "[":
                yield from _items(window)
            else:
                yield _record(window)
    except _Lost as error:
        yield Record.bad(error.args[0])
    except BrokenArchive as error:
        yield Record.bad(BadRecord.rest_of_input(window.line, error))


class _Lost(Exception):
    """Carries the `BadRecord` after which reading cannot go on."""


def _record(window: _Window) -> Record:
    line = window.line
    value, end = _next_value(window)
    if end is None:
        raise _Lost(value)
    record = Record(line, value, end - window.at)
    window.move_to(end)
    return record


def _goes_on(window: _Window, closer: str) -> bool:
    """Move to the next thing in an array or object, or else past its end."""
    while (character := window.next_character()) == ",":
        window.move_to(window.at + 1)
    if not character:
        raise _Lost(BadRecord(window.line, f'the file ends before its closing "{closer}". Fetch it again.'))
    if character == closer:
        window.move_to(window.at + 1)
    return character != closer


def _items(window: _Window) -> Iterator[Record]:
    window.move_to(window.at + 1)
    while _goes_on(window, "]"):
        yield _record(window)


def _wrapped(window: _Window, field: str) -> Iterator[Record]:
    """The items of the list that is this field, with dots if it is nested, of the object that starts here."""
    line, keys, is_found = window.line, [], False
    if window.next_character() != "{":
        raise _Lost(BadRecord(line, f'no object with the field "{field}" is here.', False, "Check `records_field`."))
    window.move_to(window.at + 1)
    while _goes_on(window, "}"):
        keys.append(key := _record(window).content)
        if not isinstance(key, str) or window.next_character() != ":":
            raise _Lost(BadRecord(window.line, "malformed JSON (a key and a colon were expected).", skippable=False))
        window.move_to(window.at + 1)
        opener = window.next_character()
        if key == field and opener == "[":
            is_found = True
            yield from _items(window)
        elif field.startswith(f"{key}.") and opener == "{":
            is_found = True
            yield from _wrapped(window, field.removeprefix(f"{key}."))
        elif opener == "[":  # perhaps another split, and as large
            collections.deque(_items(window), maxlen=0)
        elif opener:
            _record(window)
    if not is_found:
        found = ", ".join(key[:40] for key in keys[:12]) or "none"
        raise _Lost(BadRecord(line, f'no list "{field}" (fields found: {found}).', False, "Check `records_field`."))


def malformed(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"malformed JSON ({error.msg.removesuffix(' at')} at column {error.colno})."
    return "malformed JSON (nested too deeply, or a number too long)."


def _next_value(window: _Window) -> tuple[Any, int | None]:
    """The record and its end. There is no end where reading cannot go on."""
    while True:
        try:
            value, end = _decode(window.text, window.at)
        except (ValueError, RecursionError) as error:
            fault = error
        else:
            unread = 2 if isinstance(value, int | float) else 0  # as the "e+" of a number that is cut there
            if end + unread >= len(window.text) and not isinstance(value, dict) and window.grow():
                continue  # a number may go on in the next buffer
            if end - window.at > blocks.MAX_RECORD_BYTES:
                return too_large(window.line), end
            undecodable = not window.text.isascii() and UNDECODABLE.search(window.text, window.at, end)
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

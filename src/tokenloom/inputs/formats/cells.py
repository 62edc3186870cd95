"""Divide the lines of CSV into rows of cells.

The `csv` module will not do. It holds a quote that never closes at four bytes a character, and it takes any backslash
for an escape, where Spark writes one only before a quote or a backslash.
"""

import contextlib
import re
import tempfile
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

from tokenloom.hazards import Allowed, Hazard
from tokenloom.inputs import blocks
from tokenloom.inputs.blocks import BadRecord
from tokenloom.inputs.text_splitter import SplitText, split_text

_HELD_BYTES = 4 << 20  # of an open cell, beyond which it waits on disk; and of a look ahead
# What a quoted cell holds up to its closing quote.
_INSIDE = {"double": re.compile(r'(?:[^"]++|"")*+'), "backslash": re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)}
_BACKSLASHED = re.compile(r'\\(["\\])')


class Unreadable(Exception):
    """No row can be told from here on."""

    def __init__(self, bad: BadRecord) -> None:
        self.bad = bad


class Hazards:
    """Those that one file has shown so far."""

    def __init__(self, allowed: Allowed) -> None:
        self._allowed, self.counts = allowed, Counter[str]()

    def meet(self, line: int, hazard: Hazard) -> None:
        try:
            self._allowed.check_record(hazard, self.counts)
        except Hazard:
            raise Unreadable(BadRecord.of(line, hazard)) from None


class _BrokenQuote(Exception):
    """The message says how."""


class _TextAfterQuote(_BrokenQuote):
    def __init__(self) -> None:
        super().__init__("text follows a closing quote")


class Lines:
    """The lines of a file, each with its line end. A byte that is not UTF-8 becomes a surrogate."""

    def __init__(self, buffers: Iterator[bytes]) -> None:
        self._stretches = map(_decoded, split_text(buffers, b"\n"))  # of whole lines
        self._ahead: deque[str | BadRecord] = deque()
        self._text, self._at = "", 0  # the stretch in hand, and where its next line starts
        self.number = 0  # of the last line that was taken

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> str:
        if self._at == len(self._text):
            stretch = self._ahead.popleft() if self._ahead else next(self._stretches)
            if isinstance(stretch, BadRecord):
                # After an oversized line, it is not known whether a quote is open.
                raise Unreadable(stretch._replace(skippable=stretch.ends_the_input))
            self._text, self._at = stretch, 0
        begin, self._at = self._at, self._text.index("\n", self._at) + 1
        self.number += 1
        return self._text[begin : self._at]

    def take_matching(self, pattern: re.Pattern[str]) -> str:
        """Of the lines in hand, as many whole ones as the pattern runs through."""
        end = self._text.rfind("\n", self._at, _end_of(pattern, self._text, self._at)) + 1
        taken = self._text[self._at : end]
        self._at += len(taken)
        self.number += taken.count("\n")
        return taken

    def ahead(self) -> Iterator[str]:
        """Some megabytes of the next lines, without taking them."""
        text: str | BadRecord = self._text
        at, size, index = self._at, 0, 0
        while isinstance(text, str) and size < _HELD_BYTES:
            if at < len(text):
                begin, at = at, text.index("\n", at) + 1
                size += at - begin
                yield text[begin:at]
                continue
            if index == len(self._ahead):
                if (following := next(self._stretches, None)) is None:
                    return
                self._ahead.append(following)
            text, at, index = self._ahead[index], 0, index + 1


def _decoded(found: SplitText | BadRecord) -> str | BadRecord:
    return found if isinstance(found, BadRecord) else found.data.decode(errors="surrogateescape")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoting: str | None  # None if the user did not say
    is_padded: bool = False  # if so, spaces before a cell are no part of it

    @property
    def may_be_unquoted(self) -> bool:
        """Most TSV has no quoting at all."""
        return self.quoting is None and self.delimiter == "\t"

    def cells(self, line: str, more: "_OpenCell | None" = None) -> list[str]:
        """Of the row that starts with this line. Without `more`, the line's end closes a cell that is still open."""
        if '"' not in line or self.quoting == "none":
            cells = line[:-1].split(self.delimiter)
            return [cell.lstrip(" ") for cell in cells] if self.is_padded else cells
        cells, at, inside = [], 0, _INSIDE[self.quoting or "double"]
        while at < len(line):
            while self.is_padded and line[at] == " ":
                at += 1
            if line[at] != '"':
                end = line.find(self.delimiter, at)
                cells.append(line[at:end])  # to the line end, if no delimiter was found
                at = end + len(self.delimiter) if end >= 0 else len(line)
                continue
            end = _end_of(inside, line, at + 1)
            cell = line[at + 1 : end]
            if end == len(line):
                if more is None:
                    return [*cells, cell]
                cell, line, end = more.read(cell, inside)
            if line[end + 1] != "\n" and not line.startswith(self.delimiter, end + 1):
                raise _TextAfterQuote
            cells.append(_BACKSLASHED.sub(r"\1", cell) if self.quoting == "backslash" else cell.replace('""', '"'))
            at = end + 1 + len(self.delimiter)
        return cells

    def loose_cells(self, line: str) -> list[str]:
        """Of a line that may be a title, or have another delimiter."""
        with contextlib.suppress(_BrokenQuote):
            return self.cells(line)
        return line[:-1].split(self.delimiter)


def _end_of(pattern: re.Pattern[str], line: str, start: int) -> int:
    return pattern.match(line, start).end()  # type: ignore[union-attr]  # it matches the empty text too


class _OpenCell:
    """Reads on where a quoted cell holds line ends."""

    def __init__(self, lines: Lines, delimiter: str, width: int) -> None:
        self._lines, self._delimiter, self._width = lines, delimiter, width
        self.are_all_rows = False  # whether each line of the row in hand would be a row by itself

    def start_row(self, line: str, watch_for_rows: bool) -> None:
        self.are_all_rows = watch_for_rows and self._is_a_row(line)

    def _is_a_row(self, line: str) -> bool:
        return line.count(self._delimiter) == self._width - 1 > 0

    def read(self, start: str, inside: re.Pattern[str]) -> tuple[str, str, int]:
        """The whole cell, the line that closes it, and where on that line the quote stands."""
        parts, size = [start], len(start)
        with contextlib.ExitStack() as stack:
            spilled = None
            while True:
                parts.append(self._lines.take_matching(inside))
                if (line := next(self._lines, None)) is None:
                    raise _BrokenQuote("a quote is never closed")
                if self.are_all_rows:
                    spanned = (parts[-1] + line).split("\n")
                    self.are_all_rows = all(self._is_a_row(each) or not each.strip() for each in spanned)
                end = _end_of(inside, line, 0)
                size += len(parts[-1]) + end
                parts.append(line[:end])
                if end < len(line):
                    if spilled and not self.are_all_rows and line.startswith(("\n", self._delimiter), end + 1):
                        spilled.seek(0)  # otherwise the row is about to be refused
                        parts.insert(0, spilled.read().decode(errors="surrogateescape"))
                    return "".join(parts), line, end
                if size > _HELD_BYTES:
                    spilled = spilled or stack.enter_context(tempfile.TemporaryFile())
                    spilled.write("".join(parts).encode(errors="surrogateescape"))
                    parts, size = [], 0
                    if spilled.tell() > blocks.MAX_RECORD_BYTES:
                        limit = f"{blocks.MAX_RECORD_BYTES >> 20} MiB"
                        raise _BrokenQuote(f"a quote is still open where the record is over the limit of {limit}")


def rows_of(
    lines: Lines, dialect: Dialect, width: int, hazards: Hazards
) -> Iterator[tuple[int, str, list[str] | BadRecord]]:
    """Each row's line number, first line and cells. `width` is that of the header."""
    more = _OpenCell(lines, dialect.delimiter, width)
    kept_quotes = lost_quotes = 0  # the first line of each kind, where nobody said whether the file is quoted
    for line in lines:
        number = lines.number
        if line.isspace() and not line.strip(" \n"):
            continue
        if '"' not in line:
            yield number, line, dialect.cells(line)
            continue
        more.start_row(line, dialect.may_be_unquoted)
        try:
            cells = dialect.cells(line, more)
        except _BrokenQuote as error:
            is_one_line = lines.number == number
            if not (dialect.may_be_unquoted and is_one_line):
                bad = _malformed(number, line, error, dialect)
                if not (is_one_line and isinstance(error, _TextAfterQuote)):
                    raise Unreadable(bad._replace(skippable=False)) from None
                skipping = 'With `on_error="skip"` just this line would be left out, though its cell may go on below.'
                hazards.meet(number, Hazard("stray-quotes", f"{bad.message} {skipping}"))
                yield number, line, bad
                continue
            cells, kept_quotes = line[:-1].split("\t"), kept_quotes or number
        else:
            if more.are_all_rows and lines.number > number:
                reason = f"a quote joins lines {number} to {lines.number}, which are also rows."
                advice = 'Pass `quoting="none"` if quotes are just text in this file, or else `quoting="double"`.'
                raise Unreadable(BadRecord(number, reason, False, advice))
            if dialect.may_be_unquoted and (line.startswith('"') or '\t"' in line):
                lost_quotes = lost_quotes or number
        if kept_quotes and lost_quotes:
            cause = (
                f"the quotes on line {kept_quotes} can only be text, but those round a cell on line {lost_quotes} "
                'would be removed. Pass `quoting="none"` if quotes are just text in this file.'
            )
            hazards.meet(number, Hazard("stray-quotes", cause))
        yield number, line, cells


def _malformed(number: int, line: str, error: _BrokenQuote, dialect: Dialect) -> BadRecord:
    reason = f"malformed quoting ({error})."
    if dialect.quoting == "backslash":
        return BadRecord(number, rf"{reason} Inside a quoted cell, write a quote as \", or pass another `quoting`.")
    if r"\"" in line:
        return BadRecord(
            number, reason, flag_advice=r'For quotes written as \", as by Spark, pass `quoting="backslash"`.'
        )
    remedy = 'Inside a quoted cell, write a quote as "". If quotes are just text in this file, pass `quoting="none"`.'
    return BadRecord(number, f"{reason} {remedy}")

"""CSV and TSV with a header row. Quoted fields may hold line ends."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import BinaryIO

from tokenloom.inputs import blocks
from tokenloom.inputs.base import RawBlock
from tokenloom.inputs.blocks import BadRecord
from tokenloom.inputs.formats.base import InputFormat, utf8_buffers
from tokenloom.inputs.options import ReadOptions
from tokenloom.inputs.records import INVALID_UTF8, Record, in_blocks, no_such_field
from tokenloom.inputs.text_splitter import each_text
from tokenloom.storage.text import unix_newlines

_UNDECODABLE = re.compile("[\udc80-\udcff]")


class CsvFormat(InputFormat):
    delimiters = ",;\t|"  # the likeliest first

    def read(self, file: BinaryIO, options: ReadOptions, start: int, stop: int | None) -> Iterator[RawBlock]:
        buffers = unix_newlines(utf8_buffers(file, options))
        return in_blocks(_records(buffers, options, self.delimiters), options, file.tell)


class TsvFormat(CsvFormat):
    delimiters = "\t,;|"


class _Unreadable(Exception):
    """Carries a `BadRecord` out through the `csv` module."""


def _lines(buffers: Iterator[bytes]) -> Iterator[str]:
    for _, line in each_text(buffers, b"\n"):
        if isinstance(line, BadRecord):
            raise _Unreadable(line)
        yield line.decode(errors="surrogateescape") + "\n"


def _header(line: str, delimiter: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _as_asked(header: list[str], options: ReadOptions) -> list[str]:
    """A column whose name differs only in case stands in for a missing one."""
    missing = {field.name.lower(): field.name for field in options.fields if field.name not in header}
    return [missing.get(name.lower(), name) for name in header]


def _records(buffers: Iterator[bytes], options: ReadOptions, delimiters: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), blocks.MAX_RECORD_BYTES))
    lines = _lines(buffers)
    try:
        for header_line, line in enumerate(lines, start=1):  # noqa: B007
            if declared := re.fullmatch(r'"?sep=(.)"?\n', line):  # Excel's hint
                delimiters = declared[1]
            elif line.strip(" \n" + delimiters):
                break
        else:
            return
        headers = {each: _header(line, each) for each in delimiters}
        wanted = {field.name for field in options.fields}
        delimiter = max(headers, key=lambda each: (not wanted.isdisjoint(headers[each]), len(headers[each])))
        header = _as_asked(headers[delimiter], options)
        if bad := _header_fault(header, header_line, options):
            yield Record.bad(bad)
            return
        yield from _rows(
            lines, header, header_line, delimiter, padded=line.count(f"{delimiter} ") == line.count(delimiter) > 0
        )
    except _Unreadable as error:
        (bad,) = error.args
        # After an oversized line, it is not known whether a quote is open.
        yield Record.bad(bad._replace(skippable=bad.ends_the_input))


def _header_fault(header: list[str], line: int, options: ReadOptions) -> BadRecord | None:
    for field in options.fields:
        if header.count(field.name) > 1:
            return BadRecord(line, f'two columns are named "{field.name}". Rename one.', skippable=False)
        if field.name not in header and not field.is_optional:
            missing = no_such_field(field, header)
            return BadRecord(line, missing.reason, False, f"{missing.flag_advice} The first row must name the columns.")
    return None


def _rows(lines: Iterator[str], header: list[str], line: int, delimiter: str, padded: bool) -> Iterator[Record]:
    """`padded` says that a space follows each delimiter, as in the header, and is no part of the field."""
    for first in lines:
        line += 1
        start = line
        if not first.strip(" \n" + delimiter):
            continue
        if '"' not in first and not padded:
            cells = first[:-1].split(delimiter)
        else:
            later, taken = itertools.tee(lines)
            reader = csv.reader(
                itertools.chain([first], later), delimiter=delimiter, strict=True, skipinitialspace=padded
            )
            try:
                cells = next(reader)
            except csv.Error as error:
                cells = first[:-1].split(delimiter)
                # Most TSV has no quoting at all, so a quote that breaks the rules is just text.
                if delimiter != "\t" or reader.line_num > 1:
                    reason = f'malformed quoting ({error}). Inside a quoted field, write a quote as "".'
                    yield Record.bad(BadRecord(start, reason, skippable=reader.line_num == 1))
                    continue
            finally:
                line += reader.line_num - 1
            # A stray quote in unquoted TSV can meet another, and make one field of several rows.
            spanned = [first, *itertools.islice(taken, line - start)] if delimiter == "\t" else []
            if len(spanned) > 1 and all(each.count("\t") == len(header) - 1 > 0 for each in spanned):
                reason = f"a quote joins lines {start} to {line}, which are also rows. Quote the fields properly."
                yield Record.bad(BadRecord(start, reason, skippable=False))
                return
        if len(cells) < len(header) or any(cells[len(header) :]):
            reason = f"the row has {len(cells)} fields, the header {len(header)}. Quote fields that hold {delimiter!r}."
            yield Record.bad(BadRecord(start, reason))
        elif any(not cell.isascii() and _UNDECODABLE.search(cell) for cell in cells):
            yield Record.bad(BadRecord(start, INVALID_UTF8))
        else:
            yield Record(start, dict(zip(header, cells, strict=False)), sum(map(len, cells)) + 1)

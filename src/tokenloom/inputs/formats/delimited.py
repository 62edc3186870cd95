"""CSV and TSV with a header row. Quoted fields may hold line ends."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any

from tokenloom.inputs import blocks
from tokenloom.inputs.blocks import OPTIONAL_FLAGS, BadRecord, ReadOptions, too_large
from tokenloom.inputs.formats.plain_text import split_at
from tokenloom.inputs.records import INVALID_UTF8, no_such_field

_UNDECODABLE = re.compile("[\udc80-\udcff]")


class _Unreadable(Exception):
    pass


def _lines(chunks: Iterator[bytes]) -> Iterator[str]:
    for _, line in split_at(chunks, b"\n"):
        if isinstance(line, BadRecord):
            raise _Unreadable(line)
        yield line.decode(errors="surrogateescape") + "\n"


def _header(line: str, delimiter: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _as_asked(header: list[str], options: ReadOptions) -> list[str]:
    """A column whose name differs only in case stands in for a missing one."""
    missing = {name.lower(): name for name, _ in options.fields if name not in header}
    return [missing.get(name.lower(), name) for name in header]


def delimited_records(chunks: Iterator[bytes], options: ReadOptions, tabs: bool) -> Iterator[tuple[int, Any, int]]:
    """`(line, record or BadRecord, size)` for each row."""
    csv.field_size_limit(max(csv.field_size_limit(), blocks.MAX_RECORD_BYTES))
    lines = _lines(chunks)
    delimiters = "\t,;|" if tabs else ",;\t|"
    try:
        for header_line, line in enumerate(lines, start=1):  # noqa: B007
            if declared := re.fullmatch(r'"?sep=(.)"?\n', line):  # Excel's hint
                delimiters = declared[1]
            elif line.strip(" \n" + delimiters):
                break
        else:
            return
        name, flag = options.fields[0]
        delimiter = max(delimiters, key=lambda each: (name in _header(line, each), len(_header(line, each))))
        header = _as_asked(_header(line, delimiter), options)
        for name, flag in options.fields:
            if header.count(name) != 1 and (name in header or flag not in OPTIONAL_FLAGS):
                reason = no_such_field(name, flag, header) + " The first row must name the columns."
                if name in header:
                    reason = f'two columns are named "{name}". Rename one.'
                yield header_line, BadRecord(header_line, reason, skippable=False), 0
                return
        yield from _rows(
            lines, header, header_line, delimiter, padded=line.count(f"{delimiter} ") == line.count(delimiter) > 0
        )
    except _Unreadable as error:
        (bad,) = error.args
        yield bad.row, bad._replace(skippable=bad != too_large(bad.row)), 0


def _rows(
    lines: Iterator[str], header: list[str], line: int, delimiter: str, padded: bool
) -> Iterator[tuple[int, Any, int]]:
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
                    yield start, BadRecord(start, reason, skippable=reader.line_num == 1), 0
                    continue
            finally:
                line += reader.line_num - 1
            # A stray quote in unquoted TSV can meet another, and make one field of several rows.
            spanned = [first, *itertools.islice(taken, line - start)] if delimiter == "\t" else []
            if len(spanned) > 1 and all(each.count("\t") == len(header) - 1 > 0 for each in spanned):
                reason = f"a quote joins lines {start} to {line}, which are also rows. Quote the fields properly."
                yield start, BadRecord(start, reason, skippable=False), 0
                return
        if len(cells) < len(header) or any(cells[len(header) :]):
            reason = f"the row has {len(cells)} fields, the header {len(header)}. Quote fields that hold {delimiter!r}."
            yield start, BadRecord(start, reason), 0
        elif any(not cell.isascii() and _UNDECODABLE.search(cell) for cell in cells):
            yield start, BadRecord(start, INVALID_UTF8), 0
        else:
            yield start, dict(zip(header, cells, strict=False)), sum(map(len, cells)) + 1

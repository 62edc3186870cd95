"""CSV and TSV with a header row, which may stand below a title. Quoted cells may hold line ends."""

import dataclasses
import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from tokenloom.hazards import Allowed, Hazard
from tokenloom.inputs.base import RawBlock
from tokenloom.inputs.blocks import BadRecord, Block
from tokenloom.inputs.formats.base import InputFormat, utf8_buffers
from tokenloom.inputs.formats.cells import Dialect, Hazards, Lines, Unreadable, rows_of
from tokenloom.inputs.options import ReadOptions
from tokenloom.inputs.records import INVALID_UTF8, UNDECODABLE, Record, in_blocks, no_such_field
from tokenloom.spelling import option
from tokenloom.storage.text import unix_newlines

_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n')
_TITLE_LINES = 50  # at most, above the header
_FIRST_ROWS = 20  # that tell the delimiter if no header does, and whether every row ends with one


class CsvFormat(InputFormat):
    has_types = False
    delimiters = ",;\t|"  # the likeliest first

    def read(self, file: BinaryIO, options: ReadOptions, start: int, stop: int | None) -> Iterator[RawBlock]:
        lines = Lines(unix_newlines(utf8_buffers(self.path, file, options)))
        hazards = Hazards(Allowed(options.allow))
        for raw in in_blocks(self._records(lines, options, hazards), options, file.tell):
            # Each later block is marked, since a portion of the file may not have the first.
            yield raw._replace(parse=functools.partial(_marked, raw.parse, Counter(hazards.counts.keys())))

    def _records(self, lines: Lines, options: ReadOptions, hazards: Hazards) -> Iterator[Record]:
        try:
            if header := _take_header(lines, options, self.delimiters, hazards):
                _check_header(header.names, max(lines.number, 1), options)
                yield from _records(lines, header, options, hazards)
        except Unreadable as error:
            yield Record.bad(error.bad)


class TsvFormat(CsvFormat):
    delimiters = "\t,;|"


def _marked(parse: Callable[[], Block], counts: Counter[str]) -> Block:
    return dataclasses.replace(parse(), counts=counts)


class _Header(NamedTuple):
    names: list[str]
    dialect: Dialect


def _take_header(lines: Lines, options: ReadOptions, delimiters: str, hazards: Hazards) -> _Header | None:
    """The first line that names a wanted column. Where none does, the first line of all."""
    choices = list(delimiters)
    if names := options.named_columns:
        return _named_by_the_user(names, lines, [options.delimiter] if options.delimiter else choices, options)
    for line in lines:
        if hint := _EXCEL_HINT.fullmatch(line):
            choices = [hint[1]]
        elif line.strip(" \n" + "".join(choices)):
            break
    else:
        return None
    choices = [options.delimiter] if options.delimiter else choices
    required = [field for field in options.main_fields if not field.is_optional]
    wanted = {field.name for field in required or options.main_fields if field.name}
    first = _as_header(line, choices, wanted, options)
    above = [line]
    for line in itertools.islice(lines.ahead(), _TITLE_LINES):
        header = _as_header(line, choices, wanted, options)
        may_be_below = wanted.isdisjoint(first.names) or _lists_the_columns(above, first, header)
        if may_be_below and not wanted.isdisjoint(header.names):
            if any(_is_wide_enough_for_a_row(each, header) for each in above):
                cause = (
                    f"line {lines.number + len(above)} could be the header, under a title. If it is a row, name a "
                    f"column of the top line ({', '.join(name[:40] for name in first.names[:12])}) as the field, "
                    "or pass `column_names` if that line is data too."
                )
                hazards.meet(lines.number, Hazard("title-rows", cause))
            for _ in above:
                next(lines)
            return header
        above.append(line)
    return first


def _named_by_the_user(names: list[str], lines: Lines, delimiters: list[str], options: ReadOptions) -> _Header:
    """No line is taken. The delimiter is the one that gives most of the first lines a cell for each name."""
    first = list(itertools.islice(filter(str.strip, lines.ahead()), _FIRST_ROWS))
    dialects = [Dialect(each, options.quoting) for each in delimiters]

    def fit(dialect: Dialect) -> tuple[int, int]:
        widths = [len(dialect.loose_cells(line)) for line in first]
        return widths.count(len(names)), sum(width > 1 for width in widths)

    return _Header(names, max(dialects, key=fit) if len(names) > 1 else dialects[0])


def _as_header(line: str, delimiters: list[str], wanted: set[str], options: ReadOptions) -> _Header:
    """By the delimiter that gives a wanted column, or else the most columns."""
    split = {
        each: [name.strip() for name in Dialect(each, options.quoting, is_padded=each != " ").loose_cells(line)]
        for each in delimiters
    }
    delimiter = max(split, key=lambda each: (not wanted.isdisjoint(split[each]), len(split[each])))
    # A column whose name differs only in case stands in for a missing one.
    missing = {field.name.lower(): field.name for field in options.fields if field.name not in split[delimiter]}
    names = [missing.get(name.lower(), name) for name in split[delimiter]]
    is_padded = line.count(f"{delimiter} ") == line.count(delimiter) > 0
    return _Header(names, Dialect(delimiter, options.quoting, is_padded))


def _lists_the_columns(above: list[str], first: _Header, header: _Header) -> bool:
    """Whether all that stands above the header is a title such as "Columns: id,text", which looks like one itself."""
    is_alone = not "".join(above[1:]).strip()
    return is_alone and header.names != first.names and all(name and name in above[0] for name in header.names)


def _is_wide_enough_for_a_row(line: str, header: _Header) -> bool:
    return sum(bool(cell.strip()) for cell in header.dialect.loose_cells(line)) >= sum(map(bool, header.names))


def _check_header(names: list[str], line: int, options: ReadOptions) -> None:
    for field in options.fields:
        if field.name and names.count(field.name) > 1:
            raise Unreadable(BadRecord(line, f'two columns are named "{field.name}". Rename one.', skippable=False))
        if field.name not in names and not field.is_optional:
            missing, name_it = no_such_field(field, names), option(field.setting, "NAME")
            advice = (
                f"If that line names the columns, pass {name_it}. If it is data, pass `column_names` with a "
                f"name for each of its {len(names):,} cells, one of them {field.name}."
            )
            if options.column_names:
                advice = f"Give one column that name in `column_names`, or pass {name_it}."
            elif len(names) == 1:
                advice += " If it has several, pass `delimiter`."
            raise Unreadable(BadRecord(line, missing.reason, False, advice))


def _records(lines: Lines, header: _Header, options: ReadOptions, hazards: Hazards) -> Iterator[Record]:
    names, dialect = header
    width, widest = len(names), len(names) + _trailing_delimiters(lines, header)
    present = [field for field in options.fields if field.name and field.name in names]
    used = [names.index(field.name) for field in present if not field.stored_as]
    kept = [names.index(field.name) for field in present if field.stored_as == "found"]
    empty = dict.fromkeys(names, "")
    for number, line, cells in rows_of(lines, dialect, width, hazards):
        if isinstance(cells, BadRecord):
            yield Record.bad(cells)
        elif not line.strip(" \n" + dialect.delimiter):
            yield Record(number, empty, 0)  # it takes no room in a block, so it moves no shard's end
        elif not width <= len(cells) <= widest or any(cells[width:]):
            named_by = "`column_names`" if options.column_names else "the header"
            reason = (
                f"the row has {len(cells)} cells, {named_by} {width}. Quote the cells that hold "
                f"{dialect.delimiter!r} or a line end, or pass another `delimiter`."
            )
            # Such a quote closes a cell that a bad one seemed to end, and the rows before were its text.
            closes_nothing = line.count('"') % 2 and dialect.quoting != "none" and not dialect.may_be_unquoted
            yield Record.bad(BadRecord(number, reason, skippable=not closes_nothing or lines.number > number))
        elif _has_bad_bytes(cells, used):
            yield Record.bad(BadRecord(number, INVALID_UTF8))
        elif _has_bad_bytes(cells, kept):  # to skip the record would make the tokens depend on what is kept
            advice = "To store such bytes as escapes, end the field with :text in `keep`."
            yield Record.bad(BadRecord(number, INVALID_UTF8, False, advice))
        elif cells != names or width == 1:  # files joined with `cat` repeat their header
            yield Record(number, dict(zip(names, cells, strict=False)), sum(map(len, cells)) + 1)


def _has_bad_bytes(cells: list[str], columns: list[int]) -> bool:
    return any(not cells[column].isascii() and UNDECODABLE.search(cells[column]) for column in columns)


def _trailing_delimiters(lines: Lines, header: _Header) -> int:
    """Some programs end every row but the header with one. In a row alone, it shows a cell that was cut in two."""
    names, dialect = header
    filled = (line for line in lines.ahead() if line.strip(" \n" + dialect.delimiter))
    surplus, is_open = [], False
    for line in itertools.islice(filled, _FIRST_ROWS):
        was_open, is_open = is_open, is_open != (line.count('"') % 2 == 1 and dialect.quoting != "none")
        if not was_open and not is_open:
            surplus.append(len(dialect.loose_cells(line)) - len(names))
        elif not is_open:  # the last line of several
            surplus.append(int(line.endswith(f"{dialect.delimiter}\n")))
    return max(min(surplus, default=0), 0)

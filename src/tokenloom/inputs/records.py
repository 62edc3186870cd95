"""From parsed records to a block: pick the wanted fields, and say exactly what is wrong with the records that fail."""

import functools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tokenloom.arrow_buffers import is_valid, strings_of
from tokenloom.errors import RecordError
from tokenloom.inputs.base import RawBlock
from tokenloom.inputs.blocks import ArrowColumn, BadRecord, Block, Column, TextColumn, ValueColumn
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.inputs.stored_values import Clash, from_values
from tokenloom.spelling import option

INVALID_UTF8 = "the text is not valid UTF-8. If the file has another encoding, pass `encoding`."
SAVE_AS_RECORDS = 'Save the table with an object for each row; in pandas, with to_json(orient="records").'
UNDECODABLE = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of bytes that are not UTF-8
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "a boolean", int: "a number", float: "a number"}
_SINGLE_VALUES = {str, int, float, bool, type(None)}  # quicker to tell than whether a value is a `Mapping`
_RECORDS_PER_LOOK = 16  # once there may be enough records, the consumer is shown them this often


class Record(NamedTuple):
    """What a reader that goes one record at a time yields."""

    row: int
    content: Any  # as the format stores it, or a `BadRecord`
    size: int  # about its bytes of text

    @classmethod
    def bad(cls, bad: BadRecord) -> "Record":
        return cls(bad.row, bad, 0)


class NoSuchField(RecordError):
    """Its advice names another field, which is of no use where other records have this one."""


def kind_of(value: object) -> str:
    return "null" if value is None else _KINDS.get(type(value), type(value).__name__)


def no_such_field(field: Field, found: Iterable[str], likely: Iterable[str] = ()) -> RecordError:
    return NoSuchField(*_words_for_missing(field, tuple(found), next(iter(likely), "NAME")))


@functools.lru_cache(maxsize=64)  # most bad records of a file are bad in the same way
def _words_for_missing(field: Field, found: tuple[str, ...], likeliest: str) -> tuple[str, str]:
    listed = ", ".join(str(each)[:40] for each in found[:12]) + (", ..." if len(found) > 12 else "")
    return f'no field "{field.name}" (found: {listed or "none"}).', f"Pass {option(field.setting, likeliest)}."


def _leaves(record: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    leaves = {}
    for key, value in record.items():
        if type(value) not in _SINGLE_VALUES and isinstance(value, Mapping) and value and prefix.count(".") < 3:
            leaves.update(_leaves(value, f"{prefix}{key}."))
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves


def field_names(record: object) -> list[str]:
    """With dots for those that are nested."""
    return list(_leaves(record)) if isinstance(record, Mapping) else []


def pick(record: object, field: Field) -> Any:
    """A field by its dotted path; failing that, by a name that holds dots itself."""
    if type(record) is not dict and not isinstance(record, Mapping):
        raise RecordError(f'the record is {kind_of(record)}, not an object with the field "{field.name}".')
    name = field.name
    if not name:
        return record
    if "." in name:
        value: Any = record
        for key in name.split("."):
            if not isinstance(value, Mapping) or key not in value:
                break
            value = value[key]
        else:
            return value
    if name in record:
        return record[name]
    if field.is_optional:
        return None
    raise _lacking(record, field)


def _lacking(record: Mapping[str, Any], field: Field) -> RecordError:
    """Why the record has no such field. The advice names its longest text or list."""
    leaves = _leaves(record)
    if not _SINGLE_VALUES.issuperset(map(type, record.values())):
        _refuse_a_whole_table(record, leaves, field)
    likeliest, longest = "NAME", -1
    for name, leaf in leaves.items():
        if isinstance(leaf, (str, list)) and len(leaf) > longest:
            likeliest, longest = name, len(leaf)
    return no_such_field(field, leaves, [likeliest])


def _refuse_a_whole_table(record: Mapping[str, Any], leaves: dict[str, Any], field: Field) -> None:
    """An object that lacks the field may hold all the records. Another field would then give one of them at most."""
    missing, outer = f'no field "{field.name}"', field.name.partition(".")[0]
    for key, leaf in leaves.items():
        if isinstance(leaf, list) and leaf and isinstance(leaf[0], Mapping) and outer in leaf[0]:
            raise RecordError(f'{missing}, but the items of "{key}" have it.', f"Pass {option('records_field', key)}.")
    by_row = bool(record) and all(isinstance(each, Mapping) and outer in each for each in record.values())
    by_column = isinstance(record.get("columns"), list) and "data" in record and outer in record["columns"]
    if by_column or (by_row and _has_row_numbers(record)):
        raise RecordError(f"{missing}: this is a whole table.", SAVE_AS_RECORDS)
    if by_row and len(record) > 1:
        first = f"{next(iter(record))}.{field.name}"
        advice = f"If each is a record: {SAVE_AS_RECORDS} To read only one, pass {option(field.setting, first)}."
        raise RecordError(f"{missing}, but each of the record's {len(record):,} values has it.", advice)


def _has_row_numbers(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(str(key).isdigit() for key in value)


def as_utf8(value: object, name: str) -> bytes:
    if isinstance(value, bytes):
        decode_utf8(value)
        return value
    if not isinstance(value, str):
        advice = ""
        if isinstance(value, list) and value and isinstance(value[0], int | dict):
            advice = f"Pass {option('ids_field' if isinstance(value[0], int) else 'messages_field', name)}."
        elif _has_row_numbers(value):
            advice = SAVE_AS_RECORDS
        raise RecordError(f'field "{name}" is {kind_of(value)}, not a string.', advice)
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        code = ord(value[error.start])
        raise RecordError(f'field "{name}" holds a lone surrogate (U+{code:04X}), which is not text.') from None


def decode_utf8(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise RecordError(INVALID_UTF8) from None


def is_utf8(data: bytes) -> bool:
    return is_valid(strings_of([data]))


def block_of(
    records: Iterable[tuple[int, Any]], options: ReadOptions, load: Callable[[Any], Any] = lambda record: record
) -> Block:
    """Each record's row and content, one at a time: the slow, plain way that every fast reader falls back on."""
    # A plain name that may be missing can raise nothing, so those are looked up a column at a time, which is quicker.
    checked = [options.fields[0], *(field for field in options.fields[1:] if not _cannot_fail(field))]
    picked: list[list[Any]] = []
    loaded, rows, bad = [], [], []
    for row, content in records:
        if isinstance(content, BadRecord):
            bad.append(content)
            continue
        try:
            record = load(content)
            picked.append([_checked(pick(record, field), field) for field in checked])
            loaded.append(record)
            rows.append(row)
        except RecordError as error:
            is_an_exception = isinstance(error, NoSuchField) and bool(rows)
            bad.append(BadRecord(row, error.reason) if is_an_exception else BadRecord.of(row, error))
    columns = {}
    for field in options.fields:
        if field in checked:
            values = list(map(operator.itemgetter(checked.index(field)), picked))
        else:
            name = field.name
            values = [record.get(name) for record in loaded]
        try:
            columns[field.key] = _column(values, field)
        except Clash as clash:  # to skip the record would make the tokens depend on what is kept
            bad.append(BadRecord.of(rows[clash.index], clash, skippable=False))
            columns[field.key] = _column([None] * len(rows), field)
    return Block(columns, np.array(rows, np.int64), bad)


def _cannot_fail(field: Field) -> bool:
    return field.is_optional and not field.is_text and bool(field.name) and "." not in field.name


def _checked(value: Any, field: Field) -> Any:
    return as_utf8(value, field.name) if field.is_text else value


def _column(values: list[Any], field: Field) -> Column:
    if field.stored_as:
        return ArrowColumn(from_values(values, field))
    return TextColumn(strings_of(values)) if field.is_text else ValueColumn(values)


def only_bad(bad: BadRecord, options: ReadOptions, position: int) -> RawBlock:
    return RawBlock.parsed(block_of([(bad.row, bad)], options), 0, position)


def in_blocks(
    records: Iterable[Record],
    options: ReadOptions,
    position: Callable[[], int],
    parse: Callable[[list[tuple[int, Any]], ReadOptions], Block] = block_of,
) -> Iterator[RawBlock]:
    """Gather records into blocks. A bad one goes alone, so that it is seen at once."""
    gathered: list[tuple[int, Any]] = []
    size, enough = 0, options.enough_records
    for count, (row, content, record_size) in enumerate(records, start=1):
        is_bad = isinstance(content, BadRecord)
        if gathered and is_bad:
            yield RawBlock(functools.partial(parse, gathered, options), size, position())
            gathered, size = [], 0
        gathered.append((row, content))
        size += record_size
        may_be_enough = enough and count >= enough and (count - enough) % _RECORDS_PER_LOOK == 0
        if size >= options.block_bytes or is_bad or may_be_enough:
            yield RawBlock(functools.partial(parse, gathered, options), size, position())
            gathered, size = [], 0
    if gathered:
        yield RawBlock(functools.partial(parse, gathered, options), size, position())

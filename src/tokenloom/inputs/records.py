"""From parsed records to a block: pick the wanted fields, and say exactly what is wrong with the records that fail."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tokenloom.arrow_buffers import is_valid, strings_of
from tokenloom.inputs.blocks import OPTIONAL_FLAGS, BadRecord, Block, RawBlock, ReadOptions, RecordError

INVALID_UTF8 = "the text is not valid UTF-8. If the file has another encoding, pass --encoding."
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "a boolean", int: "a number", float: "a number"}


def kind_of(value: object) -> str:
    return "null" if value is None else _KINDS.get(type(value), type(value).__name__)


def no_such_field(name: str, flag: str, found: Iterable[str], likely: Iterable[str] = ()) -> str:
    names = [str(each)[:40] for each in found]
    listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
    return f'no field "{name}" (found: {listed or "none"}). Pass {flag} {next(iter(likely), "NAME")}.'


def _leaves(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, Mapping) and value and prefix.count(".") < 3:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def pick(record: object, name: str, flag: str) -> Any:
    """A field by its dotted path; failing that, by a name that holds dots itself."""
    if not isinstance(record, Mapping):
        raise RecordError(f'the record is {kind_of(record)}, not an object with the field "{name}".')
    value: Any = record
    for key in name.split("."):
        if not isinstance(value, Mapping) or key not in value:
            if name in record or flag in OPTIONAL_FLAGS:
                return record.get(name)
            leaves = dict(_leaves(record))
            lengths = {key: len(leaf) for key, leaf in leaves.items() if isinstance(leaf, str | list)}
            raise RecordError(no_such_field(name, flag, leaves, sorted(lengths, key=lambda key: -lengths[key])))
        value = value[key]
    return value


def as_utf8(value: object, name: str) -> bytes:
    if isinstance(value, bytes):
        decode_utf8(value)
        return value
    if not isinstance(value, str):
        remedy = ""
        if isinstance(value, list) and value and isinstance(value[0], int | dict):
            remedy = f" Pass {'--ids-field' if isinstance(value[0], int) else '--messages-field'} {name}."
        raise RecordError(f'field "{name}" is {kind_of(value)}, not a string.{remedy}')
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
    """One record at a time: the slow, plain way that every fast reader falls back on."""
    values: list[Any] = []
    rows, bad = [], []
    for row, stored in records:
        if isinstance(stored, BadRecord):
            bad.append(stored)
            continue
        try:
            record = load(stored)
            picked = tuple(pick(record, name, flag) for name, flag in options.fields)
            values.append(picked if options.record_fields else as_utf8(picked[0], options.text_field))
            rows.append(row)
        except RecordError as error:
            bad.append(BadRecord(row, str(error)))
    column = values if options.record_fields else strings_of(values)
    return Block(column, np.array(rows, np.int64), bad)


def in_blocks(
    records: Iterable[tuple[int, Any, int]],
    options: ReadOptions,
    position: Callable[[], int],
    parse: Callable[[list[tuple[int, Any]], ReadOptions], Block] = block_of,
) -> Iterator[RawBlock]:
    """Gather `(row, record or BadRecord, size)` into blocks."""
    gathered: list[tuple[int, Any]] = []
    size = 0
    for count, (row, record, record_size) in enumerate(records, start=1):
        if gathered and isinstance(record, BadRecord):  # it goes alone, so that it is seen at once
            yield RawBlock(functools.partial(parse, gathered, options), size, position())
            gathered, size = [], 0
        gathered.append((row, record))
        size += record_size
        surplus = count - (options.enough_records or count + 1)
        if size >= options.block_bytes or isinstance(record, BadRecord) or (surplus >= 0 and surplus % 16 == 0):
            yield RawBlock(functools.partial(parse, gathered, options), size, position())
            gathered, size = [], 0
    if gathered:
        yield RawBlock(functools.partial(parse, gathered, options), size, position())

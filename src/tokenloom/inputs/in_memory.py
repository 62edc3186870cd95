"""Records that are already in this process: a list, a `datasets.Dataset`, or anything iterable."""

import copy
import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import pyarrow as pa
import xxhash

from tokenloom.errors import TokenloomError
from tokenloom.inputs.base import Input, RawBlock, first_records
from tokenloom.inputs.blocks import Block, ValueColumn
from tokenloom.inputs.formats.arrow import read_batches
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.inputs.records import Record, in_blocks
from tokenloom.inputs.shard_bounds import IN_MEMORY_BATCH_ROWS

_MEDIA = ("Image", "Audio", "Video")  # features of `datasets`


def _read_records(
    records: Iterable[Any],
    options: ReadOptions,
    unsized: Collection[str] = (),
    tidy: Callable[[Any], Any] | None = None,
) -> Iterator[RawBlock]:
    """A record that is a bare string or list stands for the one field that is wanted.

    A record's size decides where shards end. So it leaves out the `unsized` keys, which only extra fields brought,
    and is taken before `tidy` changes the record.
    """
    name = options.fields[0].name

    def size_of(record: Any) -> int:
        if isinstance(value := record.get(name), str):
            return len(value) + 1
        return len(repr({key: record[key] for key in record if key not in unsized} if unsized else record))

    def sized() -> Iterator[Record]:
        for row, record in enumerate(records, start=1):
            record = record if hasattr(record, "keys") else {name: record}
            yield Record(row, tidy(record) if tidy else record, size_of(record))

    return in_blocks(sized(), options, int)


def read_streamed(dataset: Any, options: ReadOptions) -> Iterator[RawBlock]:
    """A dataset of `datasets`, by its own iteration."""
    features = getattr(dataset, "features", None) or {}
    wanted, extra = _wanted_columns(dataset, options).with_format(None), _extra_columns(dataset, options)
    for name in sorted(extra & features.keys()):
        feature = copy.deepcopy(features[name])
        if type(item := getattr(feature, "feature", feature)).__name__ in _MEDIA:
            item.decode = False  # they are only counted or stored
            wanted = wanted.cast_column(name, feature)
    return _read_records(wanted, options, extra, functools.partial(_as_written, options, features))


def _as_written(options: ReadOptions, features: Any, record: Any) -> Any:
    """`datasets` gives a nested object every key that any row has, with null where this one has none.

    Chat templates would print those. A field that is asked for by its dotted name stays null.
    """
    if options.wants_only_text:
        return record
    named = {field.name.partition(".")[0] for field in options.fields if "." in field.name and field.is_text}
    return {
        key: value if key in named else _without_null_keys(value, (features or {}).get(key))
        for key, value in record.items()
    }


def _without_null_keys(value: Any, feature: Any) -> Any:
    """`feature` is its type in `datasets`, if that is known. In one that was stored as JSON, a null is meant."""
    if type(feature).__name__ == "Json":
        return value
    if isinstance(value, dict):
        inner = feature if isinstance(feature, dict) else {}
        return {key: _without_null_keys(each, inner.get(key)) for key, each in value.items() if each is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_without_null_keys(each, getattr(feature, "feature", None)) for each in value]
    return value


def _wanted_columns(dataset: Any, options: ReadOptions) -> Any:
    """Without the other columns, which could be images to decode. A missing one is left for the reader to name."""
    main = _columns_for(dataset, options.main_fields)
    return dataset if None in main else dataset.select_columns(sorted(main | _extra_columns(dataset, options)))


def _extra_columns(dataset: Any, options: ReadOptions) -> set[Any]:
    """Those that `_wanted_columns` keeps only for the sake of extra fields."""
    main = _columns_for(dataset, options.main_fields)
    return set() if None in main else _columns_for(dataset, options.fields) - main - {None}


def _columns_for(dataset: Any, fields: Iterable[Field]) -> set[Any]:
    """With None for a field that has no column."""
    present = getattr(dataset, "column_names", None) or []
    names = (each.name if each.name in present else each.name.partition(".")[0] for each in fields)
    return {name if name in present else None for name in names}


class InMemoryInput(Input):
    row_word = "row"

    def __init__(self, records: Iterable[Any]) -> None:
        if isinstance(records, dict):
            raise TokenloomError(f'Got a dict with the keys {list(records)}. Pass one split of it, as data["train"].')
        if hasattr(records, "columns"):  # a table, which iterates over its columns
            if not hasattr(records, "iloc"):
                raise TokenloomError(f"Cannot read a {type(records).__name__}. Pass a list of its rows or its texts.")
            records = records.to_dict("records")  # type: ignore[attr-defined]
        self._records = records
        self.name, self.size = f"<{type(records).__name__}>", 0
        self.version = os.urandom(8).hex()  # nothing says that another such object holds the same

    def read(self, options: ReadOptions, start: int = 0, stop: int | None = None) -> Iterator[RawBlock]:
        if getattr(self._records, "format", {}).get("type") == "custom":  # only its own iteration applies a transform
            return _read_records(self._records, options, tidy=functools.partial(_as_written, options, None))
        if not hasattr(self._records, "with_format"):
            return _read_records(_wanted_columns(self._records, options), options)
        if not hasattr(self._records, "num_rows"):
            return read_streamed(self._records, options)
        tables = _wanted_columns(self._records, options).with_format("arrow").iter(IN_MEMORY_BATCH_ROWS)
        return read_batches((batch for table in tables for batch in table.combine_chunks().to_batches()), options, int)

    @property
    def is_sized(self) -> bool:
        return hasattr(self._records, "__len__")

    def pinned(self, options: ReadOptions) -> Input:
        blocks, documents = [], 0
        for raw in self.read(options):
            blocks.append((raw.parse(), raw.size))
            documents += int(blocks[-1][0].is_filled().sum())
            if options.enough_records and documents >= options.enough_records:
                break
        return _Recorded(self, blocks, options)


class _Recorded(Input):
    """Blocks that were read once and kept, so that they can be both hashed and tokenized."""

    row_word = "row"

    def __init__(self, source: InMemoryInput, blocks: list[tuple[Block, int]], options: ReadOptions) -> None:
        self._blocks = blocks
        # An error's advice needs whole records, which the blocks no longer have.
        may_fail = any(block.bad for block, _ in blocks) or any(field.is_optional for field in options.main_fields)
        self._first_records = first_records(source, options) if may_fail and source.is_sized else []
        self.name, self.size = source.name, sum(size for _, size in blocks)
        content = xxhash.xxh3_128()
        for block, _ in blocks:
            for part in _hashed_parts(block, options):
                content.update(part)
        self.version = content.hexdigest()

    def read(self, options: ReadOptions, start: int = 0, stop: int | None = None) -> Iterator[RawBlock]:
        if self._first_records and options.fields == (Field.whole_record(),):
            yield from _read_records(self._first_records, options)
            return
        position = 0
        for block, size in self._blocks:
            position += size
            yield RawBlock.parsed(block, size, position)


def _hashed_parts(block: Block, options: ReadOptions) -> Iterator[Any]:
    """A block's content as bytes. Stored plans hold their hash, so their form stays as it is."""
    bad = [f"BadRecord(row={bad.row}, reason={bad.stored_message!r}, skippable={bad.skippable})" for bad in block.bad]
    yield f"({block.rows.tolist()}, [{', '.join(bad)}])".encode(errors="backslashreplace")
    if any(field.is_text for field in options.fields):
        yield pa.record_batch([block.texts()], ["text"]).serialize()
    if columns := [block.column(field.role, ValueColumn).values for field in options.main_fields if not field.is_text]:
        records = zip(*columns, strict=True)
        yield ascii([[each.tolist() if hasattr(each, "tolist") else each for each in row] for row in records]).encode()
    for field in options.fields:
        if field.is_extra and not field.is_only_watched:
            values = block.stored(field).to_pylist() if field.stored_as else block.column(field.key, ValueColumn).values
            if any(value is not None for value in values):
                yield ascii([field.key, values]).encode()

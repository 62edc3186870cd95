"""A file as an input. What depends on its format is left to that format's class.

As in Hive, a folder named `lang=en` gives a field to every record below it that has no such value itself.
"""

import contextlib
import dataclasses
import functools
import io
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import xxhash

from tokenloom import storage
from tokenloom.inputs import formats
from tokenloom.inputs.base import Input, RawBlock
from tokenloom.inputs.blocks import ArrowColumn, BadRecord, Block
from tokenloom.inputs.formats.base import InputFormat
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.inputs.records import only_bad
from tokenloom.inputs.shard_bounds import USUAL_COMPRESSION
from tokenloom.lazy import listed_class
from tokenloom.storage.compression import BrokenArchive, Damage, find_damage

_NULL = "=__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


class FolderValue(NamedTuple):
    text: str
    is_number: bool


def partitions_of(paths: list[str]) -> list[dict[str, FolderValue]]:
    """Each file's fields. As in pyarrow, one holds whole numbers if all its values spell them, and otherwise text."""
    spelled = [_spelled_in(path) for path in paths]
    are_text = {name for each in spelled for name, text in each.items() if not _WHOLE_NUMBER.fullmatch(text)}
    return [{name: FolderValue(text, name not in are_text) for name, text in each.items()} for each in spelled]


def _spelled_in(path: str) -> dict[str, str]:
    pairs = (each.split("=", 1) for each in path.split("/")[:-1] if "=" in each and not each.endswith(_NULL))
    return {unquote(name): unquote(text).encode(errors="backslashreplace").decode() for name, text in pairs}


def _with_values(parse: Callable[[], Block], values: Mapping[Field, FolderValue]) -> Block:
    """The block, with these values of stored fields in place of null."""
    block = parse()
    for field, value in values.items():
        own = block.stored(field)
        scalar = pa.scalar(int(value.text) if value.is_number and field.stored_as == "found" else value.text)
        if own.null_count == len(own):
            block.columns[field.key] = ArrowColumn(pa.repeat(scalar, len(own)))
        elif own.null_count:
            with contextlib.suppress(pa.ArrowException):  # the file's column of that name is something else
                block.columns[field.key] = ArrowColumn(own.fill_null(scalar.cast(own.type)))
    return block


class _WatchedFile(io.BufferedIOBase):
    """Keeps a checksum of what is read from it, and can end before its damage."""

    def __init__(self, file: BinaryIO, damage: Damage | None) -> None:
        self._file, self._damage = file, damage
        self._hash = xxhash.xxh3_64()

    @property
    def checksum(self) -> str:
        return self._hash.hexdigest()

    def read(self, size: int | None = -1) -> bytes:
        return self._seen(self._file.read(self._allowed(size)))

    def readline(self, size: int | None = -1) -> bytes:
        return self._seen(self._file.readline(self._allowed(size)))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _seen(self, data: bytes) -> bytes:
        self._hash.update(data)
        return data

    def _allowed(self, size: int | None) -> int:
        size = -1 if size is None else size
        if self._damage is None:
            return size
        if (sound := self._damage.offset - self.tell()) <= 0:
            raise BrokenArchive(self._damage.cause)
        return sound if size < 0 else min(size, sound)


@dataclass(slots=True)
class FileInput(Input):
    name: str
    size: int
    version: str
    format: str
    found_version: str | None = None  # set where it goes by an earlier `version`
    damage: Damage | None = None  # set where it is read only up to there
    partition: dict[str, FolderValue] = dataclasses.field(default_factory=dict)

    @property
    def _reader(self) -> InputFormat:
        kind: type[InputFormat] = listed_class(formats.__name__, formats.INPUT_FORMATS[self.format][0])
        return kind(self.name, self.size)

    @property
    def _is_named_compressed(self) -> bool:
        return self.name.lower().endswith(formats.COMPRESSION_SUFFIXES)

    @property
    def row_word(self) -> str:
        return self._reader.row_word

    @property
    def has_types(self) -> bool:
        return self._reader.has_types

    @property
    def folder_fields(self) -> list[str]:
        return list(self.partition)

    @property
    def text_size(self) -> int:
        is_compressed = self._reader.compresses_itself or self._is_named_compressed
        return self.size * USUAL_COMPRESSION if is_compressed else self.size

    def has_changed(self) -> bool:
        entry = storage.stat(self.name)
        return entry is None or entry.has_changed_since(self.size, self.found_version or self.version)

    def as_version(self, version: str) -> Input:
        return dataclasses.replace(self, version=version, found_version=self.found_version or self.version)

    def up_to_damage(self) -> Input:
        with storage.open_stream(self.name) as file:
            damage = find_damage(file)
        return self if damage == self.damage else dataclasses.replace(self, damage=damage)

    def cuts(self, options: ReadOptions, count: int) -> list[int]:
        return [] if self._is_named_compressed else self._reader.cuts(options, count)

    def rows_before(self, start: int) -> int:
        return self._reader.rows_before(start)

    def read(self, options: ReadOptions, start: int = 0, stop: int | None = None) -> Iterator[RawBlock]:
        stored = (field for field in options.fields if field.stored_as and field.name in self.partition)
        values = {field: self.partition[field.name] for field in stored}
        with storage.open_stream(self.name) as stream:
            file: Any = _WatchedFile(stream, self.damage)
            try:
                if not self.size and self._is_named_compressed:
                    raise BrokenArchive("it has no bytes")
                for raw in self._reader.read(file, options, start, stop):
                    parse = functools.partial(_with_values, raw.parse, values) if values else raw.parse
                    yield raw._replace(parse=parse, checksum=file.checksum)
            except BrokenArchive as error:
                yield only_bad(BadRecord.rest_of_input(1, error), options, self.size)._replace(checksum=file.checksum)

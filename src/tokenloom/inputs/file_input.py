"""A file as an input. What depends on its format is left to that format's class."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenloom import storage
from tokenloom.inputs import formats
from tokenloom.inputs.base import Input, RawBlock
from tokenloom.inputs.blocks import BadRecord
from tokenloom.inputs.formats.base import InputFormat
from tokenloom.inputs.options import ReadOptions
from tokenloom.inputs.partitions import FolderValue, with_values
from tokenloom.inputs.records import only_bad
from tokenloom.inputs.shard_bounds import USUAL_COMPRESSION
from tokenloom.inputs.watched_file import WatchedFile
from tokenloom.lazy import listed_class
from tokenloom.storage.compression import BrokenArchive, Damage, find_damage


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
            file: Any = WatchedFile(stream, self.damage)
            try:
                if not self.size and self._is_named_compressed:
                    raise BrokenArchive("it has no bytes")
                for raw in self._reader.read(file, options, start, stop):
                    parse = functools.partial(with_values, raw.parse, values) if values else raw.parse
                    yield raw._replace(parse=parse, checksum=file.checksum)
            except BrokenArchive as error:
                yield only_bad(BadRecord.rest_of_input(1, error), options, self.size)._replace(checksum=file.checksum)

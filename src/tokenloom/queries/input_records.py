"""For a `join` without `on`: the records that a dataset was prepared from, and which joined file goes with which."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom import storage
from tokenloom.arrays import Int64s, groups
from tokenloom.arrow_buffers import as_arrow
from tokenloom.corpus.stream import Stream
from tokenloom.errors import TokenloomError
from tokenloom.hazards import HAZARDS
from tokenloom.inputs.base import numbered_blocks
from tokenloom.inputs.file_search import find_inputs
from tokenloom.inputs.formats import format_of
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.preparation.recorded_inputs import recorded_inputs
from tokenloom.queries.join_files import TableFiles
from tokenloom.settings import ReadSettings
from tokenloom.shards.description import DESCRIPTION, ORIGINS, Description, Origins
from tokenloom.shards.folder import read_manifest
from tokenloom.shards.origins import origins_of

_BY_KEY_INSTEAD = (
    "Pass `on` to match by a column. If the file has a row for each document, number them from 0 in a column "
    '"document", and pass `on="document"`.'
)


def cannot_match(reason: str) -> TokenloomError:
    return TokenloomError(f"Without `on`, `join` matches the input line by line, but {reason}. {_BY_KEY_INSTEAD}")


class InputRecords:
    """The records that `prepare` read for a dataset, so that another file can be matched with them line by line.

    They are more than its documents: some were skipped, went to another split, or were left out by a selection. And
    a record's line is not its number, as a file may have a header, blank lines, or records of several lines.
    So a record is known by its "input", a place in `names`, and its "row" there.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._manifests: dict[str, dict[str, Any]] = {}
        self._numbers: dict[tuple[str, str], int] = {}  # by prepared folder and input
        for shard in stream.shards:
            folder = storage.parent(shard.stem)
            manifest = self._manifests.get(folder) or read_manifest(folder)
            if not manifest or not origins_of(shard) or storage.name(shard.stem) not in manifest["shards"]:
                raise cannot_match(f"{folder} does not record which lines its documents came from")
            if "old_tokenizer" in manifest["settings"]:
                raise cannot_match(f"{folder} was prepared from another dataset, and not from those lines")
            if folder not in self._manifests:
                self._manifests[folder] = manifest
                for name in self._inputs_of(folder):
                    self._numbers[folder, name] = len(self._numbers)
        self.names = [name for _, name in self._numbers]
        self.count: int = sum(manifest["counts"]["records"] for manifest in self._manifests.values())

    def of_documents(self, documents: Int64s) -> pa.Table:
        inputs, rows = np.empty_like(documents), np.empty_like(documents)
        places, numbers = self._stream.locate(documents)
        for place, at in groups(places):
            shard = self._stream.shards[place]
            origins = origins_of(shard)
            assert origins is not None
            inputs[at], rows[at] = self._placed(storage.parent(shard.stem), origins, numbers[at])
        return _records(inputs, rows)

    def blocks(self) -> Iterator[pa.Table]:
        """All records, in any order. One that gave several documents may come as often."""
        yield _records(np.zeros(0, np.int64), np.zeros(0, np.int64))
        for folder, manifest in self._manifests.items():
            if any(map(manifest["counts"].get, ("empty", "bad"))):
                yield from self._read_again(folder)
                continue
            for stem, origins in self._all_origins(folder):
                documents = np.arange(Description.read(stem + DESCRIPTION).num_documents)
                yield _records(*self._placed(folder, origins, documents))

    def _all_origins(self, folder: str) -> Iterator[tuple[str, Origins]]:
        """The stem and origins of each shard in the folder, of every split."""
        manifest = self._manifests[folder]
        for name in manifest["shards"]:
            yield f"{folder}/{name}", Origins(f"{folder}/{name}{ORIGINS}", manifest["rows_before"])

    def _inputs_of(self, folder: str) -> list[str]:
        recorded = recorded_inputs(folder)
        used = {name for _, origins in self._all_origins(folder) for name in origins.take(np.zeros(0, np.int64))[0]}
        if len(used) > 1 and not used.issubset(recorded):
            raise cannot_match(f"{folder} does not record the order of its inputs")
        return list(recorded if used.issubset(recorded) else used)

    def _placed(self, folder: str, origins: Origins, documents: Int64s) -> tuple[Int64s, Int64s]:
        names, places, rows = origins.take(documents)
        return np.array([self._numbers[folder, name] for name in names], np.int64)[places], rows

    def _read_again(self, folder: str) -> Iterator[pa.Table]:
        """The records, from the raw inputs. Nothing else tells an empty record that was skipped from a blank line."""
        manifest, recorded = self._manifests[folder], recorded_inputs(folder)
        for name, number in ((name, number) for (of, name), number in self._numbers.items() if of == folder):
            if "/" not in name:  # records in memory, which were counted from 1
                rows = np.arange(manifest["counts"]["records"]) + 1
                yield _records(np.full_like(rows, number), rows)
                continue
            entry = storage.stat(name)
            if entry is None or (name in recorded and entry.size != recorded[name][0]):
                raise cannot_match(f"records were skipped in {folder}, and {name} is not as it was, to tell which")
            options = _read_options(name, manifest["settings"])
            for _, block in numbered_blocks(find_inputs(name, options).inputs[0], options):
                rows = np.append(block.rows, np.array([bad.row for bad in block.bad], np.int64))
                yield _records(np.full_like(rows, number), rows)


def _read_options(name: str, settings: dict[str, Any]) -> ReadOptions:
    """The options that give a file the records that it had for `prepare`. The fields tell a CSV's header line."""
    given = {each.name: settings[each.name] for each in dataclasses.fields(ReadSettings) if each.name in settings}
    options = ReadOptions(**given, allow=list(HAZARDS))
    if (options.input_format or format_of(name) or "text") == "text":
        return options
    fields = tuple(Field(role, field, is_optional=True) for role, field in settings["fields"].items())
    return dataclasses.replace(options, fields=fields)


def _records(inputs: Int64s, rows: Int64s) -> pa.Table:
    return pa.Table.from_arrays([as_arrow(inputs), as_arrow(rows)], ["input", "row"])


def inputs_in_order_of(files: TableFiles, names: list[str], counts: dict[int, int]) -> list[int]:
    """The inputs that have records, as the joined files follow them. Files that are named alike belong together."""
    inputs, joined = sorted(counts), [name for name, count in files.counts.items() if count]
    ours, theirs = _stems([names[each] for each in inputs]), _stems(joined)
    if sorted(ours) == sorted(set(theirs)) and len(ours) == len(theirs):
        inputs = list(map(dict(zip(ours, inputs, strict=True)).__getitem__, theirs))
    elif len(joined) > 1 and (paths := [names[each].split("/") for each in inputs]) != sorted(paths):
        raise cannot_match(
            "the inputs were not in the order of their names, and the joined files are not named as they"
        )
    compared = [(files.name, sum(files.counts.values()), "the input", sum(counts.values()))]
    if len(joined) == len(inputs):
        compared = [(a, files.counts[a], names[b], counts[b]) for a, b in zip(joined, inputs, strict=True)]
    for name, rows, input, records in compared:
        if rows != records:
            raise cannot_match(
                f"{name} has {rows:,} rows, and {input} {records:,} records. Records that were skipped, split off or "
                "not selected count too, and in CSV so do titles, totals and rows of empty cells"
            )
    return inputs


def _stems(paths: list[str]) -> list[str]:
    """Without the folders that they all share, and without suffixes."""
    folders = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, folders)))
    return ["/".join([*path.split("/")[shared:-1], storage.name(path).partition(".")[0]]) for path in paths]

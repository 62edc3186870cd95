"""The files of `join` as one table. They are read as `prepare` reads them, and typed as `keep` types a column."""

import contextlib
import itertools
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from tokenloom import storage
from tokenloom.errors import TokenloomError, suggest
from tokenloom.inputs.base import Input, numbered_blocks
from tokenloom.inputs.blocks import ArrowColumn, BadRecord, Block, ValueColumn
from tokenloom.inputs.file_search import find_inputs
from tokenloom.inputs.formats import format_of
from tokenloom.inputs.formats.arrow import damaged_from
from tokenloom.inputs.formats.base import seekable
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.inputs.stored_values import Clash, common_type, from_array, from_values
from tokenloom.preparation.kept_columns import CellSpelling, filled_cells, kept_field
from tokenloom.settings import ReadSettings
from tokenloom.shards.columns import spelled_as
from tokenloom.spelling import option
from tokenloom.storage.files import naming_failures

_MAX_COLUMNS = 10_000
_PARQUET_ROWS = 1 << 18
_WHOLE_NUMBER = r"^\s*\+?(?P<digits>-?\d+)(?:\.0*)?\s*$"
_AS_FOUND = kept_field("")
_AS_TEXT = _AS_FOUND._replace(stored_as="text")
# Splits have scores too, equal rows count once, and only a line that names the keys can be the header. Whether an
# unknown file matters shows only after the join.
_HARMLESS = ("held-out-files", "compressed-copies", "title-rows", "unknown-files")
# The last sentences of a reader's message, from the first that names an option.
_ABOUT_OPTIONS = re.compile(r"(?<=\.) (?:(?!\. ).)*? (?:--|`)[a-z].*", re.DOTALL)
_MEND = (
    "`join` takes no options for reading. Save the file as UTF-8, under the suffix of its format. In CSV, start with "
    'the header, put double quotes round a cell that holds a delimiter, a quote or a line end, and write a quote as "".'
)


@contextlib.contextmanager
def read_tables(path: storage.PathLike, keys: pa.Schema) -> Iterator["TableFiles"]:
    """`path` is a file, a folder or a glob. The files must have the `keys`, which have the dataset's types."""
    with tempfile.TemporaryFile() as spool:
        yield TableFiles(path, keys, spool)


class TableFiles:
    """A column's type is known only once all files are read. Until then their rows wait in `spool`."""

    def __init__(self, path: storage.PathLike, keys: pa.Schema, spool: IO[bytes]) -> None:
        with _without_reading_options():
            found = find_inputs(path, ReadSettings(allow=_HARMLESS))
        self.name = found.inputs[0].name if len(found.inputs) == 1 else storage.absolute(path)
        self.unread = found.of_unknown_format
        self.first_key: str | None = None
        self.counts = dict.fromkeys((input.name for input in found.inputs), 0)  # of each file's rows
        self._keys, self._spool = keys, spool
        self._columns: dict[str, _Column] = {}  # by their names in lower case
        self._spooled: list[tuple[int, bool]] = []  # for each block: its bytes, and whether it holds cells of CSV
        for input in found.inputs:
            self._read(input)
        if not self._spooled:
            raise TokenloomError(f"{self.name} has no rows to join. Check the path.")

    @property
    def names(self) -> list[str]:
        """Of the columns that are no keys."""
        return [column.name for column in self._columns.values()]

    def blocks(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """The keys and these columns, with the same types in every block."""
        self._spool.seek(0)
        for size, is_cells in self._spooled:
            block = pa.ipc.open_stream(self._spool.read(size)).read_next_batch()
            found = dict(zip(block.schema.names, block.columns, strict=True))
            arrays = [found[key.lower()] for key in self._keys.names]
            for name in map(str.lower, names):
                arrays.append(self._columns[name].settled(found.get(name, pa.nulls(len(block))), is_cells))
            yield pa.Table.from_arrays(arrays, [*self._keys.names, *names])

    def _read(self, input: Input) -> None:
        if format_of(input.name) == "text":
            raise TokenloomError(f"{input.name} is plain text. `join` reads Parquet, Arrow, CSV, TSV and JSON.")
        is_parquet, seen = format_of(input.name) == "parquet", dict[str, None]()
        for names, arrays in _parquet_blocks(input) if is_parquet else _record_blocks(input, self._keys.names):
            seen |= dict.fromkeys(names)
            if twice := _named_twice(names):
                raise TokenloomError(f'{input.name} has two columns that SQL would both call "{twice}". Rename one.')
            self._add(input, dict(zip(names, arrays, strict=True)))
        for key in self._keys.names if seen else ():
            if not spelled_as([key], list(seen)):
                raise TokenloomError(
                    f'{input.name} has no column "{key}" (it has: {", ".join(seen)[:200]}).{suggest(key, seen)} '
                    f"If it has another name there, pass {option('on', f'{key}=NAME')}."
                )

    def _add(self, input: Input, columns: dict[str, pa.Array]) -> None:
        block, rows = {}, len(next(iter(columns.values())))
        spelled = spelled_as(self._keys.names, list(columns))
        self.counts[input.name] += rows
        for key in self._keys:
            values = columns.pop(spelled[key.name]) if key.name in spelled else pa.nulls(rows)
            self.first_key = self.first_key or from_array(values[:1], _AS_TEXT)[0].as_py()
            try:
                block[key.name.lower()] = as_key(values, key.type)
            except pa.ArrowException as error:
                raise TokenloomError(
                    f'{input.name}: "{key.name}" is {key.type} in the dataset ({error}). Mend the file, or check `on`.'
                ) from None
        for name, values in columns.items():
            self._columns.setdefault(name.lower(), _Column(name)).see(values, not input.has_types)
            block[name.lower()] = values
        batch, sink = pa.RecordBatch.from_pydict(block), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        with naming_failures(tempfile.gettempdir()):
            self._spooled.append((self._spool.write(sink.getvalue()), not input.has_types))


class _Column:
    """One type for all its parts. An empty part has no say, and parts that clash make it text."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._spelling: CellSpelling | None = None
        self._kinds: dict[pa.DataType, None] = {}

    def see(self, values: pa.Array, is_cells: bool) -> None:
        if values.null_count == len(values):
            return
        if is_cells:
            self._spelling = self._spelling or CellSpelling()
            self._spelling.see(values, is_cells)
        else:
            self._kinds[values.type] = None

    def settled(self, values: pa.Array, is_cells: bool) -> pa.Array:
        kinds = [*self._kinds, *([self._spelling.kind] if self._spelling else [])]
        kind = (common_type(kinds) or pa.string()) if kinds else pa.float64()
        if values.null_count == len(values):
            return pa.nulls(len(values), kind)
        if kind == pa.string():
            return from_array(values, _AS_TEXT)
        if is_cells and self._spelling:
            values = values.cast(self._spelling.kind)
        return values.cast(kind, safe=False)  # a whole number past 2^53 may have to stand among floats


def as_key(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """As the dataset's kind of value. What cannot equal one, as 1.6 cannot a whole number, is null and matches none."""
    kind = getattr(kind, "value_type", kind) if pa.types.is_dictionary(kind) else kind
    if kind in (pa.string(), pa.large_string(), pa.null()):
        return from_array(values, _AS_TEXT)
    if not pa.types.is_integer(kind):
        return values.cast(kind)
    if not pa.types.is_integer(values.type):
        (values,) = pc.extract_regex(from_array(values, _AS_TEXT), _WHOLE_NUMBER).flatten()
    return values.cast(kind if kind == pa.uint64() else pa.int64())


def _parquet_blocks(input: Input) -> Iterator[tuple[list[str], list[pa.Array]]]:
    """Its columns have types already, so they need not pass through Python."""
    row = 1
    with storage.open_stream(input.name) as stream, seekable(input.name, stream, "parquet") as file:
        try:
            parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
            for batch in filter(len, parquet.iter_batches(_PARQUET_ROWS)):
                yield batch.schema.names, list(map(_plain, batch.columns))
                row += len(batch)
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):  # the storage failed, not the data
                raise
            raise input.error(damaged_from(row, error)) from None


def _plain(values: pa.Array) -> pa.Array:
    """Of a type that DuckDB takes, and that does not depend on how the file stores it."""
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    return values.cast(pa.float32()) if pa.types.is_float16(values.type) else from_array(values, _AS_FOUND)


def _record_blocks(input: Input, keys: Sequence[str]) -> Iterator[tuple[list[str], list[pa.Array]]]:
    whole = Field.whole_record()
    # The names of the keys show which line of a CSV is its header.
    fields = (whole,) if input.has_types else (*(Field(f"key {key}", key) for key in keys), whole)
    options = ReadOptions(fields=fields, allow=_HARMLESS, takes_structs=True)
    for number, block in enumerate(filter(len, _blocks(input, options))):
        if isinstance(structs := block.columns[whole.key], ArrowColumn):
            yield [field.name or "unnamed" for field in structs.array.type], structs.array.flatten()
            continue
        records = block.column(whole.key, ValueColumn).values
        names = list(dict.fromkeys(itertools.chain.from_iterable(records)))
        if len(names) > _MAX_COLUMNS:
            raise TokenloomError(f"{input.name} has over {_MAX_COLUMNS:,} different fields. Keep only those you need.")
        if not number and not input.has_types:  # the reader refuses two columns of one name only if it is asked for it
            next(_blocks(input, ReadOptions(fields=_required(names), allow=_HARMLESS, enough_records=1)))
        names = names or [""]  # records without a field are rows too
        arrays = [_array(input, block, [record.get(name) for record in records]) for name in names]
        yield [name or "unnamed" for name in names], arrays


def _blocks(input: Input, options: ReadOptions) -> Iterator[Block]:
    with _without_reading_options():
        for _, block in numbered_blocks(input, options):
            if block.bad:
                raise input.error(min(block.bad))
            yield block


@contextlib.contextmanager
def _without_reading_options() -> Iterator[None]:
    """The readers' advice names options of `prepare`."""
    try:
        yield
    except TokenloomError as error:
        if advice := _ABOUT_OPTIONS.search(str(error)):
            has_no_key = re.search(r'no field "(.*?)" \(found', str(error))
            renaming = has_no_key and f"If it has another name there, pass {option('on', f'{has_no_key[1]}=NAME')}. "
            raise TokenloomError(f"{str(error)[: advice.start()]} {renaming or ''}{_MEND}") from None
        raise


def _required(names: Sequence[str]) -> tuple[Field, ...]:
    """Stored as text, because that takes any bytes. `_array` judges those."""
    return tuple(Field(f"column {name}", name, stored_as="text") for name in names if name)


def _array(input: Input, block: Block, values: list[Any]) -> pa.Array:
    try:
        array = from_values(values, _AS_FOUND)
    except Clash as clash:
        if input.has_types:
            return from_values(values, _AS_TEXT)
        bad = BadRecord(int(block.rows[clash.index]), "the text is not valid UTF-8. Save the file as UTF-8.")
        raise input.error(bad) from None
    return array if input.has_types else filled_cells(array)


def _named_twice(names: list[str]) -> str | None:
    lowered = sorted(map(str.lower, names))
    return next((one for one, other in itertools.pairwise(lowered) if one == other), None)

"""A dataset as a table with a row per document. Only the columns and the shards that are asked for are read."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenloom.arrays import Array, Int64s, groups, numbers_in_blocks, offsets_of
from tokenloom.arrow_buffers import as_arrow, strings_of
from tokenloom.errors import TokenloomError, suggest
from tokenloom.inputs.stored_values import common_type
from tokenloom.shards.base import Shard
from tokenloom.shards.columns import BUILT_IN_COLUMNS, SOURCE_NAME, column_schema, read_columns, spelled_as
from tokenloom.shards.origins import origins_of, source_names
from tokenloom.spans import SPANS
from tokenloom.storage import overlapped
from tokenloom.tree.computed_columns import members_of, trained_tokens
from tokenloom.tree.node import Node
from tokenloom.tree.selected import parent_documents

BLOCK_DOCUMENTS = 1 << 18

_ORIGIN = {"source_file": pa.large_string(), "source_row": pa.int64()}
_BUILT_IN = {"document": pa.int64(), "num_tokens": pa.int64(), **_ORIGIN}
# Built in too, unless a stored or joined column has the name.
COMPUTED = {"member": pa.large_string(), "trained_tokens": pa.int64()}
_REPLACEABLE = {SOURCE_NAME: pa.large_string(), **COMPUTED}
_PARENT_DOCUMENT = "parent_document"


def nan_as_null(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """SQL ranks NaN above every number, so a document that could not be scored would pass for the best."""
    return pa.chunked_array(list(map(_nan_as_null, values.chunks)), None if values.chunks else values.type)


def _nan_as_null(values: pa.Array) -> pa.Array:
    """Inside lists and objects too."""
    kind = values.type
    if pa.types.is_floating(kind):
        values = values.cast(pa.float32()) if pa.types.is_float16(kind) else values
        return pc.if_else(pc.is_nan(values), pa.nulls(len(values), values.type), values)
    if pa.types.is_struct(kind):
        inner = list(map(_nan_as_null, values.flatten()))
        return pa.StructArray.from_arrays(inner, [field.name for field in kind], mask=values.is_null())
    if pa.types.is_fixed_size_list(kind):
        return _nan_as_null(values.cast(pa.large_list(kind.value_type)))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        values = pa.concat_arrays([values])  # Arrow cannot give a mask to a slice
        return type(values).from_arrays(values.offsets, _nan_as_null(values.values), mask=values.is_null())
    return values


class DocumentTable:
    """A column that only some members of a blend have is null for the others. As in SQL, a name's case is ignored."""

    def __init__(self, node: Node) -> None:
        self._node, self.num_documents = node, node.num_documents
        self.has_read_origins = False
        self.measured = node.stream  # whose tokens are counted. `select` puts the edited documents in its place
        self.added: dict[str, Callable[[Int64s], Array]] = {}  # numbers that a caller works out; they hide stored ones
        self._read_kept = functools.lru_cache(maxsize=2)(read_columns)  # one shard often fills several blocks

    @property
    def names(self) -> list[str]:
        stored = [name for name in self._types if name.lower() not in self.added]
        return list(dict.fromkeys([*_BUILT_IN, *filter(self._is_built_in, _REPLACEABLE), *stored, *self.added]))

    @property
    def stored_names(self) -> list[str]:
        """Those that `keep` or a selection stored."""
        return [name for name in self._types if name not in BUILT_IN_COLUMNS]

    @property
    def schema(self) -> pa.Schema:
        return self.schema_of(self.names)

    def schema_of(self, columns: Sequence[str]) -> pa.Schema:
        return pa.schema([(name, self._type_of(name)) for name in columns])

    def rows(self, documents: Int64s, columns: Sequence[str] | None = None) -> pa.Table:
        """These documents, in this order. `columns` is all of them by default."""
        names = self.names if columns is None else [columns] if isinstance(columns, str) else list(columns)
        schema = self.schema_of(names)
        self.has_read_origins |= not {*_ORIGIN, SOURCE_NAME}.isdisjoint(name.lower() for name in names)
        computed = {name: self._computed(name, documents) for name in names if self._is_computed(name)}
        stored = pa.schema({each.name: each.type for each in schema if each.name not in computed})
        found = self._stored(self._node, documents, stored) if stored and len(documents) else _nulls(stored, 0)
        found |= computed
        return pa.Table.from_arrays([found[name] for name in names], schema=schema)

    def blocks(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """All rows, a bounded number at a time."""
        return (self.rows(block, columns) for block in numbers_in_blocks(self.num_documents, BLOCK_DOCUMENTS))

    def no_such_column(self, name: str, more: Sequence[str] = ()) -> TokenloomError:
        """`more` are further columns that the caller has."""
        known = [*self.names, *more]
        advice = suggest(name, known) or " `tokenloom prepare --keep` stores a field as a column."
        if name.lower() == "seen":
            advice = " `tokenloom select --state` adds it."
        return TokenloomError(f'"{self._node.name}" has no column "{name}" (it has: {", ".join(known)}).{advice}')

    @functools.cached_property
    def _types(self) -> dict[str, dict[pa.DataType, str]]:
        """For each stored column, by its first spelling, every type that it has, with a place where it has that."""
        types: dict[str, dict[pa.DataType, str]] = {}
        spellings: dict[str, str] = {}
        shards = self._node.shards
        schemas = list(
            zip((s.path for s in shards), overlapped(column_schema, shards, self._node.stream.is_remote), strict=True)
        )
        for node in self._node.selections():
            schemas.append((node.name, pa.schema({_PARENT_DOCUMENT: pa.int64()})))
            if node.selection and node.selection.evidence:
                schemas.append((node.name, node.selection.evidence.schema))
        for place, schema in schemas:
            for field in schema:
                name = spellings.setdefault(field.name.lower(), field.name)
                types.setdefault(name, {}).setdefault(field.type, place)
        return types

    def _is_built_in(self, name: str) -> bool:
        return name in _BUILT_IN or (name in _REPLACEABLE and not spelled_as([name], list(self._types)))

    def _is_computed(self, name: str) -> bool:
        return name in self.added or (name in ("document", "num_tokens", *COMPUTED) and self._is_built_in(name))

    def _computed(self, name: str, documents: Int64s) -> pa.Array:
        if name in self.added:
            return as_arrow(self.added[name](documents))
        if name == "member":
            members, places = members_of(self._node, documents)
            return _texts(members).take(as_arrow(places))
        if name == "trained_tokens":
            return as_arrow(trained_tokens(self.measured, documents))
        return as_arrow(self.measured.lengths_of(documents) if name == "num_tokens" else documents)

    def _type_of(self, name: str) -> pa.DataType:
        if name in self.added:
            return self._computed(name, np.zeros(0, np.int64)).type
        if self._is_built_in(name):
            return (_BUILT_IN | _REPLACEABLE)[name]
        if not (spelled := spelled_as([name], list(self._types))):
            raise self.no_such_column(name)
        types = self._types[spelled[name]]
        kind = common_type(list(types))
        if kind is None:
            found = " and ".join(f"{each} in {place}" for each, place in types.items())
            raise TokenloomError(
                f'The column "{name}" is {found}. Name only other columns, or take one member at a time.'
            )
        return kind

    def _stored(self, node: Node, documents: Int64s, wanted: pa.Schema) -> dict[str, pa.ChunkedArray]:
        """A selection's own columns hide those of its parent that have the same name."""
        if node.selection:
            numbers, evidence = parent_documents(node.selection, documents), node.selection.evidence
            own = {_PARENT_DOCUMENT: as_arrow(numbers)}
            if evidence and (spelled := spelled_as(wanted.names, evidence.schema.names)):
                own |= dict(zip(spelled, evidence.take(documents, list(spelled.values())).columns, strict=True))
            if node.selection.edits and node.selection.edits.changes_text:  # spans found before it no longer fit
                own |= _nulls(pa.schema([field for field in wanted if field.name.lower() == SPANS]), len(documents))
            rest = pa.schema([field for field in wanted if field.name not in own])
            return _cast(own, wanted) | (self._stored(node.selection.parent, numbers, rest) if rest else {})
        if node.sliced:
            return self._stored(node.sliced[0], documents + node.sliced[1], wanted)
        if any(node.selections()):
            bounds = offsets_of([member.num_documents for member in node.members])
            places = bounds.searchsorted(documents, "right") - 1
            members = node.members
            return _gathered(places, lambda n, at: self._stored(members[n], documents[at] - bounds[n], wanted), False)
        places, numbers = node.stream.locate(documents)
        return _gathered(
            places, lambda n, at: self._of_shard(node.shards[n], numbers[at], wanted), node.stream.is_remote
        )

    def _of_shard(self, shard: Shard, documents: Int64s, wanted: pa.Schema) -> dict[str, pa.ChunkedArray]:
        of_origin = list(filter(self._is_built_in, wanted.names))
        stored = [name for name in wanted.names if name not in of_origin]
        kept = self._read_kept(shard, tuple(stored))
        spelled = spelled_as(stored, kept.column_names)
        found = {name: kept[theirs].take(as_arrow(documents)) for name, theirs in spelled.items()}
        found |= _origins(shard, documents, of_origin)
        absent = pa.schema([each for each in wanted if each.name not in found])
        return _nulls(absent, len(documents)) | _cast(found, wanted)


def _origins(shard: Shard, documents: Int64s, wanted: list[str]) -> dict[str, pa.Array]:
    """Nothing for another tool's shard. A row is null where the folder's manifest, which places it, is missing."""
    origins = origins_of(shard) if wanted else None
    if origins is None:
        return {}
    names, places, rows = origins.take(documents)
    is_known = pa.py_buffer(np.packbits(rows >= 0, bitorder="little"))
    columns = {"source_row": pa.Array.from_buffers(pa.int64(), len(rows), [is_known, as_arrow(rows).buffers()[1]])}
    for column in {"source_file", SOURCE_NAME}.intersection(wanted):
        texts = source_names(shard, names) if column == SOURCE_NAME else names
        columns[column] = _texts(texts).take(as_arrow(places))
    return columns


def _texts(names: Sequence[str]) -> pa.Array:
    """A file's name need not be UTF-8."""
    return strings_of([name.encode(errors="backslashreplace") for name in names])


def _nulls(schema: pa.Schema, count: int) -> dict[str, pa.Array]:
    return {field.name: pa.nulls(count, field.type) for field in schema}


def _cast(columns: dict[str, pa.Array], wanted: pa.Schema) -> dict[str, pa.Array]:
    # Not safe, in Arrow's sense: a whole number past 2^53 may have to stand among floats.
    return {each.name: columns[each.name].cast(each.type, safe=False) for each in wanted if each.name in columns}


def _gathered(
    places: Int64s, read: Callable[[int, Int64s], dict[str, pa.Array]], is_remote: bool
) -> dict[str, pa.ChunkedArray]:
    """Read the rows of each place together, and put them back in the order in which they were asked for."""
    grouped = groups(places)
    parts = overlapped(lambda group: read(*group), grouped, is_remote)
    names = list(parts[0])
    table = pa.concat_tables([pa.Table.from_arrays([part[name] for name in names], names) for part in parts])
    if (np.diff(places) < 0).any():
        table = table.take(as_arrow(np.argsort(np.concatenate([at for _, at in grouped]))))
    return dict(zip(names, table.columns, strict=True))

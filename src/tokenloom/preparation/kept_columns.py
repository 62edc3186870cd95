"""`keep`: which fields are kept, and how their values come to have one type in a shard and in a folder."""

import base64
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Int64s
from tokenloom.arrow_buffers import as_flags, holds, pc
from tokenloom.errors import TokenloomError
from tokenloom.inputs.base import Input
from tokenloom.inputs.blocks import BadRecord
from tokenloom.inputs.options import Field
from tokenloom.inputs.stored_values import Clash, common_type, words_for
from tokenloom.shards.columns import BUILT_IN_COLUMNS

_AS_TEXT = ":text"
# How a file without types spells each. A leading zero, as in a postcode, or a 19th digit makes a number text.
_SPELLINGS = {
    pa.int64(): r"^-?(0|[1-9]\d{0,17})$",
    pa.float64(): r"^-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d{1,3})?$|^(?i:-?nan|[-+]?inf(inity)?)$",
    pa.bool_(): r"^(?i:true|false)$",
}


def kept_fields(keep: str | Sequence[str] | None) -> tuple[Field, ...]:
    """Each is written FIELD or COLUMN=FIELD, and may end in `:text`."""
    entries = [each.strip() for group in ([keep] if isinstance(keep, str) else keep or ()) for each in group.split(",")]
    fields: list[Field] = []
    for entry in entries:
        column, renames, name = (part.strip() for part in entry.removesuffix(_AS_TEXT).partition("="))
        name = name if renames else column
        if not column or not name:
            raise TokenloomError(f'`keep`: "{entry}" names no field. Write it like url,score,lang=meta.language.')
        # SQL does not tell names apart by their case.
        if column.lower() in (*BUILT_IN_COLUMNS, *(field.role.lower() for field in fields)):
            raise TokenloomError(f'`keep`: there is already a column "{column}". Rename it, as in my_{column}={name}.')
        field = kept_field(name)._replace(role=column)
        fields.append(field._replace(stored_as="text") if entry.endswith(_AS_TEXT) else field)
    return tuple(fields)


def kept_field(name: str) -> Field:
    return Field(name, name, is_optional=True, is_extra=True, stored_as="found")


class KeptRows(NamedTuple):
    """The kept values of some documents of one input, and where they stand in it."""

    split: str
    arrays: list[pa.Array]  # one per field
    input: Input
    start: int  # the cut from which the rows count
    rows: Int64s

    def error(self, clash: Clash) -> TokenloomError:
        return self.input.error(BadRecord.of(int(self.rows[clash.index]), clash), self.input.rows_before(self.start))


def tables_by_split(fields: Sequence[Field], parts: list[KeptRows]) -> dict[str, pa.Table]:
    """The columns of one commit's shards. They have the same types in every split."""
    columns = [_of_one_type(field, parts, [part.arrays[n] for part in parts]) for n, field in enumerate(fields)]
    tables = {}
    for split in {part.split for part in parts}:
        own = [number for number, part in enumerate(parts) if part.split == split]
        joined = [pa.concat_arrays([column[number] for number in own]) for column in columns]
        tables[split] = pa.Table.from_arrays(joined, [field.role for field in fields])
    return tables


def _of_one_type(field: Field, parts: list[KeptRows], arrays: list[pa.Array]) -> list[pa.Array]:
    if field.stored_as == "found":
        arrays = _by_their_spelling(arrays, [not part.input.has_types for part in parts])
    kind = pa.null()
    for part, array in zip(parts, arrays, strict=True):
        if array.null_count < len(array):
            if (wider := common_type([kind, array.type])) is None:
                raise part.error(type_clash(field, array, kind))
            kind = wider
    cast = []
    for part, array in zip(parts, arrays, strict=True):
        try:
            cast.append(pa.nulls(len(array), kind) if array.null_count == len(array) else array.cast(kind))
        except pa.ArrowException as error:
            fault = f"has values from here on that the type of the others, {kind}, would change ({error})"
            raise part.error(Clash(field, 0, fault)) from error
    return cast


def type_clash(field: Field, array: pa.Array, earlier: pa.DataType) -> Clash:
    first = int(np.argmax(as_flags(array.is_valid())))
    return Clash(field, first, f"is {words_for(array.type)} here, but {words_for(earlier)} before")


class CellSpelling:
    """The type of a column of CSV: numbers, or booleans, if all of its filled cells spell those, and otherwise text."""

    def __init__(self) -> None:
        self._possible = list(_SPELLINGS)

    def see(self, array: pa.Array, is_cells: bool) -> None:
        """A part of the column. One from a file with types has a say only if it is text."""
        if array.type == pa.string():
            filled = filled_cells(array).drop_null()
            self._possible = [kind for kind in self._possible if is_cells and holds(filled, _SPELLINGS[kind]).all()]

    @property
    def kind(self) -> pa.DataType:
        return next(iter(self._possible), pa.string())


def filled_cells(cells: pa.Array) -> pa.Array:
    """With null for each empty cell."""
    return pc.if_else(pc.binary_length(cells).cast(pa.bool_()), cells, pa.nulls(len(cells), cells.type))


def _by_their_spelling(arrays: list[pa.Array], are_cells: list[bool]) -> list[pa.Array]:
    if not any(are_cells):
        return arrays
    spelling, parts = CellSpelling(), list(zip(arrays, are_cells, strict=True))
    for array, is_cells in parts:
        spelling.see(array, is_cells)
    return [
        filled_cells(array).cast(spelling.kind) if is_cells and array.type == pa.string() else array
        for array, is_cells in parts
    ]


def schema_text(table: pa.Table) -> str:
    """As a receipt records it. A column with nothing in it has the null type, which goes with any other."""
    kinds = [pa.null() if column.null_count == len(column) else column.type for column in table.columns]
    return base64.b64encode(pa.schema(zip(table.column_names, kinds, strict=True)).serialize()).decode()


def schema_of(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))

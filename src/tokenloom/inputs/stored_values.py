"""Values that are stored beside the tokens: from whatever a reader has, to an Arrow array of one type."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from tokenloom.errors import RecordError
from tokenloom.inputs.options import Field

_MAX_KEYS = 1000  # each key of an object becomes a column of every row
_CANNOT_CONVERT = (pa.ArrowException, OverflowError, UnicodeError, RecursionError)
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())


class Clash(RecordError):
    """The value at `index` cannot share a column with those before it."""

    def __init__(self, field: Field, index: int, fault: str) -> None:
        column = field.role if field.role == field.name else f"{field.role}={field.name}"
        advice = f"To store its values as text, write it as {column}:text in `keep`."
        super().__init__(f'field "{field.name}" {fault}.', advice)
        self.index = index


def words_for(kind: pa.DataType) -> str:
    if kind in _STRINGS:
        return "text"
    return "a number" if pa.types.is_integer(kind) or pa.types.is_floating(kind) else f"of type {kind}"


def common_type(kinds: Sequence[pa.DataType]) -> pa.DataType | None:
    """One that holds them all, as a float holds whole numbers and any type holds null. None if they clash."""
    try:
        return pa.unify_schemas([pa.schema([("", kind)]) for kind in kinds], promote_options="permissive")[0].type
    except pa.ArrowException:
        return None


def from_values(values: list[Any], field: Field) -> pa.Array:
    if field.stored_as == "text":
        return pa.array(list(map(_as_text, values)), pa.string())
    keys: set[str] = set()
    for index, value in enumerate(values):
        if isinstance(value, dict | list):
            values[index] = _without_empty_objects(value, keys)
            if len(keys) > _MAX_KEYS:
                raise Clash(field, index, f"has over {_MAX_KEYS:,} different keys. Keep only those that you need")
    if (array := _array_or_none(values)) is not None:
        return array
    # The shortest start of the list that fails ends with the value at fault.
    good, bad = 0, len(values)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if _array_or_none(values[:middle]) is None else (middle, bad)
    earlier, alone = _array_or_none(values[:good]), _array_or_none(values[good:bad])
    if earlier is None or alone is None or words_for(alone.type) == words_for(earlier.type):
        raise Clash(field, good, f"holds {_as_text(values[good])!s:.60}, which does not fit a column")
    raise Clash(field, good, f"is {words_for(alone.type)} here, but {words_for(earlier.type)} before")


def from_array(array: pa.Array, field: Field) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if array.type in _STRINGS or (field.stored_as == "text" and pa.types.is_integer(array.type)):
        return array.cast(pa.string())
    return from_values(array.to_pylist(), field) if field.stored_as == "text" else array


def _array_or_none(values: list[Any]) -> pa.Array | None:
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) > 1 and (bool in kinds or str in kinds):  # Arrow would take True for 1.0, and text for bytes
        return None
    try:
        is_unsigned = kinds == {int} and any(value is not None and value >= 1 << 63 for value in values)
        return pa.array(values, pa.uint64() if is_unsigned else None)
    except _CANNOT_CONVERT:
        return None


def _without_empty_objects(value: Any, keys: set[str]) -> Any:
    """Parquet cannot store `{}`, so it becomes null. `keys` gathers all that are met."""
    if isinstance(value, list):
        return [_without_empty_objects(each, keys) for each in value]
    if not isinstance(value, dict):
        return value
    keys.update(value)
    return {key: _without_empty_objects(each, keys) for key, each in value.items()} or None


def _as_text(value: Any) -> str | None:
    """Equal values give equal text in every format: 7, 7.0 and "7" are all 7. `split_by` hashes it."""
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    is_json = isinstance(value, bool | dict | list)
    text = json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate, as JSON spells it

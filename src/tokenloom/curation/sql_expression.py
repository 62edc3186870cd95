"""An SQL expression that gives a value for each document, a block of the table at a time."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tokenloom.curation.sql import ArrowRows, identifier, reason_of
from tokenloom.datasets.table import nan_as_null
from tokenloom.errors import TokenloomError, import_extra

_UNKNOWN_NAME = re.compile(r'Referenced (?:column|table) "(.*?)" (?:was )?not found')
_TEXT = re.compile(r"""('[^']*')|"[^"]*\"""")


def mentions(text: str, columns: Sequence[str]) -> list[str]:
    """The columns that an expression may use, and seldom one more. Only those are read."""
    code = _TEXT.sub(lambda found: " " if found[1] else found[0], text).replace('""', '"')
    if re.search(r"\bcolumns\s*\(", code, re.IGNORECASE):
        return list(columns)
    return [name for name in columns if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", code, re.IGNORECASE)]


class Expression:
    """`flag` is the one that gave the `text`, and `result` is Arrow's boolean or float type.

    `no_such_column` makes the error for a name that is none of `columns`.
    """

    def __init__(
        self,
        connection: Any,
        flag: str,
        text: str,
        result: pa.DataType,
        columns: Sequence[str],
        no_such_column: Callable[[str], TokenloomError],
    ) -> None:
        self._connection, self._flag, self._text, self._result = connection, flag, text, result
        self._no_such_column = no_such_column
        self._duckdb = import_extra("duckdb", "curate")
        self.columns = list(dict.fromkeys(["document", *mentions(text, columns)]))

    def evaluate(self, rows: pa.Table) -> pa.Array:
        rows = pa.Table.from_arrays([nan_as_null(rows[name]) for name in self.columns], self.columns)
        try:
            expression = self._duckdb.SQLExpression(self._text)
            relation = self._connection.from_arrow(ArrowRows(rows))
            # As a filter it may hold no aggregate or window, which here would see one block and not all documents.
            relation.filter(expression.isnull())
            values = pa.RecordBatchReader.from_stream(relation.select(expression)).read_all()
        except (self._duckdb.Error, pa.ArrowException, OSError) as error:
            raise self._explained(error, rows.schema) from None
        kind = values.schema[0].type
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
        if values.num_columns > 1 or not (is_number if self._result == pa.float64() else kind == self._result):
            wanted = (
                "one number, as in: 1 + score / 2"
                if self._result == pa.float64()
                else "true or false, as in: score >= 3"
            )
            found = " and ".join(map(str, values.schema.types))
            raise TokenloomError(f"{self._flag} {self._text}: it gives {found}, and must give {wanted}")
        return pc.cast(pa.concat_arrays(values[0].chunks or [pa.nulls(0, kind)]), self._result, safe=False)

    def _explained(self, error: Exception, schema: pa.Schema) -> TokenloomError:
        reason = reason_of(error)
        if unknown := _UNKNOWN_NAME.search(reason):
            if dotted := [name for name in self.columns if name.lower().startswith(unknown[1].lower() + ".")]:
                return TokenloomError(f"{self._flag}: a name with a dot needs quotes. Write {identifier(dotted[0])}.")
            is_compared_to = re.search(rf'(=|<>|like|in \()\s*"?{re.escape(unknown[1])}', self._text, re.IGNORECASE)
            quotes = f" If it is text, put it in single quotes: '{unknown[1]}'." if is_compared_to else ""
            return TokenloomError(f"{self._flag}: {self._no_such_column(unknown[1])}{quotes}")
        if "cannot contain" in reason:
            reason = "it may look at one document only. `tokenloom info --by COLUMN` helps to choose a threshold"
        types = ", ".join(f"{field.name} is {field.type}" for field in schema if field.name != "document")
        is_about_types = isinstance(error, self._duckdb.BinderException | self._duckdb.ConversionException)
        return TokenloomError(
            f"{self._flag} {self._text}: {reason}." + (f" ({types})" if types and is_about_types else "")
        )

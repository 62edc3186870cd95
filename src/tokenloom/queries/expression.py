"""An SQL expression that gives a value for each document, a block of the table at a time."""

import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Int64s
from tokenloom.arrow_buffers import as_arrow, as_numbers, in_one_chunk
from tokenloom.errors import TokenloomError, import_extra
from tokenloom.lazy import lazy
from tokenloom.queries.parsing import ParsedExpression, Unparsable, split_order
from tokenloom.queries.sql import ArrowRows, identifier, reason_of, rows_of, store
from tokenloom.shards.columns import spelled_as
from tokenloom.spelling import option
from tokenloom.tree.table import DocumentTable, nan_as_null

if TYPE_CHECKING:
    from tokenloom.queries.join import JoinedColumns

_UNKNOWN_NAME = re.compile(r'Referenced (?:column|table) "(.*?)" (?:was )?not found')
_QUOTED = re.compile("""(?P<text>'[^']*')|"[^"]*" """, re.VERBOSE)
_WANTED = {
    pa.bool_(): "true or false, as in: score >= 3",
    pa.float64(): "one number, as in: 1 + score / 2",
    None: "one value",
}


class Expression:
    """The one way to evaluate a user's SQL, over the columns of `table` and of `joined`.

    `name` is the option that gave the `text`. `result` is boolean or float64, or None for whatever type it has.
    Expressions that share `rankings` take each percentile among the documents of the first table that had it.
    """

    def __init__(
        self,
        connection: Any,
        table: DocumentTable,
        name: str,
        text: str,
        result: pa.DataType | None = None,
        joined: "JoinedColumns | None" = None,
        rankings: "Rankings | None" = None,
    ) -> None:
        self._rankings = {} if rankings is None else rankings
        self._connection, self._table, self._joined = connection, table, joined
        self._name, self._option, self._text, self._result = name, option(name), text, result
        self._duckdb = import_extra("duckdb", "curate")
        self._own_columns = mentioned_columns(text, table.names)
        self._joined_columns = mentioned_columns(text, joined.names) if joined else []
        if joined:
            joined.refuse_ambiguous(self._own_columns)
            self._own_columns = [name for name in self._own_columns if not spelled_as([name], joined.names)]
        self._sql, percentiles = self._checked_sql()
        self._percentiles = {name: self._percentiles_of(arguments) for name, arguments in percentiles.items()}
        self.type = self.evaluate(np.zeros(0, np.int64)).type  # this reports a slip even if no document gets so far

    def evaluate(self, documents: Int64s) -> pa.Array:
        """A value for each of these ascending documents. Pass a block of them at a time, so that memory stays flat."""
        rows = self._rows(documents)
        try:
            expression, number = self._duckdb.SQLExpression(self._sql), self._duckdb.ColumnExpression("document")
            relation = self._connection.from_arrow(ArrowRows(rows))
            # As a filter it may hold no aggregate or window, which here would see one block and not all documents.
            relation.filter(expression.isnull())
            found = pa.RecordBatchReader.from_stream(relation.select(number, expression)).read_all()
        except (self._duckdb.Error, pa.ArrowException, OSError) as error:
            raise self._explained(error, rows.schema) from None
        numbers, values = as_numbers(found[0]), self._as_result(found.columns[1:])
        if not np.array_equal(numbers, documents):  # as after a subquery, which `= any(list)` is too
            order = np.argsort(numbers)
            assert np.array_equal(numbers[order], documents), "an expression that can be a filter keeps each row once"
            values = values.take(as_arrow(order))
        return values

    def _checked_sql(self) -> tuple[str, dict[str, list[str]]]:
        """The SQL to run, in which a column stands for each percentile; and each one's arguments, by that column."""
        used = [*self._own_columns, *self._joined_columns]
        in_select = self._name in ("where", "repeat")  # other commands lack the options that are advised below
        try:
            parsed = ParsedExpression(self._connection, self._text)
            if unstable := parsed.unstable_part(used):
                draw = "; for a random draw, use `repeat=0.5` or `tokens`, which go by `seed`" if in_select else ""
                if self._name == "order_by":
                    draw = "; for an order that looks random, write hash(document)"
                raise TokenloomError(f"{self._option}: {unstable} differs from run to run. Write a date out{draw}.")
            percentiles = parsed.take_out_percentiles()
            return parsed.with_nan_as_null(), percentiles
        except RecursionError:
            remedy = "Put long lists in a file for `join`" if in_select else "Write long lists as: x in (1, 2, 3)"
            raise TokenloomError(f"{self._option}: it is nested too deeply. {remedy}.") from None
        except Unparsable as error:
            raise _unparsable(self._connection, f"{self._option} {self._text}: {error}.", used) from None

    def _percentiles_of(self, arguments: list[str]) -> "_Percentiles":
        parts = [
            Expression(self._connection, self._table, self._name, each, None, self._joined, self._rankings)
            for each in arguments
        ]
        kind = parts[0].type
        if not (pa.types.is_primitive(kind) or pa.types.is_decimal(kind)):  # as text, 10 would rank below 9
            advice = ""
            if kind in (pa.string(), pa.large_string()):
                advice = (
                    f" If it names groups, percentile(x, {arguments[0]}) ranks x within each. Only if its texts are "
                    f"numbers, write try_cast({arguments[0]} as double)."
                )
            elif pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
                advice = f" Pick an item: the first is {arguments[0]}[1]."
            raise TokenloomError(
                f"{self._option}: percentile ranks numbers or times, but {arguments[0]} is {kind}.{advice}"
            )
        among = self._rankings.get(tuple(arguments))
        if among and among.table is self._table:
            return among
        own = _Percentiles(self._connection, self._table, [part.evaluate for part in parts], among)
        self._rankings.setdefault(tuple(arguments), own)
        return own

    def _rows(self, documents: Int64s) -> pa.Table:
        own = self._table.rows(documents, list(dict.fromkeys(["document", *self._own_columns])))
        columns = {name: own[name] for name in own.column_names}
        if self._joined and self._joined_columns:
            joined = self._joined.rows(documents)
            columns |= {name: joined[name] for name in self._joined_columns}
        columns |= {name: each.of(documents) for name, each in self._percentiles.items()}
        return pa.Table.from_arrays(list(map(nan_as_null, columns.values())), list(columns))

    def _as_result(self, columns: list[pa.ChunkedArray]) -> pa.Array:
        kind = columns[0].type
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
        if len(columns) > 1 or self._result not in (None, pa.float64() if is_number else kind):
            found, wanted = " and ".join(str(each.type) for each in columns), _WANTED[self._result]
            raise TokenloomError(f"{self._option} {self._text}: it gives {found}, and must give {wanted}")
        values = in_one_chunk(nan_as_null(columns[0]))
        return values if self._result is None else values.cast(self._result, safe=False)

    def _explained(self, error: Exception, schema: pa.Schema) -> TokenloomError:
        reason, used = reason_of(error), [*self._own_columns, *self._joined_columns]
        if unknown := _UNKNOWN_NAME.search(reason):
            return TokenloomError(f"{self._option}: {self._about_unknown(unknown[1], used)}")
        if "cannot contain" in reason:
            reason = "it may look at one document only. To compare it with the others, use percentile(x)"
        elif isinstance(error, self._duckdb.BinderException | self._duckdb.ConversionException):
            reason += "".join(f". {self._about_type(name, schema.field(name).type)}" for name in used)
        return TokenloomError(f"{self._option} {self._text}: {reason}.")

    def _about_unknown(self, name: str, used: list[str]) -> str:
        if dotted := [each for each in used if each.lower().startswith(name.lower() + ".")]:
            return f"a name with a dot needs quotes. Write {identifier(dotted[0])}."
        message = str(self._table.no_such_column(name, self._joined.names if self._joined else []))
        is_compared_to = re.search(rf'(=|<>|like|in \()\s*"?{re.escape(name)}', self._text, re.IGNORECASE)
        return f"{message} If it is text, put it in single quotes: '{name}'." if is_compared_to else message

    def _about_type(self, name: str, kind: pa.DataType) -> str:
        if kind not in (pa.string(), pa.large_string()):
            return f"{name} is {kind}"
        text = self._joined.first_text(name) if self._joined and name in self._joined_columns else None
        because = "" if text is None else f", as it holds {text!r:.40}"
        return f"{name} is text{because}; try_cast({identifier(name)} as double) gives null for what is no number"


class SortKey(NamedTuple):
    expression: Expression
    direction: str  # as SQL, such as DESC NULLS LAST

    def evaluate(self, documents: Int64s) -> pa.Array:
        """An enum comes as its numbers, since it sorts by those and not by its names."""
        values = self.expression.evaluate(documents)
        return values.indices if pa.types.is_dictionary(values.type) else values


def sort_keys(
    connection: Any, table: DocumentTable, text: str, joined: "JoinedColumns | None", rankings: "Rankings"
) -> list[SortKey]:
    """`text` is what follows ORDER BY in SQL."""
    given, columns = f"{option('order_by')} {text}", [*table.names, *(joined.names if joined else [])]
    try:
        parts = split_order(connection, text)
    except Unparsable as error:
        raise _unparsable(connection, f"{given}: {error}.", mentioned_columns(text, columns)) from None
    except RecursionError:
        raise TokenloomError("`order_by`: it is nested too deeply. Put long lists in a file for `join`.") from None
    keys = []
    for key, direction in parts:
        keys.append(SortKey(Expression(connection, table, "order_by", key, None, joined, rankings), direction))
        if not mentioned_columns(key, columns):
            raise TokenloomError(f"{given}: {key} names no column, so it would sort nothing. Write as in: score desc")
    return keys


def _unparsable(connection: Any, message: str, columns: list[str]) -> TokenloomError:
    query = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category = 'reserved'"
    reserved = {word for (word,) in connection.execute(query).fetchall()}
    words = [name for name in columns if name.lower() in reserved]
    advice = "".join(f" {name} is a word of SQL, so the column needs quotes: {identifier(name)}." for name in words)
    return TokenloomError(message + advice)


def _without_texts(sql: str) -> str:
    return _QUOTED.sub(lambda found: " " if found["text"] else found[0], sql)


def mentioned_columns(text: str, columns: Sequence[str]) -> list[str]:
    """The columns that an expression may use, and seldom one more. Only those are read."""
    code = _without_texts(text).replace('""', '"')
    if re.search(r"\bcolumns\s*\(", code, re.IGNORECASE):
        return list(columns)
    return [name for name in columns if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", code, re.IGNORECASE)]


class _Percentiles:
    """`percentile(x, group)`: the one thing in an expression that looks at all documents.

    It is, for each document, the share of its group's tokens whose value is lower. Tokens without one do not count.

    `arguments` give the value for some documents, and then whatever makes up the group. All documents are ranked at
    first use, in the database, which spills to disk what outgrows its memory.

    With `among`, only the tokens of that other table count. So a held-out split gets the thresholds of training.
    """

    def __init__(
        self,
        connection: Any,
        table: DocumentTable,
        arguments: Sequence[Callable[[Int64s], pa.Array]],
        among: Self | None,
    ) -> None:
        self._connection, self.table, self._arguments, self._among = connection, table, arguments, among
        self._groups = [f"group_{number}" for number in range(1, len(arguments))]

    def of(self, documents: Int64s) -> pa.ChunkedArray:
        """For ascending documents."""
        if not len(documents):
            return pa.chunked_array([], pa.float64())
        return rows_of(self._connection, self._ranked, documents)[0]

    @lazy
    def _ranked(self) -> str:
        """The name of a table with a row for each document, in order."""
        values, shares, ranked = (f"{name}_{uuid.uuid4().hex}" for name in ("values", "shares", "ranked"))
        store(self._connection, values, self._values())
        rows = values
        if self._among:
            store(self._connection, f"other_{values}", self._among._values())
            rows = (
                f"(SELECT * REPLACE (0 AS tokens) FROM {values} "
                f"UNION ALL SELECT * REPLACE (-1 AS document) FROM other_{values})"
            )
        # From the highest value down, a running sum takes in a document's ties. What it has not reached is lower.
        # Nulls come last, and count for nothing.
        group = f"PARTITION BY {', '.join(self._groups)}" if self._groups else ""
        counted = "sum(CASE WHEN x IS NULL THEN 0 ELSE tokens END)"
        self._connection.execute(
            f"CREATE TABLE {shares} AS "
            "SELECT document, CASE WHEN x IS NOT NULL AND whole > 0 THEN (whole - not_lower) / whole END AS share "
            f"FROM (SELECT document, x, {counted} OVER ({group}) AS whole, "
            f"{counted} OVER ({group} ORDER BY x DESC NULLS LAST) AS not_lower FROM {rows}) "
            f"WHERE document >= 0; DROP TABLE {values}; DROP TABLE IF EXISTS other_{values}"
        )
        # Sorted in a query of its own: in one, the two sorts would compete for memory.
        self._connection.execute(f"CREATE TABLE {ranked} AS FROM {shares} ORDER BY document; DROP TABLE {shares}")
        return ranked

    def _values(self) -> Iterator[pa.Table]:
        for block in self.table.blocks(["document", "num_tokens"]):
            found = [argument(as_numbers(block["document"])) for argument in self._arguments]
            yield pa.Table.from_arrays([*block.columns, *found], ["document", "tokens", "x", *self._groups])


Rankings = dict[tuple[str, ...], _Percentiles]  # by their arguments

"""A user's expression, checked and amended as the tree that DuckDB's own parser makes of it."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from tokenloom.queries.sql import identifier, literal

_Tree = dict[str, Any]

# Words that DuckDB parses as columns, and takes for the clock where there is no such column.
_CLOCK_WORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
_PERCENTILE_USE = (
    "write percentile(score), or percentile(score, lang) to rank within groups, as in: percentile(score) >= 0.7"
)
_NAN_AS_NULL = """
    CREATE OR REPLACE TEMP MACRO nan_as_null(x) AS
    CASE WHEN typeof(x) IN ('FLOAT', 'DOUBLE') AND isnan(TRY_CAST(x AS DOUBLE)) THEN NULL ELSE x END
"""


class Unparsable(Exception):
    """The text is not one expression."""


class ParsedExpression:
    def __init__(self, connection: Any, text: str) -> None:
        self._connection = connection
        # In brackets it can have no alias or clause, which would be dropped in silence. A comment ends with its line.
        self._query = _parsed(connection, f"SELECT ({text.rstrip().rstrip(';')}\n)")
        statements = self._query["statements"]
        if len(statements) > 1 or len(statements[0]["node"].get("select_list", ())) != 1:
            raise Unparsable("it is not one expression")
        self._functions = self._overloads()

    def unstable_part(self, columns: Collection[str]) -> str | None:
        """What in it can give another value on another run, if anything does."""
        clock_words = _CLOCK_WORDS - {name.lower() for name in columns}
        for node in _nodes(self._query):
            if node.get("sample"):
                return "a sample"
            if node.get("class") == "COLUMN_REF" and (word := ".".join(node["column_names"]).lower()) in clock_words:
                return word
            if (name := _function_name(node)) and self._is_unstable(name, node):
                return f"{name}()"
        return None

    def take_out_percentiles(self) -> dict[str, list[str]]:
        """Put a new column in the place of each call of `percentile`. Returns its arguments, as SQL, by that name."""
        columns: dict[tuple[str, ...], str] = {}
        for node in _nodes(self._query):
            if _function_name(node) == "percentile":
                arguments = tuple(_as_sql(self._connection, each) for each in _plain_arguments(node))
                name = columns.setdefault(arguments, f"percentile({', '.join(arguments)}) #{len(columns)}")
                column = _only_expression(_parsed(self._connection, f"SELECT {identifier(name)}"))
                column["alias"] = node["alias"]  # its key, if it stands in a struct
                node.clear()
                node.update(column)
        return {name: list(arguments) for arguments, name in columns.items()}

    def with_nan_as_null(self) -> str:
        """As SQL in which a computed NaN, such as that of 0 / 0, is null. DuckDB would rank it above every number."""
        self._connection.execute(_NAN_AS_NULL)
        call = _only_expression(_parsed(self._connection, "SELECT nan_as_null(x)"))
        of_floats = {name for name, kind, *_ in self._functions if kind in ("FLOAT", "DOUBLE")}

        def amended(tree: Any, may_be_nan: bool) -> Any:
            if isinstance(tree, list):
                return [amended(each, may_be_nan) for each in tree]
            if not isinstance(tree, dict):
                return tree
            # Arithmetic hands a NaN on, so only its last step is amended: the macro triples what it is given.
            name = _function_name(tree)
            takes_nan = name in of_floats or name in ("isnan", "isfinite") or ("class" not in tree and may_be_nan)
            node = {key: amended(each, takes_nan) for key, each in tree.items()}
            is_made_here = name in of_floats or tree.get("class") == "CAST"
            return _with_argument(call, node) if is_made_here and not may_be_nan else node

        return _as_sql(self._connection, amended(_only_expression(self._query), False))

    def _overloads(self) -> list[tuple[str, str, str, int, str | None]]:
        """For each form of each function that it calls: name, result, stability, parameters, and a macro's text."""
        names = ", ".join(literal(name) for name in set(map(_function_name, _nodes(self._query))) if name)
        query = (
            "SELECT function_name, return_type, stability, len(parameters), macro_definition FROM duckdb_functions() "
            f"WHERE function_name IN ({names}) AND function_type IN ('scalar', 'macro')"
        )
        return list(self._connection.execute(query).fetchall()) if names else []

    def _is_unstable(self, name: str, call: _Tree) -> bool:
        if name == "age":  # of one time, it counts up to today
            return len(call.get("arguments") or call.get("children") or ()) == 1
        for _, _, stability, parameters, macro in (each for each in self._functions if each[0] == name):
            # Whatever depends on the time zone is called stable only within a query. But our zone is fixed.
            reads_the_clock = stability == "CONSISTENT_WITHIN_QUERY" and not parameters
            reads_the_clock |= any(word in (macro or "") for word in _CLOCK_WORDS)
            if reads_the_clock or (stability == "VOLATILE" and name != "error"):
                return True
        return False


def split_order(connection: Any, text: str) -> list[tuple[str, str]]:
    """What follows ORDER BY, as each key's expression and its direction. Nulls come last unless it says otherwise."""
    query = _parsed(connection, f"SELECT 1 ORDER BY {text}")
    modifiers = query["statements"][0]["node"]["modifiers"]
    if len(query["statements"]) > 1 or len(modifiers) > 1:
        raise Unparsable("it takes only keys, as in: score desc, num_tokens")
    if any(node.get("class") == "COLLATE" for node in _nodes(query)):  # the keys are sorted as plain values
        raise Unparsable("it takes no collation. To ignore case, write lower(x)")
    keys = []
    for order in modifiers[0]["orders"]:
        direction = "DESC" if order["type"] == "DESCENDING" else "ASC"
        nulls = "FIRST" if order["null_order"].endswith("FIRST") else "LAST"
        keys.append((_as_sql(connection, order["expression"]), f"{direction} NULLS {nulls}"))
    return keys


def _as_sql(connection: Any, expression: _Tree) -> str:
    query = _parsed(connection, "SELECT 1")
    query["statements"][0]["node"]["select_list"] = [expression]
    [(text,)] = connection.execute(f"SELECT json_deserialize_sql({literal(json.dumps(query))})").fetchall()
    return str(text).removeprefix("SELECT ")


def _parsed(connection: Any, query: str) -> _Tree:
    tree: _Tree = json.loads(connection.execute(f"SELECT json_serialize_sql({literal(query)})").fetchall()[0][0])
    if tree["error"]:
        raise Unparsable(tree["error_message"].splitlines()[0])
    return tree


def _only_expression(query: _Tree) -> _Tree:
    expression: _Tree = query["statements"][0]["node"]["select_list"][0]
    return expression


def _plain_arguments(call: _Tree) -> list[_Tree]:
    """Of `percentile`. Other databases have a function of that name, whose forms would here mean something else."""
    given = call.get("arguments") or call.get("children") or []  # DuckDB 2 has the first, and wraps each with its name
    arguments = [each.get("expression", each) for each in given]
    has_more = any(call[key] for key in ("schema", "distinct", "filter")) or call["order_bys"]["orders"]
    has_names = any(each.get("name") or each.get("alias") for each in given)
    has_constant = any(all(node.get("class") != "COLUMN_REF" for node in _nodes(each)) for each in arguments)
    if has_more or has_names or has_constant or not arguments:
        raise Unparsable(_PERCENTILE_USE)
    return arguments


def _nodes(tree: Any) -> Iterator[_Tree]:
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list):
        for each in tree.values() if isinstance(tree, dict) else tree:
            yield from _nodes(each)


def _function_name(node: _Tree) -> str | None:
    return node["function_name"].lower() if node.get("class") == "FUNCTION" else None


def _with_argument(call: Any, argument: _Tree) -> Any:
    """The call with `argument` in the place of its column."""
    if isinstance(call, list):
        return [_with_argument(each, argument) for each in call]
    if not isinstance(call, dict):
        return call
    is_column = call.get("class") == "COLUMN_REF"
    return argument if is_column else {key: _with_argument(each, argument) for key, each in call.items()}

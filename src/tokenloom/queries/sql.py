"""The one way to open DuckDB: in this process, within a bound on memory, and shut off from files and the network."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from tokenloom.arrays import Int64s
from tokenloom.arrow_buffers import as_arrow
from tokenloom.errors import TokenloomError, import_extra
from tokenloom.storage.files import naming_failures


@contextlib.contextmanager
def connect(memory_limit: str = "600MB") -> Iterator[Any]:
    """A connection that sees only the Arrow data that is registered with it, and answers alike on every machine.

    Rows come back in no certain order. So each query must carry the documents' numbers, and be ordered by them.

    Tables and sorts that outgrow `memory_limit` spill into a folder in `$TMPDIR`, which is removed at the end.
    """
    duckdb = import_extra("duckdb", "curate")
    with naming_failures(tempfile.gettempdir()):
        spill = tempfile.TemporaryDirectory(prefix=".tokenloom-spill-")
    settings = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,  # or SQL could name the caller's Python variables
        "memory_limit": memory_limit,
        "threads": 2,  # each needs its share of the memory, so with more a query could fail on a larger machine
        "temp_directory": spill.name,
    }
    with spill, duckdb.connect(config=settings) as connection:
        connection.execute("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'")  # or the machine's would be taken
        connection.execute("SET enable_progress_bar = false")
        connection.execute("SET enable_external_access = false")
        connection.execute("SET lock_configuration = true")
        try:
            yield connection
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise TokenloomError(
                f"No room to work ({reason_of(error)}). Check the free space in {tempfile.gettempdir()}, which "
                "$TMPDIR sets, or work on a part of the data."
            ) from error


def identifier(name: str) -> str:
    """A column's name, whatever it holds, as SQL."""
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    """Text as SQL. A bound parameter would make DuckDB import pandas, which takes longer than most selections."""
    return "'" + text.replace("'", "''") + "'"


class ArrowRows:
    """Hands a table to DuckDB by Arrow's C interface. Given the table itself, DuckDB would import pandas."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __arrow_c_schema__(self) -> Any:
        return self._table.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self._table.__arrow_c_stream__(requested_schema)


def store(connection: Any, table: str, blocks: Iterable[pa.Table]) -> None:
    """Make a table of these blocks, of which there must be at least one."""
    for number, block in enumerate(blocks):
        relation = connection.from_arrow(ArrowRows(block))
        (relation.insert_into if number else relation.create)(table)


def rows_of(connection: Any, table: str, documents: Int64s) -> pa.Table:
    """The rows of ascending documents, from a table with one for each. All from the first to the last are read."""
    first, last = (int(documents[0]), int(documents[-1])) if len(documents) else (0, -1)
    query = f"SELECT * EXCLUDE document FROM {table} WHERE document BETWEEN {first} AND {last} ORDER BY document"
    return pa.RecordBatchReader.from_stream(connection.sql(query)).read_all().take(as_arrow(documents - first))


def reason_of(error: Exception) -> str:
    """DuckDB's message without its kind and its advice, which is about settings that our users do not have."""
    return str(error).splitlines()[0].partition("Error: ")[2].rstrip(".!") or str(error)

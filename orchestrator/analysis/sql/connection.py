"""DuckDB over Arrow tables."""

import functools
from typing import Any

import duckdb

# Data arrives through Arrow, so DuckDB has no cause to download an extension, or to spill into the user's folder.
_SETTINGS: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": ""}


def connect(**tables: Any) -> duckdb.DuckDBPyConnection:
    """A database of its own, since a user's SQL may change it."""
    return _with_tables(duckdb.connect(config=_SETTINGS), tables)


def connect_to_read(**tables: Any) -> duckdb.DuckDBPyConnection:
    """For our own SQL, which takes less time than opening a database. Only the connection is new."""
    return _with_tables(_shared_database().cursor(), tables)


@functools.cache
def _shared_database() -> duckdb.DuckDBPyConnection:
    """It starts no thread, which a fork of this process would lack."""
    return duckdb.connect(config=_SETTINGS | {"threads": 1})


def _with_tables(connection: duckdb.DuckDBPyConnection, tables: dict[str, Any]) -> duckdb.DuckDBPyConnection:
    connection.execute("SET TimeZone = 'UTC'")
    for name, table in tables.items():
        connection.register(name, table)
    return connection

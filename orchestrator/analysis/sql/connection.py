"""DuckDB over Arrow tables."""

import functools
from typing import Any

import duckdb

# Data arrives through Arrow, so DuckDB has no cause to download an extension, or to spill into the user's folder.
_SETTINGS: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": ""}


def connect(**tables: Any) -> duckdb.DuckDBPyConnection:
    """Opens a database of its own, since a user's SQL may change it."""
    return _with_tables(duckdb.connect(config=_SETTINGS), tables)


def connect_to_read(**tables: Any) -> duckdb.DuckDBPyConnection:
    """Connects to the shared database, for our own SQL, which takes less time than opening one."""
    return _with_tables(_shared_database().cursor(), tables)


@functools.cache
def _shared_database() -> duckdb.DuckDBPyConnection:
    """Opens the shared database. It starts no thread, which a fork of this process would lack."""
    return duckdb.connect(config=_SETTINGS | {"threads": 1})


def _with_tables(connection: duckdb.DuckDBPyConnection, tables: dict[str, Any]) -> duckdb.DuckDBPyConnection:
    connection.execute("SET TimeZone = 'UTC'")
    for name, table in tables.items():
        connection.register(name, table)
    return connection

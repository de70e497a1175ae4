"""DuckDB over Arrow tables."""

from typing import Any

import duckdb
import pyarrow as pa


def connect(**tables: Any) -> duckdb.DuckDBPyConnection:
    # Data arrives through Arrow, so DuckDB has no cause to download an extension, or to spill into the user's folder.
    connection = duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": ""})
    connection.execute("SET TimeZone = 'UTC'")
    for name, table in tables.items():
        connection.register(name, table)
    return connection


def arrow(connection: duckdb.DuckDBPyConnection, sql: str, **parameters: Any) -> pa.Table:
    relation = connection.sql(sql, params=parameters or None)
    return pa.table({}) if relation is None else relation.to_arrow_table()  # a statement, such as COPY, returns nothing


def rows(connection: duckdb.DuckDBPyConnection, sql: str, **parameters: Any) -> list[dict[str, Any]]:
    return arrow(connection, sql, **parameters).to_pylist()

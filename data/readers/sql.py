"""DuckDB connections and SQL quoting."""

import glob
from pathlib import Path

import duckdb

Connection = duckdb.DuckDBPyConnection


def connect(scratch_directory: Path) -> Connection:
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "arrow_large_buffer_size": True,
            "memory_limit": "3GB",
            "temp_directory": str(scratch_directory / "duckdb"),
        }
    )
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection


def quote_literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_path(path: Path) -> str:
    return quote_literal(glob.escape(str(path.absolute())))

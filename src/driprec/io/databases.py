"""Reads the result of a SQLite or PostgreSQL query over a read-only connection."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

from driprec.errors import FileError, ParameterError, import_extra
from driprec.io.frames import build_blocks
from driprec.io.schema import Block, TableRequest, resolve_columns
from driprec.io.values import build_series
from driprec.utils.text import escape_controls

_MAX_FETCH_ROWS = 100_000
_QUERY_HINT = "Give a `query`, such as 'SELECT user_id, item_id, domain FROM events'."


def read_sqlite(path: Path, request: TableRequest) -> Iterator[Block]:
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
            query = request.options.get("query")
            if not query:
                listing = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
                tables = [str(name) for (name,) in connection.execute(listing)]
                if len(tables) != 1:
                    raise ParameterError(f"it has the tables {tables}. {_QUERY_HINT}", "query")
                query = 'SELECT * FROM "{}"'.format(tables[0].replace('"', '""'))
            yield from _fetch_blocks(connection.execute(query), request)
    except sqlite3.Error as error:
        raise _build_query_error(str(error)) from error


def read_postgres(url: str, request: TableRequest) -> Iterator[Block]:
    psycopg = import_extra("psycopg", "postgres")
    if not (query := request.options.get("query")):
        raise ParameterError(f"no query was given. {_QUERY_HINT}", "query")
    # The driver's errors quote parts of the URL, so they are never chained, and its parse errors are not shown.
    malformed_error = FileError(
        "the address is malformed. Write postgresql://USER@HOST:PORT/DATABASE, and put the password in PGPASSWORD "
        "or percent-encode it."
    )
    try:
        settings = psycopg.conninfo.conninfo_to_dict(url)
    except psycopg.Error, ValueError:
        raise malformed_error from None
    if "@" in settings.get("host", "") + settings.get("dbname", "") or re.search(r"[^\d,]", settings.get("port", "")):
        raise malformed_error
    try:
        with psycopg.connect(**{"connect_timeout": 10, "client_encoding": "utf8", **settings}) as connection:
            connection.read_only = True
            _configure_temporal_types(connection)
            with connection.cursor("driprec") as cursor:  # a named cursor leaves unread rows on the server
                yield from _fetch_blocks(cursor.execute(query), request)
    except psycopg.Error as error:
        cause = str(error).replace(settings["password"], "***") if settings.get("password") else str(error)
        raise _build_query_error(cause) from None


def _configure_temporal_types(connection: Any) -> None:
    """Load values that Python cannot represent, such as infinity, as text: they are errors only in a used column."""
    from psycopg.adapt import Loader
    from psycopg.types.string import TextLoader

    class TimestampLoader(Loader):
        def load(self, data: Any) -> object:
            text = bytes(data).decode()
            try:
                timestamp = datetime.fromisoformat(text)
            except ValueError:
                return text
            return timestamp if " " in text else timestamp.date()

    connection.execute("SET LOCAL DateStyle = ISO")
    for name in ("date", "timestamp", "timestamptz", "time", "timetz", "interval"):
        connection.adapters.register_loader(
            name, TimestampLoader if name.startswith(("date", "timest")) else TextLoader
        )


def _fetch_blocks(cursor: Any, request: TableRequest) -> Iterator[Block]:
    names = [column[0] for column in cursor.description or ()]
    batches = iter(lambda: cursor.fetchmany(min(request.block_rows, _MAX_FETCH_ROWS)), [])
    first_rows: list[Any] = next(batches, [])
    spec = resolve_columns(request, names, [names, *first_rows[:3]])
    columns = (
        [build_series([row[index] for row in rows]) for index in spec.positions.values()]
        for rows in chain([first_rows], batches)
    )
    return build_blocks(columns, spec)


def _build_query_error(cause: str) -> FileError:
    first_line = escape_controls(cause.partition("\n")[0])
    return FileError(f"{first_line}. Check the database, and that `query` is one SELECT statement.")

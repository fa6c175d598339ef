"""Keyword arguments that control how tables are read. The command line derives its options from these types."""

from collections.abc import Iterable, Mapping
from datetime import date
from typing import Annotated, TypedDict, cast

from driprec.errors import ParameterError, build_unknown_name_error


class ReadOptions(TypedDict, total=False):
    """Apply to every table of a call. None means the default."""

    user_column: Annotated[str | None, "The column that holds user ids."]
    item_column: Annotated[str | None, "The column that holds item ids."]
    domain_column: Annotated[str | None, "The column that holds domain names."]
    timestamp_column: Annotated[str | None, "The column that holds timestamps."]
    rating_column: Annotated[str | None, "The column that holds ratings."]
    event_column: Annotated[str | None, "The column that holds event types."]
    title_column: Annotated[str | None, "The column that holds item titles."]
    columns: Annotated[str | None, "Column names for a file with no header, such as user,item,rating."]
    encoding: Annotated[str | None, "The encoding of text files, such as cp1252. Default: UTF-8."]
    sheet: Annotated[str | None, "The sheet to read from an Excel workbook."]
    query: Annotated[str | None, "The SQL query to run on a SQLite or PostgreSQL source."]
    date_format: Annotated[str | None, "The strftime format of timestamps, such as %d/%m/%Y."]


class LogOptions(ReadOptions, total=False):
    """Adds the options that apply only to an interaction log."""

    min_rating: Annotated[float | None, "Drop rows rated below this."]
    min_user_rows: Annotated[int | None, "Drop the history of users who have fewer items than this."]
    min_item_rows: Annotated[int | None, "Drop items that have fewer users than this."]
    tried_on: Annotated[str | Iterable[str] | None, "Only these event types make a domain tried: purchase,play."]
    lapsed_after: Annotated[str | int | None, "A domain counts as untried again after this period, such as 365d."]
    as_of: Annotated[
        str | date | None, "The last day that the log covers. Default: its last day that is not an outlier."
    ]
    ignore_time: Annotated[bool | None, "Read the log without its timestamps."]


def validate_options(options: Mapping[str, object], schema: type[ReadOptions] = ReadOptions) -> ReadOptions:
    """Reject keys that `schema` does not declare, and return the options that apply to every table."""
    for name, value in options.items():
        if name not in schema.__annotations__:
            raise build_unknown_name_error("option", name, schema.__annotations__, name)
        if name in ReadOptions.__annotations__ and not isinstance(value, str | None):
            raise ParameterError(f"`{name}` must be a string, got {value!r}.", name, value)
    return cast(ReadOptions, {name: options[name] for name in options.keys() & ReadOptions.__annotations__})

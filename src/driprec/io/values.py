"""Converts raw values to ids, names, numbers and vectors."""

import math
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl

from driprec.errors import DataError, LimitError, log_warning
from driprec.io.schema import ID_ROLES, OTHER_PREFIX, VECTOR_PREFIX, Block
from driprec.utils.text import normalize_names

MAX_ID_BYTES = 2_000
MISSING_VALUES = ["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n", "-"]
"""Spellings of a missing number or timestamp, in lowercase. They are valid ids."""
NUMERIC_TYPES = dict.fromkeys(("rating", "score", "probability", "control_share"), pl.Float64) | {"rank": pl.Int64}
_NORMALIZED_ROLES = ("part", "group", "event")
_ROUNDED_ID = r"^-?\d(?:[.,]\d+)?E\+(?:1[1-9]|[2-9]\d)$|^-?\d\.\d{5,}[Ee]\+\d+$"
"""How a spreadsheet or a data frame exports a long id that it stored as a floating-point number."""


def format_value(value: Any) -> str | None:
    """Return a scalar as text, or None if it is missing. An integral float has no decimal point."""
    if type(value) is str or value is None:
        return value
    if isinstance(value, float | np.floating) and _get_exact_limit(type(value)) <= abs(float(value)) < math.inf:
        return f"{float(value):.16E}"  # matches _ROUNDED_ID
    if isinstance(value, float | np.floating | Decimal):
        return None if not math.isfinite(value) else str(int(value)) if value == int(value) else str(value)
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    return value.hex() if isinstance(value, bytes) else str(value)


def _get_exact_limit(float_type: Any) -> float:
    """Return the magnitude from which `float_type` cannot represent every integer."""
    return 2.0 ** (np.finfo(float_type).nmant + 1)


def convert_to_seconds(value: datetime) -> int:
    return math.floor(value.replace(tzinfo=value.tzinfo or UTC).timestamp())


def build_series(values: list[Any]) -> pl.Series:
    """Convert Python values, possibly of mixed types, without losing digits."""
    types = set(map(type, values)) - {type(None)}
    if types <= {str}:
        return pl.Series(values, dtype=pl.String)
    if types in ({float}, {date}):
        return pl.Series(values, dtype=pl.Float64 if float in types else pl.Date)
    if all(issubclass(kind, datetime) for kind in types):  # pandas.NaT is a datetime that does not equal itself
        seconds = [None if value is None or value != value else convert_to_seconds(value) for value in values]
        return (pl.Series(seconds, dtype=pl.Int64) * 1000).cast(pl.Datetime("ms"))
    if all(issubclass(kind, list | tuple | np.ndarray) for kind in types):
        lists = [None if value is None else [format_value(element) for element in value] for value in values]
        return pl.Series(lists, dtype=pl.List(pl.String))
    if any(issubclass(kind, list | tuple | set | dict) for kind in types):
        return pl.Series([{"placeholder": 0}] * len(values))  # a nested column is rejected by its type alone
    return pl.Series([format_value(value) for value in values], dtype=pl.String)


def find_missing(values: pl.Series) -> pl.Series:
    return values.cast(pl.String).str.strip_chars().str.to_lowercase().is_in(MISSING_VALUES).fill_null(True)


def convert_column(values: pl.Series, block: Block) -> pl.Series:
    """Convert `values` to the type of the role that it is named after, with nulls for empty values."""
    role = values.name
    if role == "vector":
        return _convert_vectors(values)
    if values.dtype == pl.List(pl.String) and role not in (*ID_ROLES, *NUMERIC_TYPES, *_NORMALIZED_ROLES):
        values = values.list.join(", ")
    if values.dtype.is_nested():
        if role.startswith(OTHER_PREFIX):
            return pl.Series(role, [None] * len(values), pl.String)
        raise DataError(f"its {role} column contains lists or objects. Give one scalar value in each row.")
    if role in NUMERIC_TYPES or role.startswith(VECTOR_PREFIX):
        return _convert_numbers(values, block)
    text = values if values.dtype == pl.String else _convert_to_text(values, block)
    if not block.is_plain and not values.dtype.is_integer():
        text = text.str.strip_chars()
        if role in ID_ROLES and (is_rounded := text.str.contains(_ROUNDED_ID)).any():
            raise _build_precision_error(text, is_rounded, block)
    lengths = text.str.len_bytes()
    if role in ID_ROLES and (lengths > MAX_ID_BYTES).any():
        raise LimitError(
            f"{block.describe_first(text, lengths > MAX_ID_BYTES)}…, longer than the limit of {MAX_ID_BYTES:,} bytes. "
            "Check that this is the right column."
        )
    if (lengths == 0).any():
        text = text.set(lengths == 0, None)
    return normalize_names(text) if role in _NORMALIZED_ROLES else text


def infer_numbers(text: pl.Series) -> pl.Series:
    """Return `text` as Float64 if every value is a number or missing. Codes such as 007 remain text."""
    numbers, is_invalid = _parse_numbers(text)
    if not numbers.count() or text.str.contains(r"^(?:\+\d+$|0\d|\d{16})").any():
        return text
    if 0 < is_invalid.sum() < numbers.count() / 4:
        name, value = text.name.removeprefix(OTHER_PREFIX), text.filter(is_invalid)[0]
        log_warning(f"The column {name!r} is read as text, because {value[:60]!r} is not a number.")
    return text if is_invalid.any() else numbers


def _parse_numbers(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the numbers, and a mask of the values that are neither finite numbers nor missing."""
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() > text.null_count():
        value = pl.first().str.replace("\N{MINUS SIGN}", "-")
        plain = (
            pl.when(value.str.contains(r"^-?[1-9]\d{0,2},\d{3}$"))  # a decimal or a thousands separator
            .then(None)
            .when(value.str.contains(r"^-?\d{1,3}(?:,\d{3})+(?:\.\d+)?$"))
            .then(value.str.replace_all(",", ""))
            .when(value.str.contains(r"^-?\d{1,3}(?:[.\s]\d{3})+,\d+$"))
            .then(value.str.replace_all(r"[.\s]", "").str.replace(",", "."))
            .otherwise(value.str.replace(",", "."))
        )
        numbers = text.to_frame().select(plain.cast(pl.Float64, strict=False)).to_series().alias(text.name)
    is_invalid = ~numbers.is_finite().fill_null(False)
    return numbers.fill_nan(None), is_invalid & ~find_missing(text) if is_invalid.any() else is_invalid


def _convert_to_text(values: pl.Series, block: Block) -> pl.Series:
    if values.dtype.is_float():
        values = values.fill_nan(None)
        is_rounded = values.abs() >= _get_exact_limit(values.clear().to_numpy().dtype)
        if values.name in ID_ROLES and is_rounded.any():
            raise _build_precision_error(values, is_rounded, block)
    try:
        text = values.cast(pl.String)
    except pl.exceptions.PolarsError as error:
        raise DataError(f"its {values.name} column contains {values.dtype} values. Convert it to text.") from error
    if values.dtype.is_float():
        integers = values.cast(pl.Int64, strict=False)
        return integers.cast(pl.String).zip_with((integers == values).fill_null(False), text)
    return text.str.replace(r"\.0*$", "") if values.dtype.is_decimal() else text


def _build_precision_error(values: pl.Series, mask: pl.Series, block: Block) -> DataError:
    return DataError(
        f"{block.describe_first(values, mask)}, which lost digits when it was stored as a number. "
        "Export the ids again as text."
    )


def _convert_numbers(values: pl.Series, block: Block) -> pl.Series:
    if values.dtype.is_numeric() or values.dtype == pl.Boolean:
        numbers = values.cast(pl.Float64).fill_nan(None)
        is_invalid = numbers.is_infinite()
    else:
        numbers, is_invalid = _parse_numbers(_convert_to_text(values, block).str.strip_chars())
    if values.name == "rank":
        is_invalid |= (numbers != numbers.floor()) | (numbers.abs() > 2.0**53)
    if is_invalid.any():
        example = "12" if values.name == "rank" else "4.5"
        raise DataError(f"{block.describe_first(values, is_invalid)}. Write it as a plain number, such as {example}.")
    return numbers.cast(NUMERIC_TYPES.get(values.name, pl.Float32))


def _convert_vectors(values: pl.Series) -> pl.Series:
    """Accept lists, and text such as "[0.1, 0.2]" or "0.1 0.2". Elements that are not numbers become null."""
    try:
        if not values.dtype.is_nested():
            values = values.cast(pl.String).str.extract_all(r"[^\s,;|\[\]{}()]+")
        return values.cast(pl.List(pl.Float32), strict=False)
    except pl.exceptions.PolarsError as error:
        raise DataError("its vector column does not contain lists of numbers. Give one list in each row.") from error

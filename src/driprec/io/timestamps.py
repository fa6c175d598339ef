"""The timestamp parser of every interface. Results are Unix seconds, and a time with no zone is in UTC.

A column has one form: a Unix time unit, or a date format that may be followed by a time of day.
"""

import re
from collections import Counter
from contextlib import suppress
from datetime import datetime

import polars as pl

from driprec.data.activity import DAY
from driprec.errors import DataError, ParameterError
from driprec.io.schema import Block
from driprec.io.values import MISSING_VALUES, convert_to_seconds, find_missing, format_value

_MIN_SECONDS, _MAX_SECONDS = -5_364_662_400, 7_258_118_399  # the years 1800 to 2199
_MIN_UNIX_SECONDS = 10**8
"""A smaller number, which would be before March 1973, is more likely a counter or a spreadsheet's day number."""
_UNIX_UNITS = {"seconds": 1, "milliseconds": 10**3, "microseconds": 10**6, "nanoseconds": 10**9}
_SAMPLE_SIZE = 100
_HINT = "Correct it, give the format with `date_format` (such as '%d/%m/%Y %H:%M'), or use `ignore_time`."

_NUMBER = r"^-?[0-9]{1,19}(?:\.[0-9]*)?$"
_COMPACT_DATE = re.compile(r"(?:19|20)\d\d(?:(?:0[1-9]|1[0-2])[0-3]\d(?:[0-2]\d(?:[0-5]\d){0,2})?)?")
_COMPACT_FORMATS = {4: "%Y", 8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_TIME = (
    r"(?:(?P<gap>T|,? {1,2})\d\d?:\d\d(?P<seconds>:\d\d(?:\.\d+)?)?(?P<meridiem> ?[AaPp][Mm])?"
    r"(?:(?P<utc> ?(?:Z|UTC|GMT))|(?P<offset> ?[+-]\d\d(?::?\d\d)?))?)?"
)
_DATE_FORMATS = {
    re.compile(pattern + _TIME, re.ASCII): formats
    for pattern, formats in {
        r"\d{4}(?P<sep>[-/.])\d\d?(?P=sep)\d\d?": ["%Y{0}%m{0}%d"],
        r"\d{8}(?P<sep>)": ["%Y%m%d"],
        r"\d{4}(?P<sep>-)\d\d$": ["%Y-%m"],
        r"\d\d?(?P<sep>[-/.])\d\d?(?P=sep)\d{4}": ["%d{0}%m{0}%Y", "%m{0}%d{0}%Y"],
        r"\d\d?(?P<sep>[-/.])\d\d?(?P=sep)\d\d": ["%d{0}%m{0}%y", "%m{0}%d{0}%y", "%y{0}%m{0}%d"],
        r"\d\d?(?P<sep>[- ])[A-Za-z]{3,9}(?P=sep)\d{4}": ["%d{0}%B{0}%Y"],
        r"\d\d?(?P<sep>[- ])[A-Za-z]{3,9}(?P=sep)\d\d": ["%d{0}%B{0}%y"],
        r"[A-Za-z]{3,9} \d\d?(?P<sep>,? )\d{4}": ["%B %d{0}%Y"],
    }.items()
}


def parse_timestamp(value: object, parameter: str = "timestamp") -> int | None:
    """Parse one value as a column of that value would be parsed. Return None if it is missing."""
    text = (format_value(value) or "").strip()
    if text.lower() in MISSING_VALUES:
        return None
    forms = _detect_forms(text)[0]
    seconds: set[int] = set()
    if forms == ("%Y-%m-%d",):  # ISO 8601 and Unix times avoid the fixed cost of Polars calls
        with suppress(ValueError):
            seconds = {convert_to_seconds(datetime.fromisoformat(text))}
    elif forms and forms[0] in _UNIX_UNITS:
        seconds = {int(text.partition(".")[0]) // _UNIX_UNITS[forms[0]]}
    seconds = seconds or {_parse_form(pl.Series([text]), form)[0] for form in forms} - {None}
    if len(seconds) == 1 and _MIN_SECONDS <= (result := seconds.pop()) <= _MAX_SECONDS:
        return result
    raise ParameterError(
        f"`{parameter}` {text[:60]!r} is not a date from 1800 to 2199 in an unambiguous form. Write it as 2025-03-01.",
        parameter,
        value,
    )


def parse_day(value: object, parameter: str) -> int:
    """Return days since 1970. A day starts at midnight UTC, and includes that instant."""
    seconds = parse_timestamp(value, parameter)
    if seconds is None or seconds % DAY:
        message = f"`{parameter}` must be a whole day from midnight UTC, such as 2025-03-01, got {value!r}."
        raise ParameterError(message, parameter, value)
    return seconds // DAY


class TimestampParser:
    """Parses the timestamp column of one source. Call `detect_form` on each block before `parse_block`."""

    def __init__(self, date_format: str | None) -> None:
        self._date_format = date_format
        self._forms: tuple[str, ...] = ()
        self._example = ""

    @property
    def is_ambiguous(self) -> bool:
        """Whether the values so far are valid under several orders of day, month and year."""
        return len(self._forms) > 1

    def detect_form(self, block: Block) -> None:
        if "timestamp" not in block.frame or self._date_format or len(self._forms) == 1:
            return
        values = _prepare_values(block.frame["timestamp"]).drop_nulls()
        if values.dtype.is_temporal():
            return
        if not self._forms:
            sample = values.gather_every(len(values) // _SAMPLE_SIZE + 1).cast(pl.String).str.strip_chars()
            if not any(_detect_forms(text)[0] for text in sample):
                sample = values.filter(~find_missing(values))[:_SAMPLE_SIZE].cast(pl.String).str.strip_chars()
            forms = {text: _detect_forms(text)[0] for text in sample}
            for self._forms, _ in Counter(filter(None, map(forms.get, sample))).most_common(1):
                self._example = next(text for text in sample if forms[text] == self._forms)
        if self.is_ambiguous:
            null_counts = {form: _parse_form(values, form).null_count() for form in self._forms}
            self._forms = tuple(form for form in self._forms if null_counts[form] == min(null_counts.values()))

    def parse_block(self, block: Block) -> pl.Series:
        raw_values = block.frame["timestamp"]
        values = _prepare_values(raw_values)
        if values.dtype.is_temporal():
            seconds, problem = _mask_out_of_range(values.dt.epoch("s")), "is outside the years 1800 to 2199"
            if (values.dt.epoch("s").abs() > 10**12).any():  # Polars panics when it formats such a date
                raw_values = values.to_physical()
        elif self._date_format:
            seconds = _parse_explicit_format(values, self._date_format)
            problem = f"is not a time from 1800 to 2199 in the format {self._date_format!r}"
        elif self._forms:
            seconds, *alternatives = (_parse_form(values, form) for form in self._forms)
            problem = f"is not a time from 1800 to 2199 in the column's form ({self._example!r})"
            for alternative in alternatives:
                if (is_different := seconds != alternative).any():
                    location = block.describe_first(raw_values, is_different)
                    raise DataError(f"{location}, where the day or the month may come first. {_HINT}", "date_format")
        else:
            seconds, problem = pl.Series([None] * len(values), dtype=pl.Int64), "is in no recognised form"
        if seconds.has_nulls() and (is_invalid := seconds.is_null() & ~find_missing(raw_values)).any():
            raise DataError(f"{block.describe_first(raw_values, is_invalid)}, which {problem}. {_HINT}", "date_format")
        return seconds.alias("timestamp")


def _prepare_values(values: pl.Series) -> pl.Series:
    """Return `values` as dates, integers or text."""
    if values.dtype.is_nested() or values.dtype in (pl.Binary, pl.Duration, pl.Time):
        raise DataError(f"its timestamp column contains {values.dtype.base_type()} values. {_HINT}")
    if values.dtype.is_float():
        return values.cast(pl.Int64, strict=False)
    return values if values.dtype.is_temporal() or values.dtype.is_integer() else values.cast(pl.String)


def _detect_forms(text: str) -> tuple[tuple[str, ...], str]:
    """Return the forms that `text` may have, and the format of its time of day."""
    if re.match(_NUMBER, text):
        if _COMPACT_DATE.fullmatch(text) and len(text) in _COMPACT_FORMATS:
            return (_COMPACT_FORMATS[len(text)],), ""
        if _COMPACT_DATE.fullmatch(text) and text.startswith("20"):  # %Y%m%d%H, or Unix seconds after 2033
            return (), ""
        magnitude = abs(int(text.partition(".")[0]))
        return tuple(unit for unit, scale in _UNIX_UNITS.items() if 1 <= magnitude // scale // 10**8 < 1000), ""
    for pattern, formats in _DATE_FORMATS.items():
        if match := pattern.fullmatch(text):
            parts, time_format = match.groupdict(""), ""
            if parts["gap"]:
                time_format = (
                    parts["gap"] + ("%I:%M" if parts["meridiem"] else "%H:%M") + ":%S%.f" * bool(parts["seconds"])
                )
                time_format += re.sub(r"\S+", "%p", parts["meridiem"]) + parts["utc"]
                time_format += re.sub(r"\S+", "%#z", parts["offset"])
            return tuple(date_format.format(parts["sep"]) for date_format in formats), time_format
    return (), ""


def _parse_form(values: pl.Series, form: str) -> pl.Series:
    """Return the seconds of each value, or null where it does not have `form`."""
    if form in _UNIX_UNITS:
        seconds = _parse_integers(values) // _UNIX_UNITS[form]
        return _mask_out_of_range(seconds.set(seconds.abs() < _MIN_UNIX_SECONDS, None))
    text = values.cast(pl.String).str.strip_chars()
    seconds = pl.Series(dtype=pl.Int64).clear(len(text))
    is_pending = ~find_missing(text)
    while is_pending.any():  # one pass for each format of the time of day, until a value does not fit
        index = is_pending.arg_true()[0]
        seconds = seconds.fill_null(_parse_format(text.set(~is_pending, None), form + _detect_forms(text[index])[1]))
        is_pending &= seconds.is_null()
        if is_pending[index]:
            break
    return seconds


def _parse_integers(values: pl.Series) -> pl.Series:
    integers = values.cast(pl.Int64, strict=False)
    if values.dtype != pl.String or integers.null_count() == values.null_count():
        return integers
    text = values.str.strip_chars()
    return text.set(~text.str.contains(_NUMBER), None).str.replace(r"\..*", "").cast(pl.Int64, strict=False)


def _parse_explicit_format(values: pl.Series, date_format: str) -> pl.Series:
    if date_format == "%s":
        return _mask_out_of_range(_parse_integers(values))
    text = values.cast(pl.String).str.strip_chars()
    if "%Z" in date_format:  # Polars ignores zone names, which are ambiguous, so only names of UTC are accepted
        text, date_format = text.str.replace(r"GMT|Z$", "UTC"), date_format.replace("%Z", "UTC")
    return _parse_format(text, date_format.replace(".%f", "%.f"))


def _parse_format(text: pl.Series, date_format: str) -> pl.Series:
    if re.fullmatch(r"(?:%[YymdHMS])+", date_format):  # without separators, every field must have its full width
        text = text.set(text.str.len_bytes() != len(date_format) + 2 * ("%Y" in date_format), None)
    if re.search("%[HI]", date_format) and "%M" not in date_format:  # Polars requires minutes with hours
        text, date_format = text + " 00", date_format + " %M"
    try:
        return _mask_out_of_range(text.str.to_datetime(date_format, time_unit="ms", strict=False).dt.epoch("s"))
    except pl.exceptions.PolarsError:  # an invalid format matches no value
        return pl.Series(dtype=pl.Int64).clear(len(text))


def _mask_out_of_range(seconds: pl.Series) -> pl.Series:
    is_outside = ~seconds.is_between(_MIN_SECONDS, _MAX_SECONDS)
    return seconds.set(is_outside, None) if is_outside.any() else seconds

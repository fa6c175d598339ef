from datetime import UTC, date, datetime, timedelta, timezone

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from driprec.errors import DataError, ParameterError
from driprec.io.reader import read_table
from driprec.io.timestamps import parse_day, parse_timestamp

INSTANT = datetime(2024, 1, 31, 14, 5, tzinfo=UTC)
SECONDS, MIDNIGHT = 1706709900, 1706659200
ISO_FORMS = [
    *("2024-01-31T14:05:00", "2024-01-31 14:05", "2024-01-31T14:05:00.123Z", "2024-01-31 14:05:00 UTC"),
    *("2024-01-31T15:05:00+01:00", "2024-01-31 15:05:00+01", "2024-01-31 08:35:00 -0530", "2024-1-31 2:05 PM"),
    INSTANT.astimezone(timezone(timedelta(hours=-5))),
]
OTHER_FORMS = [
    *(SECONDS * scale for scale in (1, 1000, 10**6, 10**9)),
    *(SECONDS + 0.5, f" {SECONDS}.0 ", 20240131140500, "202401311405", pd.Timestamp(INSTANT)),
    *("2024/1/31 14:05", "31.01.2024 14:05", "31 Jan 2024 14:05", "January 31, 2024, 2:05 PM"),
    *("1/31/2024 2:05:00 PM", "1/31/24 14:05"),
]


def read_seconds(source, **options):
    table = [{"timestamp": value} for value in source] if isinstance(source, list) else source
    return read_table(table, ["timestamp"], (), options, block_rows=16)["timestamp"].to_list()


def format_csv(values):
    return "user,timestamp\n" + "".join(f"u,{value}\n" for value in values)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((value, SECONDS) for value in (*ISO_FORMS, *OTHER_FORMS)),
        *((value, MIDNIGHT) for value in ("2024-01-31", 20240131, "20240131", "31-Jan-24", date(2024, 1, 31))),
        *((value, MIDNIGHT - 30 * 86_400) for value in (2024, "2024-01", "01/01/2024")),
        ("1960-01-01", -315619200),
        (-315619200, -315619200),
        *((value, None) for value in ("", "NULL", float("nan"), pd.NaT, pd.NA)),
    ],
)
def test_scalar_and_column_parsers_agree(value, expected):
    assert read_seconds([value, None]) == [expected, None]
    assert parse_timestamp(value) == expected


@pytest.mark.parametrize(
    "value",
    [
        *("01/02/2024", "24-01-13", "2024-02-30", "9999-12-31", "1.70671E+12", "soon", "2024-01-31 14:05 PST"),
        *(47, 0, 45296.5, 202501, 2025102009, 20251340, 10**10, 10**30, True, datetime(9999, 12, 31), date(1, 1, 1)),
    ],
)
def test_scalar_and_column_parsers_reject_the_same_values(value):
    with pytest.raises(DataError, match=r"row 1 has the timestamp .*`date_format`.*`ignore_time`"):
        read_seconds([value])
    with pytest.raises(ParameterError, match="`since`"):
        parse_timestamp(value, "since")


def test_parse_day_requires_midnight():
    assert parse_day("2024-01-31", "since") == parse_day(20240131, "since") == MIDNIGHT // 86_400
    for value in ("2024-01-31T14:05", ""):
        with pytest.raises(ParameterError, match="`since` must be a whole day"):
            parse_day(value, "since")


def test_time_of_day_and_zone_may_vary_within_a_column():
    assert read_seconds([*ISO_FORMS, "2024-01-31"]) == [SECONDS] * len(ISO_FORMS) + [MIDNIGHT]


@pytest.mark.parametrize("index", [0, 1200])
@pytest.mark.parametrize(
    ("value", "misfit"),
    [
        ("2024-01-31", 47),
        ("2024-01-31", SECONDS),
        ("2024-01-31", "31/01/2024"),
        (SECONDS, 47),
        (SECONDS, SECONDS * 1000),
        (SECONDS * 1000, SECONDS),
        (20240131, 2024131),
    ],
)
def test_value_in_another_form_is_reported_with_its_line(write_file, value, misfit, index):
    values = [value] * 1200
    values.insert(index, misfit)
    with pytest.raises(DataError, match=f"line {index + 2} has the timestamp '{misfit}'.*form \\('{value}'\\)"):
        read_seconds(write_file(format_csv(values)))


@pytest.mark.parametrize("index", [0, 1200])
def test_one_date_anywhere_in_a_file_determines_the_order(write_file, index):
    values = ["01/02/2024"] * 1200
    values.insert(index, "31/01/2024")
    assert sorted(read_seconds(write_file(format_csv(values)))) == [MIDNIGHT] + [MIDNIGHT + 86_400] * 1200


def test_conflicting_orders_are_rejected():
    with pytest.raises(DataError, match=r"row \d has the timestamp"):
        read_seconds(["13/01/2024", "01/13/2024"])


@pytest.mark.parametrize(
    ("value", "date_format", "expected"),
    [
        ("01/02/2024", "%d/%m/%Y", MIDNIGHT + 86_400),
        (2024013114, "%Y%m%d%H", SECONDS - 300),
        (202401, "%Y%m", MIDNIGHT - 30 * 86_400),
        (45296, "%s", 45296),
        ("31/01/2024 14:05 GMT", "%d/%m/%Y %H:%M %Z", SECONDS),
        ("31/01/2024 14:05:00.25", "%d/%m/%Y %H:%M:%S.%f", SECONDS),
        (INSTANT, "%d/%m/%Y", SECONDS),
    ],
)
def test_explicit_format_is_applied_to_text_and_numbers(value, date_format, expected):
    assert read_seconds([value], date_format=date_format) == [expected]


@pytest.mark.parametrize(
    ("value", "date_format"),
    [
        (SECONDS, "%d/%m/%Y"),
        ("2024-01-31", "%d/%m/%Y"),
        (20240131, "%Y%m%d%H"),
        ("31/01/2024 14:05 PST", "%d/%m/%Y %H:%M %Z"),
        ("31/01/2024 14:05 IST", "%d/%m/%Y %H:%M %Z"),
        *(("01/02/2024", date_format) for date_format in ("%Q", "day", "%")),
    ],
)
def test_explicit_format_has_no_fallback(value, date_format):
    with pytest.raises(DataError, match=f"row 1 has the timestamp '{value}'.* in the format"):
        read_seconds([value], date_format=date_format)


@pytest.mark.parametrize("zone", ["+05:30", "-03:30", "Asia/Tokyo"])
def test_native_timestamps_are_read_in_any_zone(tmp_path, zone):
    frame = pd.DataFrame({"time": pd.to_datetime([INSTANT]).tz_convert(zone)})
    frame["updated"] = frame["time"]
    frame.to_parquet(tmp_path / "log.parquet")
    for source in (frame, pa.table(frame), tmp_path / "log.parquet"):
        assert read_seconds(source) == [SECONDS]


def test_native_dates_and_unsigned_integers_are_read():
    assert read_seconds(pl.DataFrame({"date": [INSTANT.date()]})) == [MIDNIGHT]
    assert read_seconds(pl.DataFrame({"ts": [SECONDS]}, schema={"ts": pl.UInt32})) == [SECONDS]


@pytest.mark.parametrize("values", [pa.array([date(9999, 12, 31)]), pa.array([2**62], pa.timestamp("ms"))])
def test_native_timestamps_have_the_same_range_as_text(tmp_path, values):
    pq.write_table(pa.table({"time": values}), tmp_path / "log.parquet")
    with pytest.raises(DataError, match=r"row 1 .*outside the years 1800 to 2199"):
        read_seconds(tmp_path / "log.parquet")

"""Undated rows, outlying rows and the as-of date of a log."""

import numpy as np
import polars as pl
import pytest

from driprec.data.activity import DAY, UNDATED_DAY
from driprec.errors import DripError
from driprec.io.interactions import read_interactions, read_log, read_measurement_log
from driprec.io.timestamps import parse_day

LAST_DAY = parse_day("2025-09-30", "as_of")
ROWS = [
    {"user": f"u{index % 50:02}", "item": index, "domain": "books", "timestamp": (LAST_DAY - index // 10) * DAY}
    for index in range(2000)
]


def build_row(day, domain="games", user="u00"):
    return {"user": user, "item": "new", "domain": domain, "timestamp": None if day is None else day * DAY}


def test_undated_row_is_history_and_other_rows_keep_their_times(caplog):
    log = read_interactions([*ROWS, build_row(None)], lapsed_after="30d")
    assert sorted(log.histories.first_time) == [UNDATED_DAY * DAY, *sorted(row["timestamp"] for row in ROWS)]
    assert (log.activity.start, log.as_of) == (LAST_DAY - 199, LAST_DAY)
    assert log.histories.tried[0].tolist() == [True, True]
    assert log.truncate_at(LAST_DAY - 100).histories.seen[0].tolist() == [True, True]
    assert "1 row(s) have no timestamp" in caplog.text


def test_undated_source_before_a_dated_one_is_history(caplog):
    undated = pl.DataFrame(ROWS).select("user", "item", domain=pl.lit("games"))
    log = read_log([undated, ROWS], {}, block_rows=16)
    is_undated = log.histories.last_time == UNDATED_DAY * DAY
    assert is_undated.tolist() == (log.histories.get_domain_indices() == 1).tolist()
    assert "2,000 row(s) have no timestamp" in caplog.text


def test_log_with_only_empty_timestamps_is_undated(caplog):
    log = read_interactions([build_row(None)])
    assert (log.as_of, log.histories.first_time, caplog.text) == (None, None, "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time\nu,1,books,01/02/2024", "line 2 .*day or the month"),
        ("time\nu,1,books,2024-01-31\nu,1,books,soon", "line 3 .*`ignore_time`"),
        ("date,time\nu,1,books,1,2", "`timestamp_column`"),
    ],
)
def test_unreadable_timestamps_are_an_error_unless_ignored(write_file, text, message):
    path = write_file("user,item,domain," + text)
    with pytest.raises(DripError, match=message):
        read_interactions(path)
    assert read_interactions(path, ignore_time=True).activity is None


@pytest.mark.parametrize(("offsets", "date"), [([427], "2026-12-01"), ([5, 90, 91, 20_000], "2025-10-05")])
def test_outlying_rows_do_not_move_the_as_of_date(caplog, offsets, date):
    log = read_interactions([*ROWS, *(build_row(LAST_DAY + offset) for offset in offsets)], lapsed_after="10d")
    assert log.as_of == log.histories.last_time.max() // DAY == LAST_DAY
    assert log.histories.tried.sum(axis=0).tolist() == [50, 1]
    assert f"Outlying rows dated {date}" in caplog.text


def test_stall_of_the_dominant_domain_does_not_turn_other_rows_into_outliers(caplog):
    days = np.r_[np.arange(-200, -10).repeat(100), np.arange(-200, 1).repeat(2)]
    domains = np.repeat(["books", "games"], [19_000, 402])
    indices = np.arange(len(days))
    table = pl.DataFrame({"user": indices % 500, "item": indices, "domain": domains, "time": (LAST_DAY + days) * DAY})
    log = read_interactions(table)
    assert (log.as_of, log.activity.find_stalled_domains(), caplog.text) == (LAST_DAY, {0: LAST_DAY - 11}, "")


def test_rows_after_an_explicit_as_of_date_only_mark_domains_as_tried():
    rows = [*ROWS, build_row(LAST_DAY - 50), build_row(LAST_DAY, user="u01"), build_row(LAST_DAY, "music")]
    for lapsed_after in (None, "30d"):
        log = read_interactions(rows, as_of="2025-09-20", lapsed_after=lapsed_after)
        assert log.as_of == log.activity.days.max() == log.histories.last_time.max() // DAY == LAST_DAY - 10
        assert (log.catalog.domains, log.histories.matrix.nnz) == (("books", "games"), 1901)
        assert (log.histories.tried[1, 1], log.histories.seen[1, 1]) == (True, False)


def test_explicit_as_of_date_overrides_outlier_detection(caplog):
    log = read_interactions([*ROWS, build_row(LAST_DAY + 92)], as_of="2025-12-31")
    assert (log.as_of, log.histories.last_time.max(), caplog.text) == (LAST_DAY + 92, (LAST_DAY + 92) * DAY, "")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"as_of": "2020-01-01"}, "No row is dated"), ({"as_of": "2025-01-01", "ignore_time": True}, "needs times")],
)
def test_unusable_as_of_date_is_rejected(options, message):
    with pytest.raises(DripError, match=message):
        read_interactions(ROWS, **options)


def test_rows_of_measured_domains_are_not_outliers():
    rows = [*ROWS, build_row(LAST_DAY + 40), build_row(LAST_DAY + 400, "music")]
    for data in (rows, read_interactions(rows)):
        log = read_measurement_log(data, ["GAMES"], LAST_DAY + 1)
        assert log.as_of == LAST_DAY + 40
        assert np.argwhere(log.activity.find_active(LAST_DAY + 1, log.activity.end)).tolist() == [[0, 1]]

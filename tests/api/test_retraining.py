"""The as-of date and the stalled-feed check, and ordinary logs that they must not refuse."""

from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import planted
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import driprec
from driprec.api.retraining import check_accuracy
from driprec.errors import CheckError, ParameterError
from driprec.runtime.metadata import Validation

DAY = 86_400
END = int(datetime(2026, 1, 1, tzinfo=UTC).timestamp())
IS_GAMES, AGE_DAYS = pl.col("domain") == "games", (END - pl.col("timestamp")) // DAY
FIT = ("fit", "log.csv", "--effort", "fast", "-o", "model.drip")


def build_events():
    """Return the planted rows with timestamps that are uniform over 2024 and 2025."""
    events = planted.get_platform().events
    return events.with_columns(timestamp=END - np.random.default_rng(0).integers(1, 731 * DAY, len(events)))


ORDINARY_LOGS = {
    "seasonal service": lambda events: events.filter(~IS_GAMES | (AGE_DAYS % 365).is_between(120, 210)),
    "small service with quiet weeks": lambda events: events.filter(
        ~IS_GAMES | ((AGE_DAYS // 7 % 5 > 2) & (pl.int_range(pl.len()) % 10 == 0))
    ),
    "yearly timestamps": lambda events: events.with_columns(
        timestamp=pl.datetime(2025 - pl.col("timestamp") % 6, 1, 1).dt.epoch("s")
    ),
    "sparse first year": lambda events: events.filter((AGE_DAYS < 365) | (pl.int_range(pl.len()) % 200 == 0)),
}


@pytest.mark.parametrize("name", ORDINARY_LOGS)
def test_ordinary_log_fits_and_refits_over_last_weeks_model(drip, name):
    events = ORDINARY_LOGS[name](build_events())
    last_day = datetime.fromtimestamp(events["timestamp"].max(), UTC).date()
    for rows in (events.filter(AGE_DAYS >= 7), events, events):
        rows.write_csv("log.csv")
        status, _, messages = drip(*FIT)
        assert status == 0, messages
    assert f"Last day   {last_day}" in drip("info", "model.drip")[1]


@pytest.mark.parametrize("stray_row_count", [0, 1])
def test_stalled_domain_is_refused_until_it_is_accepted_once(drip, stray_row_count):
    events = build_events()
    events.filter(AGE_DAYS >= 30).write_csv("log.csv")
    assert drip(*FIT)[0] == 0
    previous = Path("model.drip").read_bytes()
    stray_rows = events.filter(IS_GAMES, AGE_DAYS == 2).head(stray_row_count)
    pl.concat([events.filter(~IS_GAMES | (AGE_DAYS >= 31)), stray_rows]).write_csv("log.csv")
    assert "The rows of games stop on 2025-11-30" in drip("inspect", "log.csv")[1]
    status, _, messages = drip(*FIT)
    assert status == 2
    assert "the rows of games stop on 2025-11-30" in messages
    assert "pass --allow-drop" in messages
    assert Path("model.drip").read_bytes() == previous
    assert drip(*FIT, "--allow-drop")[0] == 0
    assert drip(*FIT)[0] == 0


@pytest.mark.parametrize("columns", [pl.exclude("timestamp"), [pl.exclude("timestamp"), pl.lit("").alias("time")]])
def test_export_that_lost_its_timestamps_is_refused(timed_model, columns):
    with pytest.raises(CheckError, match="the log has no timestamps"):
        driprec.fit(planted.get_timed_platform().events.select(columns), compare=timed_model)


def test_ignore_time_replaces_a_dated_model(drip):
    build_events().write_csv("log.csv")
    assert [drip(*FIT, *options)[0] for options in ((), ("--ignore-time",))] == [0, 0]


def test_stalled_domain_is_refused_against_a_model_that_does_not_record_activity(timed_model):
    domains = [domain.model_copy(update={"is_stalled": None}) for domain in timed_model.info.domains]
    previous = driprec.Model(
        replace(timed_model.state, metadata=timed_model.info.model_copy(update={"domains": domains}))
    )
    with pytest.raises(CheckError, match="the rows of games stop on 2025-12-11"):
        driprec.fit(planted.get_timed_platform().events.filter(~IS_GAMES | (AGE_DAYS >= 20)), compare=previous)


@pytest.mark.parametrize("timestamp", ["2026-04-01", "2150-01-01"])
def test_history_row_does_not_move_the_as_of_date(timed_model, caplog, timestamp):
    history = [{"user": "new", "domain": "books", "item": "1", "timestamp": timestamp}]
    actual = timed_model.audience("games", history=history).filter(pl.col("user") != "new")
    assert_frame_equal(actual.drop("rank"), timed_model.audience("games").drop("rank"), rel_tol=1e-4)
    assert f"dated up to {timestamp}" in caplog.text


@pytest.mark.parametrize("stores_users", [True, False])
def test_history_moves_the_as_of_date_only_if_it_continues_the_log(timed_model, stores_users):
    events = planted.get_timed_platform().events
    later_rows = events.filter(AGE_DAYS < 20).with_columns(pl.col("timestamp") + 20 * DAY)
    outlier = later_rows.head(1).with_columns(pl.col("timestamp") + 300 * DAY)
    model, earlier_rows = (timed_model, events.clear()) if stores_users else (timed_model.without_users(), events)
    for rows, expected in ((later_rows, "2026-01-20"), (later_rows.gather_every(10), "2025-12-31")):
        audience = model.audience("games", history=pl.concat([earlier_rows, rows, outlier]), control=0.2)
        assert audience["as_of"][0] == expected


def test_as_of_sets_the_date_of_an_audience(timed_model):
    default, same, later = (timed_model.audience("games", as_of=day) for day in (None, "2025-12-31", "2026-04-01"))
    assert same.equals(default)
    assert later["probability"].sum() < 0.9 * default["probability"].sum()
    with pytest.raises(ParameterError, match="precedes the model's as-of date, 2025-12-31"):
        timed_model.audience("games", as_of="2025-12-30")


def test_outlying_row_does_not_move_the_stored_as_of_date(drip):
    events = build_events()
    pl.concat([events, events.head(1).with_columns(timestamp=pl.lit(END + 334 * DAY, pl.Int64))]).write_csv("log.csv")
    assert "2026-12-01" in drip(*FIT)[2]
    assert "Last day   2025-12-31" in drip("info", "model.drip")[1]
    assert drip(*FIT, "--as-of", "2025-12-24")[0] == 0
    assert "Last day   2025-12-24" in drip("info", "model.drip")[1]


@pytest.mark.parametrize(
    ("changes", "is_refused"),
    [
        ({"ndcg": 0.2}, True),
        ({"ndcg": 0.31}, False),
        ({"ndcg": 0.2, "popularity_ndcg": 0.05}, False),
        ({"ndcg": 0.4, "popularity_ndcg": 0.3}, False),
        ({"ndcg": 0.2, "horizon_days": 30}, True),
        ({"ndcg": 0.2, "popularity_ndcg": 0.05, "horizon_days": 30}, False),
        ({"ndcg": 0.2, "protocol": "hidden-domains"}, False),
    ],
)
def test_dated_accuracy_is_refused_only_if_it_and_its_lead_over_popularity_fall(model, changes, is_refused):
    figures = {"ndcg": 0.4, "popularity_ndcg": 0.1, "error": 0.001, "gain_error": 0.001}
    validation = Validation(users=500, protocol="later-adoption", horizon_days=90, **figures)
    with pytest.raises(CheckError, match=r"NDCG@20 fell from 0\.4000") if is_refused else nullcontext():
        check_accuracy(model.info.model_copy(update={"validation": validation}), validation.model_copy(update=changes))

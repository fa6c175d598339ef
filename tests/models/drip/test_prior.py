"""What the default model learns from timestamps."""

import numpy as np
import planted
import polars as pl
import pytest

import driprec
from driprec.data.activity import DAY
from driprec.models.drip.prior import fit_time_priors
from driprec.models.snapshots import Timeline
from driprec.pipeline import build_training_data


def test_recent_items_outrank_formerly_popular_items():
    events = planted.get_timed_platform().events
    is_late = pl.col("timestamp") > pl.col("timestamp").quantile(0.8)
    events = events.with_columns(item=pl.when(is_late).then("new" + pl.col("item")).otherwise("item"))
    dated, undated = driprec.fit(events), driprec.fit(events, ignore_time=True)

    def compute_new_share(model, users):
        return model.recommend(users, k=5)["item"].str.starts_with("new").mean()

    users = events.filter(~is_late.any().over("user"))["user"].unique().sort()[:300]
    assert compute_new_share(dated, users) > 0.9
    assert compute_new_share(undated, users) < 0.3
    assert compute_new_share(dated, ["unknown"]) == 1
    assert compute_new_share(undated, ["unknown"]) == 0


def test_prior_learns_the_items_by_which_users_enter_a_domain():
    events = planted.get_timed_platform().events.sort("timestamp")
    entry_time = pl.col("timestamp").min().over("user", "domain")
    is_entry = (pl.col("timestamp") == entry_time) & (entry_time > pl.col("timestamp").min().over("user"))
    is_first_domain = entry_time == pl.col("timestamp").min().over("user")
    item = pl.when(is_entry).then(pl.lit("trailer")).when(is_first_domain & (pl.int_range(pl.len()) % 3 == 0))
    log = driprec.read_interactions(events.with_columns(item=item.then(pl.lit("classic")).otherwise("item")))
    timeline = Timeline(build_training_data(log))
    logits = fit_time_priors(timeline, timeline.build_snapshots(), 0)[-1].item_logits
    is_trailer, is_classic = ((log.catalog.items == name).to_numpy() for name in ("trailer", "classic"))
    assert (log.histories.count_item_users()[is_classic] > log.histories.count_item_users()[is_trailer]).all()
    assert (logits[is_trailer] > logits[is_classic] + 1).all()


def test_recent_history_has_more_weight_when_preferences_drift():
    # Each user moves to the next cluster at a time of their own.
    has_moved = pl.col("timestamp") > pl.col("timestamp").quantile(0.6).over("user")
    index = pl.col("item").cast(pl.Int64) - 1
    shifted = (index // 4 * 4 + (index + 1) % 4 + 1).cast(pl.String)
    model = driprec.fit(
        planted.get_timed_platform().events.with_columns(item=pl.when(has_moved).then(shifted).otherwise("item"))
    )
    assert model.info.choices["history_half_life_days"] < 200

    def list_clusters(days):
        history = pl.DataFrame({"item": ["1", "5", "9", "3", "7", "11"], "timestamp": np.repeat(days, 3) * DAY})
        lists = model.recommend(history=history.with_columns(user=pl.lit("x"), domain=pl.lit("books")), k=10)
        return ((lists["item"].cast(pl.Int64) - 1) % 4).to_list()

    first_is_recent, second_is_recent = list_clusters([20_400, 19_800]), list_clusters([19_800, 20_400])
    assert first_is_recent.count(0) > second_is_recent.count(0)
    assert first_is_recent.count(2) < second_is_recent.count(2)


SECONDS = pl.col("timestamp") - pl.col("timestamp").min()
START = 1_104_537_600  # 2005-01-01


@pytest.mark.parametrize(
    "timestamp",
    [
        pytest.param(START + SECONDS // 12, id="two months"),
        pytest.param(START + SECONDS * 8, id="sixteen years"),
        pytest.param(START + SECONDS * 8 // (365 * DAY) * 365 * DAY, id="yearly"),
        pytest.param(pl.when(pl.int_range(pl.len()) % 50 > 0).then("timestamp"), id="some rows undated"),
    ],
)
def test_defaults_validate_by_date_and_learn_at_any_time_scale(timestamp):
    platform = planted.get_timed_platform()
    model = driprec.fit(platform.events.with_columns(timestamp=timestamp), effort="fast")
    assert model.info.validation.protocol == "later-adoption"
    assert model.info.validation.ndcg > 1.5 * model.info.validation.popularity_ndcg
    assert planted.compute_cluster_share(model.recommend(k=5), platform) > 0.8


def test_undated_domain_keeps_its_share_of_the_lists():
    events = planted.get_timed_platform().events
    undated = events.with_columns(timestamp=pl.when(pl.col("domain") != "books").then("timestamp"))
    users = events.filter((pl.col("domain") != "books").all().over("user"))["user"].unique().sort()
    expected, actual = (
        (driprec.fit(log, effort="fast").recommend(users, k=10)["domain"] == "books").mean()
        for log in (events, undated)
    )
    assert expected > 0.2
    assert actual == pytest.approx(expected, rel=0.3)

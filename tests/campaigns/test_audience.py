import hashlib

import planted
import polars as pl
import pytest

import driprec
from driprec import DripError
from driprec.datasets.synthetic import generate_platform
from driprec.evaluation.audiences import compute_audience_metrics


def test_undated_audience_ranks_by_resemblance_and_has_no_probability():
    platform = planted.get_platform()
    events = platform.events.drop("timestamp").join(platform.users, "user")
    model = driprec.fit(events.filter((pl.col("domain") != "games") | (pl.col("cluster") == 1)))
    audience = model.audience("games", n=30)
    assert audience.columns == ["user", "rank", "score"]
    assert audience["rank"].to_list() == list(range(1, 31))
    assert (audience.join(platform.users, "user")["cluster"] == 1).mean() > 0.85


def test_audience_contains_exactly_the_eligible_users(timed_model):
    events = planted.get_timed_platform().events
    audience = timed_model.audience("games")
    assert set(audience["user"]) == set(events["user"]) - set(events.filter(domain="games")["user"])
    assert audience["probability"].is_sorted(descending=True)
    assert timed_model.info.horizon_days == 90


def test_probabilities_are_calibrated_and_use_recency():
    events, split_time = generate_platform(n_users=12_000, n_items=480, n_domains=3, seed=5).events, 1_751_328_000
    past, later = (
        events.filter(pl.col("timestamp") < split_time),
        events.filter(pl.col("timestamp").is_between(split_time, split_time + 60 * 86_400)),
    )
    audience = driprec.fit(past, horizon="60d").audience("games")
    adopted = audience["user"].is_in(later.filter(domain="games")["user"].implode()).to_numpy()
    predicted = audience["probability"].to_numpy()
    assert predicted.sum() == pytest.approx(adopted.sum(), rel=0.25)
    assert predicted[:800].sum() == pytest.approx(adopted[:800].sum(), rel=0.25)
    undated = audience.select("user").join(
        driprec.fit(past, ignore_time=True).audience("games"), "user", maintain_order="left"
    )
    assert (
        compute_audience_metrics(predicted, adopted)["auc"]
        > compute_audience_metrics(undated["score"].to_numpy(), adopted)["auc"] + 0.05
    )


def test_users_and_exclusions_apply_before_n_and_the_control_draw(timed_model):
    everyone = timed_model.audience("games")["user"]
    audience = timed_model.audience("games", 100, users=everyone[50:], exclude=everyone[:70].to_frame(), control=0.2)
    assert audience["user"].to_list() == everyone[70:170].to_list()


def test_groups_depend_on_the_campaign_name_and_not_on_n(timed_model):
    def get_control_users(n, campaign):
        return set(timed_model.audience("games", n, control=0.2, campaign=campaign).filter(group="control")["user"])

    spring = get_control_users(2000, "spring")
    assert len(spring) == pytest.approx(400, abs=55)
    assert get_control_users(500, "spring") < spring
    assert len(spring & get_control_users(2000, "autumn")) == pytest.approx(80, abs=30)


def test_recommend_skips_the_control_group(timed_model):
    audience = timed_model.audience("games", 100, control=0.3)
    lists = timed_model.recommend(audience, domains=["games"], k=1)
    assert lists["user"].to_list() == audience.filter(group="treatment")["user"].to_list()


def test_control_rows_of_a_users_table_are_skipped(timed_model):
    first = timed_model.audience("games", 200, control=0.2)
    assert set(timed_model.audience("games", users=first)["user"]) == set(first.filter(group="treatment")["user"])


def test_groups_follow_the_released_hash(timed_model):
    audience = timed_model.audience("games", 200, control=0.2, campaign=2025)
    prefix = hashlib.sha256(b"2025").digest()
    draws = [int.from_bytes(hashlib.sha256(prefix + user.encode()).digest()[:8]) / 2**64 for user in audience["user"]]
    assert audience["group"].to_list() == ["control" if draw < 0.2 else "treatment" for draw in draws]


def test_views_raise_the_probability_of_their_domain():
    model = driprec.fit(planted.get_timed_platform().events, tried_on="purchase", effort="fast")
    purchase = {"domain": "books", "item": "1", "event": "purchase"}
    histories = [purchase], [purchase, {"domain": "games", "item": "1", "event": "view"}]
    without, with_view = (model.recommend(history=rows, k=999).filter(domain="games") for rows in histories)
    assert with_view["domain_probability"][0] > without["domain_probability"][0] + 0.1


def test_history_adds_new_users_and_removes_adopters(timed_model):
    first = timed_model.audience("games", 1)["user"][0]
    history = [{"user": first, "domain": "games", "item": "unknown"}, {"user": "new", "domain": "books", "item": "1"}]
    users = set(timed_model.audience("games", history=history)["user"])
    assert users == set(timed_model.audience("games")["user"]) - {first} | {"new"}


def test_tried_rule_is_stored_and_seen_items_are_excluded(tmp_path):
    events = planted.get_timed_platform().events
    driprec.fit(events, tried_on="Purchase", lapsed_after="180d").save(tmp_path / "model.drip")
    model = driprec.load(tmp_path / "model.drip")
    start = (events["timestamp"].max() // 86_400 + 1 - 180) * 86_400
    customers = events.filter(pl.col("timestamp") >= start, event="purchase")
    assert set(model.audience("games")["user"]) == set(events["user"]) - set(customers.filter(domain="games")["user"])
    lists = model.recommend(k=5)
    assert lists.join(events, ["user", "domain", "item"], "semi").is_empty()
    assert lists.join(customers, ["user", "domain"], "semi").is_empty()
    returning = lists.join(events, ["user", "domain"], "semi")
    assert len(returning) > 1000
    assert planted.compute_cluster_share(returning, planted.get_timed_platform()) > 0.85

    def get_offered_domains(**row):
        return set(model.recommend(history=[{"domain": "games", "item": "1"} | row], k=1000)["domain"])

    assert "games" in get_offered_domains(event="view") & get_offered_domains(event="purchase", timestamp="2020-01-01")
    assert "games" not in get_offered_domains(event="purchase") | get_offered_domains()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tried_on": "purchse"}, "Did you mean 'purchase'"),
        ({"lapsed_after": "a year"}, "not a period"),
        ({"lapsed_after": "1y", "ignore_time": True}, "needs times"),
        ({"horizon": "5y"}, "`horizon`"),
    ],
)
def test_invalid_tried_rule_or_horizon_raises(keywords, message):
    with pytest.raises(DripError, match=message):
        driprec.fit(planted.get_platform().events, **keywords)

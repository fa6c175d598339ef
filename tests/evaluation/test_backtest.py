import numpy as np
import planted
import polars as pl
import pytest
import torch

import driprec
from driprec.errors import DataError, DripError
from driprec.evaluation.audiences import compute_audience_metrics
from driprec.evaluation.backtest import Backtest
from driprec.evaluation.runner import build_methods
from driprec.models.config import Config
from driprec.runtime.topk import find_top_k

DATE, DAY, SECONDS = "2025-07-01", 20_270, 20_270 * 86_400
DATES = ["2025-04-01", DATE]
CPU = torch.device("cpu")
EVENTS = planted.get_timed_platform().events


def compute_all_outputs(events, rule):
    """Return each default method's lists for every user known at the date, and the audience scores."""
    backtest, outputs = Backtest(driprec.read_interactions(events, **rule), DAY, 60, CPU), {}
    log = backtest.log
    histories, rows = log.histories, np.arange(log.histories.n_users)
    outputs["ids"] = log.users.to_list(), log.catalog.to_frame().rows()
    for name, method in build_methods("backtest-defaults", "fast", Config()).items():
        result = backtest.fit_method(method, seed=0)
        lists = find_top_k(result.scorer, histories, rows, ~histories.tried, 10)
        outputs[name] = lists.users, lists.items, lists.scores
        if result.adoption:
            outputs[f"{name} audiences"] = result.adoption.score(result.scorer, histories, rows, DAY)
    return outputs


@pytest.mark.parametrize("rule", [{}, {"tried_on": "purchase", "lapsed_after": "120d"}])
def test_changing_or_deleting_rows_from_the_split_date_on_changes_no_list(rule):
    past, future = EVENTS.filter(pl.col("timestamp") < SECONDS), EVENTS.filter(pl.col("timestamp") >= SECONDS)
    changed_future = [
        future[::2].with_columns(pl.col("item", "event").shuffle(0)),
        future.with_columns(user="a" + pl.col("user"), item="0" + pl.col("item"), domain=pl.lit("audio")),
        past.with_columns(timestamp=pl.lit(SECONDS, pl.Int64)),  # every earlier row, repeated at midnight
    ]
    reduced_future = future.filter(pl.col("timestamp") < SECONDS + 61 * 86_400)[::3]
    expected = compute_all_outputs(EVENTS, rule)
    for parts in (changed_future, [reduced_future]):
        np.testing.assert_equal(compute_all_outputs(pl.concat([past, *parts]), rule), expected)


def test_rows_at_midnight_belong_to_the_future_and_unknown_items_are_counted():
    rows = [("a", "1", "x", -9), ("a", "1", "y", -1), ("b", "1", "x", -1), ("b", "1", "y", 0), ("b", "2", "y", 0)]
    table = pl.DataFrame(rows, ["user", "item", "domain", "timestamp"], orient="row")
    backtest = Backtest(driprec.read_interactions(table.with_columns(pl.col("timestamp") + SECONDS)), DAY, None, CPU)
    assert backtest.log.histories.matrix.toarray().tolist() == [[1, 1], [1, 0]]
    assert backtest.holdout.ground_truth.matrix.toarray().tolist() == [[0, 1]]
    assert backtest.unknown_fraction == 0.5


def test_a_backtest_scores_lists_and_audiences_with_their_baselines(tmp_path):
    evaluation = driprec.evaluate(EVENTS, split_at=DATE, horizon="90d", output=tmp_path)
    for name in ("popularity", "recent-popularity", "entrant-popularity"):
        assert evaluation.get_values("drip") > 2 * evaluation.get_values(name)
    audiences = pl.read_csv(tmp_path / "audiences.csv")
    assert audiences.columns == [
        "seed",
        "ranking",
        "domain",
        "days",
        "eligible",
        "adopters",
        "auc",
        "lift",
        "predicted",
    ]
    auc = dict(audiences.group_by("ranking").agg(pl.col("auc").mean()).rows())
    assert auc["drip"] > auc["activity"]
    assert auc["drip"] > auc["recency"] - 0.01
    entry_time = pl.col("timestamp")
    adopters = EVENTS.group_by("user", "domain").agg(entry_time.min())
    adopters = adopters.filter(
        entry_time.min().over("user") < SECONDS, entry_time.is_between(SECONDS, SECONDS + 90 * 86_400)
    )
    assert audiences.filter(ranking="drip")["adopters"].sum() == len(adopters)
    assert "Predicted and actual adopters" in (tmp_path / "report.html").read_text()


def test_an_ablation_of_an_inactive_stage_equals_its_base():
    """The catalogue is too small for narrowing to run."""
    names = ["drip", "drip-no-narrowing", "drip-no-domain-head"]
    evaluation = driprec.evaluate(EVENTS, names, split_at=DATE, horizon="90d", effort="fast")
    base, inactive, active = (evaluation.get_user_scores(name) for name in names)
    assert np.array_equal(inactive, base)
    assert not np.array_equal(active, base)


def test_several_dates_are_pooled_by_user_even_if_a_domain_launches_between_them(tmp_path):
    events = EVENTS.filter((pl.col("domain") != "films") | (pl.col("timestamp") > SECONDS - 80 * 86_400))
    options = {"methods": ["drip", "popularity"], "horizon": "90d", "effort": "fast", "output": tmp_path}
    pooled = driprec.evaluate(events, split_at=[DATE, *DATES], **options)
    singles = [driprec.evaluate(events, split_at=date, **options) for date in DATES]
    assert len(list((tmp_path / "runs").iterdir())) == 4
    assert ["films" in single.tasks for single in singles] == [False, True]
    for task in pooled.tasks:
        scores = np.hstack([single.get_user_scores("drip", task=task) for single in singles if task in single.tasks])
        assert np.array_equal(pooled.get_user_scores("drip", task=task), scores)
        assert pooled.get_values("drip", task=task) == pytest.approx(scores.mean())
    for date, single, row in zip(DATES, singles, pooled.tables[1].rows, strict=True):
        assert row[::2] == [date, f"{single.get_values('drip')[0]:.4f}"]
        assert pooled.audiences.filter(split_at=date).drop("split_at").equals(single.audiences)


def test_a_method_that_fails_at_one_date_has_no_pooled_result(fresh_registry):
    class FailsAtFirstDate(driprec.Method):
        def fit(self, data, resources, seed):
            assert data.activity.end > DAY - 91
            return build_methods("popularity", "fast", Config())["popularity"].fit(data, resources, seed)

    driprec.register_method("unreliable", FailsAtFirstDate)
    evaluation = driprec.evaluate(EVENTS, ["unreliable", "popularity"], split_at=DATES, horizon="30d")
    assert evaluation.methods == ["popularity"]
    assert list(evaluation.failures) == ["unreliable"]


def test_lists_are_scored_only_at_their_own_date():
    rows = EVENTS.select("user", "domain", "item", "timestamp")
    first, second = (
        rows.filter(pl.col("timestamp").is_between(time, time + 30 * 86_400))
        for time in (SECONDS - 91 * 86_400, SECONDS)
    )
    lists = pl.concat([first.with_columns(split_at=pl.lit(DATES[0])), second.with_columns(split_at=pl.lit(DATE))])
    options = {"methods": "popularity", "split_at": DATES, "horizon": "30d"}
    assert driprec.evaluate(EVENTS, lists={"oracle": lists}, **options).get_values("oracle") == pytest.approx(1)
    with pytest.raises(DataError, match="needs a column split_at"):
        driprec.evaluate(EVENTS, lists=lists.drop("split_at"), **options)
    with pytest.raises(DataError, match=f"at {DATES[0]} has no known item"):
        driprec.evaluate(EVENTS, lists=lists.with_columns(split_at=pl.lit(DATE)), **options)


def test_worked_example_of_auc_and_lift_with_ties():
    scores, adopted = np.array([9] * 10 + [5] * 10 + [1] * 80), np.isin(np.arange(100), [0, 1, 2, 3, 10, 99])
    metrics, n_ordered_pairs = compute_audience_metrics(scores, adopted), 4 * (88 + 6 / 2) + (79 + 9 / 2) + 79 / 2
    assert metrics["auc"] == pytest.approx(n_ordered_pairs / (6 * 94))
    assert metrics["lift"] == pytest.approx(0.4 / 0.06)
    assert compute_audience_metrics(np.zeros(100), adopted)["auc"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"split_at": "01/02/2025"}, "is not a date"),
        ({"split_at": [DATE, "2030-01-01"]}, "runs from 2024-01-01 to 2025-12-31, and `split_at` is 2030-01-01"),
        ({"split_at": []}, "`split_at` is empty"),
        ({"split_at": DATE, "horizon": "1y"}, "`horizon` that ends"),
        ({"split_at": DATE, "ignore_time": True}, "`split_at` needs time"),
        ({"split_at": DATE, "min_item_rows": 3}, "later rows select the training data"),
        ({"split_at": DATE, "part": "validation"}, "Omit `split`"),
        ({"horizon": "90d"}, "Give its date with `split_at`"),
        ({"methods": "entrant-popularity"}, "needs timestamps"),
    ],
)
def test_an_invalid_backtest_is_rejected(keywords, message):
    with pytest.raises(DripError, match=message):
        driprec.evaluate(EVENTS, **keywords)

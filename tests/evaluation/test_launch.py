import numpy as np
import planted
import polars as pl
import pytest
import torch

import driprec
from driprec import DripError
from driprec.data.features import NO_FEATURES
from driprec.evaluation.launch import Launch

PLATFORM = planted.get_platform()
EVENTS, ITEMS = PLATFORM.events.drop("timestamp"), PLATFORM.items.drop("cluster")


def get_ndcg(evaluation, method, task="all"):
    return evaluation.get_values(method, task=task).mean()


@pytest.mark.parametrize("n_users", [0, 25])
def test_training_has_no_row_of_the_domain_but_those_of_the_kept_users(n_users):
    launch = Launch(planted.get_log(), "Games", n_users, torch.device("cpu"), NO_FEATURES)
    training, full = launch.data.interactions, planted.get_log().histories
    assert training.seen[:, 2].sum() == training.tried[:, 2].sum() == n_users
    assert np.array_equal(training.counts[:, :2], full.counts[:, :2])
    expected_rows = np.flatnonzero(full.seen[:, 2] & full.seen[:, :2].any(axis=1) & ~training.seen[:, 2])
    assert np.array_equal(launch.holdout.rows, expected_rows)
    assert np.array_equal(launch.holdout.ground_truth.sizes, full.counts[expected_rows, 2])
    assert not launch.holdout.known.seen[:, 2].any()
    assert (launch.holdout.eligible_domains == [False, False, True]).all()


def test_a_launch_is_compared_with_tfidf_and_a_random_order(tmp_path):
    # The extra domain sorts first, and so changes every domain's index.
    items = [ITEMS, pl.DataFrame({"domain": "audio", "item": "1", "title": "Pilot"})]
    evaluation = driprec.evaluate(EVENTS, launch="games", items=items, effort="fast", output=tmp_path)
    assert evaluation.methods == ["drip", "tfidf", "random"]
    assert get_ndcg(evaluation, "tfidf") > 2 * get_ndcg(evaluation, "random")
    assert evaluation.verdict[0].startswith("drip has the best NDCG@20 in games")
    assert evaluation.audiences["ranking"].to_list() == ["drip", "activity"]
    assert "Launch of games" in (tmp_path / "report.html").read_text()

    untitled = ITEMS.with_columns(title=pl.lit("Untitled"))
    rerun = driprec.evaluate(EVENTS, "tfidf", launch="games", items=untitled, output=tmp_path)
    assert get_ndcg(rerun, "tfidf") != get_ndcg(evaluation, "tfidf")


def test_accuracy_stays_above_text_and_popularity_as_users_arrive():
    def evaluate_launch(n_users):
        return driprec.evaluate(EVENTS, launch="games", launch_users=n_users, items=ITEMS, effort="fast")

    text_alone = get_ndcg(evaluate_launch(0), "drip")
    for evaluation in map(evaluate_launch, (9, 11, 60, 200)):
        assert get_ndcg(evaluation, "drip") > max(0.97 * text_alone, get_ndcg(evaluation, "popularity"))


def test_tfidf_is_omitted_from_the_defaults_without_text(caplog):
    assert set(driprec.evaluate(EVENTS, launch="games", effort="fast").methods) == {"drip", "random"}
    assert "tfidf needs item text" in caplog.text


def test_a_backtest_scores_listed_items_with_no_rows_separately():
    platform, date, seconds = planted.get_timed_platform(), "2025-07-01", 1_751_328_000
    is_late = pl.col("item").cast(int) % 5 == 0
    events = platform.events.filter(~is_late | (pl.col("timestamp") >= seconds))
    options = {"split_at": [date, "2025-06-01"], "horizon": "90d", "effort": "fast"}
    plain = driprec.evaluate(events, "drip", **options)
    listed = driprec.evaluate(events, ["drip", "random"], items=platform.items, **options)
    assert "new items" not in plain.results["task"]
    assert get_ndcg(listed, "drip", "new items") > 2 * get_ndcg(listed, "random", "new items")
    assert np.array_equal(listed.users.label_counts, plain.users.label_counts)
    assert get_ndcg(listed, "drip") > 0.93 * get_ndcg(plain, "drip")
    assert "Only items with no rows at the date" in listed.report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"launch": "gmaes"}, "games"),
        ({"launch": "games", "held_out": 0.3}, "Omit `split_at`, `split`"),
        ({"launch_users": 5}, "give `launch`"),
        ({"launch": "games", "launch_users": 10_000}, "none is left to score"),
        ({"launch": "games", "methods": "tfidf"}, "needs item text"),
        ({"launch": "games", "data": EVENTS.filter(pl.col("domain") != "books")}, "needs two other domains"),
    ],
)
def test_invalid_launches(arguments, message):
    with pytest.raises(DripError, match=message):
        driprec.evaluate(**{"data": EVENTS} | arguments)


def test_the_commands_read_text_and_exit_with_status_2_for_a_missing_column(drip):
    EVENTS.write_csv("events.csv")
    PLATFORM.items.write_csv("items.csv")
    inputs = ["events.csv", "--items", "items.csv", "--effort", "fast"]
    status, stdout, _ = drip("evaluate", *inputs, "--text-column", "cluster", "--launch", "games", "--launch-users", 5)
    assert status == 0
    assert "Launch of games" in stdout
    status, _, stderr = drip("fit", *inputs, "--text-column", "tags", "-o", "model.drip")
    assert status == 2
    assert "--text-column is 'tags'" in stderr

import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import planted
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import driprec
from driprec import DripError

COLUMNS = ["user", "rank", "domain", "item", "score", "domain_probability", "item_probability", "basis", "title"]


def assert_same_lists(first, second):
    assert_frame_equal(first.drop("user"), second.drop("user"), rel_tol=1e-4)


@pytest.mark.parametrize("name", ["model", "paper_model"])
def test_each_cluster_gets_its_items_from_untried_domains(name, request):
    model = request.getfixturevalue(name)
    lists = model.recommend(k=5)
    assert planted.compute_cluster_share(lists) > 0.8
    assert lists.join(planted.get_platform().events, ["user", "domain"], "semi").is_empty()
    assert lists["user"].n_unique() == (~planted.get_log().histories.tried).any(axis=1).sum()
    assert model.info.validation.ndcg > 1.5 * model.info.validation.popularity_ndcg


def test_the_columns_and_their_probabilities(model):
    user = planted.find_users_with("books")[0]
    lists = model.recommend([user], k=1000)
    assert lists.columns == COLUMNS
    assert lists["rank"].to_list() == list(range(1, 161))
    assert lists["score"].is_sorted(descending=True)
    assert lists["score"].sum() == pytest.approx(1)
    assert lists["score"].to_numpy() == pytest.approx(
        (lists["domain_probability"] * lists["item_probability"]).to_numpy()
    )
    one = model.recommend([user], domains="Games", k=1000)
    assert one["domain_probability"].to_list() == [1] * 80
    assert_frame_equal(*(each.select("item", "item_probability") for each in (one, lists.filter(domain="games"))))


def test_a_known_history_under_a_new_id_gives_the_same_list(model):
    user = planted.find_users_with("books")[0]
    rows = planted.get_user_rows(user)
    assert_same_lists(model.recommend(history=rows.with_columns(user=pl.lit("new"))), model.recommend([user]))
    assert_same_lists(model.recommend(history=rows.drop("user").to_dicts()), model.recommend([user]))


@pytest.mark.parametrize("row", [{"domain": "books", "item": "7", "price": 9.5}, {"Category": "books", "item_id": 7}])
def test_anonymous_history_accepts_extra_keys_and_aliases(model, row):
    assert model.recommend(history=[row]).equals(model.recommend(history=[{"domain": "books", "item": "7"}]))


def test_the_papers_model_folds_in_new_histories(paper_model):
    history = planted.get_platform().events.with_columns(user="new " + pl.col("user"))
    lists = paper_model.recommend(history=history, k=5)
    assert planted.compute_cluster_share(lists.with_columns(pl.col("user").str.strip_prefix("new "))) > 0.8


def test_a_history_adds_to_the_stored_one_and_an_unknown_item_still_closes_its_domain(model, caplog):
    user = planted.find_users_with("books")[0]
    lists = model.recommend(history=[{"user": user, "domain": "games", "item": "never heard of"}])
    assert_same_lists(lists, model.recommend([user], domains=["films"]))
    assert "1 history row(s) have items that the model does not know" in caplog.text


def test_everyone_adds_the_stored_users_to_those_of_a_history(model):
    history = [{"user": "new", "domain": "games", "item": "1"}]
    users = set(model.recommend(history=history, everyone=True, k=1)["user"])
    assert users == {"new", *model.recommend(k=1)["user"]}


def test_recommend_logs_unknown_and_ineligible_user_counts(model, caplog):
    served, complete = planted.find_users_with("books")[0], planted.find_users_with("books", "films", "games")[0]
    lists = model.recommend(["unknown", complete, served, served], k=3)
    assert lists.select("user", "basis").rows() == [("unknown", "fallback")] * 3 + [(served, "history")] * 3
    counts = planted.get_platform().events.unique(["user", "domain", "item"]).group_by("domain", "item").len()
    assert lists.row(0)[2:4] == counts.sort("len").row(-1)[:2]
    assert "1 user(s) had no usable history" in caplog.text
    assert "1 user(s) have tried every domain" in caplog.text


def test_empty_user_list_returns_an_empty_frame(model):
    assert model.recommend([]).schema == model.recommend(["u1"]).schema
    assert model.recommend([]).is_empty()


def test_a_filtered_row_still_counts_as_tried():
    user = planted.find_users_with("books")[0]
    disliked = pl.DataFrame({"user": user, "item": "1", "domain": "games", "rating": 1})
    events = pl.concat(
        [planted.get_platform().events.select("user", "item", "domain", rating=5), disliked], how="vertical_relaxed"
    )
    model = driprec.fit(events, min_rating=3, effort="fast")
    assert set(model.recommend([user], k=200)["domain"]) == {"films"}
    assert_same_lists(model.recommend([user], history=events), model.recommend([user]))


def test_ids_may_be_numbers_or_a_column_of_any_library(model):
    for users in (pa.array(["u1", "u2"]), pd.Series(["u1", "u2"]), np.array(["u1", "u2"]), iter([" u1", "u2"])):
        assert model.recommend(users).equals(model.recommend(["u1", "u2"]))
    assert model.recommend([7, 12.0], k=1)["user"].to_list() == ["7", "12"]


def test_missing_ids_are_skipped_and_floats_become_integers(model):
    for users in ([pd.NA, np.float32(100), None], pd.Series([100, None], dtype="Int64"), np.float32([100, np.nan])):
        assert model.recommend(users, k=1)["user"].to_list() == ["100"]


def test_campaign_file_gives_each_treated_row_a_list_in_its_domain(model):
    first, second, third = planted.find_users_with("books")[:3]
    rows = [(first, "games", "treatment"), (second, "films", "treatment"), (first, "films", "treatment")]
    table = pl.DataFrame([*rows, (third, "games", "control")], ["user", "domain", "group"], orient="row")
    campaign = table.with_columns(campaign=pl.lit("spring"))
    history = [{"user": first, "domain": "books", "item": "9"}]
    expected = pl.concat(model.recommend([user], history, domain, k=3) for user, domain, _ in rows)
    assert_frame_equal(model.recommend(campaign, history, k=3), expected, rel_tol=1e-4)
    assert model.recommend(campaign, domains="games", k=1)["user"].to_list() == [first]
    assert model.recommend(table, k=3).equals(model.recommend([first, second], k=3))


def test_batches_of_one_seven_and_all_agree(model):
    users = planted.get_log().users[:21].to_list()
    for size in (1, 7):
        parts = pl.concat(model.recommend(users[start : start + size]) for start in range(0, 21, size))
        assert_same_lists(parts, model.recommend(users))


def test_short_and_long_results_have_the_same_schema(model):
    users = planted.find_users_with("books")
    assert model.recommend(users[:1]).schema == model.recommend(users).schema == model.recommend([]).schema


def test_an_exports_memory_does_not_grow_with_its_users(model):
    def measure_peak(user_count):
        frames = model.recommend_batches(planted.get_log().users[:user_count], k=5000)  # 50 users in a batch
        tracemalloc.start()
        sizes = [len(frame) for frame in frames]
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert max(sizes) <= 50 * 160
        return peak

    assert measure_peak(900) < 1.5 * measure_peak(90)


def test_the_same_seed_gives_the_same_model_in_another_process_from_shuffled_and_repeated_rows(model, tmp_path):
    events = planted.get_platform().events.drop("timestamp")
    pl.concat([events, events[:500]]).sample(fraction=1, shuffle=True, seed=3).write_csv(tmp_path / "log.csv")
    script = "import driprec; driprec.fit('log.csv').recommend().write_parquet('lists.parquet')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_frame_equal(pl.read_parquet(tmp_path / "lists.parquet"), model.recommend().drop("title"), check_exact=True)
    assert not driprec.fit(events, seed=1).recommend()["score"].equals(model.recommend()["score"])


@pytest.mark.parametrize("method", ["drip", "drip-paper"])
@pytest.mark.parametrize(
    "rows",
    [
        ["a 1 x", "a 1 y"],
        ["a 1 x", "a 1 y", "b 1 x"],
        ["a 1 x", "a 2 x", "a 1 y", "b 1 x", "b 2 x", "c 9 z", "d 1 y"],
    ],
)
def test_tiny_logs_train(rows, method):
    table = pl.DataFrame([row.split() for row in rows], ["user", "item", "domain"], orient="row")
    model = driprec.fit(table, method=method, config={"drip-paper": {"epochs": 3}})
    lists = model.recommend(history=[{"domain": "x", "item": "1"}], explain=True)
    assert lists["score"].sum() == pytest.approx(1)
    assert np.isfinite(model.audience("y")["score"].to_numpy()).all()
    assert model.info.validation is None


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"domains": ["game"]}, "Did you mean 'games'"),
        ({"k": 0}, "from 1 to 10,000"),
        ({"k": 10**9}, "from 1 to 10,000"),
        ({"k": 2.5}, "must be an integer"),
        ({"domian": "games"}, "Unknown option 'domian'"),
        ({"history": [{"domain": "books", "item": "7.0"}]}, "'7' and '7.0' are ambiguous"),
        ({"allow": [{"domain": "books", "item": "7.0"}]}, "'7' and '7.0' are ambiguous"),
        ({"users": "u1"}, r"\['u1'\]"),
        ({"users": ["u1", "u2"], "history": [{"domain": "books", "item": "1"}]}, "has no user column"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(model, keywords, message):
    with pytest.raises(DripError, match=message):
        model.recommend(**keywords)

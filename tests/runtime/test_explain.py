import itertools
from functools import partial

import planted
import polars as pl
import pytest

import driprec


@pytest.fixture(scope="module")
def launch_model():
    platform = planted.get_platform()
    events = platform.events.drop("timestamp").filter(pl.col("domain") != "games")
    return driprec.fit(events, items=platform.items.drop("cluster"), effort="fast")


@pytest.mark.parametrize("name", ["model", "paper_model", "timed_model", "launch_model"])
def test_removing_a_cited_item_lowers_the_score_more_than_removing_any_other(name, request):
    model = request.getfixturevalue(name)
    items = ["1", "5", "9", "2", "6", "3", "4"]
    history = [{"domain": "books", "item": item} for item in items]
    recommend = partial(model.recommend, domains=["games"] if name == "launch_model" else None)
    lists = recommend(history=history, k=8, explain=True)
    without = {row["item"]: recommend(history=[other for other in history if other != row], k=1000) for row in history}
    for row in lists.to_dicts():
        reduced = {
            item: rest.filter(domain=row["domain"], item=row["item"])["score"][0] for item, rest in without.items()
        }
        raising = [item for item in sorted(items, key=reduced.get) if reduced[item] < row["score"]]
        assert [row[f"reason_{number}_item"] for number in (1, 2, 3)] == [*raising, None, None][:3]


def test_reasons_come_from_the_users_own_history_and_do_not_change_the_lists(model):
    lists = model.recommend(k=3, explain=True)
    assert lists.drop(pl.selectors.starts_with("reason")).equals(model.recommend(k=3))
    cited = lists.select("user", domain="reason_1_domain", item="reason_1_item").drop_nulls()
    assert len(cited) > len(lists) / 2
    assert cited.join(planted.get_platform().events, ["user", "domain", "item"], "anti").is_empty()


def test_an_entry_has_no_reason_only_if_removing_no_item_lowers_its_score(model):
    for entry in model.recommend(k=3, explain=True).filter(pl.col("reason_1_item").is_null())[::40].to_dicts():
        history = planted.get_user_rows(entry["user"]).drop("user")
        variants = history.with_row_index("row").join(pl.DataFrame({"user": range(len(history))}), how="cross")
        lists = model.recommend(history=variants.filter(pl.col("row") != pl.col("user")).drop("row"), k=1000)
        # Removing a domain's only item makes that domain eligible, which explanations do not consider.
        lists = lists.filter(~pl.col("domain").is_in(history["domain"].implode()))
        scores = lists.with_columns(pl.col("score") / pl.col("score").sum().over("user"))
        assert scores.filter(domain=entry["domain"], item=entry["item"])["score"].min() > entry["score"] * 0.9999


def test_reason_is_in_the_listed_items_cluster_for_a_history_of_two_clusters(model):
    history = [
        {"user": f"{first} and {second}", "domain": "books", "item": str(number)}
        for first, second in itertools.combinations(range(1, 5), 2)
        for number in (first, first + 4, second, second + 4)
    ]
    lists = model.recommend(history=history, k=10, explain=True)
    clusters = [lists[column].str.split(" ").list.first() for column in ("title", "reason_1_title")]
    assert clusters[0].eq_missing(clusters[1]).mean() > 0.9


def test_a_fallback_has_no_reasons_and_a_single_item_is_the_reason_for_all(model):
    assert model.recommend(["unknown"], explain=True)["reason_1_item"].null_count() == 20
    lists = model.recommend(history=[{"domain": "books", "item": "7"}], explain=True)
    assert set(lists.select("reason_1_item", "reason_2_item").rows()) == {("7", None)}

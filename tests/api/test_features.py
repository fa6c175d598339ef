import numpy as np
import planted
import polars as pl
import pytest

import driprec
from driprec import DripError
from driprec.io.options import ReadOptions
from driprec.io.vectors import read_vectors


@pytest.mark.parametrize("width", [5, 200])
def test_supplied_vectors_recommend_a_cold_item_to_its_cluster(width):
    platform, random = planted.get_platform(), np.random.default_rng(0)
    games = platform.items.filter(domain="games")
    ids, clusters = [*games["item"], "brand new"], [*games["cluster"], 2]
    vectors = 50 + random.normal(size=(4, width))[clusters] + random.normal(0, 0.1, (len(ids), width))
    model = driprec.fit(planted.get_log(), vectors={"games": pl.DataFrame({"item": ids, "vector": vectors})})
    lists = model.recommend(domains=["games"], k=21)
    reached = lists.group_by("user").agg(reached=(pl.col("item") == "brand new").any()).join(platform.users, "user")
    assert reached.filter(cluster=2)["reached"].mean() > 0.85
    assert reached.filter(pl.col("cluster") != 2)["reached"].mean() < 0.1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("wide.csv", "domain,item,v10,v2,v1\ngames,007,3,2,0.5\n"),
        ("numbered.csv", "Item ID;Category;0;1;2\n007;Games;0,5;2;3\n"),
        ("text.csv", 'domain,item,embedding\ngames,007,"[0.5, 2, 3e0]"\n'),
        ("spaces.tsv", "domain\titem\tvector\ngames\t007\t0.5 2 3\n"),
        ("lists.jsonl", '{"domain": "games", "item": "007", "vector": [0.5, 2, 3]}\n' * 1500),
    ],
)
def test_forms_of_vector_files(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    [(ids, vectors)] = read_vectors(tmp_path / name, ReadOptions()).values()
    assert ids.to_list() == ["007"]
    assert vectors.tolist() == [[0.5, 2, 3]]


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ({"1": [1, 2], "2": [1, 2], "3": [1, 2, 3]}, "'3' in 'games' has a vector of another width"),
        ({"1": [1, float("nan")]}, "no finite number"),
        ({"1": "1 two"}, "no finite number"),
        ({"a": [1, 2], "b": [2, 1]}, "same item ids"),
    ],
)
def test_bad_vectors_are_refused(vectors, message):
    rows = [{"domain": "games", "item": item, "vector": vector} for item, vector in vectors.items()]
    with pytest.raises(DripError, match=message):
        driprec.fit(planted.get_log(), vectors=rows)


@pytest.fixture(scope="module")
def launched():
    """Comics have three rows and no shared user; audio has only a list of items."""
    early = pl.DataFrame({"user": ["x", "y", "y"], "item": ["b", "b", "a"], "domain": "comics"})
    items = pl.DataFrame({"domain": ["audio"] * 3 + ["comics"], "item": ["z", "a", "m", "c"]})
    return driprec.fit([planted.get_platform().events.select("user", "item", "domain"), early], items=items)


def test_a_new_service_is_promoted_by_popularity_or_in_the_given_order(launched):
    for domain, expected in {"comics": ["b", "a", "c"], "audio": ["z", "a", "m"]}.items():
        lists = launched.recommend(["u1"], domains=[domain], explain=True)
        assert lists["item"].to_list() == expected
        assert set(lists["basis"]) == {"fallback"}
    mixed = launched.recommend(planted.find_users_with("books")[:1], k=5, min_per_domain={"audio": 1})
    assert mixed["basis"].to_list() == ["history"] * 4 + ["fallback"]
    assert mixed["item"][-1] == "z"


def test_new_domain_does_not_degrade_other_domains(launched):
    assert planted.compute_cluster_share(launched.recommend(domains=["books", "films", "games"], k=5)) > 0.85
    lists = launched.recommend(["x"])
    assert set(lists["basis"]) == {"fallback"}
    assert "comics" not in lists["domain"]


def test_new_domain_audience_falls_back_to_activity_with_a_warning(launched, caplog):
    audience = launched.audience("audio", n=5)
    assert audience["score"].to_list() == sorted(np.diff(planted.get_log().histories.matrix.indptr), reverse=True)[:5]
    assert "falls back to users' activity" in caplog.text

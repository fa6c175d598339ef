import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from driprec.data.activity import DAY
from driprec.data.dataset import check_id_spellings, find_ids
from driprec.data.splitting import draw_split
from driprec.errors import DataError
from driprec.io.interactions import read_interactions


def generate_rows(seed, domains, days, id_count):
    rng = np.random.default_rng(seed)
    ids = {role: rng.integers(id_count, size=300) for role in ("user", "item")}
    return pl.DataFrame(ids | {"domain": rng.choice(domains, 300), "timestamp": rng.integers(*days, 300) * DAY})


@pytest.mark.parametrize("repeat_count", [1, 20, 200])
def test_lookups_agree_for_small_and_large_queries(repeat_count):
    log = read_interactions(
        pl.DataFrame({"user": ["b", "é", "b"], "item": ["1", "2", "1"], "domain": ["TV", "TV", "apps"]})
    )
    assert (
        find_ids(log.users, pl.Series(["é", "a", "ü", None] * repeat_count)).tolist() == [1, -1, -1, -1] * repeat_count
    )
    query = pl.DataFrame({"domain": ["tv", "Apps", "other", None] * repeat_count, "item": "2"})
    domains, items = log.catalog.find_items(query)
    assert (domains.tolist(), items.tolist()) == ([1, 0, -1, -1] * repeat_count, [2, -1, -1, -1] * repeat_count)


@pytest.mark.parametrize("padding", [0, 100])
@pytest.mark.parametrize(("query", "known"), [("7.0", "7"), ("7", "7.0")])
def test_float_spelling_of_a_known_id_is_rejected(query, known, padding):
    check_id_spellings(pl.Series([known, "007", "a.0"] + ["x"] * padding), pl.Series([known, "a"]), "user")
    with pytest.raises(DataError, match=r"user ids '7' and '7\.0'"):
        check_id_spellings(pl.Series([query] + ["x"] * padding), pl.Series([known, "a"]), "user")


@pytest.mark.parametrize("lapsed_after", [None, 5])
@pytest.mark.parametrize("seed", range(3))
def test_truncated_log_is_independent_of_later_rows(seed, lapsed_after):
    past = generate_rows(seed, ["Books", "Books", "books", "games"], (20_000, 20_030), 40)
    future = generate_rows(seed, ["books", "GAMES", "apps"], (20_030, 20_060), 80)
    outlier = future[:1].with_columns(timestamp=pl.lit(30_000 * DAY))
    expected, actual = (
        read_interactions(rows, lapsed_after=lapsed_after).truncate_at(20_030)
        for rows in (past, [future, outlier, past])
    )
    assert (actual.users.to_list(), actual.as_of) == (expected.users.to_list(), 20_029)
    assert_frame_equal(actual.catalog.to_frame(), expected.catalog.to_frame())
    assert_frame_equal(actual.spellings, expected.spellings)
    np.testing.assert_equal(vars(actual.activity), vars(expected.activity))
    np.testing.assert_equal(actual.histories.matrix.toarray(), expected.histories.matrix.toarray())
    for name in ("tried", "first_time", "last_time"):
        np.testing.assert_equal(getattr(actual.histories, name), getattr(expected.histories, name))


def test_removing_users_removes_their_items_and_domains():
    log = read_interactions(
        pl.DataFrame({"user": ["a", "b", "b"], "item": [1, 2, 3], "domain": ["x", "y", "z"], "ts": 10**9})
    )
    log = log.without_users(pl.Series(["a"]))
    assert log.catalog.to_frame().rows() == [("y", "2"), ("z", "3")]
    assert log.histories.matrix.toarray().tolist() == [[1, 1]]
    assert log.activity.domains.tolist() == [0, 1]


def test_added_items_match_existing_domains_in_any_spelling():
    log = read_interactions(pl.DataFrame({"user": ["a"], "item": ["2"], "domain": ["TV"]}))
    log = log.with_items(pl.DataFrame({"domain": ["tv", "tv", "Apps", "apps", "Apps"], "item": list("12999")}))
    assert log.catalog.to_frame().rows() == [("Apps", "9"), ("TV", "1"), ("TV", "2")]
    assert log.histories.matrix.toarray().tolist() == [[0, 0, 1]]
    assert log.histories.tried.tolist() == [[False, True]]


def test_split_fingerprint_ignores_the_spelling_of_domains():
    rows = [{"user": user, "item": 1, "domain": domain} for user in range(8) for domain in ("Books", "TV")]
    logs = [read_interactions(table) for table in (rows, [row | {"domain": row["domain"].lower()} for row in rows])]
    first, second = (draw_split(log.histories).compute_fingerprint(log) for log in logs)
    assert first == second

from collections import Counter

import planted
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from driprec import DripError

DOMAINS = ["books", "films", "games"]
ITEMS = st.lists(
    st.fixed_dictionaries({"domain": st.sampled_from(DOMAINS), "item": st.integers(1, 12).map(str)}), max_size=25
)


@settings(max_examples=80)
@given(
    k=st.integers(6, 15),
    domains=st.none() | st.sets(st.sampled_from(DOMAINS), min_size=1).map(sorted),
    allow=st.none() | ITEMS,
    deny=ITEMS,
    user_denials=ITEMS,
    at_most=st.none() | st.integers(2, 8),
    at_least=st.dictionaries(st.sampled_from(DOMAINS), st.integers(0, 2)),
    weights=st.dictionaries(st.sampled_from(DOMAINS), st.sampled_from([0.01, 0.5, 30.0])),
)
def test_rules_equal_brute_force_for_histories_and_fallbacks(
    model, k, domains, allow, deny, user_denials, at_most, at_least, weights
):
    users = [*planted.find_users_with("books")[:2], "unknown"]
    denied = deny + [row | {"user": user} for row in user_denials for user in users[1:]]
    rules = {"allow": allow, "deny": denied, "max_per_domain": at_most, "min_per_domain": at_least, "weights": weights}
    lists = model.recommend(users, domains=domains, k=k, **rules)

    for user in users:
        full_list = model.recommend([user], domains=domains, k=1000)
        full_list = full_list.with_columns(pl.col("score") * pl.col("domain").replace_strict(weights, default=1.0))
        eligible = [
            row
            for row in full_list.sort("score", descending=True).select("domain", "item", "score").rows()
            if (pair := {"domain": row[0], "item": row[1]}) not in deny
            and (allow is None or pair in allow)
            and pair | {"user": user} not in denied
        ]
        chosen = [row for name, count in at_least.items() for row in [r for r in eligible if r[0] == name][:count]]
        for row in eligible:
            if row not in chosen and len(chosen) < k and Counter(r[0] for r in chosen)[row[0]] < (at_most or k):
                chosen.append(row)
        actual = lists.filter(user=user)
        expected = sorted((row[2] / full_list["score"].sum() for row in chosen), reverse=True)
        assert actual["score"].to_list() == pytest.approx(expected, rel=1e-4)
        assert set(actual.select("domain", "item").rows()) <= {row[:2] for row in eligible}


def test_two_eligible_items_give_two_rows_and_an_empty_allow_list_none(model):
    user = planted.find_users_with("books")[:1]
    allow = [{"domain": domain, "item": "3"} for domain in DOMAINS]
    assert len(model.recommend(user, k=10, allow=allow)) == 2
    assert model.recommend(user, allow=[]).is_empty()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"deny": [{"domain": "game", "item": "1"}]}, "Did you mean 'games'"),
        ({"allow": [{"user": "u1", "domain": "games", "item": "1"}]}, "applies to everyone"),
        ({"min_per_domain": {"games": 30}}, "sums to 30, which exceeds `k`=20"),
        ({"min_per_domain": 3, "max_per_domain": 2}, "exceeds `max_per_domain`"),
        ({"weights": {"games": 0}}, "above 0"),
    ],
)
def test_rules_that_cannot_hold_are_refused(model, keywords, message):
    with pytest.raises(DripError, match=message):
        model.recommend(["u1"], **keywords)

"""User attributes. In the planted log, a user's region decides which of three services follows the shop."""

import numpy as np
import polars as pl
import pytest

import driprec
from driprec import DripError
from driprec.data.activity import DAY
from driprec.data.features import encode_attributes

SERVICES = {"north": "skis", "south": "surf", "east": "tea"}


def generate_inputs(n_users=2400):
    """Half of the users enter a service, and a tenth have no rows. `age` and `device` are noise."""
    rng = np.random.default_rng(0)
    regions, starts = rng.choice(list(SERVICES), n_users), 1_700_000_000 + rng.integers(300 * DAY, size=n_users)
    users = pl.DataFrame({"user": [f"u{index}" for index in range(n_users)], "region": regions}).with_columns(
        age=pl.Series(rng.uniform(18, 80, n_users)).scatter(np.arange(0, n_users, 7), None),
        device=rng.choice(["mobile", "desktop"], n_users),
    )
    rows = []
    for index in range(n_users // 10, n_users):
        service = SERVICES[regions[index] if rng.random() < 0.85 else rng.choice(list(SERVICES))]
        for domain, delay in [("shop", 0), (service, int(rng.integers(DAY, 60 * DAY)))][: 1 + index % 2]:
            rows += [(f"u{index}", str(item), domain, starts[index] + delay) for item in rng.integers(15, size=3)]
    return pl.DataFrame(rows, ["user", "item", "domain", "timestamp"], orient="row"), users


EVENTS, USERS = generate_inputs()
NO_HISTORY, SHOP_ONLY = USERS["user"][:240].to_list(), USERS["user"][240::2].to_list()


def fit_fast(user_features, **arguments):
    return driprec.fit(EVENTS, effort="fast", user_features=user_features, **{"ignore_time": True} | arguments)


def compute_match_share(lists):
    joined = lists.join(USERS, "user")
    return (joined["domain"] == joined["region"].replace(SERVICES)).mean()


@pytest.fixture(scope="module", params=[True, False], ids=["undated", "dated"])
def fitted(request):
    return fit_fast(USERS, ignore_time=request.param)


def test_only_the_deciding_column_is_used_and_stored(fitted):
    assert fitted.info.user_features == ["region"]
    assert fitted.state.histories.attributes.shape == (len(USERS), 1)


def test_the_attribute_decides_the_domain_and_the_audience(fitted):
    assert compute_match_share(fitted.recommend(SHOP_ONLY, k=1)) > 0.95
    audience = fitted.audience("tea", 100).join(USERS, "user")
    assert (audience["region"] == "east").mean() > 0.9
    assert not audience["user"].is_in(NO_HISTORY).any()


def test_attributes_still_apply_with_an_added_history(fitted):
    history = pl.DataFrame({"user": NO_HISTORY, "domain": "shop", "item": "1"})
    lists = fitted.recommend(history=history, k=1, explain=True)
    assert compute_match_share(lists) > 0.95
    assert set(lists["basis"]) == {"history"}


def test_users_with_no_history_get_their_regions_service(fitted):
    lists = fitted.recommend([*NO_HISTORY, "unknown"], domains=SERVICES.values(), k=1, explain=True)
    assert compute_match_share(lists) > 0.95
    assert lists["basis"].to_list() == ["content"] * len(NO_HISTORY) + ["fallback"]
    assert lists["reason_1_item"].is_null().all()


def test_saving_keeps_attributes_and_forgetting_removes_them(fitted, tmp_path):
    path, others = tmp_path / "model.drip", [*NO_HISTORY[1:], *SHOP_ONLY[1:]]
    fitted.forget([NO_HISTORY[0], SHOP_ONLY[0]]).save(path)
    loaded = driprec.load(path)
    assert len(loaded.state.histories.attributes) == len(USERS) - 2
    assert loaded.recommend(others, k=2).equals(fitted.recommend(others, k=2))
    assert set(loaded.recommend([NO_HISTORY[0], SHOP_ONLY[0]])["basis"]) == {"fallback"}
    loaded.without_users().save(path)
    anonymous = driprec.load(path)
    assert anonymous.state.histories.attributes.size == 0
    assert len(anonymous.recommend(history=[{"domain": "shop", "item": "1"}], k=3)) == 3


def test_forgotten_and_excluded_users_do_not_return_through_their_attributes(fitted):
    model = fit_fast(USERS, exclude=[NO_HISTORY[1]], compare=fitted.forget([NO_HISTORY[0]]), allow_drop=True)
    assert not model.state.users.is_in(NO_HISTORY[:2]).any()
    assert model.info.users == len(USERS) - 2


def test_useless_attributes_change_nothing_and_are_not_stored(caplog):
    noise = USERS.drop("region").with_columns(email=pl.col("user") + "@example.com", empty=pl.lit(None, pl.String))
    model = fit_fast(noise[240:])
    assert model.info.user_features == []
    assert model.state.histories.attributes is None
    assert "no gain in validation: age, device, email, empty" in caplog.text
    assert model.recommend(k=3).equals(fit_fast(None).recommend(k=3))
    assert fit_fast(noise).info.users == model.info.users


def test_a_number_can_decide_the_domain():
    noise = np.random.default_rng(1).random(len(USERS))
    model = fit_fast(USERS.select("user", latitude=pl.col("region").rank("dense") + noise))
    assert compute_match_share(model.recommend(SHOP_ONLY, k=1)) > 0.85


def test_conflicting_rows_are_refused():
    with pytest.raises(DripError, match="conflicting rows for user 'u0'"):
        fit_fast(pl.concat([USERS, USERS[:1].with_columns(region=pl.lit("west"))]))


def test_levels_of_missing_rare_and_frequent_values():
    table = pl.DataFrame({"plan": ["free"] * 10 + ["rare", "unique", None], "age": [None] * 13})
    assert encode_attributes(table).T.tolist() == [[3] * 10 + [2, 2, 1], [4] * 13]

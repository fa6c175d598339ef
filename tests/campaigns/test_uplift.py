import gzip
import json
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import driprec
from driprec import DripError
from driprec.campaigns.uplift import validate_ranking
from driprec.datasets.synthetic import generate_platform, generate_user_features, simulate_campaign
from driprec.errors import FormatVersionError, ModelFileError

BUDGETS = {"games": 1200, "books": 600}
JULY, OCTOBER = 20_270, 20_362  # days from 1970 to 2025-07-01 and 2025-10-01


def generate_trial(row_count, column_count=4, effect=0.15, treated_share=0.5, seed=0):
    """The treatment helps the segment "a" and deters "c", whose users are the likeliest to respond without it."""
    rng = np.random.default_rng(seed)
    segments, numbers = rng.integers(3, size=row_count), rng.normal(size=(row_count, column_count - 1))
    effects, treatment = effect * (1 - segments), rng.random(row_count) < treated_share
    outcome = rng.random(row_count) < expit(-2 + 0.7 * segments + 0.4 * numbers[:, 0]) + effects * treatment
    features = pl.DataFrame(numbers).with_columns(segment=pl.Series(list("abc")).gather(segments))
    return features, treatment, outcome, effects


@pytest.fixture(scope="module")
def uplift():
    return driprec.fit_uplift(*generate_trial(12_000, treated_share=0.8)[:3])


def test_predictions_estimate_the_planted_effects(uplift):
    features, _, _, effects = generate_trial(3000, seed=1)
    predictions = uplift.predict(features)
    for effect in np.unique(effects):
        assert predictions[effects == effect].mean() == pytest.approx(effect, abs=0.04)
    assert "does better than random" in uplift.summary
    assert uplift.importances["feature"][0] == "segment"


def test_few_rows_and_100_columns():
    model = driprec.fit_uplift(*generate_trial(3000, 100)[:3])
    features, _, _, effects = generate_trial(3000, 100, seed=1)
    assert effects[np.argsort(-model.predict(features))[:900]].mean() > 0.12


def test_trials_with_no_effect_are_no_better_than_random():
    models = [driprec.fit_uplift(*generate_trial(1500, effect=0, seed=seed)[:3]) for seed in range(20)]
    assert sum("no better than random" in model.summary for model in models) >= 19


def test_qini_worked_example():
    scores = np.repeat([1.0, 0.0, -1.0, 0.0], 25)
    validation = validate_ranking(-np.arange(100.0), scores, np.arange(100), 1, np.random.default_rng(0))
    assert validation.qini["extra"][::5] == pytest.approx([0, 25, 25, 0, 0])
    assert (validation.qini_area, validation.top_effect) == pytest.approx((0.125, 25 / 30))


def test_qini_interval_has_95_percent_coverage_with_repeated_users():
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(400):
        predictions = rng.random(300)
        scores = predictions + rng.normal(0, 2, 300)
        validation = validate_ranking(predictions.repeat(2), scores.repeat(2), np.arange(300).repeat(2), 1, rng)
        is_covered.append(validation.qini_area_low < 1 / 12 < validation.qini_area_high)
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.03)


def test_table_forms_give_the_same_predictions(uplift):
    features = generate_trial(50, seed=1)[0]
    expected = uplift.predict(features)
    reordered = features.select(reversed(features.columns), extra=1).cast({"segment": pl.Categorical})
    for table in (reordered, reordered.to_pandas(), features.to_dicts(), features.to_dict(), features.lazy()):
        assert uplift.predict(table) == pytest.approx(expected)
    assert len(uplift.predict(features[:0])) == 0


def test_arrays_dates_nulls_and_unseen_categories_are_accepted(uplift):
    features, treatment, outcome, _ = generate_trial(200)
    unusual = features.with_columns(column_0=None, column_1=np.inf, segment=pl.lit("new"))
    assert np.isfinite(uplift.predict(unusual)).all()
    mixed = unusual.with_columns(joined=date(2020, 1, 1), flag=treatment, email=pl.int_range(200).cast(pl.String))
    for table in (mixed, features.drop("segment").to_numpy()):
        assert driprec.fit_uplift(table, treatment.tolist(), pl.Series(outcome)).predict(table).shape == (200,)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"treatment": np.ones(200)}, "20 rows in each group"),
        ({"outcome": np.zeros(200)}, "both outcomes"),
        ({"outcome": np.full(200, 2)}, "`outcome` must be 0 or 1"),
        ({"treatment": ["yes"] * 200}, "`treatment` must be 0 or 1"),
        ({"treatment": [0, 1]}, "each of the 200 rows"),
        ({"features": "features.csv"}, "must be a table"),
        ({"features": {"a": [[1]] * 200}}, "not numbers or text"),
        ({"groups": [1] * 200}, "`groups` must have"),
    ],
)
def test_invalid_trial_raises(keywords, message):
    arguments = dict(zip(("features", "treatment", "outcome"), generate_trial(200), strict=False))
    with pytest.raises(DripError, match=message):
        driprec.fit_uplift(**arguments | keywords)


def test_missing_or_retyped_column_raises(uplift):
    features = generate_trial(10)[0]
    with pytest.raises(DripError, match="lacks the training column 'segment'"):
        uplift.predict(features.drop("segment"))
    with pytest.raises(DripError, match="'column_0' held numbers"):
        uplift.predict(features.with_columns(column_0="segment"))


def test_file_round_trips_and_detects_damage_and_newer_versions(uplift, tmp_path):
    uplift.save(path := tmp_path / "uplift.json")
    features, text = generate_trial(100, seed=1)[0], path.read_text()
    assert np.array_equal(driprec.load_uplift(path).predict(features), uplift.predict(features))
    for damaged in (text[:-9], text.replace("leaf_value=", "leaf_value=1", 1), "[]"):
        path.write_text(damaged)
        with pytest.raises(ModelFileError, match="damaged"):
            driprec.load_uplift(path)
    path.write_text(json.dumps(json.loads(text) | {"format": 2}))
    with pytest.raises(FormatVersionError, match="Upgrade"):
        driprec.load_uplift(path)


@pytest.fixture(scope="module")
def platform():
    """A log, user features, and the models as of June and September."""
    events = generate_platform(n_users=14_000, n_items=240, n_domains=3, n_clusters=4, history=3, seed=3).events
    pasts = (events.filter(pl.col("timestamp") < day * 86_400) for day in (JULY, OCTOBER))
    models = [driprec.fit(past, effort="fast", horizon="90d") for past in pasts]
    return events, generate_user_features(events["user"].unique().sort()), *models


def run_first_wave(platform, seed=0):
    events, users, model, _ = platform
    plan = model.plan_campaign(BUDGETS, explore=0.3, campaign=f"first {seed}")
    return plan, simulate_campaign(events, users, plan.table, JULY, OCTOBER - JULY, seed)


def learn_uplift(plan, events, users):
    return driprec.fit_campaign_uplift(plan, events, "2025-07-01", "2025-10-01", user_features=users)


@pytest.fixture(scope="module")
def campaign_uplift(platform):
    return learn_uplift(*run_first_wave(platform), platform[1])


def test_second_wave_by_uplift_wins_more_adopters_than_by_propensity(platform):
    _, users, _, model = platform
    extra_adopters = []
    for seed in range(10):
        plan, events = run_first_wave(platform, seed)
        history = events.filter(pl.col("timestamp").is_between(JULY * 86_400, OCTOBER * 86_400, "left"))
        by_uplift = {"uplift": learn_uplift(plan, events, users), "user_features": users}
        for keywords in (by_uplift, {}):
            table = model.plan_campaign(BUDGETS, history=history, campaign=f"second {seed}", **keywords).table
            treated = simulate_campaign(events, users, table, OCTOBER, 92, seed + 100)
            extra_adopters.append(treated.n_unique(["user", "domain"]) - events.n_unique(["user", "domain"]))
    assert (np.array(extra_adopters[::2]) > 1.5 * np.array(extra_adopters[1::2])).all()


def test_rows_from_the_campaign_date_reach_no_feature(platform, campaign_uplift):
    plan, events = run_first_wave(platform)
    adopters = events.filter(pl.col("timestamp") >= JULY * 86_400).join(plan.table, ["user", "domain"], "semi")
    at_midnight = adopters.with_columns(timestamp=JULY * 86_400)
    repeats = events.filter(pl.col("timestamp") < JULY * 86_400, pl.col("domain") == "films")[::2]
    later_rows = [
        *(at_midnight.with_columns(domain=pl.lit(name), item=pl.lit("new")) for name in ("films", "aaa")),
        repeats.with_columns(timestamp=(JULY + 5) * 86_400),
    ]
    assert learn_uplift(plan, [events, *later_rows], platform[1]).record == campaign_uplift.record


def test_forecast_of_a_model_that_saw_the_campaign_is_not_a_feature(platform, campaign_uplift):
    plan, events = run_first_wave(platform)
    late = learn_uplift(plan.table.with_columns(as_of=pl.lit("2025-07-01")), events, platform[1])
    assert {each.name for each in campaign_uplift.record.features} - {each.name for each in late.record.features} == {
        "probability"
    }


def test_budget_stays_unspent_rather_than_deter_users(platform, campaign_uplift):
    _, users, _, model = platform
    plan = model.plan_campaign({"games": 10**5}, uplift=campaign_uplift, user_features=users)
    assert plan.table["uplift"].min() > 0
    assert plan.table["uplift"].is_sorted(descending=True)
    assert 0 < len(plan.table) < 0.9 * plan.domains["eligible_users"].item()
    assert "have no positive uplift" in plan.summary


def test_uplift_that_does_not_fit_the_plan_is_refused(platform, campaign_uplift, uplift):
    _, users, _, model = platform
    with pytest.raises(DripError, match="learned for books, games, not for films"):
        model.plan_campaign({"films": 10}, uplift=campaign_uplift, user_features=users)
    with pytest.raises(DripError, match="needs `user_features` with: age"):
        model.plan_campaign(BUDGETS, uplift=campaign_uplift, user_features=users.drop("age"))
    with pytest.raises(DripError, match="not from a campaign"):
        model.plan_campaign(BUDGETS, uplift=uplift)


def test_leaking_inputs_are_refused(platform):
    plan, events = run_first_wave(platform)
    with pytest.raises(DripError, match="covers the two groups unequally"):
        learn_uplift(plan, events, platform[1].join(plan.table.filter(group="treatment"), "user", "semi"))
    with pytest.raises(DripError, match="depend on rows after"):
        driprec.fit_campaign_uplift(plan, events, "2025-07-01", min_item_rows=2)


def test_commands_learn_and_apply_uplift(drip, platform, campaign_uplift, tmp_path):
    plan, events = run_first_wave(platform)
    driprec.write_campaign(plan, "wave1.csv"), events.write_csv("events.csv"), platform[1].write_csv("users.csv")
    platform[3].save("model.drip")
    options = "--since 2025-07-01 --until 2025-10-01 --user-features users.csv --report uplift.html -o uplift.json"
    status, output, _ = drip("uplift", "wave1.csv", "events.csv", *options.split())
    assert status == 0
    assert campaign_uplift.summary in output
    assert 'alt="Qini curve"' in (tmp_path / "uplift.html").read_text()
    options = ["--uplift", "uplift.json", "--user-features", "users.csv", "-o", "wave2.csv"]
    assert drip("plan", "model.drip", "--budget", "films=10", *options)[0] == 2
    assert drip("plan", "model.drip", "--budget", "games=100", *options)[0] == 0
    assert set(pl.read_csv("wave2.csv").join(platform[1], "user")["device"]) == {"mobile"}


def test_released_uplift_file_gives_saved_predictions(tmp_path):
    path = tmp_path / "uplift.json"
    path.write_bytes(gzip.decompress((Path(__file__).with_name("formats") / "v1-uplift.json.gz").read_bytes()))
    predictions = driprec.load_uplift(path).predict({"age": [25, 25, 60], "device": ["phone", "desktop", "phone"]})
    assert predictions == pytest.approx([0.3774313, 0.0106448, 0.0485098], abs=1e-6)

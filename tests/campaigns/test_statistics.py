import numpy as np
import polars as pl
import pytest
from statsmodels.stats.proportion import confint_proportions_2indep

from driprec.campaigns.measurement import compare_groups
from driprec.campaigns.paths import NEVER
from driprec.campaigns.statistics import compute_detectable_effect, compute_difference_interval, compute_required_size

RUN_COUNT = 20_000


def simulate_intervals(rate, effect, treated_users, control_users, alpha=0.05):
    rng = np.random.default_rng(0)
    counts = rng.binomial(treated_users, rate + effect, RUN_COUNT), rng.binomial(control_users, rate, RUN_COUNT)
    pairs, inverse = np.unique(counts, axis=1, return_inverse=True)
    return np.array(compute_difference_interval(pairs[0], treated_users, pairs[1], control_users, alpha))[:, inverse]


def test_interval_matches_newcombe_example_and_statsmodels():
    assert compute_difference_interval(56, 70, 48, 80) == pytest.approx((0.0524, 0.3339), abs=1e-4)
    expected = confint_proportions_2indep(90, 800, 12, 200, method="newcomb", alpha=0.01)
    assert compute_difference_interval(90, 800, 12, 200, 0.01) == pytest.approx(expected)


def test_one_control_adopter_is_not_a_finding():
    assert compute_difference_interval(0, 9000, 1, 1000)[1] > 0


@pytest.mark.parametrize("rate", [0.001, 0.01, 0.05, 0.3, 0.99])
@pytest.mark.parametrize("sizes", [(800, 200), (950, 50), (5000, 5000)])
def test_false_positive_rate_is_at_most_alpha(rate, sizes):
    low, high = simulate_intervals(rate, 0, *sizes)
    assert np.mean((low > 0) | (high < 0)) <= 0.054


def test_interval_has_95_percent_coverage():
    low, high = simulate_intervals(0.08, 0.03, 1200, 300)
    assert np.mean((low <= 0.03) & (high >= 0.03)) == pytest.approx(0.95, abs=0.008)


@pytest.mark.parametrize("alpha", [0.05, 0.0125])
@pytest.mark.parametrize(
    ("rate", "sizes"),
    [(0.044, (800, 200)), (0.005, (900, 100)), (0, (500, 500)), (0.5, (300, 60)), (0.02, (10**5, 10**4))],
)
def test_detectable_effect_has_80_percent_power(rate, sizes, alpha):
    low, _ = simulate_intervals(rate, compute_detectable_effect(rate, *sizes, alpha), *sizes, alpha)
    assert np.mean(low > 0) == pytest.approx(0.8, abs=0.012)


@pytest.mark.parametrize(("effect", "rate", "control_share"), [(0.01, 0.044, 0.2), (0.05, 0.01, 0.1), (0.02, 0.5, 0.5)])
def test_required_size_has_80_percent_power(effect, rate, control_share):
    size = compute_required_size(effect, rate, control_share)
    low, _ = simulate_intervals(rate, effect, size, round(size * control_share / (1 - control_share)))
    assert np.mean(low > 0) == pytest.approx(0.8, abs=0.015)


def test_impossible_designs_have_no_detectable_effect_or_size():
    assert compute_detectable_effect(0.5, 3, 1) is None
    assert compute_detectable_effect(0.1, 1000, 0) is None
    assert compute_required_size(0.01, 0.1, 0) is None
    assert compute_required_size(0.5, 0.6, 0.2) is None


def test_certain_effect_needs_one_treated_user():
    assert compute_required_size(0.999, 0, 0.99) == 1


def test_1000_campaigns_with_no_effect_have_at_most_5_percent_false_positives():
    rng, indices, rejections = np.random.default_rng(0), np.arange(3000), []
    users = pl.DataFrame({"domain": (indices % 3).astype(str), "decile": indices // 300 + 1})
    for _ in range(1000):
        days = np.where(rng.random(3000) < np.linspace(0.2, 0.02, 3000), 0, NEVER)
        users = users.with_columns(is_treated=rng.random(3000) >= 0.2, day=days)
        rejections.append([family["finding"].count() > 0 for family in compare_groups(users, users, [])])
    total, domains, subgroups = np.mean(rejections, axis=0)
    simulation_error = 2 * (0.05 * 0.95 / 1000) ** 0.5
    assert 0.02 < total <= 0.05 + simulation_error
    assert domains <= 0.05 + simulation_error
    assert subgroups <= 0.05

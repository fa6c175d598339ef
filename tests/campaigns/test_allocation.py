import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import LinearConstraint, milp
from scipy.special import expit

from driprec.campaigns.allocation import allocate_messages


def generate_weights(kind, user_count, domain_count, rng):
    shape, activity = (user_count, domain_count), rng.normal(-3, 1.5, (user_count, 1))
    weights = {
        "correlated": expit(activity + rng.normal(0, 0.3, shape)) * rng.uniform(0.1, 10, domain_count),
        "identical": expit(activity) * np.ones(domain_count),
        "tied": rng.integers(1, 4, shape).astype(float),
        "signed": rng.normal(0, 0.05, shape),
    }[kind]
    return np.where(rng.random(shape) < 0.25, np.nan, weights)


def solve_exactly(weights, budgets, capacities):
    user_count, domain_count = weights.shape
    by_domain = sparse.kron(np.ones((1, user_count)), sparse.eye(domain_count))
    by_user = sparse.kron(sparse.eye(user_count), np.ones((1, domain_count)))
    constraints = LinearConstraint(sparse.vstack([by_domain, by_user]), 0, np.r_[budgets, capacities])
    return -milp(-np.nan_to_num(weights).ravel(), constraints=constraints, bounds=(0, 1)).fun


def assert_feasible_and_optimal(kind, user_count, budgets, max_messages, seed):
    rng = np.random.default_rng(seed)
    weights = generate_weights(kind, user_count, len(budgets), rng)
    is_treated = np.r_[True, rng.random(user_count - 1) < 0.8]
    capacities = np.minimum(max_messages, rng.integers(0, 10, user_count))
    selected = allocate_messages(weights, np.array(budgets), capacities, is_treated, rng)
    assert (selected[is_treated].sum(axis=0) <= budgets).all()
    assert (selected.sum(axis=1) <= capacities).all()
    assert (weights[selected] > 0).all()
    expected = solve_exactly(weights[is_treated], budgets, capacities[is_treated])
    assert weights[is_treated][selected[is_treated]].sum() == pytest.approx(expected, rel=1e-5, abs=1e-9)


KINDS = ["correlated", "identical", "tied", "signed"]


@settings(max_examples=150)
@given(
    st.sampled_from(KINDS),
    st.integers(1, 80),
    st.lists(st.integers(0, 40), min_size=1, max_size=5),
    st.integers(1, 6),
    st.integers(0, 1000),
)
def test_small_allocation_is_feasible_and_optimal(kind, user_count, budgets, max_messages, seed):
    assert_feasible_and_optimal(kind, user_count, budgets, max_messages, seed)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("budgets", "max_messages"), [([300, 1, 900, 40], 1), ([2000, 500, 10**6, 800], 2)])
def test_allocation_through_sampled_prices_is_feasible_and_optimal(kind, budgets, max_messages):
    assert_feasible_and_optimal(kind, 5000, budgets, max_messages, seed=0)


def test_allocation_beats_greedy_choice():
    weights = np.array([[0.9, 0.8], [0.7, 0.1]])
    selected = allocate_messages(weights, np.ones(2), np.ones(2, int), np.ones(2, bool), np.random.default_rng(0))
    assert selected.tolist() == [[False, True], [True, False]]


@pytest.mark.parametrize("kind", KINDS)
def test_control_twins_get_the_selection_of_treated_users(kind):
    rng = np.random.default_rng(1)
    weights = generate_weights(kind, 6000, 3, rng)
    is_treated = np.arange(12_000) < 6000
    budgets = np.array([1500, 400, 900])
    selected = allocate_messages(np.vstack([weights, weights]), budgets, np.ones(12_000, int), is_treated, rng)
    treated, control = selected[is_treated], selected[~is_treated]
    assert treated.sum(axis=0).tolist() == budgets.tolist()
    if kind in ("correlated", "signed"):
        assert (treated != control).sum() <= 2 * len(budgets)
    else:  # ties are broken at random in both groups
        assert control.sum(axis=0) == pytest.approx(budgets, abs=100)
        assert weights[control].mean() == pytest.approx(weights[treated].mean(), rel=0.05)

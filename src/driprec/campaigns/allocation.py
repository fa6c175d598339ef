"""Allocation of messages to (user, domain) pairs: a transportation problem, solved through prices on the budgets.

Given the optimal prices, each user independently takes the domains whose weight most exceeds their price. A sample of
the users gives approximate prices, so the linear program needs only the pairs that are close to changing their choice.
"""

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import coo_array

from driprec.errors import TrainingError

_MAX_DIRECT_PAIRS = 4_000
_SAMPLE_STRIDE = 4
_MIN_FREE_PAIRS = 50
# Weights are scaled to this maximum, so that the tie-breaking noise is far above the solver's absolute tolerance.
_MAX_WEIGHT = 1e5
_RELATIVE_NOISE = 1e-6
_TOLERANCE = 1e-6


def allocate_messages(
    weights: np.ndarray, budgets: np.ndarray, capacities: np.ndarray, is_treated: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the users × domains selection that maximizes the treated users' total of `weights`.

    A domain has at most `budgets[domain]` treated users, and a user at most `capacities[user]` domains. Only pairs with
    a positive weight are selected. Control users are selected by the same prices, and ties are broken at random, so
    the selection is independent of the group.
    """
    is_eligible = (weights > 0) & (budgets > 0) & (capacities > 0)[:, None]
    selected = np.zeros(weights.shape, bool)
    users = rng.permutation(np.flatnonzero(is_eligible.any(axis=1)))
    treated, control = users[is_treated[users]], users[~is_treated[users]]
    if len(treated):
        weights = np.where(is_eligible, weights, -np.inf)
        weights *= _MAX_WEIGHT / weights.max() * rng.uniform(1 - _RELATIVE_NOISE, 1, weights.shape)
        shares, prices = _solve_program(weights[treated], budgets.astype(float), capacities[treated])
        selected[treated] = shares > 0.5
        surplus = weights[control] - prices
        selected[control] = surplus > _find_cutoffs(surplus, capacities[control])[1]
    return selected


def _solve_program(weights: np.ndarray, budgets: np.ndarray, capacities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's optimal share, which is 0 or 1 if `budgets` are integers, and each budget's price."""
    is_eligible = weights > 0
    if is_eligible.sum() <= _MAX_DIRECT_PAIRS:
        return _solve_subproblem(weights, budgets, capacities, is_eligible, np.zeros_like(is_eligible))
    sample = slice(None, None, _SAMPLE_STRIDE)
    _, prices = _solve_program(weights[sample], budgets * len(weights[sample]) / len(weights), capacities[sample])
    surplus = weights - prices
    last_selected, first_rejected = _find_cutoffs(surplus, capacities)
    selected = surplus > first_rejected
    alternatives = np.where(selected, first_rejected, last_selected)
    margins = np.abs(surplus - alternatives)
    # A pair can enter or leave, in exchange for another domain or for no message. Each kind must stay possible.
    kinds = selected + 2 * (alternatives > 0).astype(np.int8)
    del surplus, alternatives
    excess = selected.sum(axis=0) - budgets
    free_count = _MIN_FREE_PAIRS + int(np.where(prices > 0, np.abs(excess), excess).max(initial=0))
    while True:
        is_free = _find_marginal_pairs(margins, kinds, free_count) & is_eligible
        shares, prices = _solve_subproblem(weights, budgets, capacities, is_free, selected & ~is_free)
        if np.array_equal(is_free, is_eligible) or _is_optimal(shares, weights - prices, capacities):
            return shares, prices
        free_count *= 2


def _find_cutoffs(surplus: np.ndarray, capacities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each user's lowest surplus within capacity and highest beyond it. Sending no message has surplus 0."""
    n_domains = surplus.shape[1]
    ascending = np.sort(np.pad(surplus.clip(min=0), ((0, 0), (1, 0))), axis=1)
    indices = n_domains - capacities.clip(max=n_domains)[:, None]
    return np.take_along_axis(ascending, indices + 1, axis=1), np.take_along_axis(ascending, indices, axis=1)


def _find_marginal_pairs(margins: np.ndarray, kinds: np.ndarray, count: int) -> np.ndarray:
    """Mark the `count` smallest margins of each domain and kind, and the smaller margins of the same users."""
    limits = np.full(len(margins), -1.0)
    for domain_margins, domain_kinds in zip(margins.T, kinds.T, strict=True):
        for kind in range(4):
            users = np.flatnonzero((domain_kinds == kind) & (domain_margins < np.inf))
            if len(users) > count:
                users = users[np.argpartition(domain_margins[users], count)[:count]]
            limits[users] = np.maximum(limits[users], domain_margins[users])
    return margins <= limits[:, None]


def _solve_subproblem(
    weights: np.ndarray, budgets: np.ndarray, capacities: np.ndarray, is_free: np.ndarray, is_fixed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Solve the linear program over the `is_free` pairs, given that the `is_fixed` pairs are selected."""
    users, domains = np.nonzero(is_free)
    free_users, user_rows = np.unique(users, return_inverse=True)
    limits = np.r_[budgets - is_fixed.sum(axis=0), capacities[free_users] - is_fixed[free_users].sum(axis=1)]
    rows, columns = np.r_[domains, len(budgets) + user_rows], np.tile(np.arange(len(users)), 2)
    constraints = coo_array((np.ones(len(rows)), (rows, columns)), shape=(len(limits), len(users)))
    result = linprog(-weights[users, domains], constraints, limits, bounds=(0, 1), method="highs-ipm")
    if not result.success:
        raise TrainingError(f"The allocation solver failed: {result.message}")
    shares = is_fixed.astype(float)
    shares[users, domains] = result.x
    return shares, -result.ineqlin.marginals[: len(budgets)]


def _is_optimal(shares: np.ndarray, surplus: np.ndarray, capacities: np.ndarray) -> bool:
    """Check complementary slackness: no pair is clearly on the wrong side of its user's cutoffs."""
    last_selected, first_rejected = _find_cutoffs(surplus, capacities)
    is_missing = (surplus > first_rejected + _TOLERANCE) & (shares < 1 - _TOLERANCE)
    is_excess = (surplus < last_selected - _TOLERANCE) & (shares > _TOLERANCE)
    return not (is_missing.any() or is_excess.any())

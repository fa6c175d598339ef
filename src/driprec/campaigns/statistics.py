"""Intervals and power for a difference between two adoption rates. Power is that of the interval used here."""

from functools import cache

import numpy as np
from scipy.optimize import brentq
from scipy.stats import binom
from statsmodels.stats.proportion import proportion_confint

ALPHA = 0.05
POWER = 0.8
_MIN_EXPECTED_COUNT = 5
_MAX_GROUP_SIZE = 10**10
_QUANTILES = (np.arange(200) + 0.5) / 200


def compute_difference_interval(
    treated_adopters: np.ndarray | int,
    treated_users: np.ndarray | int,
    control_adopters: np.ndarray | int,
    control_users: np.ndarray | int,
    alpha: float = ALPHA,
    is_exact: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Return Newcombe's interval for the treated rate minus the control rate. The arguments broadcast.

    It combines the Wilson limits of the two rates. Those give up to four times `alpha` false positives where the
    smaller group expects few adopters, so Clopper–Pearson limits are used there, and everywhere if `is_exact`.
    """
    treated_rate, control_rate = treated_adopters / treated_users, control_adopters / control_users

    def combine_limits(method: str) -> np.ndarray:
        treated_low, treated_high = proportion_confint(treated_adopters, treated_users, alpha, method)
        control_low, control_high = proportion_confint(control_adopters, control_users, alpha, method)
        below = np.hypot(treated_rate - treated_low, control_high - control_rate)
        above = np.hypot(treated_high - treated_rate, control_rate - control_low)
        return treated_rate - control_rate + np.stack([-below, above])

    pooled_rate = (treated_adopters + control_adopters) / (treated_users + control_users)
    expected_count = np.minimum(pooled_rate, 1 - pooled_rate) * np.minimum(treated_users, control_users)
    needs_exact = is_exact | (expected_count < _MIN_EXPECTED_COUNT)
    limits = combine_limits("wilson")
    low, high = np.where(needs_exact, combine_limits("beta"), limits) if needs_exact.any() else limits
    return low, high


def compute_power(effect: float, base_rate: float, treated_users: int, control_users: int, alpha: float) -> float:
    """Return the probability that the interval lies above zero, integrated over both groups' binomial quantiles."""
    treated, treated_weights = _discretize_binomial(treated_users, min(1, base_rate + effect))
    control, control_weights = _discretize_binomial(control_users, base_rate)
    low, _ = compute_difference_interval(treated[:, None], treated_users, control[None], control_users, alpha)
    return float(treated_weights @ (low > 0) @ control_weights)


def compute_detectable_effect(
    base_rate: float, treated_users: int, control_users: int, alpha: float = ALPHA
) -> float | None:
    """Return the rise over `base_rate` that is detected with probability `POWER`, or None if no rise is."""

    @cache
    def compute_power_gap(log_effect: float) -> float:
        return compute_power(np.exp(log_effect), base_rate, treated_users, control_users, alpha) - POWER

    if not (treated_users and control_users and base_rate < 1) or compute_power_gap(np.log(1 - base_rate)) < 0:
        return None
    return float(np.exp(brentq(compute_power_gap, -np.log(_MAX_GROUP_SIZE), np.log(1 - base_rate), xtol=1e-3)))


def compute_required_size(effect: float, base_rate: float, control_share: float, alpha: float = ALPHA) -> int | None:
    """Return the number of treated users with which `effect` is detected with probability `POWER`, or None."""

    @cache
    def compute_power_gap(log_size: float) -> float:
        treated_users = round(np.exp(log_size))
        control_users = round(treated_users * control_share / (1 - control_share))
        return (compute_power(effect, base_rate, treated_users, control_users, alpha) if control_users else 0) - POWER

    if base_rate + effect > 1 or not control_share:
        return None
    # Over four times the normal approximation. Binomial quantiles are slow for larger sizes.
    log_limit = np.log(min(_MAX_GROUP_SIZE, 100 * (base_rate + effect) / effect / effect / control_share))
    if compute_power_gap(log_limit) < 0:
        return None
    if compute_power_gap(0) >= 0:
        return 1
    return int(np.ceil(np.exp(brentq(compute_power_gap, 0, log_limit, xtol=1e-3))))


def _discretize_binomial(size: int, rate: float) -> tuple[np.ndarray, np.ndarray]:
    counts, frequencies = np.unique(binom.ppf(_QUANTILES, size, rate), return_counts=True)
    return counts, frequencies / len(_QUANTILES)

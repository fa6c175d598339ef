"""The significance of a difference between two methods."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import bootstrap, ttest_1samp

SIGNIFICANCE_LEVEL = 0.05
_RESAMPLES, _VALUES_PER_BATCH = 2000, 10**6


@dataclass(frozen=True)
class Comparison:
    difference: float
    gain: float | None
    """The difference relative to the reference's score, if that is not zero."""
    interval: tuple[float, float]
    """The 95% bootstrap interval of the difference, over users."""
    p_value: float | None
    """Of the paired t-test over seeds, which covers only the variance of training."""

    @property
    def is_significant_over_users(self) -> bool:
        return self.interval[0] > 0 or self.interval[1] < 0

    def __str__(self) -> str:
        size = f"{self.difference:+.4f}" if self.gain is None else f"{self.gain:+.1%}"
        is_significant_over_seeds = self.p_value is not None and self.p_value < SIGNIFICANCE_LEVEL
        return size + "*" * is_significant_over_seeds + "†" * self.is_significant_over_users


def compare_scores(scores: np.ndarray, reference: np.ndarray, user_indices: np.ndarray) -> Comparison:
    """Both arrays are seeds × lists, and a single row stands for every seed. `user_indices` has each list's user."""
    differences, p_value = scores.mean(axis=0) - reference.mean(axis=0), None
    if len(scores) == len(reference) or 1 in (len(scores), len(reference)):
        seed_differences = (scores - reference).mean(axis=1)
        if np.ptp(seed_differences) > 1e-12:
            p_value = float(ttest_1samp(seed_differences, 0).pvalue)
    gain = float(differences.mean() / reference.mean()) if reference.any() else None
    return Comparison(float(differences.mean()), gain, compute_mean_interval(differences, user_indices), p_value)


def compute_mean_interval(values: np.ndarray, user_indices: np.ndarray) -> tuple[float, float]:
    """Resample users, not values, because the lists of one user at several dates are correlated."""
    clusters, sizes = np.unique(user_indices, return_inverse=True, return_counts=True)[1:]
    if len(sizes) < 2:
        return -1, 1
    low, high = bootstrap(
        (np.bincount(clusters, values), sizes),
        lambda sums, counts, axis: sums.sum(axis) / counts.sum(axis),
        paired=True,
        n_resamples=_RESAMPLES,
        batch=_VALUES_PER_BATCH // len(sizes) + 1,
        confidence_level=1 - SIGNIFICANCE_LEVEL,
        method="percentile",
        rng=0,
    ).confidence_interval
    return float(low), float(high)

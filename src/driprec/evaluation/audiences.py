"""Metrics of an audience: how well a ranking of all eligible users finds those who adopt a domain."""

from typing import Any

import numpy as np
import polars as pl

LIFT_FRACTION = 0.05
GAINS_FRACTIONS = np.linspace(0, 1, 21)


def compute_audience_metrics(scores: np.ndarray, adopted: np.ndarray) -> dict[str, Any]:
    """`adopted` must contain both true and false. Users with equal `scores` enter the gains curve together."""
    levels, level_sizes = np.unique(-scores, return_inverse=True, return_counts=True)[1:]
    user_fractions = np.r_[0, level_sizes.cumsum()] / len(scores)
    true_positive_rates = np.r_[0, np.bincount(levels, adopted).cumsum()] / adopted.sum()
    false_positive_rates = (user_fractions - true_positive_rates * adopted.mean()) / (1 - adopted.mean())
    return {
        "eligible": len(scores),
        "adopters": int(adopted.sum()),
        "auc": float(np.trapezoid(true_positive_rates, false_positive_rates)),
        "lift": float(np.interp(LIFT_FRACTION, user_fractions, true_positive_rates) / LIFT_FRACTION),
        "gains": np.interp(GAINS_FRACTIONS, user_fractions, true_positive_rates).tolist(),
    }


def summarize_audiences(audiences: pl.DataFrame) -> pl.DataFrame:
    """Return ranking, auc, lift, predicted, actual: domains and dates weighted by adopters, and means over seeds."""
    n_seeds, has_forecast, adopters = pl.col("seed").n_unique(), pl.col("predicted").is_not_null(), pl.col("adopters")
    return audiences.group_by("ranking", maintain_order=True).agg(
        *((pl.col(name) * adopters).sum() / adopters.sum() for name in ("auc", "lift")),
        predicted=pl.when(has_forecast.any()).then(pl.col("predicted").sum() / n_seeds),
        actual=adopters.filter(has_forecast | ~has_forecast.any()).sum() / n_seeds,
    )

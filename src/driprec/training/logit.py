"""The conditional logit model: a softmax over each group of candidates, linear in their features."""

from dataclasses import dataclass

import numpy as np

_MAX_ITERATIONS, _MAX_HALVINGS, _MIN_IMPROVEMENT = 25, 10, 0.02  # in nats


@dataclass(frozen=True)
class ChoiceData:
    """Candidates in consecutive groups."""

    features: np.ndarray
    """Candidates × features."""
    group_sizes: np.ndarray
    counts: np.ndarray
    """The weight with which each candidate was chosen."""
    offsets: np.ndarray
    """Fixed terms of the logits, such as log importance weights."""


def fit_conditional_logit(
    parts: list[ChoiceData], prior_mean: np.ndarray, prior_scale: np.ndarray | float
) -> np.ndarray:
    """Return the maximum a posteriori coefficients under independent Gaussian priors, by Newton's method."""
    coefficients = prior_mean.astype(np.float64)
    if not any(part.counts.any() for part in parts):
        return coefficients
    features = np.concatenate(
        [part.features.T for part in parts],
        axis=1,
        out=np.empty((len(prior_mean), sum(len(part.counts) for part in parts)), np.float32),
    )
    counts = np.concatenate([part.counts for part in parts], dtype=np.float64)
    offsets = np.concatenate([part.offsets for part in parts], dtype=np.float32)
    sizes = np.concatenate([part.group_sizes[part.group_sizes > 0] for part in parts])
    starts = sizes.cumsum() - sizes
    precision = np.broadcast_to(1 / np.square(prior_scale), prior_mean.shape)
    totals, chosen_sum = np.add.reduceat(counts, starts), features[:, counts > 0] @ counts[counts > 0]

    def evaluate_posterior(values: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log posterior up to a constant, and each candidate's expected count."""
        logits = values.astype(np.float32) @ features + offsets
        maxima = np.maximum.reduceat(logits, starts)
        powers = np.exp(logits - maxima.repeat(sizes))
        sums = np.add.reduceat(powers, starts, dtype=np.float64)
        penalty = precision @ (values - prior_mean) ** 2 / 2
        log_posterior = values @ chosen_sum - totals @ (np.log(sums) + maxima) - penalty
        return log_posterior, powers * (totals / sums).astype(np.float32).repeat(sizes)

    objective, expected = evaluate_posterior(coefficients)
    for _ in range(_MAX_ITERATIONS):
        weighted = features * expected
        group_sums = np.add.reduceat(weighted, starts, axis=1).astype(np.float64)
        centered = features - (group_sums / np.maximum(totals, 1e-12)).astype(np.float32).repeat(sizes, axis=1)
        gradient = chosen_sum - group_sums.sum(axis=1) - precision * (coefficients - prior_mean)
        step = np.linalg.solve((centered * expected) @ centered.T + np.diag(precision), gradient)
        if step @ gradient < 2 * _MIN_IMPROVEMENT:
            break
        for _ in range(_MAX_HALVINGS):
            new_objective, new_expected = evaluate_posterior(coefficients + step)
            if new_objective > objective:
                break
            step /= 2
        else:
            break
        coefficients, objective, expected = coefficients + step, new_objective, new_expected
    return coefficients

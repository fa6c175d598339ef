"""The adoption head. p(domain | user) cannot rank an audience, because it is conditional on adopting some domain."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from driprec.data.activity import DAY
from driprec.data.matrix import InteractionMatrix
from driprec.runtime.attributes import sum_attribute_logits
from driprec.runtime.backend import NUMPY, Array, Backend, Weights
from driprec.runtime.drip import DripScorer
from driprec.runtime.network import apply_domain_linear, get_layer

_TIME_SCALES = (0.08, 0.3, 1, 4)  # in horizons
ATTRIBUTE_KEY = "attribute_logits"
_EPSILON = 1e-3
_NO_HISTORY_LOGIT = -20.0


@dataclass(frozen=True)
class AdoptionHead:
    """Predicts the logit of adopting a domain within the horizon or, without one, of resembling its users."""

    weights: Mapping[str, np.ndarray]
    horizon_days: int | None

    def score(self, scorer: DripScorer, histories: InteractionMatrix, rows: np.ndarray, day: int) -> np.ndarray:
        """Return users × domains logits as of `day`.

        For a new domain, the score is the interaction count, times the exponential of the content affinity.
        """
        known = histories.drop_domains(scorer.new_domains)
        features = compute_activity_features(known, day, self.horizon_days)
        logits = run_adoption_head(
            NUMPY, self.weights, features, scorer.encoder.compute_tokens(known, rows), known.seen
        )
        if not self.horizon_days:
            logits[known.seen.sum(axis=1, keepdims=True) == known.seen] = _NO_HISTORY_LOGIT
        elif histories.attributes is not None:  # such a model stores users who have no rows
            logits[known.sizes == 0] = _NO_HISTORY_LOGIT
        affinities = scorer.compute_affinities(known)
        logits += affinities + sum_attribute_logits(self.weights.get(ATTRIBUTE_KEY), histories)
        return np.where(scorer.new_domains, histories.sizes[:, None] * np.exp(affinities), logits)


def compute_activity_features(histories: InteractionMatrix, day: int, horizon_days: int | None) -> np.ndarray:
    """Return per-pair features that add up over domains: 1, the item count, time-decayed counts and recency.

    Ages use first timestamps, which later rows cannot change.
    """
    lengths = histories.counts[histories.seen]
    columns = [np.ones(len(lengths)), lengths]
    if horizon_days:
        assert histories.first_time is not None
        ages, starts = np.maximum(day - histories.first_time / DAY, 0) / horizon_days, lengths.cumsum() - lengths
        columns += [np.add.reduceat(np.exp(-ages / scale), starts) * _EPSILON for scale in _TIME_SCALES]
        # The power is steep, so the logarithm of the sum over domains approximates the age of the newest item.
        columns.append(1e4 * (np.minimum.reduceat(ages, starts) + 0.02) ** -3)
    return np.stack(columns, axis=1, dtype=np.float32)


def run_adoption_head(
    backend: Backend, weights: Weights, activity: np.ndarray, tokens: Array | None, seen: np.ndarray
) -> Array:
    """Return users × domains logits, each computed from the other domains only.

    The logit is the sum of an activity network that all domains share and, with `tokens`, a preference network.
    """
    n_users, n_domains = seen.shape
    users, domains = np.nonzero(seen)
    # An output is a user's sum over all pairs or, for a domain with a history, that sum without the pair.
    output_rows = np.where(seen, seen.cumsum().reshape(seen.shape) + n_users - 1, np.arange(n_users)[:, None]).ravel()
    totals = np.stack([np.bincount(users, column, n_users) for column in activity.T], axis=1)
    sums = np.concatenate([totals, np.maximum(totals[users] - activity, 0)])
    inputs = backend.from_numpy((np.log(sums + _EPSILON) / 3).astype(np.float32))
    hidden = backend.apply_gelu(backend.apply_linear(inputs, *get_layer(weights, "activity_input")))
    logits = backend.take_rows(backend.apply_linear(hidden, *get_layer(weights, "activity_output")), output_rows)
    logits = logits.reshape(n_users, n_domains) + weights["domain_bias"]
    if tokens is None:
        return logits
    projected = apply_domain_linear(backend, get_layer(weights, "token_projection"), tokens, domains)
    totals = backend.sum_rows(projected, users, n_users)
    pooled = backend.concatenate_rows([totals, backend.take_rows(totals, users) - projected])
    pooled = pooled * backend.from_numpy((np.maximum(sums[:, :1], 1) ** -0.5).astype(np.float32))
    hidden = backend.take_rows(pooled, output_rows).reshape(n_users, n_domains, pooled.shape[1])
    hidden = backend.apply_gelu(hidden + weights["domain_embedding"])
    return logits + (hidden * (weights["shared_output"] + weights["domain_output"])).sum(2)

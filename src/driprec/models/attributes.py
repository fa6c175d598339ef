"""Terms that user attributes add to domain logits: one weight for each attribute level and domain.

A column gets weights only if it improves the likelihood of users who were not used to fit them.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit, log_expit, log_softmax, softmax

from driprec.data.matrix import InteractionMatrix
from driprec.data.splitting import Holdout, build_holdout, sample_hidden_domains
from driprec.models.adoption import AdoptionExamples
from driprec.models.base import TrainingData
from driprec.models.snapshots import Timeline
from driprec.runtime.adoption import ATTRIBUTE_KEY, AdoptionHead
from driprec.runtime.drip import DripScorer
from driprec.runtime.encoders import iter_user_batches

_MAX_PAIRS, _MAX_PERIODS, _MIN_ADOPTERS = 400_000, 4, 500
_PSEUDO_COUNT, _ITERATIONS, _MIN_Z_SCORE = 10, 4, 2.5
_INELIGIBLE_LOGIT = -1e4


@dataclass(frozen=True)
class _Outcomes:
    """`levels` is users × columns. The other arrays are users × domains."""

    levels: np.ndarray
    logits: np.ndarray
    labels: np.ndarray
    weights: np.ndarray | None = None
    """Of independent binary outcomes. If None, each user's `labels` sum to 1, and are a softmax's outcome."""

    def compute_log_likelihoods(self, terms: np.ndarray) -> np.ndarray:
        logits = self.logits + terms
        if self.weights is None:
            return np.vecdot(self.labels, log_softmax(logits, axis=1))
        return np.vecdot(self.weights, log_expit(np.where(self.labels, logits, -logits)))

    def fit_level_weights(self, levels: np.ndarray, is_used: np.ndarray) -> np.ndarray:
        """Return levels × domains: the shrunk log ratio of actual to expected outcomes of the users in `is_used`."""
        users = np.arange(len(levels))
        membership = csr_array((is_used.astype(np.float32), (levels, users)))
        actual = membership @ (self.labels if self.weights is None else self.labels * self.weights)
        terms = np.zeros(actual.shape, np.float32)
        for _ in range(_ITERATIONS):
            logits = self.logits + terms[levels]
            expected = membership @ (softmax(logits, axis=1) if self.weights is None else self.weights * expit(logits))
            terms += np.log((actual + _PSEUDO_COUNT) / (expected + _PSEUDO_COUNT * np.exp(terms)))
        return terms


def _fit_attribute_logits(periods: list[_Outcomes], level_count: int, seed: int) -> np.ndarray | None:
    """Return levels × domains, or None if no column helps.

    Columns are tested in order by two-fold cross-validation, each given those before it.
    """
    if not (periods := [period for period in periods if len(period.levels)]):
        return None
    weights = np.zeros((level_count, periods[0].logits.shape[1]), np.float32)
    # A bias of the base model in some period must not count as a gain of the first column.
    for period in periods:
        for _ in range(2):
            everyone = np.ones(len(period.levels), bool)
            period.logits[:] += period.fit_level_weights(np.zeros(len(everyone), int), everyone)
    columns = zip(*(vars(period).values() for period in periods), strict=True)
    outcomes = _Outcomes(*(None if parts[0] is None else np.concatenate(parts) for parts in columns))  # type: ignore[arg-type]
    is_first = np.random.default_rng(seed).random(len(outcomes.levels)) < 0.5
    for column in outcomes.levels.T:
        distinct, levels = np.unique(column, return_inverse=True)
        first, second = (outcomes.fit_level_weights(levels, half)[levels] for half in (is_first, ~is_first))
        gains = outcomes.compute_log_likelihoods(np.where(is_first[:, None], second, first))
        gains -= outcomes.compute_log_likelihoods(np.zeros(1, np.float32))
        if len(distinct) > 1 and gains.mean() > _MIN_Z_SCORE * gains.std() / len(gains) ** 0.5 + 1e-6:
            weights[distinct] = outcomes.fit_level_weights(levels, np.ones_like(is_first))
            outcomes.logits[:] += weights[column]
    return weights if weights.any() else None


def fit_preference_logits(scorer: DripScorer, data: TrainingData, seed: int) -> np.ndarray | None:
    """Fit the terms of p(domain | user) to recent adoptions or, if there are few, to hidden domains."""
    interactions, holdouts = data.interactions, list[Holdout]()
    max_users = _MAX_PAIRS // interactions.n_domains
    if data.activity:
        timeline = Timeline(data)
        days = data.activity.end - timeline.horizon_days * np.arange(1, _MAX_PERIODS + 1)
        holdouts = [
            timeline.find_adopters(day, day + timeline.horizon_days, max_users // _MAX_PERIODS)
            for day in days[days > data.activity.start].tolist()
        ]
    if sum(len(holdout.rows) for holdout in holdouts) < _MIN_ADOPTERS:
        holdouts = [build_holdout(interactions, *sample_hidden_domains(interactions, max_users, seed))]
    periods = []
    for holdout in holdouts:
        batches = iter_user_batches(holdout.known, np.arange(len(holdout.rows)))
        logits = np.vstack([scorer.encode(users, np.full(len(rows), -1)).domain_weights for users, rows in batches])  # type: ignore[misc]
        logits[~holdout.eligible_domains] = _INELIGIBLE_LOGIT
        periods.append(_Outcomes(_get_levels(holdout.known), logits, _compute_domain_labels(holdout.ground_truth)))
    return _fit_attribute_logits(periods, _count_levels(interactions), seed)


def add_adoption_logits(
    head: AdoptionHead, scorer: DripScorer, examples: AdoptionExamples, interactions: InteractionMatrix, seed: int
) -> AdoptionHead:
    """Fit the terms of the adoption head, on periods that do not overlap."""
    periods = []
    for snapshot in examples.get_disjoint_snapshots():
        batches = iter_user_batches(snapshot.histories, np.arange(len(snapshot.rows)))
        logits = np.vstack([head.score(scorer, users, snapshot.rows[rows], snapshot.day) for users, rows in batches])
        weights = snapshot.weights * ~scorer.new_domains
        periods.append(_Outcomes(_get_levels(snapshot.histories), logits.astype(np.float32), snapshot.adopted, weights))
    table = _fit_attribute_logits(periods, _count_levels(interactions), seed)
    return head if table is None else replace(head, weights={**head.weights, ATTRIBUTE_KEY: table})


def fit_fallback_logits(interactions: InteractionMatrix, seed: int) -> np.ndarray | None:
    """Fit the terms of p(domain) for a user with no history, to the domains of the other users."""
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(interactions.sizes))
    users = interactions.select_users(rows[: _MAX_PAIRS // interactions.n_domains])
    labels = _compute_domain_labels(users)
    logits = np.tile(np.log(labels.mean(axis=0) + 1e-9), (len(labels), 1))
    return _fit_attribute_logits([_Outcomes(_get_levels(users), logits, labels)], _count_levels(interactions), seed)


def _compute_domain_labels(interactions: InteractionMatrix) -> np.ndarray:
    roots = np.sqrt(interactions.counts, dtype=np.float32)
    return roots / roots.sum(axis=1, keepdims=True)


def _get_levels(interactions: InteractionMatrix) -> np.ndarray:
    assert interactions.attributes is not None
    return interactions.attributes


def _count_levels(interactions: InteractionMatrix) -> int:
    return int(_get_levels(interactions).max()) + 1

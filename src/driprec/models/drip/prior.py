"""Item and domain priors: the offsets to which the network adds its personalized logits."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from driprec.data.activity import DAY, UNDATED_DAY
from driprec.data.matrix import InteractionMatrix
from driprec.models.snapshots import Snapshot, Timeline
from driprec.runtime.explain import compute_inclusion_probabilities
from driprec.training.logit import ChoiceData, fit_conditional_logit

UNKNOWN_ITEM_LOGIT = -30
_SINGLE_DOMAIN_WEIGHTS, _STATIC_PSEUDO_COUNT = (0.03, 0.1, 0.2, 0.4, 0.7, 1), 0.2
_HALF_LIVES = np.array([1 / 32, 1 / 8, 1 / 2, 2, 8], np.float32)  # in horizons
_DEFAULT_FEATURES = [2, 3]  # with no adopters to learn from, the prior is the geometric mean of these two counts
_PSEUDO_COUNTS = (0.3, 5)  # two logarithms of each count let the model treat rare and popular items differently
_ITEM_COEFFICIENT_SCALE, _DOMAIN_COEFFICIENT_SCALE = 0.4, 0.07
_SNAPSHOT_HALF_LIFE = 8  # in snapshots
_SAMPLE_ITEMS = 4000
_MIN_DATED_FRACTION = 0.01


@dataclass(frozen=True)
class Prior:
    item_logits: np.ndarray
    """Log p(item | domain)."""
    domain_logits: np.ndarray
    """Log p(domain)."""

    @staticmethod
    def from_weights(item_weights: np.ndarray, domain_weights: np.ndarray, offsets: np.ndarray) -> Prior:
        totals = np.add.reduceat(item_weights, offsets[:-1]).repeat(np.diff(offsets))
        item_logits = np.log(item_weights / totals).clip(UNKNOWN_ITEM_LOGIT)
        return Prior(item_logits.astype(np.float32), np.log(domain_weights / domain_weights.sum()).astype(np.float32))


def estimate_item_prior(interactions: InteractionMatrix) -> np.ndarray:
    """Return smoothed item counts for users who have, or will have, several domains.

    Single-domain users get the weight that maximizes the leave-one-out likelihood of the overlapping users' rows.
    """
    shared = interactions.select_users(interactions.find_overlapping_users()).count_item_users()
    single, starts = interactions.count_item_users() - shared, interactions.offsets[:-1]
    domain_counts, items = np.add.reduceat(shared, starts), np.flatnonzero(shared)

    def compute_log_likelihood(counts: np.ndarray) -> float:
        totals = np.maximum(np.add.reduceat(counts, starts) - 1, _STATIC_PSEUDO_COUNT)
        return shared[items] @ np.log(counts[items] - 1) - domain_counts @ np.log(totals)

    return max(
        (shared + weight * single + _STATIC_PSEUDO_COUNT for weight in _SINGLE_DOMAIN_WEIGHTS),
        key=compute_log_likelihood,
    )


def build_static_prior(interactions: InteractionMatrix) -> Prior:
    counts = estimate_item_prior(interactions)
    return Prior.from_weights(counts, np.add.reduceat(counts, interactions.offsets[:-1]), interactions.offsets)


def fit_time_priors(timeline: Timeline, snapshots: list[Snapshot], seed: int) -> list[Prior]:
    """Return the prior as of each snapshot, followed by the current one.

    Both parts are conditional logits, fitted to what each snapshot's adopters chose.
    """
    rng, days, item_choices, domain_choices = np.random.default_rng(seed), [each.day for each in snapshots], [], []
    for index, (snapshot, features) in enumerate(zip(snapshots, _iter_features(timeline, days), strict=True)):
        labels, eligible = snapshot.adopters.ground_truth, snapshot.adopters.eligible_domains
        pair_weights = 0.5 ** ((len(days) - 1 - index) / _SNAPSHOT_HALF_LIFE) / np.sqrt(np.maximum(labels.counts, 1))
        item_choices.append(_sample_item_choices(features, labels, pair_weights, rng))
        domains, domain_counts = np.nonzero(eligible)[1], (labels.counts * pair_weights)[eligible]
        domain_choices.append(
            ChoiceData(features.domains.T[domains], eligible.sum(axis=1), domain_counts, np.zeros(len(domains)))
        )
    n_counts = 2 * len(_HALF_LIVES)
    item_coefficients, domain_coefficients = np.zeros(len(_PSEUDO_COUNTS) * n_counts + 2), np.zeros(n_counts + 1)
    item_coefficients[_DEFAULT_FEATURES] = domain_coefficients[_DEFAULT_FEATURES] = 1 / len(_DEFAULT_FEATURES)
    item_coefficients = fit_conditional_logit(item_choices, item_coefficients, _ITEM_COEFFICIENT_SCALE)
    domain_coefficients = fit_conditional_logit(domain_choices, domain_coefficients, _DOMAIN_COEFFICIENT_SCALE)
    priors, offsets = [], timeline.data.interactions.offsets
    for features in _iter_features(timeline, [*days, timeline.activity.end]):
        item_weights = (
            np.exp(item_coefficients.astype(np.float32) @ features.items, dtype=np.float64) * features.is_known + 1e-100
        )
        domain_weights = np.exp(domain_coefficients @ features.domains)
        # A domain with no interactions has no meaningful features.
        domain_weights[~np.logical_or.reduceat(features.is_known, offsets[:-1])] = 1e-6 * domain_weights.max()
        priors.append(Prior.from_weights(item_weights, domain_weights, offsets))
    return [*priors[:-1], _restore_undated_domains(priors[-1], timeline.data.interactions)]


def _restore_undated_domains(prior: Prior, interactions: InteractionMatrix) -> Prior:
    """Use the static prior for domains without timestamps, whose decayed counts would imply that they have closed."""
    assert interactions.first_time is not None
    undated_items = interactions.matrix.indices[interactions.first_time < (UNDATED_DAY + 1) * DAY]
    counts = np.add.reduceat(np.bincount(undated_items, minlength=interactions.n_items), interactions.offsets[:-1])
    is_undated = counts > (1 - _MIN_DATED_FRACTION) * interactions.counts.sum(axis=0)
    if not is_undated.any():
        return prior
    static = build_static_prior(interactions)
    if is_undated.all():
        return static
    shift = logsumexp(static.domain_logits[~is_undated]) - logsumexp(prior.domain_logits[~is_undated])
    return Prior(
        np.where(is_undated.repeat(np.diff(interactions.offsets)), static.item_logits, prior.item_logits),
        np.where(is_undated, static.domain_logits, prior.domain_logits + shift),
    )


@dataclass(frozen=True)
class _Features:
    items: np.ndarray
    """Features × items."""
    is_known: np.ndarray
    domains: np.ndarray
    """Features × domains."""


def _iter_features(timeline: Timeline, days: list[int]) -> Iterator[_Features]:
    """Yield the features of the interactions before each of the ascending `days`. Decayed counts are incremental."""
    interactions, horizon_days, row_days = timeline.data.interactions, timeline.horizon_days, timeline.days
    rates, now = -1 / (_HALF_LIVES * horizon_days), timeline.activity.start
    counts = np.zeros((2, len(rates), interactions.n_items), np.float32)  # of all rows, and of entrants' rows
    last_days = np.full(interactions.n_items, now, np.int32)
    for day in days:
        previous, now = now, timeline.get_end_before(day)
        rows = np.flatnonzero((row_days >= previous) & (row_days < now))
        items, ages, is_entrant = interactions.matrix.indices[rows], now - row_days[rows], timeline.is_entrant_row[rows]
        np.maximum.at(last_days, items, row_days[rows])
        counts *= np.exp2(rates * (now - previous))[:, None]
        for index, rate in enumerate(rates):
            weights = np.exp2(rate * np.arange(now - previous + 1))[ages]
            counts[0, index] += np.bincount(items, weights, interactions.n_items)
            counts[1, index] += np.bincount(items[is_entrant], weights[is_entrant], interactions.n_items)
        flat_counts = counts.reshape(-1, interactions.n_items)
        periods = np.maximum(now - np.stack([timeline.item_first_days, last_days]), 0) / horizon_days + 1 / 16
        item_values = np.concatenate([*(flat_counts + count for count in _PSEUDO_COUNTS), periods], dtype=np.float32)
        domain_counts = np.add.reduceat(flat_counts, interactions.offsets[:-1], axis=1)
        domain_values = np.vstack([domain_counts, timeline.count_active_non_members(now)]) + 1
        yield _Features(np.log(item_values, out=item_values), timeline.item_first_days < now, np.log(domain_values))


def _sample_item_choices(
    features: _Features, labels: InteractionMatrix, pair_weights: np.ndarray, rng: np.random.Generator
) -> ChoiceData:
    """The candidates are all chosen items and an importance sample of the other known items."""
    label_weights = pair_weights[labels.get_user_indices(), labels.get_domain_indices()]
    counts = np.bincount(labels.matrix.indices, label_weights, labels.n_items)
    sampling_weights = np.exp(0.75 * features.items[_DEFAULT_FEATURES[0]]) * features.is_known + 1e-12
    probabilities = np.where(counts > 0, 1, compute_inclusion_probabilities(sampling_weights, _SAMPLE_ITEMS))
    sample = np.flatnonzero((rng.random(len(counts)) < probabilities) & features.is_known)
    sizes = np.diff(sample.searchsorted(labels.offsets))
    return ChoiceData(features.items[:, sample].T, sizes, counts[sample], -np.log(probabilities[sample]))

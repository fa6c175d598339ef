"""Ranks a young domain by what content predicts in the established ones.

The predicted parameters are an item's popularity and its factors in one ALS over all domains. The factors become more
columns of the scorer's linear term.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from driprec.data.matrix import InteractionMatrix, find_item_domains
from driprec.models.encoders.als import fit_als
from driprec.runtime.drip import DripScorer
from driprec.runtime.encoders import normalize_rows
from driprec.training.logit import ChoiceData, fit_conditional_logit
from driprec.training.ridge import fit_ridge

_ALS_ITERATIONS, _PENALTY = 4, 2.5
_MIN_WIDTH, _ITEMS_PER_FACTOR, _MAX_FACTOR_VALUES = 16, 40, 50_000_000
_FACTOR_WEIGHT, _FACTOR_ROWS, _GAMMA_SHAPE, _TIE_BREAK_SCALE = 4.0, 2.0, 1.0, 0.01
_MAX_FOLDS, _FOLD_USERS, _SAMPLE_ITEMS, _SAMPLE_USERS = 3, 1500, 64, 128
_ITEM_PRIOR = np.array([5, 0.5]), np.array([3, 0.3])  # means and scales of the affinity and popularity weights
_USER_PRIOR = np.array([1, 0]), np.array([0.5, 3])  # of the activity and affinity weights
_WEIGHT_BOUNDS, _MIN_ACTIVITY_WEIGHT = ([2, 0, 5], [20, 1, 30]), 0.5
_BATCH_ITEMS = 65_536


@dataclass(frozen=True)
class TransferWeights:
    """How far predictions from content hold in a domain that the regression has not seen."""

    affinity_weight: float
    popularity_weight: float
    audience_weight: float


@dataclass(frozen=True)
class FactorRegression:
    content: csr_array
    sources: np.ndarray
    """The items from which it may learn."""
    targets: np.ndarray
    """Each item's centered ALS direction, then its log count centered within its domain. Zero if it has no rows."""

    @staticmethod
    def create(
        content: csr_array, sources: np.ndarray, interactions: InteractionMatrix, max_width: int, seed: int
    ) -> FactorRegression:
        counts, starts = interactions.count_item_users(), interactions.offsets[:-1]
        has_rows, log_counts = counts > 0, np.log(np.maximum(counts, 1))
        width = min(int(has_rows.sum()) // _ITEMS_PER_FACTOR, _MAX_FACTOR_VALUES // len(counts))
        factors = fit_als(interactions.matrix, min(max(width, _MIN_WIDTH), max_width), _ALS_ITERATIONS, seed)
        factors = normalize_rows(factors)
        factors -= factors.sum(axis=0) / has_rows.sum()
        means = np.add.reduceat(log_counts, starts) / np.maximum(np.add.reduceat(has_rows, starts), 1)
        log_counts -= means.repeat(np.diff(interactions.offsets))
        targets = np.hstack([factors, log_counts[:, None]], dtype=np.float32)
        targets[~has_rows] = 0
        return FactorRegression(content, sources, targets)

    def predict_targets(self, training_items: np.ndarray) -> np.ndarray:
        return self.content @ fit_ridge(self.content[training_items], self.targets[training_items], _PENALTY)

    def build_history_vectors(self, predictions: np.ndarray) -> np.ndarray:
        """Add predicted to actual factors at equal norms. The predicted part matches items that share words."""
        actual_norm, predicted_norm = (np.linalg.norm(part[self.sources, :-1]) for part in (self.targets, predictions))
        return self.targets[:, :-1] + np.float32(actual_norm / max(predicted_norm, 1e-6)) * predictions[:, :-1]


def blend_young_domains(
    scorer: DripScorer,
    interactions: InteractionMatrix,
    regression: FactorRegression,
    domain_shares: np.ndarray,
    tie_breaks: np.ndarray | float,
    rng: np.random.Generator,
) -> tuple[DripScorer, TransferWeights | None]:
    """Replace the fraction `domain_shares` of each domain's logits by those from content and the rows so far."""
    predictions, counts = regression.predict_targets(regression.sources), interactions.count_item_users()
    is_predicted, width = predictions.any(axis=1), predictions.shape[1] - 1
    domain_shares = domain_shares * np.logical_or.reduceat(is_predicted, scorer.offsets[:-1])
    if not domain_shares.any():
        return scorer, None
    weights, known = _fit_weights(regression, interactions, rng), interactions.drop_domains(scorer.new_domains)
    history_vectors = regression.build_history_vectors(predictions)
    sample_users = rng.permutation(np.flatnonzero(known.sizes))[:_SAMPLE_USERS]
    directions = normalize_rows(known.matrix[sample_users] @ history_vectors)
    joined = np.insert(scorer.item_vectors, [-1] * width, 0, axis=1)
    audiences = np.zeros((interactions.n_domains, width + 1), np.float32)
    for domain in np.flatnonzero(domain_shares).tolist():
        items, share = interactions.get_domain_slice(domain), domain_shares[domain]
        predicted, row_counts = predictions[items], counts[items].astype(np.float32)
        reliability = (row_counts / (row_counts + _FACTOR_ROWS))[:, None]
        vectors = (1 - reliability) * weights.affinity_weight * predicted[:, :-1]
        vectors += reliability * _FACTOR_WEIGHT * regression.targets[items, :-1]
        # The posterior mean of a gamma-Poisson model whose prior mean comes from content.
        prior = softmax(weights.popularity_weight * predicted[:, -1] + _compute_mean_logits(vectors, directions))
        posterior = prior * (row_counts + _GAMMA_SHAPE) / (row_counts.sum() * prior + _GAMMA_SHAPE)
        probabilities = share * posterior / posterior.sum() + (1 - share) * softmax(joined[items, -1])
        joined[items] *= 1 - share
        joined[items, -width - 1 : -1] = share * vectors
        joined[items, -1] = np.log(probabilities + 1e-30) - _compute_mean_logits(share * vectors, directions)
        # The intercept keeps the forecast number of adopters.
        centroid = share * weights.audience_weight * predicted[:, :-1].mean(axis=0)
        audiences[domain] = *centroid, -_compute_mean_logits(centroid[None], directions)[0]
    joined[:, -1] += _TIE_BREAK_SCALE * tie_breaks * ~is_predicted

    assert scorer.query_projection is not None
    projection = np.pad(scorer.query_projection, [(0, 0), (0, width), (0, width)])
    projection[:, -width:, -width:] = np.eye(width)
    is_content = is_predicted & (domain_shares > 0.5).repeat(np.diff(scorer.offsets))
    return replace(
        scorer,
        item_vectors=joined,
        linear_vectors=np.hstack([part for part in (scorer.linear_vectors, history_vectors) if part is not None]),
        query_projection=projection,
        content_items=is_content if scorer.content_items is None else is_content | scorer.content_items,
        content_audiences=audiences,
    ), weights


def _compute_mean_logits(vectors: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return log mean exp(vector · direction) over the users' `directions`, for each of `vectors`."""
    batches = np.array_split(vectors, len(vectors) // _BATCH_ITEMS + 1)
    return np.concatenate([np.log(np.exp(batch @ directions.T).mean(axis=1)) for batch in batches])


def _fit_weights(
    regression: FactorRegression, interactions: InteractionMatrix, rng: np.random.Generator
) -> TransferWeights:
    """Hold each established domain out of the regression, and fit the weights to who joined it and what they chose.

    With many domains, several are held out of one regression.
    """
    source_domains = find_item_domains(regression.sources, interactions.offsets)
    domains, item_counts = np.unique(source_domains, return_counts=True)
    domains, n_folds = domains[np.argsort(-item_counts, stable=True)], min(_MAX_FOLDS, len(domains))
    choices = []
    for fold in (domains[index::n_folds] for index in range(n_folds if n_folds > 1 else 0)):
        predictions = regression.predict_targets(regression.sources[~np.isin(source_domains, fold)])
        history_vectors, n_users = regression.build_history_vectors(predictions), _FOLD_USERS // len(fold)
        choices += [
            _sample_choices(interactions, domain, predictions, history_vectors, n_users, rng) for domain in fold
        ]
    affinity, popularity = fit_conditional_logit([items for items, _ in choices], *_ITEM_PRIOR)
    activity, audience = fit_conditional_logit([users for _, users in choices], *_USER_PRIOR)
    weights = np.clip([affinity, popularity, audience / max(activity, _MIN_ACTIVITY_WEIGHT)], *_WEIGHT_BOUNDS)
    return TransferWeights(*weights.round(2).tolist())


def _sample_choices(
    interactions: InteractionMatrix,
    domain: int,
    predictions: np.ndarray,
    history_vectors: np.ndarray,
    n_users: int,
    rng: np.random.Generator,
) -> tuple[ChoiceData, ChoiceData]:
    """Return the choices of items by `n_users` members of `domain`, and the domain's choice of those members."""
    items, is_member = interactions.get_domain_slice(domain), interactions.seen[:, domain]
    candidates = rng.permutation(np.flatnonzero(interactions.sizes > interactions.counts[:, domain]))
    strata = candidates[is_member[candidates]], candidates[~is_member[candidates]]
    users = interactions.select_users(np.concatenate([stratum[:n_users] for stratum in strata]))
    known, n_members = users.drop_domains(np.arange(users.n_domains) == domain), min(n_users, len(strata[0]))
    directions, predicted = normalize_rows(known.matrix @ history_vectors), predictions[items]

    # A member's group is one of their items, followed by a uniform sample.
    labels, sample = users.matrix[:n_members, items], rng.integers(len(predicted), size=(n_members, _SAMPLE_ITEMS))
    sample[:, 0] = labels.indices[rng.integers(labels.indptr[:-1], labels.indptr[1:])]
    affinities = np.vecdot(directions[:n_members, None], predicted[sample, :-1])
    item_features = np.stack([affinities.ravel(), predicted[sample, -1].ravel()], axis=1)
    is_chosen = np.tile(np.arange(_SAMPLE_ITEMS) == 0, n_members)

    # All sampled users form one group, with their inverse sampling rates as weights.
    user_features = np.stack([np.log(known.sizes), directions @ predicted[:, :-1].mean(axis=0)], axis=1)
    is_sampled_member = np.arange(users.n_users) < n_members
    offsets = np.log(np.maximum(np.where(is_sampled_member, len(strata[0]), len(strata[1])) / n_users, 1))
    return (
        ChoiceData(item_features, np.full(n_members, _SAMPLE_ITEMS), is_chosen, np.zeros(sample.size)),
        ChoiceData(user_features, np.array([users.n_users]), is_sampled_member, offsets),
    )

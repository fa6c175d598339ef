"""Stages after training. Each is a pure function from a scorer to a scorer, and a setting disables it."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from driprec.data.matrix import InteractionMatrix
from driprec.data.splitting import sample_proper_subsets
from driprec.models.drip.prior import Prior
from driprec.runtime.calibration import build_index
from driprec.runtime.drip import DripScorer
from driprec.runtime.encoders import normalize_rows
from driprec.runtime.popularity import UNSEEN_COUNT

_SAMPLE_PAIRS = 24_000
_CONTENT_VARIANCE, _MAX_CONTENT_WIDTH = 0.99, 63


def add_linear_term(scorer: DripScorer, factors: np.ndarray | None) -> DripScorer:
    """Add to each logit the cosine between the history and the item in the space of `factors`."""
    linear_vectors = None if factors is None else normalize_rows(factors)
    parts = [scorer.item_vectors[:, :-1], linear_vectors, scorer.item_vectors[:, -1:]]
    item_vectors = np.hstack([part for part in parts if part is not None])
    projection = np.tile(np.eye(item_vectors.shape[1] - 1, dtype=np.float32), (len(scorer.new_domains), 1, 1))
    return replace(scorer, item_vectors=item_vectors, linear_vectors=linear_vectors, query_projection=projection)


def add_prior(scorer: DripScorer, prior: Prior) -> DripScorer:
    """Add the prior to the item and domain biases, so that it costs nothing at inference."""
    item_vectors = scorer.item_vectors.copy()
    item_vectors[:, -1] += prior.item_logits
    networks = tuple(
        {**weights, "domain_head.bias": weights["domain_head.bias"] + prior.domain_logits}
        for weights in scorer.networks
    )
    return replace(scorer, item_vectors=item_vectors, networks=networks)


def rank_new_domains(scorer: DripScorer, popularity: np.ndarray) -> DripScorer:
    """Rank the items of each new domain by `popularity`, for every user."""
    if not scorer.new_domains.any():
        return scorer
    item_vectors, is_new = scorer.item_vectors.copy(), scorer.new_domains.repeat(np.diff(scorer.offsets))
    item_vectors[is_new] = 0
    item_vectors[is_new, -1] = np.log(popularity[is_new] + UNSEEN_COUNT)
    return replace(scorer, item_vectors=item_vectors)


def reduce_rank(scorer: DripScorer, interactions: InteractionMatrix, tolerance: float) -> DripScorer:
    """Project each domain's vectors onto the few directions that users' queries span.

    The mean squared error of the logits stays within `tolerance`.
    """
    users, domains = sample_query_users(interactions), range(interactions.n_domains)
    queries = scorer.encode(users, np.full(users.n_users, -1)).queries[..., :-1]
    parts = [scorer.get_domain_vectors(domain) for domain in domains]
    axes = [_find_principal_axes(queries[~users.tried[:, domain], domain], parts[domain]) for domain in domains]
    variances, query_maps, item_maps = map(np.stack, zip(*axes, strict=True))
    errors = variances.mean(axis=0)[::-1].cumsum()
    width = int((errors > tolerance).sum())
    if scorer.content_items is not None:
        # Where content ranks most items, biases are nearly equal, and differences far below `tolerance` decide lists.
        is_young = np.add.reduceat(scorer.content_items, scorer.offsets[:-1]) > np.diff(scorer.offsets) / 2
        for totals in variances[is_young & (scorer.content_audiences is not None)].cumsum(axis=1):
            width = max(width, min(int(totals.searchsorted(_CONTENT_VARIANCE * totals[-1])), _MAX_CONTENT_WIDTH))
    width = width // 8 * 8 + 7  # with the bias, a whole number of SIMD registers
    reduced = [
        np.hstack([part[:, :-1] @ maps[:, :width], part[:, -1:]]) for part, maps in zip(parts, item_maps, strict=True)
    ]
    projection = (
        query_maps[..., :width]
        if scorer.query_projection is None
        else scorer.query_projection @ query_maps[..., :width]
    )
    return replace(scorer, item_vectors=np.vstack(reduced), query_projection=np.ascontiguousarray(projection))


def add_index(scorer: DripScorer, interactions: InteractionMatrix, seed: int) -> DripScorer:
    """Add a calibrated item index, unless a full scan is as fast."""
    users = sample_query_users(interactions)
    encoding = scorer.encode(users, np.full(users.n_users, -1))
    return replace(scorer, index=build_index(scorer.item_vectors, scorer.offsets, encoding, ~users.tried, seed))


def sample_query_users(interactions: InteractionMatrix) -> InteractionMatrix:
    """Sample users as they are, and overlapping users with domains hidden, in case all users have some domain."""
    size, rng = _SAMPLE_PAIRS // interactions.n_domains + 100, np.random.default_rng(0)
    overlapping = rng.permutation(interactions.find_overlapping_users())[:size]
    users = interactions.select_users(np.r_[overlapping, rng.permutation(np.flatnonzero(interactions.sizes))[:size]])
    hidden = np.zeros_like(users.tried)
    hidden[: len(overlapping)] = sample_proper_subsets(users.seen[: len(overlapping)], rng)
    return users.hide_domains(hidden)


def _find_principal_axes(queries: np.ndarray, item_vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the variance of the logits along each axis, largest first, and the query and item maps onto the axes."""
    probabilities, items = softmax(item_vectors[:, -1]), item_vectors[:, :-1]
    centered = (items - probabilities @ items) * np.sqrt(probabilities[:, None])  # a shift of all logits has no effect
    item_variances, rotation = np.linalg.eigh((centered.T @ centered).astype(np.float64))
    scales = np.sqrt(item_variances.clip(1e-4))
    query_map = rotation * scales
    variances, axes = np.linalg.eigh(query_map.T @ (queries.T @ queries) @ query_map / max(1, len(queries)))
    axes = axes[:, ::-1]
    return variances[::-1], (query_map @ axes).astype(np.float32), (rotation / scales @ axes).astype(np.float32)

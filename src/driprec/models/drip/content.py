"""The stage that ranks items with few or no rows by their content: text or supplied vectors.

Ridge regression predicts an item's parameters from its content, and the prediction's share falls as rows arrive. In an
established domain, these are the scorer's own parameters. A young domain has none to learn from: see `transfer`
and `matching`.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, hstack
from scipy.special import logsumexp

from driprec.data.features import ItemFeatures
from driprec.data.matrix import InteractionMatrix
from driprec.data.summary import MIN_SHARED_USERS, count_shared_users
from driprec.models.drip.matching import find_neighbors
from driprec.models.drip.transfer import FactorRegression, TransferWeights, blend_young_domains
from driprec.models.encoders.pooled import project_principal_components
from driprec.models.encoders.text import encode_words
from driprec.runtime.drip import DripScorer
from driprec.runtime.encoders import normalize_rows
from driprec.runtime.neighbors import ItemNeighbors
from driprec.training.ridge import fit_ridge

_ESTABLISHED_USERS, _ESTABLISHED_FRACTION = 500, 0.25  # shared users; the fraction is of the largest such count
_ESTABLISHED_ROWS = 5
_MAX_DENSE_WIDTH, _MAX_TRAINING_ITEMS = 192, 200_000
_PENALTY, _POPULARITY_WEIGHT, _MAX_COLD_PROBABILITY = 0.7, 0.4, 0.1


class ContentResult(NamedTuple):
    """`weights` and `neighbors` are None if no young domain has content."""

    scorer: DripScorer
    weights: TransferWeights | None = None
    neighbors: ItemNeighbors | None = None
    """Not yet in `scorer`, because the later stages would compute boosts that they do not read."""


def add_content(
    scorer: DripScorer, interactions: InteractionMatrix, features: ItemFeatures, max_width: int, seed: int
) -> ContentResult:
    """Return `scorer` unchanged unless an item with content has no rows or is in a young domain."""
    if features.texts is None and not features.vectors:
        return ContentResult(scorer)
    counts, sizes = interactions.count_item_users(), np.diff(scorer.offsets)
    domain_shares = np.maximum(compute_domain_shares(interactions), scorer.new_domains, dtype=np.float32)
    if counts.all() and not domain_shares.any():
        return ContentResult(scorer)
    content, term_count = _build_content_matrix(features, scorer.offsets, domain_shares > 0.5)
    rng = np.random.default_rng(seed)
    has_content, item_shares = np.diff(content.indptr) > 0, domain_shares.repeat(sizes)
    sources = np.flatnonzero(has_content & (counts > 0) & ~scorer.new_domains.repeat(sizes))
    sources = np.sort(rng.permutation(sources)[:_MAX_TRAINING_ITEMS])
    scorer, sources = _impute_cold_items(scorer, content, counts, sources), sources[item_shares[sources] <= 0.5]
    if not len(sources) or not item_shares[has_content].any():
        return ContentResult(scorer)
    regression = FactorRegression.create(content, sources, interactions, max_width, seed)
    scorer, weights = blend_young_domains(scorer, interactions, regression, domain_shares, features.tie_breaks, rng)
    if not term_count or weights is None:
        return ContentResult(scorer, weights)
    item_shares *= scorer.content_items | ~scorer.new_domains.repeat(sizes)  # a fallback is not personalized
    neighbors = find_neighbors(content[:, :term_count], interactions, item_shares, scorer.new_domains, rng)
    return ContentResult(scorer, weights, neighbors)


def compute_domain_shares(interactions: InteractionMatrix) -> np.ndarray:
    """Return the share of content in each domain's scores, which falls from 1 to 0 as its shared users grow."""
    shared = count_shared_users(interactions)
    established = np.clip(shared.max() * _ESTABLISHED_FRACTION, MIN_SHARED_USERS + 1, _ESTABLISHED_USERS)
    return np.interp(shared, [MIN_SHARED_USERS, established], [1, 0])


def _build_content_matrix(features: ItemFeatures, offsets: np.ndarray, is_young: np.ndarray) -> tuple[csr_array, int]:
    """Return items × features and the count of terms. The principal components of each set of vectors follow the terms.

    A domain's supplied vectors have their own columns, but all vectors of a young domain's width share one space.
    """
    n_items = int(offsets[-1])
    dense_sets = [] if features.text_vectors is None else [(np.arange(n_items), features.text_vectors)]
    young_widths = {vectors.shape[1] for domain, vectors in features.vectors.items() if is_young[domain]}
    groups: dict[tuple[int, int], list[int]] = {}
    for domain, vectors in sorted(features.vectors.items()):
        groups.setdefault((vectors.shape[1], -1 if vectors.shape[1] in young_widths else domain), []).append(domain)
    for domains in groups.values():
        items = np.concatenate([np.arange(*offsets[domain : domain + 2]) for domain in domains])
        dense_sets.append((items, np.vstack([features.vectors[domain] for domain in domains])))
    blocks = [] if features.texts is None else [encode_words(features.texts)]
    term_count = sum(block.shape[1] for block in blocks)
    for items, vectors in dense_sets:
        components = normalize_rows(project_principal_components(vectors, min(vectors.shape[1], _MAX_DENSE_WIDTH)))
        block = csr_array(components, dtype=np.float32)
        indptr = block.indptr[items.searchsorted(np.arange(n_items + 1))]
        blocks.append(csr_array((block.data, block.indices, indptr), (n_items, block.shape[1])))
    return hstack(blocks, "csr"), term_count


def _impute_cold_items(scorer: DripScorer, content: csr_array, counts: np.ndarray, sources: np.ndarray) -> DripScorer:
    """In each domain that has `sources` and items with no rows, move rare items' vectors towards their predictions.

    An item with no rows also gets a predicted bias.
    """
    starts, sizes, has_content = scorer.offsets[:-1], np.diff(scorer.offsets), np.diff(content.indptr) > 0
    source_bounds = sources.searchsorted(scorer.offsets)
    is_cold = has_content & (counts == 0) & (np.diff(source_bounds) > 0).repeat(sizes)
    if not is_cold.any():
        return scorer
    shares = np.maximum(1 - counts / _ESTABLISHED_ROWS, 0, dtype=np.float32)
    shares *= has_content & np.logical_or.reduceat(is_cold, starts).repeat(sizes)

    def predict_rows(items: np.ndarray, training_items: np.ndarray, targets: np.ndarray) -> np.ndarray:
        mean = targets.mean(axis=0)
        return content[items] @ fit_ridge(content[training_items], targets - mean, _PENALTY) + mean

    vectors, linear_vectors = scorer.item_vectors.copy(), scorer.linear_vectors
    width = scorer.encoder.item_vectors.shape[1]
    if linear_vectors is not None:  # these are in one space of all domains
        items, linear_vectors = np.flatnonzero(shares), linear_vectors.copy()
        predicted = predict_rows(items, sources, linear_vectors[sources])
        linear_vectors[items] += shares[items, None] * (predicted - linear_vectors[items])
        vectors[:, width:-1] = linear_vectors
    for (start, stop), training_items in zip(
        pairwise(scorer.offsets), np.split(sources, source_bounds[1:-1]), strict=True
    ):
        if not len(items := np.flatnonzero(shares[start:stop]) + start):
            continue
        log_shares = np.log(counts[training_items, None] / counts[start:stop].sum(), dtype=np.float32)
        predicted = predict_rows(items, training_items, np.hstack([vectors[training_items, :width], log_shares]))
        vectors[items, :width] += shares[items, None] * (predicted[:, :-1] - vectors[items, :width])
        logits = log_shares.mean() + _POPULARITY_WEIGHT * (predicted[is_cold[items], -1] - log_shares.mean())
        logits -= max(0, logsumexp(logits) - np.log(_MAX_COLD_PROBABILITY))
        vectors[items[is_cold[items]], -1] = logits + logsumexp(vectors[start:stop, -1])
    return replace(scorer, item_vectors=vectors, linear_vectors=linear_vectors, content_items=is_cold)

"""Builds the item index, and calibrates its search against exact lists for a sample of users."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.cluster.vq import kmeans, vq

from driprec.runtime.index import ItemIndex, get_root_cluster_size
from driprec.runtime.kernels.partition import order_points
from driprec.runtime.kernels.selection import Lists, allocate_lists
from driprec.runtime.kernels.simd import LANES
from driprec.runtime.rules import Rules
from driprec.runtime.scorer import Encoding, TableScorer
from driprec.runtime.threads import map_in_threads
from driprec.runtime.topk import build_constraints, search_batch

MIN_INDEXED_ITEMS = 5000
_MAX_WORK_SHARE = 0.4  # evaluating a block of the tree costs about 2.5 times as much as scanning 16 items
_LIST_LENGTH, _ALL_DOMAIN_USERS, _SINGLE_DOMAIN_USERS, _MIN_USERS = 20, 512, 128, 64
_MIN_UNCLIPPED_SHARE, _ROUNDING_ERROR = 0.999, 1e-3
_MIN_KEPT_SHARE, _MIN_ACCURATE_SHARE, _MAX_SCORE_ERROR = 0.997, 0.99, 0.05
# The first margin is a safety minimum: the few top items that smaller ones clip are often the items that users choose.
_MARGINS = (2.4, 2.8, 3.3, 4, 5, 7)
_LOG_TOLERANCES = np.arange(-5, -12, -0.5).tolist()
_RIDGE = 1e-4
_ITEMS_PER_CENTROID, _MAX_CENTROIDS, _SAMPLE_POINTS, _RESIDUAL_SCALE = 64, 256, 8192, 0.02


def build_index(
    item_vectors: np.ndarray, offsets: np.ndarray, sample_encoding: Encoding, eligible_domains: np.ndarray, seed: int
) -> ItemIndex | None:
    """Return an index for the merge "probability", or None if a full scan is as fast or the sample is too small.

    `sample_encoding` holds queries and domain logits of typical users, and `eligible_domains` has a row for each.
    """
    users = np.random.default_rng(seed).permutation(np.flatnonzero(eligible_domains.any(axis=1)))
    if len(item_vectors) < MIN_INDEXED_ITEMS or len(users) < _MIN_USERS or sample_encoding.domain_weights is None:
        return None
    sample = _Sample(item_vectors, offsets, sample_encoding, eligible_domains)
    index = cluster_items(item_vectors, offsets, sample_encoding.queries, eligible_domains)
    list_users = users[:_ALL_DOMAIN_USERS]
    mask = eligible_domains[list_users]
    exact = sample.scan_items(list_users, mask)
    max_block_count = _MAX_WORK_SHARE * (mask @ np.diff(offsets)).sum() / LANES
    # The tolerance comes first, because the clusters that it expands need no margin.
    for log_tolerance in _LOG_TOLERANCES:
        index = replace(index, log_tolerance=log_tolerance)
        lists, block_count = sample.search_index(index, list_users, mask)
        if not 0 <= block_count <= max_block_count:
            break
        errors = np.abs(_compute_score_errors(exact, lists)[exact.items >= 0])
        if np.isfinite(errors).mean() >= _MIN_KEPT_SHARE and (errors <= _MAX_SCORE_ERROR).mean() >= _MIN_ACCURATE_SHARE:
            margins = map_in_threads(partial(_calibrate_margin, sample, index, users), range(len(index.margins)))
            calibrated = replace(index, margins=np.array(margins, np.float32))
            if sample.search_index(calibrated, list_users, mask)[1] <= max_block_count:
                return calibrated
    return None


def _calibrate_margin(sample: _Sample, index: ItemIndex, users: np.ndarray, domain: int) -> float:
    """Return the smallest margin that leaves the single-domain lists of `users` almost unclipped."""
    users = users[sample.eligible_domains[users, domain]][:_SINGLE_DOMAIN_USERS]
    if len(users) < _MIN_USERS:
        return _MARGINS[-1]
    mask = np.tile(np.arange(len(index.margins)) == domain, (len(users), 1))
    exact = sample.scan_items(users, mask)
    for margin in _MARGINS:
        lists, _ = sample.search_index(replace(index, margins=np.full_like(index.margins, margin)), users, mask)
        # The normalizer's error is common to a user's entries, and clipping only lowers scores.
        errors = _compute_score_errors(exact, lists)
        is_unclipped = errors > errors.max(axis=1, keepdims=True) - _ROUNDING_ERROR
        if is_unclipped.sum() >= _MIN_UNCLIPPED_SHARE * (exact.items >= 0).sum():
            break
    return margin


def cluster_items(
    item_vectors: np.ndarray, offsets: np.ndarray, queries: np.ndarray, eligible_domains: np.ndarray
) -> ItemIndex:
    """Return an index that is not calibrated yet."""

    def cluster_domain(domain: int) -> tuple[np.ndarray, np.ndarray]:
        vectors = item_vectors[offsets[domain] : offsets[domain + 1]]
        domain_queries = queries[eligible_domains[:, domain], domain].astype(np.float64)
        moments, basis = np.linalg.eigh(domain_queries.T @ domain_queries)
        # In this metric, the squared distance of two items is proportional to their mean squared score difference.
        metric = basis * np.sqrt(np.abs(moments) / (moments.mean() or 1) + _RIDGE)
        cluster_size = max(LANES, get_root_cluster_size(len(vectors)))
        points = _contract_to_centroids(vectors @ metric.astype(np.float32))
        return offsets[domain] + order_points(points, cluster_size), basis

    orders, bases = zip(*map_in_threads(cluster_domain, range(len(offsets) - 1)), strict=True)
    arrays = {"order": np.concatenate(orders), "bases": np.stack(bases), "margins": np.full(len(bases), _MARGINS[0])}
    return ItemIndex.from_arrays(arrays | {"log_tolerance": np.array(_LOG_TOLERANCES[:1])}, item_vectors, offsets)


def _contract_to_centroids(points: np.ndarray) -> np.ndarray:
    """Move `points` close to their k-means centroids, in place, so that a bisection cuts at most one cluster."""
    if (centroid_count := min(len(points) // _ITEMS_PER_CENTROID, _MAX_CENTROIDS)) < 2:
        return points
    sample = points[np.random.default_rng(0).permutation(len(points))[:_SAMPLE_POINTS]]
    centroids, _ = kmeans(sample, sample[:centroid_count], thresh=0.01 * sample.std())
    for batch in np.array_split(points, len(points) // _SAMPLE_POINTS + 1):
        batch += (1 - _RESIDUAL_SCALE) * (centroids[vq(batch, centroids)[0]] - batch)
    return points


class _Sample:
    """Ranks subsets of the sample's users."""

    def __init__(
        self, item_vectors: np.ndarray, offsets: np.ndarray, encoding: Encoding, eligible_domains: np.ndarray
    ) -> None:
        assert encoding.domain_weights is not None
        self.queries, self.domain_logits = encoding.queries, encoding.domain_weights
        self.eligible_domains = eligible_domains
        self.scorer = TableScorer(self.queries, item_vectors, offsets)
        self.scorer.merge = "probability"

    def scan_items(self, users: np.ndarray, eligible_domains: np.ndarray) -> Lists:
        constraints = build_constraints(self.scorer.offsets, eligible_domains, _LIST_LENGTH, Rules())
        encoding, lists = Encoding(self.queries[users], self.domain_logits[users]), allocate_lists(constraints)
        search_batch(self.scorer, encoding, np.arange(len(users)), constraints, lists)
        return lists

    def search_index(self, index: ItemIndex, users: np.ndarray, eligible_domains: np.ndarray) -> tuple[Lists, int]:
        """Return the lists and the number of evaluated blocks."""
        constraints = build_constraints(self.scorer.offsets, eligible_domains, _LIST_LENGTH, Rules())
        encoding, lists = Encoding(self.queries[users], self.domain_logits[users]), allocate_lists(constraints)
        return lists, index.search_batch(encoding, np.arange(len(users)), constraints, lists)


def _compute_score_errors(exact: Lists, estimated: Lists) -> np.ndarray:
    """Return users × k differences of log scores, at the exact ranks. They are -inf for missing entries."""
    is_match = (exact.items[:, :, None] == estimated.items[:, None]) & (exact.items >= 0)[:, :, None]
    (users, exact_ranks, ranks), errors = is_match.nonzero(), np.full(exact.items.shape, -np.inf)
    errors[users, exact_ranks] = estimated.scores[users, ranks] - exact.scores[users, exact_ranks]
    return errors

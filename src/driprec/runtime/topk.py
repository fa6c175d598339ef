"""The entry point of top-k retrieval over several domains. Equal scores are ordered by ascending item index."""

from dataclasses import dataclass

import numpy as np

from driprec.data.matrix import InteractionMatrix
from driprec.errors import TrainingError
from driprec.runtime.kernels.scan import MERGE_CODES, scan_scores
from driprec.runtime.kernels.selection import Constraints, Lists, allocate_lists, allocate_workspace
from driprec.runtime.kernels.simd import LANES
from driprec.runtime.rules import Rules, compute_group_ranks
from driprec.runtime.scorer import Encoding, Scorer, VectorScorer
from driprec.runtime.threads import get_thread_count, map_in_threads

_BATCH_USER_DOMAIN_PAIRS = 4096  # encoded at once
_MIN_BATCH_USERS = 64
_BLOCK_SCORES = 2_000_000  # users × items scored at once
_MIN_BLOCK_USERS = 32  # amortises reading the item vectors
_NO_INDICES, _NO_MASK, _NO_WEIGHTS = np.zeros(0, np.int64), np.zeros(0, bool), np.zeros((0, 0), np.float32)


@dataclass(frozen=True)
class TopKResult:
    """One element for each list entry, sorted by user and then by descending score."""

    users: np.ndarray
    items: np.ndarray
    scores: np.ndarray
    """Merged scores. For the merge "probability", log(p(domain) × p(item | domain))."""
    domain_scores: np.ndarray
    """For the merge "probability", log p(domain). Otherwise 0."""

    @property
    def ranks(self) -> np.ndarray:
        return compute_group_ranks(self.users) + 1

    @staticmethod
    def concatenate(parts: list[TopKResult]) -> TopKResult:
        """Combine results whose sets of users are disjoint."""
        if len(parts) == 1:
            return parts[0]
        columns = [np.concatenate(column) for column in zip(*(vars(part).values() for part in parts), strict=True)]
        order = columns[0].argsort(kind="stable")
        return TopKResult(*(column[order] for column in columns))


def find_top_k(
    scorer: Scorer,
    users: InteractionMatrix,
    rows: np.ndarray,
    eligible_domains: np.ndarray,
    k: int,
    rules: Rules | None = None,
) -> TopKResult:
    """Return each user's k best items in `eligible_domains` (users × domains). `rows` is as in `Scorer.encode`."""
    constraints = build_constraints(users.offsets, eligible_domains, k, rules or Rules())
    lists = allocate_lists(constraints)

    def rank_batch(batch: np.ndarray) -> None:
        histories = users if users.n_users == 1 else users.select_users(batch)
        encoding = scorer.encode_targets(histories, rows.take(batch), constraints.eligible_domains.take(batch, 0))
        search_batch(scorer, encoding, batch, constraints, lists)

    map_in_threads(rank_batch, _split_into_batches(constraints.eligible_domains))
    entries = (lists.items.ravel() >= 0).nonzero()[0]
    return TopKResult(entries // max(1, constraints.k), *[column.take(entries) for column in lists])


def search_batch(scorer: Scorer, encoding: Encoding, users: np.ndarray, constraints: Constraints, lists: Lists) -> None:
    """Write the rows `users` of `lists`. `encoding` has one row for each of `users`."""
    expected_shape = (len(users), len(constraints.offsets) - 1)
    if encoding.domain_weights is not None and encoding.domain_weights.shape != expected_shape:
        raise ValueError(f"Expected `domain_weights` of shape {expected_shape}, got {encoding.domain_weights.shape}.")
    index = scorer.index if isinstance(scorer, VectorScorer) and scorer.merge == "probability" else None
    if index is None or encoding.domain_weights is None:
        is_finite = _scan_batch(scorer, encoding, users, constraints, lists)
    else:
        is_finite = index.search_batch(encoding, users, constraints, lists) >= 0
    if not is_finite:
        raise TrainingError("The model's scores are not finite. Fit it again with a lower `learning_rate`.")


def build_constraints(offsets: np.ndarray, eligible_domains: np.ndarray, k: int, rules: Rules) -> Constraints:
    k, domain_count, excluded = min(k, int(offsets[-1])), len(offsets) - 1, rules.excluded
    if excluded is not None and not excluded.has_sorted_indices:
        excluded = excluded.sorted_indices()
    return Constraints(
        k,
        offsets,
        np.logical_and(eligible_domains, offsets[:-1] < offsets[1:], order="C"),
        _NO_MASK if rules.allowed is None else rules.allowed,
        _NO_INDICES if excluded is None else excluded.indptr.astype(np.int64),
        _NO_INDICES if excluded is None else excluded.indices.astype(np.int64),
        np.full(domain_count, k) if rules.at_most is None else np.minimum(rules.at_most, k),
        np.zeros(domain_count, np.int64) if rules.at_least is None else rules.at_least,
        np.zeros(domain_count) if rules.weights is None else np.log(rules.weights),
    )


def _split_into_batches(eligible_domains: np.ndarray) -> list[np.ndarray]:
    """Return the indices of users with an eligible domain. Sorting by domains lets a block skip the other domains."""
    if len(eligible_domains) == 1:
        return [np.zeros(1, np.int64)] if np.count_nonzero(eligible_domains) else []
    users = eligible_domains.any(axis=1).nonzero()[0]
    users = users[np.lexsort(eligible_domains[users].T)]
    size = max(
        _MIN_BATCH_USERS,
        min(_BATCH_USER_DOMAIN_PAIRS // eligible_domains.shape[1], -(-len(users) // get_thread_count())),
    )
    return [users[start : start + size] for start in range(0, len(users), size)]


def _scan_batch(scorer: Scorer, encoding: Encoding, users: np.ndarray, constraints: Constraints, lists: Lists) -> bool:
    """Score all items for one block of `users` at a time. Return whether the scores are valid."""
    eligible_domains = constraints.eligible_domains[users]
    sizes = (constraints.offsets[1:] - constraints.offsets[:-1]) * eligible_domains.any(axis=0)
    columns = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum((sizes + LANES - 1) // LANES * LANES, out=columns[1:])
    starts, stops, width = columns.tolist(), (columns[:-1] + sizes).tolist(), int(columns[-1])
    block_size = min(len(users), max(_MIN_BLOCK_USERS, _BLOCK_SCORES // max(width, 1)))
    buffer, workspace = np.empty((block_size, width), np.float32), allocate_workspace(constraints)
    weights = _NO_WEIGHTS if encoding.domain_weights is None else encoding.domain_weights
    merge = MERGE_CODES[scorer.merge]
    for first in range(0, len(users), block_size):
        block = slice(first, first + block_size)
        scores = buffer[: len(users) - first]
        for domain in eligible_domains[block].any(axis=0).nonzero()[0].tolist():
            scorer.score(encoding, block, domain, scores[:, starts[domain] : stops[domain]])
        if not scan_scores(scores.ravel(), columns, users[block], merge, weights[block], constraints, workspace, lists):
            return False
    return True

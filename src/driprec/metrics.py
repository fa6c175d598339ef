"""Per-user accuracy of lists against held-out interactions."""

import numpy as np

from driprec.data.matrix import InteractionMatrix, find_item_domains
from driprec.data.splitting import Holdout
from driprec.runtime.rules import Rules, get_seen_items
from driprec.runtime.scorer import Scorer
from driprec.runtime.topk import TopKResult, find_top_k

KLD_SMOOTHING = 1e-3
"""Added to the list's share of each eligible domain, so that the divergence is finite."""


def compute_hits(lists: TopKResult, ground_truth: InteractionMatrix, k: int) -> np.ndarray:
    """Return users × k: whether the item at each rank is in `ground_truth`."""
    relevant_keys = ground_truth.get_user_indices() * ground_truth.n_items + ground_truth.matrix.indices
    ranks = lists.ranks
    is_hit = np.isin(lists.users * ground_truth.n_items + lists.items, relevant_keys) & (ranks <= k)
    hits = np.zeros((ground_truth.n_users, k), bool)
    hits[lists.users[is_hit], ranks[is_hit] - 1] = True
    return hits


def compute_recall(hits: np.ndarray, n_relevant: np.ndarray) -> np.ndarray:
    """Divide the hits by min(k, `n_relevant`), which matches the paper's tables."""
    return hits.sum(axis=1) / np.minimum(n_relevant, hits.shape[1])


def compute_plain_recall(hits: np.ndarray, n_relevant: np.ndarray) -> np.ndarray:
    return hits.sum(axis=1) / n_relevant


def compute_ndcg(hits: np.ndarray, n_relevant: np.ndarray) -> np.ndarray:
    discounts = 1 / np.log2(np.arange(hits.shape[1]) + 2)
    return hits @ discounts / np.cumsum(discounts)[np.minimum(n_relevant, hits.shape[1]) - 1]


ACCURACY_METRICS = {"recall": compute_recall, "ndcg": compute_ndcg, "plain_recall": compute_plain_recall}


def compute_domain_shares(lists: TopKResult, ground_truth: InteractionMatrix, k: int) -> np.ndarray:
    """Return users × domains: each domain's share of the top `k` items."""
    top = lists.ranks <= k
    counts = np.zeros((ground_truth.n_users, ground_truth.n_domains))
    np.add.at(counts, (lists.users[top], find_item_domains(lists.items[top], ground_truth.offsets)), 1)
    return counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)


def compute_kld(listed_shares: np.ndarray, ground_truth: InteractionMatrix, eligible_domains: np.ndarray) -> np.ndarray:
    """Return the KL divergence, in nats, of each list's domain shares from those of `ground_truth`."""
    true = ground_truth.counts / ground_truth.counts.sum(axis=1, keepdims=True)
    listed = (listed_shares + KLD_SMOOTHING) * eligible_domains
    listed /= listed.sum(axis=1, keepdims=True)
    return (true * np.log(np.divide(true, listed, out=np.ones_like(true), where=true > 0))).sum(axis=1)


def rank_holdout(scorer: Scorer, holdout: Holdout, k: int) -> TopKResult:
    rules = Rules(excluded=get_seen_items(holdout.known, holdout.eligible_domains))
    return find_top_k(scorer, holdout.known, holdout.rows, holdout.eligible_domains, k, rules)


def compute_accuracy(scorer: Scorer, holdout: Holdout, metric: str = "ndcg", k: int = 20) -> np.ndarray:
    """Return `metric` for each held-out user's list over their eligible domains."""
    hits = compute_hits(rank_holdout(scorer, holdout, k), holdout.ground_truth, k)
    return ACCURACY_METRICS[metric](hits, holdout.ground_truth.sizes)

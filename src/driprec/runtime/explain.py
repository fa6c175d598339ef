"""Leave-one-out attribution: how much a listed item's score falls without each item of the user's history."""

import numpy as np

from driprec.data.matrix import InteractionMatrix, find_item_domains
from driprec.runtime.attributes import sum_attribute_logits
from driprec.runtime.drip import DripScorer
from driprec.runtime.encoders import HistoryPooling
from driprec.runtime.rules import compute_group_ranks
from driprec.runtime.scorer import Encoding
from driprec.runtime.threads import map_in_threads

_NORMALIZER_SAMPLE_SIZE = 512
_MAX_BATCH_PAIRS, _MAX_BATCH_TRIALS = 16_384, 100_000


class Explainer:
    """Runs the model once without each history item. The change in a domain's normalizer is estimated on a sample."""

    def __init__(self, scorer: DripScorer) -> None:
        self.scorer = scorer
        self.samples = [_sample_items(scorer.get_domain_vectors(domain)) for domain in range(len(scorer.new_domains))]

    def find_reasons(
        self, histories: InteractionMatrix, domain_weights: np.ndarray, users: np.ndarray, items: np.ndarray, count: int
    ) -> np.ndarray:
        """For each listed (user, item), return the `count` history items that raise its score most, padded with -1.

        `users` is sorted. `domain_weights` is users × domains, and zero for ineligible domains.
        """
        reasons = np.full((len(items), count), -1)
        batches = (histories.matrix.indptr[:-1].astype(np.int64) * histories.n_domains // _MAX_BATCH_PAIRS)[users]
        batches += histories.sizes[users].cumsum() // _MAX_BATCH_TRIALS

        def explain_batch(entries: np.ndarray) -> None:
            rows, user_indices = np.unique(users[entries], return_inverse=True)
            batch = histories.select_users(rows)
            # One trial per list entry and history item of its user.
            trials = np.repeat(np.arange(len(entries)), batch.sizes[user_indices])
            ranks = compute_group_ranks(trials)
            omitted = batch.matrix.indptr[user_indices][trials] + ranks
            gains = self._compute_gains(batch, domain_weights[rows], omitted, items[entries][trials])
            order = np.lexsort((-gains, trials))
            is_cited = (ranks < count) & (gains[order] > 0)
            reasons[entries[trials[is_cited]], ranks[is_cited]] = batch.matrix.indices[omitted[order[is_cited]]]

        if len(batches):
            map_in_threads(explain_batch, np.split(np.arange(len(batches)), np.flatnonzero(np.diff(batches)) + 1))
        return reasons

    def _encode_variants(
        self, histories: InteractionMatrix, variant_users: np.ndarray, targets: np.ndarray
    ) -> Encoding:
        """Encode each user, followed by one variant per interaction that omits it."""
        scorer, seen = self.scorer, histories.seen
        users, domains = histories.get_user_indices(), histories.get_domain_indices()
        changed = (histories.n_users + np.arange(len(users)), domains)
        tokens = scorer.encoder.compute_tokens(histories, np.full(histories.n_users, -1))
        token_indices = (seen.cumsum().reshape(seen.shape) - 1)[variant_users]
        token_indices[changed] = len(tokens) + np.arange(len(users))
        tokens = np.concatenate([tokens, scorer.encoder.compute_leave_one_out_tokens(histories)])
        visible, linear_sums = seen[variant_users], None
        visible[changed] = histories.counts[users, domains] > 1
        if (vectors := scorer.linear_vectors) is not None:
            pooling = HistoryPooling(histories, scorer.encoder.half_life_days)
            linear_sums = pooling.sum_by_user(vectors)[variant_users]
            pair_sums = pooling.sum_by_pair(vectors).repeat(pooling.lengths, 0)
            linear_sums[changed[0]] += pooling.sum_leave_one_out(vectors) - pair_sums
        return scorer.encode_tokens(
            tokens[token_indices[visible]], linear_sums, visible, histories.tried[variant_users], targets[variant_users]
        )

    def _compute_gains(
        self, histories: InteractionMatrix, domain_weights: np.ndarray, omitted: np.ndarray, items: np.ndarray
    ) -> np.ndarray:
        """Return each item's log score minus its log score without the `omitted` interaction."""
        users = histories.get_user_indices()
        variant_users = np.r_[np.arange(histories.n_users), users]
        item_domains, targets = find_item_domains(items, histories.offsets), np.zeros_like(histories.tried)
        targets[users[omitted], item_domains] = True
        encoding = self._encode_variants(histories, variant_users, targets)
        with np.errstate(divide="ignore"):
            domain_logits = encoding.domain_weights + np.log(domain_weights[variant_users], dtype=np.float32)
        domain_logits += sum_attribute_logits(self.scorer.attribute_logits, histories)[variant_users]
        domain_logits -= _compute_logsumexp(domain_logits.copy())[:, None]
        neighbors = self.scorer.neighbors
        gains = neighbors.compute_logit_changes(histories, omitted, items) if neighbors else np.zeros(len(omitted))
        for domain in targets.any(axis=0).nonzero()[0].tolist():
            trials = np.flatnonzero(item_domains == domain)
            variant_pairs = np.stack([users[omitted[trials]], omitted[trials] + histories.n_users])
            variants, (original, reduced) = np.unique(variant_pairs, return_inverse=True)
            queries = encoding.queries[variants, domain]
            sample_indices, sample_vectors = self.samples[domain]
            logits = queries @ sample_vectors.T
            if neighbors and self.scorer.boosted_domains[domain]:
                sample_items = histories.offsets[domain] + sample_indices
                logits += neighbors.compute_variant_logits(histories, sample_items)[variants]
            shifts = domain_logits[variants, domain] - _compute_logsumexp(logits)
            logit_changes = np.vecdot(queries[original] - queries[reduced], self.scorer.item_vectors[items[trials]])
            gains[trials] += logit_changes + shifts[original] - shifts[reduced]
        # A history of one item has no variant, and that item explains every entry.
        return np.where(histories.sizes[users[omitted]] == 1, 1, gains)


def _compute_logsumexp(logits: np.ndarray) -> np.ndarray:
    """Overwrites `logits`, which makes it several times as fast as SciPy's."""
    maxima = logits.max(axis=1)
    logits -= maxima[:, None]
    return np.log(np.exp(logits, out=logits).sum(axis=1)) + maxima


def compute_inclusion_probabilities(weights: np.ndarray, size: int) -> np.ndarray:
    """Return probabilities that sum to `size` and are proportional to `weights`, capped at 1."""
    if len(weights) <= size:
        return np.ones(len(weights))
    descending = np.sort(weights)[::-1]
    # If the i largest are certain, the others share a total probability of size - i.
    factors = (size - np.arange(size)) / np.cumsum(descending[::-1])[::-1][:size]
    return np.minimum(1, weights * factors[np.argmax(descending[:size] * factors <= 1)])


def _sample_items(item_vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a systematic sample's indices, and its vectors, whose biases include the log importance weights."""
    bias = item_vectors[:, -1].astype(np.float64)
    probabilities = compute_inclusion_probabilities(np.exp(0.75 * (bias - bias.max())), _NORMALIZER_SAMPLE_SIZE)
    indices = np.searchsorted(np.cumsum(probabilities), np.arange(min(len(bias), _NORMALIZER_SAMPLE_SIZE)) + 0.5)
    sample = item_vectors[indices]
    sample[:, -1] -= np.log(probabilities[indices])
    return indices, sample

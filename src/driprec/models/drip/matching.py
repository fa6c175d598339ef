"""Finds each item's neighbors in young domains by shared rare terms, such as brands, which dense vectors lose."""

import numpy as np
from scipy.sparse import csr_array, vstack

from driprec.data.matrix import InteractionMatrix, find_item_domains
from driprec.runtime.neighbors import ItemNeighbors
from driprec.runtime.rules import compute_group_ranks
from driprec.runtime.threads import map_in_threads

_MAX_TERM_ITEMS, _MAX_ITEM_TERMS, _MAX_NEIGHBORS = 150, 8, 32
_BOOST_SCALE = 16
_PRIOR_LIFT, _PRIOR_PAIRS, _MIN_TERM_WEIGHT = 3, 0.3, 0.1
_MAX_SAMPLE_INTERACTIONS, _BATCH_ITEMS = 1_000_000, 4096


def find_neighbors(
    words: csr_array,
    interactions: InteractionMatrix,
    content_shares: np.ndarray,
    new_domains: np.ndarray,
    rng: np.random.Generator,
) -> ItemNeighbors:
    """`words` is items × terms. A neighbor is in another domain, and is weighted by its value in `content_shares`.

    The items of `new_domains` get no neighbors, because histories there are ignored.
    """
    young_items, has_text = np.flatnonzero(content_shares), np.diff(words.indptr) > 0
    item_counts = content_shares[young_items] @ words[young_items].sign()
    words = words[:, np.flatnonzero((item_counts > 0) & (item_counts < _MAX_TERM_ITEMS))]
    postings = csr_array(words.T * content_shares, dtype=np.float32)
    postings.eliminate_zeros()
    domains = find_item_domains(np.arange(len(has_text)), interactions.offsets)
    words.data *= _BOOST_SCALE * compute_term_weights(words, has_text, interactions, rng)[words.indices]
    words.data *= ~new_domains[domains].repeat(np.diff(words.indptr))

    def match_batch(start: int) -> csr_array:
        similarities = _keep_largest_entries(words[start : start + _BATCH_ITEMS], _MAX_ITEM_TERMS) @ postings
        similarities.data *= domains[similarities.indices] != domains[start + _get_row_indices(similarities)]
        return _keep_largest_entries(similarities, _MAX_NEIGHBORS)

    return ItemNeighbors(vstack(map_in_threads(match_batch, range(0, len(has_text), _BATCH_ITEMS)), "csr"))


def compute_term_weights(
    words: csr_array, has_text: np.ndarray, interactions: InteractionMatrix, rng: np.random.Generator
) -> np.ndarray:
    """Return each term's log lift, in units of the prior's: how much more often than chance it recurs in a history.

    Each interaction contributes one pair in total, so long histories do not dominate.
    """
    is_sampled = rng.random(interactions.n_users) * interactions.matrix.nnz < _MAX_SAMPLE_INTERACTIONS
    histories, has_term = interactions.matrix[is_sampled], words.sign()
    sizes, term_counts = histories @ has_text.astype(np.float64), histories @ has_term
    term_counts.data *= term_counts.data - 1
    actual_pairs = 1 / np.maximum(sizes - 1, 1) @ term_counts
    interaction_shares = histories.sum(axis=0) * has_text / max(sizes.sum(), 1)
    expected_pairs = sizes[sizes > 1].sum() * ((interaction_shares @ has_term) ** 2 - interaction_shares**2 @ has_term)
    lifts = (actual_pairs + _PRIOR_LIFT * _PRIOR_PAIRS) / (expected_pairs + _PRIOR_PAIRS)
    return np.maximum(np.log(lifts) / np.log(_PRIOR_LIFT), _MIN_TERM_WEIGHT)


def _keep_largest_entries(matrix: csr_array, count: int) -> csr_array:
    """Remove all but the `count` largest entries of each row, in place. None is negative; ties keep lower columns."""
    matrix.sort_indices()
    rows = _get_row_indices(matrix)
    order = np.argsort(rows * (1 + float(matrix.data.max(initial=0))) - matrix.data, stable=True)
    matrix.data[order[compute_group_ranks(rows) >= count]] = 0
    matrix.eliminate_zeros()
    return matrix


def _get_row_indices(matrix: csr_array) -> np.ndarray:
    return np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))

import numpy as np
import planted
import pytest
from scipy.sparse import csr_array

from driprec.errors import ModelFileError
from driprec.models.drip.matching import compute_term_weights, find_neighbors
from driprec.runtime.neighbors import ItemNeighbors

WEIGHTS = np.float32([[0, 0, 0, 2, 1], [0, 0, 0, 4, 0], [0, 0, 0, 0, 0], [0, 0, 0, 0, 3], [0, 0, 0, 0, 0]])
NEIGHBORS = ItemNeighbors(csr_array(WEIGHTS))


def test_a_boost_is_the_sum_of_weights_over_the_root_of_the_history_size():
    histories = planted.build_matrix([[1, 1, 1, 1, 0], [0, 0, 0, 0, 0], [1, 0, 0, 0, 0]], [3, 2])
    assert NEIGHBORS.compute_boosts(histories).toarray().tolist() == [[0, 0, 0, 3, 2], [0] * 5, [0, 0, 0, 2, 1]]


def test_logit_changes_equal_those_of_reduced_histories():
    histories = planted.build_matrix([[0, 0, 1, 0, 0], [1, 1, 1, 0, 0]], [3, 2])
    reduced = planted.build_matrix([[0, 1, 1, 0, 0], [1, 0, 1, 0, 0], [1, 1, 0, 0, 0]], [3, 2])
    full_logits, reduced_logits = (np.log1p(NEIGHBORS.compute_boosts(each).toarray()) for each in (histories, reduced))
    variant_logits = NEIGHBORS.compute_variant_logits(histories, np.array([3, 4]))
    assert variant_logits[[0, 1, 3, 4, 5]] == pytest.approx(np.vstack([full_logits, reduced_logits])[:, 3:])
    changes = NEIGHBORS.compute_logit_changes(histories, np.array([1, 2, 3]), np.array([3, 3, 3]))
    assert changes == pytest.approx(full_logits[1, 3] - reduced_logits[:, 3])


def test_term_weights_match_a_worked_example():
    """Four users have the items 0 and 1, and four have 2 and 3. Each term is expected in 16 × 2 / 16 = 2 pairs."""
    histories = planted.build_matrix([[1, 1, 0, 0, 0]] * 4 + [[0, 0, 1, 1, 0]] * 4, [4, 1])
    words = csr_array(np.float32([[0.5, 0.2, 0], [0.1, 0, 0], [0, 0.7, 0], [0, 0, 0.3], [0, 0, 0.9]]))
    weights = compute_term_weights(words, np.ones(5, bool), histories, np.random.default_rng(0))
    assert weights == pytest.approx([np.log(8.9 / 2.3) / np.log(3), 0.1, 1])


def test_neighbors_are_the_most_similar_items_of_other_young_domains():
    rng, shares = np.random.default_rng(0), np.float32([0] * 4000 + [0.5] * 1000)
    words = np.float32(rng.random((5000, 16)) * (np.arange(16) == rng.integers(15, size=(5000, 1))))
    words[:, -1] = 1  # a term of 1,000 young items is too frequent to count
    no_interactions = planted.build_matrix(np.zeros((1, 5000)), [4000, 1000])

    weights = find_neighbors(csr_array(words), no_interactions, shares, np.zeros(2, bool), rng).weights

    for item in range(0, 5000, 37):
        expected = 16 * words[:, :-1] @ words[item, :-1] * shares * (item < 4000)
        assert weights[item].toarray() == pytest.approx(expected * (expected >= np.sort(expected)[-32]), rel=1e-5)


def test_a_nearly_established_domain_takes_no_match_from_a_new_one():
    """All items have one term. Equal weights keep the lowest indices, and the new domain's item gets no neighbors."""
    shares, no_interactions = np.float32([0, 1] + [0.01] * 200), planted.build_matrix(np.zeros((1, 202)), [1, 1, 200])
    words, new_domains = csr_array(np.ones((202, 1), np.float32)), np.array([False, True, False])
    weights = find_neighbors(words, no_interactions, shares, new_domains, np.random.default_rng(0)).weights.toarray()
    assert weights[0] == pytest.approx([0, 16] + [0.16] * 31 + [0] * 169)
    assert not weights[1].any()


@pytest.mark.parametrize("key", ["items", "indptr"])
def test_mismatched_arrays_raise(key):
    arrays = NEIGHBORS.to_arrays()
    with pytest.raises(ModelFileError, match="do not match the 5 items"):
        ItemNeighbors.from_arrays(arrays | {key: arrays[key] + 1}, 5)

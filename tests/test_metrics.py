import numpy as np
import pytest
from planted import build_matrix

from driprec import metrics
from driprec.runtime.topk import TopKResult


def test_worked_example_of_thirty_hidden_items_and_hits_at_one_and_three():
    hits, n_relevant = np.isin(np.arange(20), [0, 2])[None], np.array([30])
    assert metrics.compute_recall(hits, n_relevant) == pytest.approx([0.1])
    assert metrics.compute_plain_recall(hits, n_relevant) == pytest.approx([2 / 30])
    assert metrics.compute_ndcg(hits, n_relevant) == pytest.approx([1.5 / 7.0403], abs=1e-5)


@pytest.mark.parametrize("n_relevant", [1, 5, 20, 100])
def test_a_perfect_list_scores_one(n_relevant):
    hits = (np.arange(20) < n_relevant)[None]
    assert metrics.compute_ndcg(hits, np.array([n_relevant])) == pytest.approx([1])
    assert metrics.compute_recall(hits, np.array([n_relevant])) == pytest.approx([1])


def test_hits_belong_to_their_own_user_and_rank():
    ground_truth = build_matrix([[1, 0, 0, 1], [0, 1, 0, 0]], [2, 2])
    lists = TopKResult(np.array([0, 0, 0, 1]), np.array([1, 3, 0, 0]), np.zeros(4), np.zeros(4))
    assert metrics.compute_hits(lists, ground_truth, 2).tolist() == [[False, True], [False, False]]
    assert metrics.compute_domain_shares(lists, ground_truth, 2).tolist() == [[0.5, 0.5], [1, 0]]


def test_worked_example_of_kl_divergence():
    ground_truth, is_eligible = build_matrix([[0, 1, 1, 1, 1]], [1, 3, 1]), np.array([[False, True, True]])
    expected = 0.75 * np.log(0.75 / (1.001 / 1.002)) + 0.25 * np.log(0.25 / (0.001 / 1.002))
    assert metrics.compute_kld(np.array([[0, 1.0, 0]]), ground_truth, is_eligible) == pytest.approx([expected])
    assert metrics.compute_kld(np.array([[0, 0.75, 0.25]]), ground_truth, is_eligible) == pytest.approx([0], abs=1e-5)

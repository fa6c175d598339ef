import numpy as np
import pytest
from planted import build_matrix

from driprec.errors import TrainingError
from driprec.models.base import Resources, TrainingData
from driprec.models.baselines.ease import Ease
from driprec.models.baselines.item_knn import ItemKnn
from driprec.runtime.topk import find_top_k


def fit_scorer(method, interactions):
    return method.fit(TrainingData(interactions), Resources(), seed=0).scorer


def test_ease_equals_a_ridge_regression_of_each_item_on_the_others():
    dense = (np.random.default_rng(0).random((40, 1030)) < 0.1).astype(float)  # more than one block of items
    data, scores = build_matrix(dense, [1020, 10]), np.empty((40, 10), np.float32)
    scorer = fit_scorer(Ease(regularisation=30), data)
    scorer.score(scorer.encode(data, np.arange(40)), slice(None), 1, scores)
    for item in range(1020, 1030):
        others = np.delete(dense, item, axis=1)
        weights = others.T @ np.linalg.solve(others @ others.T + 30 * np.eye(40), dense[:, item])
        np.testing.assert_allclose(scores[:, item - 1020], others @ weights, atol=1e-4)


def test_ease_explains_a_singular_system():
    with pytest.raises(TrainingError, match="Use a larger value"):
        fit_scorer(Ease(regularisation=1e-30), build_matrix(np.ones((4, 2)), [1, 1]))


def test_item_knn_ranks_neighbours_first_and_other_items_by_popularity():
    data = build_matrix([[1, 0, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0], *[[0, 0, 0, 1]] * 5], [1, 3])
    user = data.select_users(np.array([0]))
    assert find_top_k(fit_scorer(ItemKnn(), data), user, np.array([0]), ~user.tried, 3).items.tolist() == [2, 3, 1]

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_array

from driprec.data.filters import classify_rows
from driprec.data.matrix import build_interaction_matrix
from driprec.data.splitting import draw_split

OFFSETS = np.array([0, 3, 4, 9])


def generate_matrix(seed):
    dense = np.random.default_rng(seed).random((40, 9)) < 0.3
    tried = np.add.reduceat(dense, OFFSETS[:-1], axis=1) > 0
    return dense, build_interaction_matrix(*np.nonzero(dense), OFFSETS, tried)


@pytest.mark.parametrize("seed", range(3))
def test_operations_match_their_dense_equivalents(seed):
    (dense, matrix), (other_dense, other) = generate_matrix(seed), generate_matrix(seed + 10)
    np.testing.assert_equal(matrix.counts, np.add.reduceat(dense.astype(int), OFFSETS[:-1], axis=1))
    np.testing.assert_equal(matrix.merge_with(other).matrix.toarray(), dense | other_dense)
    np.testing.assert_equal(matrix.select_users(np.array([5, -1, 0])).matrix.toarray(), [dense[5], [0] * 9, dense[0]])
    hidden_items = other.tried.repeat(np.diff(OFFSETS), axis=1)
    np.testing.assert_equal(matrix.hide_domains(other.tried).matrix.toarray(), dense & ~hidden_items)


def test_one_selected_user_equals_that_row_of_a_batch():
    dense, matrix = generate_matrix(0)
    matrix = replace(matrix, matrix=csr_array(dense, dtype=np.float32), first_time=np.arange(dense.sum()))
    users = [matrix.select_users(np.array([row])) for row in range(40)]
    np.testing.assert_equal(np.vstack([user.matrix.toarray() for user in users]), dense)
    for name in ("counts", "sizes", "tried", "first_time"):
        np.testing.assert_equal(np.concatenate([getattr(user, name) for user in users]), getattr(matrix, name))


def test_holdout_partitions_each_history_by_domain():
    dense, matrix = generate_matrix(0)
    holdout = draw_split(matrix).build_holdout(matrix, "test")
    np.testing.assert_equal((holdout.known.matrix + holdout.ground_truth.matrix).toarray(), dense[holdout.rows])
    assert min(holdout.known.sizes.min(), holdout.ground_truth.sizes.min()) > 0
    assert holdout.eligible_domains[holdout.ground_truth.seen].all()


def test_rows_with_no_rating_or_event_pass_the_filters():
    table = pl.DataFrame({"rating": [4.0, 3.9, None], "event": ["view", "purchase", None]})
    assert np.array(classify_rows(table, ("purchase",), 4)).tolist() == [[True, False, True], [False, True, True]]
    assert np.all(classify_rows(table, (), None))

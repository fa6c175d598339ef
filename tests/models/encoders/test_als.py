import numpy as np
import pytest
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_array, csr_matrix
from threadpoolctl import threadpool_limits

from driprec.models.encoders.als import fit_als

DENSE = (np.random.default_rng(0).random((300, 80)) < np.linspace(0.5, 0.02, 80)).astype(np.float32)


@pytest.mark.parametrize("thread_count", ["1", "2"])
@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_factors_equal_those_of_implicit(monkeypatch, thread_count, index_type):
    monkeypatch.setenv("OMP_NUM_THREADS", thread_count)
    with threadpool_limits(1, "blas"):
        reference = AlternatingLeastSquares(8, 30, 10, iterations=3, random_state=1)
        reference.fit(csr_matrix(DENSE), show_progress=False)
    matrix = csr_array(DENSE)
    matrix.indices, matrix.indptr = matrix.indices.astype(index_type), matrix.indptr.astype(index_type)
    assert fit_als(matrix, 8, 3, seed=1) == pytest.approx(reference.item_factors, abs=1e-3)


def test_warm_start_stays_in_the_same_space_and_an_item_without_users_gets_zeros():
    initial, dense = fit_als(csr_array(DENSE), 4, 60, seed=0), DENSE.copy()
    initial_copy = initial.copy()
    dense[:, -1] = dense[0] = 0
    factors = fit_als(csr_array(dense), 4, 2, seed=1, initial=initial)
    assert np.linalg.norm(factors[:-1] - initial[:-1]) < 0.1 * np.linalg.norm(initial)
    assert not factors[-1].any()
    assert np.array_equal(initial, initial_copy)


def test_isolated_item_keeps_a_direction_as_its_norm_vanishes():
    dense = np.pad(DENSE, [(0, 1), (0, 1)])
    dense[-1, -1] = 1
    assert 1e-18 < np.linalg.norm(fit_als(csr_array(dense), 4, 80, seed=0)[-1]) < 1e-6

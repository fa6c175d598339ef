import numpy as np
from scipy.sparse import csr_array

from driprec.training.ridge import fit_ridge


def test_it_converges_to_the_closed_form_for_each_target():
    rng = np.random.default_rng(0)
    features = (rng.random((40, 8)) * (rng.random((40, 8)) < 0.4)).astype(np.float32)
    targets = np.column_stack([rng.normal(size=(40, 2)), np.zeros(40)])
    expected = np.linalg.solve(features.T @ features + 2 * np.eye(8), features.T @ targets)
    np.testing.assert_allclose(fit_ridge(csr_array(features), targets, 2, iterations=12), expected, atol=1e-4)

"""Ridge regression of many targets on sparse features."""

import numpy as np
from scipy.sparse import csr_array


def fit_ridge(features: csr_array, targets: np.ndarray, penalty: float, iterations: int = 6) -> np.ndarray:
    """Return features × targets coefficients, with no intercept, by Jacobi-preconditioned conjugate gradients."""
    transposed = features.T.tocsr()
    diagonal = (features * features).sum(axis=0)[:, None] + np.float32(penalty)
    residuals = transposed @ targets.astype(np.float32, copy=False)
    coefficients, directions, previous_norms = np.zeros_like(residuals), np.zeros_like(residuals), np.float32(1)
    for _ in range(iterations):
        preconditioned = residuals / diagonal
        norms = np.einsum("ft,ft->t", residuals, preconditioned) + 1e-30
        directions = preconditioned + norms / previous_norms * directions
        products = transposed @ (features @ directions) + penalty * directions
        steps = norms / (np.einsum("ft,ft->t", directions, products) + 1e-30)
        coefficients += steps * directions
        residuals -= steps * products
        previous_norms = norms
    return coefficients

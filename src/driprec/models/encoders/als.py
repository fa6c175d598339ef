"""Alternating least squares for implicit feedback (Hu, Koren and Volinsky 2008), by conjugate gradients."""

from contextlib import nullcontext
from functools import partial

import numpy as np
from scipy.sparse import csr_array
from threadpoolctl import threadpool_limits

from driprec.runtime.jit import (
    Float32Matrix,
    Float32Vector,
    Int32Vector,
    Int64Vector,
    Output,
    compile_helper,
    compile_reassociating_kernel,
)
from driprec.runtime.threads import get_thread_count, map_in_threads

_CONFIDENCE, _MAX_REGULARIZATION = 10, 30
_CG_STEPS, _BLOCK_ROWS, _ROTATED_ROWS = 3, 128, 4096
_MIN_SQUARED_RESIDUAL = 1e-20


def fit_als(
    matrix: csr_array,
    factors: int,
    iterations: int,
    seed: int,
    initial: np.ndarray | None = None,
    is_threaded: bool = True,
) -> np.ndarray:
    """Return item factors, with hyperparameters that suit any matrix when only the factors' directions are used.

    With `initial`, training continues from those item factors, in the same space. An item with no users gets zeros.
    """
    by_user, by_item = matrix, matrix.T.tocsr()
    item_counts = np.diff(by_item.indptr)
    # ALS keeps only directions whose singular value exceeds regularization / confidence. The largest item count gives a
    # lower bound of the largest singular value, so a small matrix does not shrink to zero.
    regularization = min(_MAX_REGULARIZATION, _CONFIDENCE * item_counts.max() ** 0.5 / 2)
    if initial is None:
        rng = np.random.default_rng(seed)
        users, items = (rng.random((size, factors), np.float32) * 0.01 for size in matrix.shape)
    else:
        users, items = np.zeros((matrix.shape[0], factors), np.float32), initial.copy()
    users[np.diff(by_user.indptr) == 0] = items[item_counts == 0] = 0
    n_threads, total_rotation = get_thread_count() if is_threaded else 1, np.eye(factors)
    # Idle BLAS threads spin, which would take cores from the solver's threads.
    with threadpool_limits(1, "blas") if is_threaded else nullcontext():
        for _ in range(iterations):
            for side, solved, fixed in ((by_user, users, items), (by_item, items, users)):
                # In the eigenbasis of the Gram matrix, its product with a vector is elementwise.
                eigenvalues, basis = np.linalg.eigh((fixed.T @ fixed).astype(np.float64))
                rotation, diagonal = basis.astype(np.float32), eigenvalues + regularization
                _rotate_rows(fixed, rotation)
                _rotate_rows(solved, rotation)
                map_in_threads(
                    partial(_solve_rows, side.indptr, side.indices, solved, fixed, diagonal, n_threads),
                    range(n_threads),
                )
                total_rotation = total_rotation @ basis
    return items @ total_rotation.T.astype(np.float32)


def _rotate_rows(vectors: np.ndarray, matrix: np.ndarray) -> None:
    for start in range(0, len(vectors), _ROTATED_ROWS):
        vectors[start : start + _ROTATED_ROWS] = vectors[start : start + _ROTATED_ROWS] @ matrix


@compile_reassociating_kernel
def _solve_rows(
    indptr: Int64Vector,
    indices: Int32Vector,
    solved: Output[Float32Matrix],
    fixed: Float32Matrix,
    diagonal: Float32Vector,
    n_threads: int,
    thread: int,
) -> None:
    """Move each row x towards solving (diag(`diagonal`) + (c − 1) Σ y yᵀ) x = c Σ y, over its rows y of `fixed`."""
    residual, direction, image = np.empty_like(diagonal), np.empty_like(diagonal), np.empty_like(diagonal)
    for start in range(thread * _BLOCK_ROWS, len(solved), n_threads * _BLOCK_ROWS):
        for row in range(start, min(start + _BLOCK_ROWS, len(solved))):
            _solve_row(solved[row], indices[indptr[row] : indptr[row + 1]], fixed, diagonal, residual, direction, image)


@compile_helper
def _solve_row(
    vector: np.ndarray,
    neighbors: np.ndarray,
    fixed: np.ndarray,
    diagonal: np.ndarray,
    residual: np.ndarray,
    direction: np.ndarray,
    image: np.ndarray,
) -> None:
    _apply_system(vector, neighbors, fixed, diagonal, np.float32(_CONFIDENCE), image)
    for column in range(len(vector)):
        residual[column] = direction[column] = -image[column]
    error = _compute_dot(residual, residual)
    for _ in range(_CG_STEPS):
        if error < _MIN_SQUARED_RESIDUAL:
            return
        _apply_system(direction, neighbors, fixed, diagonal, np.float32(0), image)
        step_size = error / _compute_dot(direction, image)
        for column in range(len(vector)):
            vector[column] += step_size * direction[column]
            residual[column] -= step_size * image[column]
        previous_error, error = error, _compute_dot(residual, residual)
        for column in range(len(vector)):
            direction[column] = residual[column] + error / previous_error * direction[column]


@compile_helper
def _apply_system(
    vector: np.ndarray,
    neighbors: np.ndarray,
    fixed: np.ndarray,
    diagonal: np.ndarray,
    target: np.float32,
    out: np.ndarray,
) -> None:
    """Write the system matrix times `vector`, minus `target` times Σ y, to `out`."""
    for column in range(len(vector)):
        out[column] = diagonal[column] * vector[column]
    for neighbor in neighbors:
        other = fixed[neighbor]
        weight = np.float32(_CONFIDENCE - 1) * _compute_dot(vector, other) - target
        for column in range(len(vector)):
            out[column] += weight * other[column]


@compile_helper
def _compute_dot(left: np.ndarray, right: np.ndarray) -> np.float32:
    total = np.float32(0)
    for column in range(len(left)):
        total += left[column] * right[column]
    return total

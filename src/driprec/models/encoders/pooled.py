"""Training of the default encoder: item vectors from two factorizations of each domain."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import csr_array, diags_array

from driprec.data.activity import DAY
from driprec.data.matrix import InteractionMatrix
from driprec.models.encoders.als import fit_als
from driprec.parallel.executor import Executor
from driprec.runtime.encoders import HistoryPooling, PooledEncoder, normalize_rows
from driprec.runtime.threads import map_in_threads
from driprec.utils.progress import track_progress

_ITEM_NORM, _POPULARITY_SCALE = 2, 0.5
_OVERSAMPLING = 8
_LARGE_DOMAIN_SIZE, _TASK_SIZE = 500_000, 2_000_000  # in interactions
_LATE_FRACTION, _MIN_LATE_PAIRS, _MAX_PAIRS = 0.05, 100, 200_000
_SPAN_FRACTIONS = (1 / 3, 1 / 8, 1 / 20, 1 / 50, 1 / 120)
type _DomainInputs = tuple[csr_array, np.ndarray, np.ndarray]
"""One domain's matrix, and its initial ALS and spectral factors."""


@dataclass(frozen=True)
class Factorization:
    """Items × factors by each method. Every domain has its own space."""

    als: np.ndarray
    spectral: np.ndarray


def factorize_domains(
    interactions: InteractionMatrix,
    initial: Factorization,
    iterations: int,
    supplied: Mapping[int, np.ndarray],
    executor: Executor,
    seed: int,
) -> Factorization:
    """Continue from `initial`, or start afresh in a domain where it is zero. `supplied` domains are skipped."""
    seen, result = interactions.seen, Factorization(np.zeros_like(initial.als), np.zeros_like(initial.spectral))
    domains = [domain for domain in range(interactions.n_domains) if domain not in supplied and seen[:, domain].any()]
    sizes = interactions.counts.sum(axis=0)
    slices = [interactions.get_domain_slice(domain) for domain in range(interactions.n_domains)]
    # A large domain is one task, with threads over its rows. Small domains share a task, with threads over domains.
    small = np.array([domain for domain in domains if sizes[domain] < _LARGE_DOMAIN_SIZE], int)
    groups = [[domain] for domain in domains if sizes[domain] >= _LARGE_DOMAIN_SIZE]
    groups += [group.tolist() for group in np.array_split(small, sizes[small].sum() // _TASK_SIZE + 1) if len(group)]
    groups = [sorted(group, key=lambda domain: -sizes[domain]) for group in groups]

    def build_inputs(domain: int) -> _DomainInputs:
        items = slices[domain]
        return (
            interactions.matrix[np.flatnonzero(seen[:, domain])][:, items],
            initial.als[items],
            initial.spectral[items],
        )

    outputs = executor.map(
        partial(_factorize_group, iterations, seed), (list(map(build_inputs, group)) for group in groups)
    )
    for group in track_progress(groups, "Domain encoders"):
        for domain, factors in zip(group, next(outputs), strict=True):
            result.als[slices[domain]], result.spectral[slices[domain]] = factors
    return result


def _factorize_group(iterations: int, seed: int, group: list[_DomainInputs]) -> list[tuple[np.ndarray, np.ndarray]]:
    def factorize_domain(inputs: _DomainInputs) -> tuple[np.ndarray, np.ndarray]:
        matrix, als, spectral = inputs
        als = fit_als(matrix, als.shape[1], iterations, seed, als if als.any() else None, is_threaded=len(group) == 1)
        return als, _compute_singular_vectors(matrix, spectral, iterations, seed) if spectral.shape[1] else spectral

    return map_in_threads(factorize_domain, group)


def _compute_singular_vectors(matrix: csr_array, initial: np.ndarray, iterations: int, seed: int) -> np.ndarray:
    """Return the leading right singular vectors of the degree-normalized matrix. They find niches that ALS misses."""
    width = initial.shape[1]
    matrix = diags_array(matrix.sum(axis=1) ** -0.5) @ matrix @ diags_array((matrix.sum(axis=0) + 1) ** -0.5)
    if initial.any():
        # One more power iteration, scaled so that converged vectors do not move.
        return matrix.T @ (matrix @ initial) @ np.linalg.pinv(initial.T @ initial, rtol=1e-4, hermitian=True)
    basis = np.random.default_rng(seed).standard_normal((matrix.shape[1], width + _OVERSAMPLING), np.float32)
    for remaining in reversed(range(iterations)):
        basis = matrix.T @ (matrix @ basis)
        if remaining % 3 == 0:  # the singular values are close together, so the basis degenerates slowly
            eigenvalues, rotation = _decompose_gram_matrix(basis)
            basis = basis @ (rotation * (eigenvalues > 1e-10 * eigenvalues[0]) / np.sqrt(eigenvalues + 1e-30))
    eigenvalues, rotation = _decompose_gram_matrix(matrix @ basis)
    return basis @ (rotation * np.sqrt(eigenvalues))[:, :width]


def _decompose_gram_matrix(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues, largest first, and the eigenvectors of `vectors.T @ vectors`."""
    vectors = vectors.astype(np.float64)
    eigenvalues, eigenvectors = np.linalg.eigh(vectors.T @ vectors)
    return eigenvalues[::-1].clip(0).astype(np.float32), eigenvectors[:, ::-1].astype(np.float32)


def build_pooled_encoder(
    interactions: InteractionMatrix, factorization: Factorization, supplied: Mapping[int, np.ndarray]
) -> PooledEncoder:
    """`supplied` holds, for some domains, item vectors of any width that replace the factorization."""
    directions = np.hstack(
        [normalize_rows(part) * part.shape[1] ** 0.5 for part in (factorization.als, factorization.spectral)]
    )
    for domain, vectors in supplied.items():
        directions[interactions.get_domain_slice(domain)] = project_principal_components(vectors, directions.shape[1])
    popularity = np.log1p(interactions.count_item_users(), dtype=np.float32)
    for part in np.split(popularity, interactions.offsets[1:-1]):
        part[:] = (part - part.mean()) / (part.std() + 1e-3)
    return PooledEncoder(np.column_stack([normalize_rows(directions) * _ITEM_NORM, popularity * _POPULARITY_SCALE]))


def project_principal_components(vectors: np.ndarray, width: int) -> np.ndarray:
    """Center, then truncate or pad to `width`. A row of zeros is an item with no vector, and stays zero."""
    has_vector = vectors.any(axis=1, keepdims=True)
    vectors = vectors / max(np.abs(vectors).max(), 1e-30)
    centered = (vectors - vectors.sum(axis=0) / max(1, int(has_vector.sum()))) * has_vector
    components = centered @ _decompose_gram_matrix(centered)[1][:, :width]
    return np.pad(components, [(0, 0), (0, width - components.shape[1])])


def choose_history_half_life(encoder: PooledEncoder, interactions: InteractionMatrix, start_day: int) -> float:
    """Return the half-life in days at which a user's earlier items best predict their latest ones. Zero is no decay."""
    assert interactions.first_time is not None
    start, cutoff = map(int, np.quantile(interactions.first_time, [0.01, 1 - _LATE_FRACTION], method="lower"))
    start = max(start, start_day * DAY)
    rows = np.unique(interactions.get_user_indices()[interactions.first_time >= cutoff])
    users = interactions.select_users(rows[:: len(rows) * interactions.n_domains // _MAX_PAIRS + 1])
    assert users.first_time is not None
    past = users.truncate_at(cutoff, users.tried)
    future = users.filter_interactions(users.first_time >= cutoff, users.tried)
    has_both = (past.counts >= 2) & future.seen
    if has_both.sum() < _MIN_LATE_PAIRS:
        return 0

    def compute_directions(histories: InteractionMatrix, half_life_days: float) -> np.ndarray:
        sums = HistoryPooling(histories, half_life_days).sum_by_pair(encoder.item_vectors)
        return normalize_rows(sums[has_both[histories.seen], :-1])

    half_lives = [round(days, 1) for part in _SPAN_FRACTIONS if (days := (cutoff - start) / DAY * part) >= 1]
    targets = compute_directions(future, 0)
    return max([0.0, *half_lives], key=lambda days: float((compute_directions(past, days) * targets).sum()))

"""Interactions as user and item indices: the only form that numeric code uses."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from scipy.sparse import csr_array


@dataclass(frozen=True)
class InteractionMatrix:
    """Users × items, with each domain's items in contiguous columns."""

    matrix: csr_array
    """Float32 ones, with sorted indices."""
    offsets: np.ndarray
    """Domain d has the columns in [offsets[d], offsets[d + 1])."""
    tried: np.ndarray
    """Users × domains. Separate from `matrix`, because a row that a filter removed still makes its domain tried."""
    first_time: np.ndarray | None = None
    """Unix seconds of each interaction's first row, in the order of `matrix.indices`."""
    last_time: np.ndarray | None = None
    attributes: np.ndarray | None = None
    """Users × attribute columns of level indices, where 0 is an unknown user."""

    @property
    def n_users(self) -> int:
        return self.matrix.shape[0]

    @property
    def n_items(self) -> int:
        return self.matrix.shape[1]

    @property
    def n_domains(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def sizes(self) -> np.ndarray:
        """The item count of each user."""
        return self.matrix.indptr[1:] - self.matrix.indptr[:-1]

    def get_domain_slice(self, domain: int) -> slice:
        return slice(int(self.offsets[domain]), int(self.offsets[domain + 1]))

    def get_user_indices(self) -> np.ndarray:
        return np.repeat(np.arange(self.n_users), self.sizes)

    def get_domain_indices(self) -> np.ndarray:
        return find_item_domains(self.matrix.indices, self.offsets)

    @cached_property
    def counts(self) -> np.ndarray:
        """Users × domains: the item count of each user in each domain."""
        pair_indices = self.get_domain_indices()
        if self.n_users > 1:
            pair_indices += (np.arange(self.n_users) * self.n_domains).repeat(self.sizes)
        counts = np.bincount(pair_indices, minlength=self.n_users * self.n_domains)
        return counts.astype(np.int32).reshape(self.n_users, self.n_domains)

    @cached_property
    def user_domain_starts(self) -> np.ndarray:
        """The index in `matrix.indices` at which each (user, domain) pair's items start."""
        counts = self.counts.ravel()
        return counts.cumsum(dtype=self.matrix.indices.dtype) - counts

    @cached_property
    def seen(self) -> np.ndarray:
        """Users × domains: whether the user has an interaction in the domain (the paper's G)."""
        return self.counts > 0

    def find_overlapping_users(self) -> np.ndarray:
        """Return the indices of the users with interactions in two or more domains."""
        return np.flatnonzero(self.seen.sum(axis=1) >= 2)

    def count_item_users(self) -> np.ndarray:
        return np.bincount(self.matrix.indices, minlength=self.n_items)

    def select_users(self, rows: np.ndarray) -> InteractionMatrix:
        """Return the users at `rows`, in that order. Index −1 gives an empty history."""
        if len(rows) == 1 and (row := rows.item()) >= 0 and self.attributes is None:  # slices are five times as fast
            start, stop = self.matrix.indptr[row : row + 2].tolist()
            return self._take_interactions(slice(start, stop), [stop - start], self.tried[row : row + 1].copy())
        known = rows >= 0
        starts = self.matrix.indptr[rows]
        lengths = (self.matrix.indptr[rows + 1] - starts) * known
        tried = np.zeros((len(rows), self.n_domains), bool)
        tried[known] = self.tried[rows[known]]
        users = self._take_interactions(concatenate_ranges(starts, lengths), lengths.cumsum(), tried)
        if self.attributes is None:
            return users
        attributes = np.zeros((len(rows), self.attributes.shape[1]), np.int32)
        attributes[known] = self.attributes[rows[known]]
        return replace(users, attributes=attributes)

    def merge_with(self, other: InteractionMatrix) -> InteractionMatrix:
        """Return the union of two matrices of the same users."""
        times = None
        if self.first_time is not None and other.first_time is not None:
            times = np.r_[self.first_time, other.first_time], np.r_[self.last_time, other.last_time]
        users = np.r_[self.get_user_indices(), other.get_user_indices()]
        items = np.r_[self.matrix.indices, other.matrix.indices]
        merged = build_interaction_matrix(users, items, self.offsets, self.tried | other.tried, times)
        return replace(merged, attributes=self.attributes)

    def drop_domains(self, domains: np.ndarray) -> InteractionMatrix:
        """Remove the interactions in the mask `domains`. Those domains still count as tried."""
        if not np.count_nonzero(domains):
            return self
        return self.filter_interactions(~domains[self.get_domain_indices()], self.tried)

    def drop_timestamps(self) -> InteractionMatrix:
        return replace(self, first_time=None, last_time=None)

    def truncate_at(self, time: int, tried: np.ndarray) -> InteractionMatrix:
        """Keep the interactions before `time`. `last_time` may be later, so `first_time` replaces it."""
        assert self.first_time is not None
        past = replace(self, last_time=None).filter_interactions(self.first_time < time, tried)
        return replace(past, last_time=past.first_time)

    def filter_interactions(self, is_kept: np.ndarray, tried: np.ndarray) -> InteractionMatrix:
        """Keep all users, and the interactions in the mask `is_kept`."""
        kept = np.flatnonzero(is_kept)
        return self._take_interactions(kept, np.searchsorted(kept, self.matrix.indptr[1:]), tried)

    def hide_domains(self, hidden: np.ndarray) -> InteractionMatrix:
        """Remove the interactions and the tried flags in the users × domains mask `hidden`."""
        return self.filter_interactions(
            ~hidden[self.get_user_indices(), self.get_domain_indices()], self.tried & ~hidden
        )

    def reindex_items(self, new_indices: np.ndarray, offsets: np.ndarray, tried: np.ndarray) -> InteractionMatrix:
        """Move item i to column `new_indices[i]`. The mapping must preserve the order of the items in use."""
        indices = new_indices.astype(self.matrix.indices.dtype)[self.matrix.indices]
        matrix = build_binary_csr(indices, self.matrix.indptr, int(offsets[-1]))
        return replace(self, matrix=matrix, offsets=offsets, tried=tried)

    def _take_interactions(self, indices: np.ndarray | slice, ends: Any, tried: np.ndarray) -> InteractionMatrix:
        indptr = np.zeros(len(ends) + 1, self.matrix.indptr.dtype)
        indptr[1:] = ends
        return InteractionMatrix(
            matrix=build_binary_csr(self.matrix.indices[indices], indptr, self.n_items),
            offsets=self.offsets,
            tried=tried,
            first_time=None if self.first_time is None else self.first_time[indices],
            last_time=None if self.last_time is None else self.last_time[indices],
            attributes=self.attributes,
        )


def find_item_domains(items: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return offsets[1:].searchsorted(items, side="right")


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of range(start, start + length) for each of `starts` and `lengths`."""
    return np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths)


def build_binary_csr(indices: np.ndarray, indptr: np.ndarray, n_items: int) -> csr_array:
    if len(indptr) != 2 or not indices.dtype == indptr.dtype == np.int32:
        return csr_array((np.ones(len(indices), np.float32), indices, indptr), shape=(len(indptr) - 1, n_items))
    matrix = copy(_get_empty_row(n_items))  # the constructor takes a tenth of the time of one user's list
    matrix.data, matrix.indices, matrix.indptr = np.ones(len(indices), np.float32), indices, indptr
    return matrix


@lru_cache(maxsize=8)
def _get_empty_row(n_items: int) -> csr_array:
    return csr_array((1, n_items), dtype=np.float32)


def build_interaction_matrix(
    users: np.ndarray,
    items: np.ndarray,
    offsets: np.ndarray,
    tried: np.ndarray,
    times: tuple[np.ndarray, np.ndarray] | None = None,
) -> InteractionMatrix:
    """Build a matrix from unordered interactions and their (first, last) `times`. Duplicates are merged."""
    n_items = int(offsets[-1])
    keys = users.astype(np.int64) * n_items + items
    order = np.argsort(keys)
    distinct, starts = np.unique(keys[order], return_index=True)
    matrix = build_binary_csr(
        distinct % n_items, np.searchsorted(distinct, np.arange(len(tried) + 1) * n_items), n_items
    )
    if times is None:
        return InteractionMatrix(matrix, offsets, tried)
    first, last = np.minimum.reduceat(times[0][order], starts), np.maximum.reduceat(times[1][order], starts)
    return InteractionMatrix(matrix, offsets, tried, first, last)

"""Uniform negative sampling."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor


class NegativeSampler:
    """Samples from a users × items matrix: the whole catalogue, or one domain's columns."""

    def __init__(self, matrix: csr_array, rng: np.random.Generator, device: torch.device) -> None:
        self.rng, self.device = rng, device
        self._starts, self._n_items = matrix.indptr.astype(np.int64), matrix.shape[1]
        lengths = np.diff(self._starts)
        self._negative_counts = self._n_items - lengths
        users = np.repeat(np.arange(matrix.shape[0]), lengths)
        # The number of negatives below each positive, offset by user. A draw is then a binary search with no retry.
        self._gaps = users * self._n_items + matrix.indices - (np.arange(matrix.nnz) - self._starts[users])
        has_negative = self._negative_counts[users] > 0
        self.users, self.items = users[has_negative], matrix.indices[has_negative].astype(np.int64)

    def __len__(self) -> int:
        return len(self.users)

    def sample_negatives(self, users: np.ndarray, count: int) -> np.ndarray:
        """Return users × `count` items, uniform over each user's unseen items. Sorted `users` are fastest."""
        users = users[:, None]
        ranks = (self.rng.random((len(users), count)) * self._negative_counts[users]).astype(np.int64)
        return ranks + np.searchsorted(self._gaps, users * self._n_items + ranks, side="right") - self._starts[users]

    def iter_batches(self, batch_size: int) -> Iterator[tuple[Tensor, ...]]:
        """Yield (users, positive items, negative items) for one epoch, in random order."""
        order = self.rng.permutation(len(self))
        columns = (self.users, self.items, self.sample_negatives(self.users, 1)[:, 0])
        tensors = [torch.as_tensor(column[order], device=self.device) for column in columns]
        for start in range(0, len(self), batch_size):
            yield tuple(tensor[start : start + batch_size] for tensor in tensors)

"""The sparse part of a score: history items raise the probability of the items that share their rare words."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from driprec.data.matrix import InteractionMatrix
from driprec.errors import ModelFileError


@dataclass(frozen=True)
class ItemNeighbors:
    """An item's boost is the sum of its weights over a history of n items, divided by √n."""

    weights: csr_array
    """History items × boosted items."""

    def compute_boosts(self, histories: InteractionMatrix) -> csr_array:
        """Return users × items, with sorted indices."""
        rows = self.weights[histories.matrix.indices]
        boosts = csr_array((rows.data, rows.indices, rows.indptr[histories.matrix.indptr]), histories.matrix.shape)
        boosts.sum_duplicates()
        boosts.data /= np.sqrt(histories.sizes, dtype=np.float32).repeat(np.diff(boosts.indptr))
        return boosts

    def compute_logit_changes(self, histories: InteractionMatrix, omitted: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the logit that each of `items` loses if its user lacks the interaction at index `omitted`."""
        users = histories.get_user_indices()[omitted]
        _, first, inverse = np.unique(users * histories.n_items + items, return_index=True, return_inverse=True)
        boosts, sizes = self.compute_boosts(histories)[users[first], items[first]][inverse], histories.sizes[users]
        remainders = boosts * np.sqrt(sizes) - self.weights[histories.matrix.indices[omitted], items]
        return np.log1p(boosts) - np.log1p(remainders / np.sqrt(np.maximum(sizes - 1, 1)))

    def compute_variant_logits(self, histories: InteractionMatrix, items: np.ndarray) -> np.ndarray:
        """Return ln(1 + boost) of `items` for each user, then without each interaction. No history may be empty."""
        users, rows = histories.get_user_indices(), self.weights[histories.matrix.indices][:, items].toarray()
        sums = np.add.reduceat(rows, histories.matrix.indptr[:-1])
        sizes = np.r_[histories.sizes, np.maximum(histories.sizes[users] - 1, 1)]
        return np.log1p(np.vstack([sums, sums[users] - rows]) / np.sqrt(sizes, dtype=np.float32)[:, None])

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"weights": self.weights.data, "items": self.weights.indices, "indptr": self.weights.indptr}

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray], item_count: int) -> ItemNeighbors:
        try:  # the kernels do not check array bounds
            weights = csr_array((arrays["weights"], arrays["items"], arrays["indptr"]), (item_count, item_count))
            weights.check_format()
        except ValueError as error:
            raise ModelFileError(f"The item neighbors do not match the {item_count:,} items: {error}.") from error
        return ItemNeighbors(weights)

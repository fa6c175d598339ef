"""Ranking by item counts: a baseline, and the fallback for users with no history."""

import numpy as np

from driprec.data.matrix import InteractionMatrix
from driprec.runtime.scorer import Encoding, VectorScorer

UNSEEN_COUNT = 1e-3  # pseudo-count that gives an item with no interactions a finite logit


class Popularity(VectorScorer):
    """An item's probability is its share of the counts in the user's eligible domains."""

    merge = "probability"

    def __init__(self, counts: np.ndarray, offsets: np.ndarray) -> None:
        super().__init__(np.log(counts + UNSEEN_COUNT).astype(np.float32)[:, None], offsets)

    def encode(self, histories: InteractionMatrix, rows: np.ndarray) -> Encoding:
        return Encoding(np.ones((histories.n_users, histories.n_domains, 1), np.float32))

    def score(self, encoding: Encoding, users: slice, domain: int, out: np.ndarray) -> None:
        out[:] = self.get_domain_vectors(domain).T

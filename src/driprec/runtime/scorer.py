"""The interface between a fitted method and top-k retrieval."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from scipy.sparse import csr_array

from driprec.data.matrix import InteractionMatrix

if TYPE_CHECKING:
    from driprec.runtime.index import ItemIndex

type Merge = Literal["probability", "z-score", "raw"]
"""How scores of different domains are brought to one scale. For "probability", scores are natural logits."""


@dataclass(frozen=True)
class Encoding:
    """A scorer's representation of a batch of users."""

    queries: Any
    """Specific to the scorer. For a `VectorScorer`, a float32 array of users × domains × width."""
    domain_weights: np.ndarray | None = None
    """Users × domains: logits of p(domain | user), or multipliers of z-scores. If None, one softmax spans all items."""
    boosts: csr_array | None = None
    """Users × items, with sorted indices. A `VectorScorer` adds ln(1 + boost) to the item's score."""


class Scorer(ABC):
    merge: Merge = "raw"

    @abstractmethod
    def encode(self, histories: InteractionMatrix, rows: np.ndarray) -> Encoding:
        """`rows` holds each user's row in the training data, or -1."""

    def encode_targets(self, histories: InteractionMatrix, rows: np.ndarray, targets: np.ndarray) -> Encoding:
        """`encode`, for a caller that reads only the item scores of the users × domains mask `targets`."""
        return self.encode(histories, rows)

    @abstractmethod
    def score(self, encoding: Encoding, users: slice, domain: int, out: np.ndarray) -> None:
        """Write the scores of all items of `domain`, for a slice of the encoded batch, to `out`."""


class VectorScorer(Scorer):
    """Scores an item by the dot product of its vector and the user's query for its domain."""

    index: ItemIndex | None = None
    """An index of `item_vectors`. If set, `find_top_k` searches it instead of scoring every item."""

    def __init__(self, item_vectors: np.ndarray, offsets: np.ndarray) -> None:
        self.item_vectors = item_vectors
        self.offsets = offsets

    def get_domain_vectors(self, domain: int) -> np.ndarray:
        return self.item_vectors[self.offsets[domain] : self.offsets[domain + 1]]

    def score(self, encoding: Encoding, users: slice, domain: int, out: np.ndarray) -> None:
        np.matmul(encoding.queries[users, domain], self.get_domain_vectors(domain).T, out=out)
        if (boosts := encoding.boosts) is not None:  # slicing with SciPy would take longer than one user's list
            starts, stops = boosts.indptr[:-1][users], boosts.indptr[1:][users]
            entries, rows = slice(starts[0], stops[-1]), np.arange(len(out)).repeat(stops - starts)
            columns = boosts.indices[entries] - self.offsets[domain]
            is_in_domain = (columns >= 0) & (columns < out.shape[1])
            out[rows[is_in_domain], columns[is_in_domain]] += np.log1p(boosts.data[entries][is_in_domain])


class TableScorer(VectorScorer):
    """Serves only training users, from stored queries (users × width) that all domains share."""

    def __init__(self, queries: np.ndarray, item_vectors: np.ndarray, offsets: np.ndarray) -> None:
        super().__init__(item_vectors, offsets)
        self.queries = queries

    def encode(self, histories: InteractionMatrix, rows: np.ndarray) -> Encoding:
        return Encoding(self.queries[rows][:, None].repeat(histories.n_domains, 1))

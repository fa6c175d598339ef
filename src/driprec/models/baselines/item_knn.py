"""Item neighbours by BM25-weighted co-occurrence, found by the implicit library."""

from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from scipy.sparse import csr_array, csr_matrix

from driprec.data.matrix import InteractionMatrix
from driprec.models.base import Capabilities, FitResult, Resources, TrainingData
from driprec.models.baselines.common import Baseline
from driprec.runtime.scorer import Encoding, Scorer

_TIE_BREAK_SCALE = 1e-3  # relative to the mean similarity, and above float32 rounding


class ItemKnnScorer(Scorer):
    """Breaks ties by popularity."""

    def __init__(self, similarities: csr_array, interactions: InteractionMatrix) -> None:
        counts = interactions.count_item_users()
        mean_similarity = np.abs(similarities.data).mean() if similarities.nnz else 1
        tie_breaks = (_TIE_BREAK_SCALE * mean_similarity * counts / max(1, counts.max())).astype(np.float32)
        domain_slices = map(interactions.get_domain_slice, range(interactions.n_domains))
        self.blocks = [(similarities[:, columns], tie_breaks[columns]) for columns in domain_slices]

    def encode(self, histories: InteractionMatrix, rows: np.ndarray) -> Encoding:
        return Encoding(histories.matrix)

    def score(self, encoding: Encoding, users: slice, domain: int, out: np.ndarray) -> None:
        similarities, tie_breaks = self.blocks[domain]
        np.add((encoding.queries[users] @ similarities).toarray(), tie_breaks, out=out)


class ItemKnn(Baseline):
    """The items that most often share users with those in the history."""

    neighbours: PositiveInt = 400
    k1: PositiveFloat = 1.2
    b: Annotated[float, Field(ge=0, le=1)] = 0.1

    capabilities: ClassVar[Capabilities] = Capabilities(serves_new_histories=True)
    space: ClassVar[dict[str, list[Any]]] = {
        "neighbours": [50, 100, 200, 400, 800],
        "k1": [0.3, 1.2, 5.0, 20.0, 100.0],
        "b": [0.0, 0.1, 0.25, 0.5, 0.75, 1.0],
    }

    def estimate_memory(self, interactions: InteractionMatrix) -> int:
        return 40 * interactions.n_items * min(self.neighbours, interactions.n_items) + 48 * interactions.matrix.nnz

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        self.check_memory(data.interactions)
        from implicit.nearest_neighbours import all_pairs_knn, bm25_weight

        interactions = data.interactions
        weighted = csr_matrix(bm25_weight(csr_matrix(interactions.matrix.T), self.k1, self.b).T, dtype=np.float64)
        n_neighbours = min(self.neighbours + 1, interactions.n_items)  # implicit includes the item itself
        similarities = all_pairs_knn(weighted, n_neighbours, show_progress=False, num_threads=torch.get_num_threads())
        similarities.data = similarities.data.astype(np.float32)
        similarities = csr_array(similarities)
        similarities.eliminate_zeros()
        return FitResult(ItemKnnScorer(similarities, interactions))

"""EASE (Steck 2019): a ridge regression of each item on all others, in closed form."""

from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import PositiveFloat
from scipy.sparse import csr_array
from torch import Tensor

from driprec.data.matrix import InteractionMatrix
from driprec.errors import TrainingError
from driprec.models.base import Capabilities, FitResult, Resources, TrainingData
from driprec.models.baselines.common import Baseline
from driprec.runtime.scorer import Encoding, Scorer

_BLOCK_ITEMS = 1024


class EaseScorer(Scorer):
    def __init__(self, weights: np.ndarray, offsets: np.ndarray) -> None:
        self.domain_weights = [np.ascontiguousarray(block) for block in np.split(weights, offsets[1:-1], axis=1)]

    def encode(self, histories: InteractionMatrix, rows: np.ndarray) -> Encoding:
        return Encoding(histories.matrix)

    def score(self, encoding: Encoding, users: slice, domain: int, out: np.ndarray) -> None:
        out[:] = encoding.queries[users] @ self.domain_weights[domain]


class Ease(Baseline):
    """A linear model that predicts each item from all other items."""

    regularisation: PositiveFloat = 2000

    capabilities: ClassVar[Capabilities] = Capabilities(serves_new_histories=True)
    space: ClassVar[dict[str, list[Any]]] = {"regularisation": [10.0, 30.0, 100.0, 300.0, 1000.0, 3000.0, 10000.0]}

    def estimate_memory(self, interactions: InteractionMatrix) -> int:
        """Two float32 matrices of items × items exist at any time."""
        return 8 * interactions.n_items**2

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        self.check_memory(data.interactions, resources.device)
        factor, is_singular = torch.linalg.cholesky_ex(self._compute_gram(data.interactions.matrix, resources.device))
        if is_singular:
            raise TrainingError(f"ease is singular with regularisation = {self.regularisation}. Use a larger value.")
        weights = torch.cholesky_inverse(factor).T
        del factor
        weights /= -weights.diagonal().clone()
        return FitResult(EaseScorer(weights.fill_diagonal_(0).numpy(force=True), data.interactions.offsets))

    def _compute_gram(self, matrix: csr_array, device: torch.device) -> Tensor:
        """Multiply in blocks, because the whole sparse product can be larger than the dense one."""
        transposed, gram = matrix.T.tocsr(), torch.empty(matrix.shape[1], matrix.shape[1], device=device)
        for start in range(0, len(gram), _BLOCK_ITEMS):
            block = slice(start, start + _BLOCK_ITEMS)
            gram[block] = torch.from_numpy((transposed[block] @ matrix).toarray())
        gram.diagonal().add_(self.regularisation)
        return gram

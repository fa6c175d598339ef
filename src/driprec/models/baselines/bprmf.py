"""BPRMF (Rendle et al. 2009): one matrix factorization of the pooled catalogue."""

import math

import numpy as np
from pydantic import PositiveInt

from driprec.data.matrix import InteractionMatrix
from driprec.models.base import FitResult, Resources, TrainingData
from driprec.models.baselines.common import (
    BYTES_PER_PARAMETER,
    BYTES_PER_SAMPLED_ROW,
    GradientMethod,
    create_embeddings,
)
from driprec.models.encoders.bpr import BprFactors
from driprec.runtime.scorer import Scorer, TableScorer
from driprec.training.loop import train
from driprec.training.sampling import NegativeSampler


class Bprmf(GradientMethod):
    """Matrix factorization with a pairwise ranking loss, with all domains as one catalogue."""

    factors: PositiveInt = 64
    epochs: PositiveInt = 150
    patience: PositiveInt = 30

    def estimate_memory(self, interactions: InteractionMatrix) -> int:
        n_parameters = sum(interactions.matrix.shape) * self.factors
        return BYTES_PER_PARAMETER * n_parameters + BYTES_PER_SAMPLED_ROW * interactions.matrix.nnz

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        def build_scorer() -> Scorer:
            return TableScorer(model.users.numpy(force=True), model.items.numpy(force=True), data.interactions.offsets)

        self.check_memory(data.interactions, resources.device)
        matrix = data.interactions.matrix
        model = BprFactors(*(create_embeddings(size, self.factors) for size in matrix.shape)).to(resources.device)
        sampler = NegativeSampler(matrix, np.random.default_rng(seed), resources.device)
        batch_size = self.batch_size or math.ceil(12 * (matrix.nnz + 1) ** 0.5)
        optimizer = self.build_optimizer(model, len(sampler) // batch_size + 1)
        stopping = self.build_early_stopping(data, build_scorer)
        curve = train(
            model, lambda _: model.iter_losses(sampler, batch_size, l2=0), optimizer, self.epochs, stopping, "BPRMF"
        )
        return FitResult(build_scorer(), curve=curve)

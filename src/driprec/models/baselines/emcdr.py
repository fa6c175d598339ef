"""EMCDR+ (Man et al. 2017): regress a user's vector in the target domain on their vectors in all others."""

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from driprec.data.matrix import InteractionMatrix
from driprec.models.base import TrainingData
from driprec.models.baselines.common import build_mlp
from driprec.models.baselines.mapping import DomainVectors, MappingMethod, TargetNetwork, initialize_to_zero


class EmcdrNetwork(TargetNetwork):
    def __init__(self, vectors: DomainVectors, domain: int, hidden_width: int) -> None:
        super().__init__(vectors, domain)
        self.mlp = build_mlp(len(self.sources) * vectors.width, hidden_width, vectors.width, activation=nn.Tanh)
        initialize_to_zero(self.mlp[-1])

    def forward(self, rows: np.ndarray) -> Tensor:
        return self._map_sources(self.vectors.get_user_vectors(rows))

    def compute_loss(self, rows: np.ndarray, rng: np.random.Generator) -> Tensor:
        users = self.vectors.get_user_vectors(rows)
        return (self._map_sources(users) - users[:, self.domain]).square().sum()

    def _map_sources(self, users: Tensor) -> Tensor:
        return self.mlp(torch.cat([users[:, : self.domain], users[:, self.domain + 1 :]], 1).flatten(1))


class Emcdr(MappingMethod):
    """A network that maps a user's vectors in their domains to a vector in an untried one."""

    hidden: PositiveInt = 512
    patience: PositiveInt = 10

    def count_network_parameters(self, interactions: InteractionMatrix) -> int:
        return interactions.n_domains**2 * self.factors * self.hidden

    def build_networks(self, vectors: DomainVectors, data: TrainingData, seed: int) -> list[EmcdrNetwork]:
        return [EmcdrNetwork(vectors, domain, self.hidden) for domain in range(data.interactions.n_domains)]

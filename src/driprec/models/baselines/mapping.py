"""Shared by EMCDR, PTUPCDR and CAT-ART: frozen BPR vectors, and one network for each target domain."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from driprec.data.matrix import InteractionMatrix
from driprec.models.base import FitResult, Resources, TrainingData
from driprec.models.baselines.common import (
    BYTES_PER_PARAMETER,
    BYTES_PER_SAMPLED_ROW,
    GradientMethod,
    QueryScorer,
    sample_examples,
)
from driprec.models.encoders.bpr import BprEncoder, BprSettings, compute_bpr_loss, get_shared_bpr
from driprec.runtime.encoders import scatter_pairs
from driprec.runtime.scorer import Scorer
from driprec.training.devices import to_device


class DomainVectors:
    """The domain encoders' vectors of the training users and the items."""

    def __init__(self, encoder: BprEncoder, interactions: InteractionMatrix, device: torch.device) -> None:
        self.encoder, self.interactions, self.items = encoder, interactions, to_device(encoder.item_vectors, device)
        self.seen, self.width = interactions.seen, encoder.token_width

    def get_user_vectors(self, rows: np.ndarray) -> Tensor:
        """Return users × domains × width, with zeros where a user has no history."""
        tokens = self.encoder.compute_tokens(self.interactions.select_users(rows), rows)
        return to_device(scatter_pairs(tokens, self.seen[rows]), self.items.device)


class TargetNetwork(nn.Module):
    """Maps training rows to their queries for one target domain."""

    def __init__(self, vectors: DomainVectors, domain: int) -> None:
        super().__init__()
        self.vectors, self.domain = vectors, domain
        self.sources = [other for other in range(vectors.interactions.n_domains) if other != domain]
        self.items = vectors.items[vectors.interactions.get_domain_slice(domain)]

    def find_training_users(self) -> np.ndarray:
        seen = self.vectors.seen
        return np.flatnonzero(seen[:, self.domain] & seen[:, self.sources].any(axis=1))

    def compute_loss(self, rows: np.ndarray, rng: np.random.Generator) -> Tensor:
        interactions = self.vectors.interactions
        matrix = interactions.matrix[rows][:, interactions.get_domain_slice(self.domain)]
        examples = sample_examples(matrix, 1, rng, self.items.device)
        queries = examples.expand_to_examples(self(rows).index_select(0, examples.users))
        return compute_bpr_loss(*examples.score_candidates(queries, self.items).T).sum()


class MappingMethod(GradientMethod, BprSettings):
    @abstractmethod
    def build_networks(self, vectors: DomainVectors, data: TrainingData, seed: int) -> Sequence[TargetNetwork]:
        """Return one untrained network for each domain."""

    @abstractmethod
    def count_network_parameters(self, interactions: InteractionMatrix) -> int:
        """Return the approximate size of all target networks together."""

    def estimate_memory(self, interactions: InteractionMatrix) -> int:
        """Domains train one at a time, so the others need only their weights and one copy."""
        vector_counts = interactions.seen.sum(axis=0) + np.diff(interactions.offsets)
        sizes = vector_counts * self.factors + self.count_network_parameters(interactions) // interactions.n_domains
        return (
            int(8 * sizes.sum() + BYTES_PER_PARAMETER * sizes.max()) + BYTES_PER_SAMPLED_ROW * interactions.matrix.nnz
        )

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        def compute_queries(rows: np.ndarray) -> Tensor:
            return torch.stack([network(rows) for network in networks], 1)

        self.check_memory(data.interactions, resources.device)
        vectors = DomainVectors(get_shared_bpr(data, resources, self, seed), data.interactions, resources.device)
        networks = self.build_networks(vectors, data, seed)
        for network, rng in zip(networks, np.random.default_rng(seed).spawn(len(networks)), strict=True):
            self.train_network(network.to(resources.device), data, rng)
        items = torch.cat([network.items for network in networks])
        return FitResult(QueryScorer(compute_queries, items, data.interactions.offsets))

    def train_network(self, network: TargetNetwork, data: TrainingData, rng: np.random.Generator) -> None:
        """Stop early on the validation users whose ground truth includes the network's domain."""

        def build_scorer() -> Scorer:
            items = network.vectors.items.clone()
            items[data.interactions.get_domain_slice(network.domain)] = network.items
            return QueryScorer(lambda rows: network(rows)[:, None], items, data.interactions.offsets)

        stopping, rows = self.build_early_stopping(data, build_scorer, network.domain), network.find_training_users()
        self.train_on_users(network, lambda batch, _: network.compute_loss(batch, rng), rows, stopping, rng)


def initialize_to_zero(layer: nn.Module) -> nn.Module:
    """An output layer of zeros adds no noise to the queries, even in a domain that has no training users."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer

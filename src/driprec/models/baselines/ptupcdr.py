"""PTUPCDR+ (Zhu et al. 2022): a meta-network computes a linear map for each user from their histories."""

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from driprec.data.matrix import InteractionMatrix
from driprec.models.base import TrainingData
from driprec.models.baselines.common import build_mlp, sample_histories
from driprec.models.baselines.mapping import DomainVectors, MappingMethod, TargetNetwork, initialize_to_zero
from driprec.runtime.rules import compute_group_ranks
from driprec.training.devices import to_device


class SourceBlock(nn.Module):
    """One source domain's attention, and its blocks of the meta-network's two layers."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.attention = build_mlp(width, width, 1, bias=False)
        self.input_layer = nn.Linear(width, hidden_width, bias=False)
        self.output_layer = initialize_to_zero(nn.Linear(hidden_width, width * width))

    def pool_history(self, items: Tensor, history: Tensor) -> Tensor:
        """`history` is users × length, padded with -1."""
        vectors = items[history]
        return (self.attention(vectors).masked_fill(history[..., None] < 0, -torch.inf).softmax(1) * vectors).sum(1)


class PtupcdrNetwork(TargetNetwork):
    def __init__(self, vectors: DomainVectors, domain: int, histories: InteractionMatrix, hidden_width: int) -> None:
        super().__init__(vectors, domain)
        self.histories = histories
        self.blocks = {source: SourceBlock(vectors.width, hidden_width) for source in self.sources}
        self.add_module("block_list", nn.ModuleList(self.blocks.values()))
        self.bias = nn.Parameter(torch.zeros(hidden_width))

    def forward(self, rows: np.ndarray) -> Tensor:
        histories = pad_histories(self.histories.select_users(rows))
        return self.transfer_vectors(self.vectors.get_user_vectors(rows), histories)

    def transfer_vectors(self, users: Tensor, histories: np.ndarray) -> Tensor:
        """An unseen source adds zero to both layers, so each block runs only for the users who have its domain."""
        seen, width, items = histories.max(2) >= 0, self.vectors.width, to_device(histories, users.device)
        blocks = [
            (source, block, to_device(np.flatnonzero(seen[:, source]), users.device))
            for source, block in self.blocks.items()
        ]
        hidden, queries = self.bias.expand(len(users), -1), users.new_zeros(len(users), width)
        for source, block, indices in blocks:
            pooled = block.pool_history(self.vectors.items, items[indices, source])
            hidden = hidden.index_add(0, indices, block.input_layer(pooled))
        for source, block, indices in blocks:
            matrices = block.output_layer(hidden.index_select(0, indices).relu()).view(-1, width, width)
            queries = queries.index_add(0, indices, (users[indices, source, None] @ matrices)[:, 0])
        return queries


def pad_histories(histories: InteractionMatrix) -> np.ndarray:
    """Return item indices as users × domains × length, padded with -1."""
    rows, domains = histories.get_user_indices(), histories.get_domain_indices()
    padded = np.full((*histories.tried.shape, histories.counts.max(initial=1)), -1)
    padded[rows, domains, compute_group_ranks(rows * histories.n_domains + domains)] = histories.matrix.indices
    return padded


class Ptupcdr(MappingMethod):
    """A linear map from a user's domains to an untried one, generated from that user's history."""

    history: PositiveInt = 20
    hidden: PositiveInt = 50
    epochs: PositiveInt = 15
    patience: PositiveInt = 4
    weight_decay: NonNegativeFloat = 1e-2

    def count_network_parameters(self, interactions: InteractionMatrix) -> int:
        return interactions.n_domains * (interactions.n_domains - 1) * (self.hidden + 3) * self.factors**2

    def build_networks(self, vectors: DomainVectors, data: TrainingData, seed: int) -> list[PtupcdrNetwork]:
        histories = sample_histories(data.interactions, self.history, np.random.default_rng(seed))
        return [PtupcdrNetwork(vectors, domain, histories, self.hidden) for domain in range(histories.n_domains)]

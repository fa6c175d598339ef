"""CAT-ART+ (Li et al. 2023): a contrastive autoencoder of a user's domain vectors, then attention over domains."""

from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from driprec.data.matrix import InteractionMatrix
from driprec.models.base import Fraction, TrainingData
from driprec.models.baselines.common import QueryScorer, build_mlp, create_embeddings
from driprec.models.baselines.mapping import DomainVectors, MappingMethod, TargetNetwork, initialize_to_zero
from driprec.runtime.scorer import Scorer
from driprec.training.devices import to_device

_TEMPERATURE, _ATTENTION_DROPOUT = 0.1, 0.1


class Autoencoder(nn.Module):
    def __init__(self, vectors: DomainVectors) -> None:
        super().__init__()
        self.vectors = vectors
        widths = [multiple * vectors.width for multiple in (vectors.interactions.n_domains, 5, 3, 1)]
        self.encoder, self.decoder = (build_mlp(*order, activation=nn.PReLU) for order in (widths, widths[::-1]))
        self.mask = create_embeddings(1, vectors.width)

    def forward(self, users: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """Return the users' global vectors, and the reconstruction of every domain vector."""
        code = self.encoder(users.where(visible[..., None], self.mask).flatten(1))
        return code, self.decoder(code).view_as(users)

    def impute_vectors(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the global vectors, and the domain vectors with reconstructions in place of missing ones."""
        users, seen = self._get_inputs(rows)
        code, reconstructed = self(users, seen)
        return code, users.where(seen[..., None], reconstructed)

    def compute_loss(self, rows: np.ndarray, contrast: float) -> Tensor:
        users, seen = self._get_inputs(rows)
        overlaps = to_device(np.flatnonzero(self.vectors.seen[rows].sum(axis=1) >= 2), users.device)
        visible = seen[overlaps]
        visible = visible.scatter(1, (torch.rand_like(visible, dtype=users.dtype) + visible).argmax(1, True), False)
        (code, output), (masked_code, masked_output) = self(users, seen), self(users[overlaps], visible)

        errors = torch.cat([output - users, masked_output - users[overlaps]]).square().mean(2)
        squared_error = (errors * torch.cat([seen, seen[overlaps]])).sum() * len(rows) / seen.sum().clamp(min=1)
        logits = normalize(code.index_select(0, overlaps)) @ normalize(masked_code).T / _TEMPERATURE
        labels = torch.arange(len(logits), device=logits.device)
        contrastive = cross_entropy(logits, labels, reduction="sum") + cross_entropy(logits.T, labels, reduction="sum")
        return (contrast * contrastive + (1 - contrast) * squared_error) / 2

    def _get_inputs(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        return self.vectors.get_user_vectors(rows), to_device(self.vectors.seen[rows], self.mask.device)


class CatartNetwork(TargetNetwork):
    def __init__(self, autoencoder: Autoencoder, domain: int) -> None:
        super().__init__(autoencoder.vectors, domain)
        width = self.vectors.width
        self.impute_vectors = autoencoder.impute_vectors  # not a submodule, so the autoencoder stays frozen
        self.items = nn.Parameter(self.items.clone())
        self.adapters = nn.ModuleList(nn.Linear(width, width) for _ in self.sources)
        self.attention = nn.MultiheadAttention(width, 1, _ATTENTION_DROPOUT, batch_first=True)
        self.global_projection = initialize_to_zero(nn.Linear(width, width))
        initialize_to_zero(self.attention.out_proj)

    def find_training_users(self) -> np.ndarray:
        return np.flatnonzero(self.vectors.seen[:, self.domain])

    def forward(self, rows: np.ndarray) -> Tensor:
        with torch.no_grad():
            code, users = self.impute_vectors(rows)
        target = users[:, self.domain]
        sources = torch.stack([adapt(users[:, j]) for j, adapt in zip(self.sources, self.adapters, strict=True)], 1)
        return target + self.attention(target[:, None], sources, sources)[0][:, 0] + self.global_projection(code)


class Catart(MappingMethod):
    """An autoencoder that imputes a user's vector in an untried domain, then attention over their domains.

    `epochs`, `patience`, `learning_rate` and `weight_decay` apply to the attention stage.
    """

    autoencoder_epochs: PositiveInt = 30
    autoencoder_rate: PositiveFloat = 1e-3
    contrast: Fraction = 0.02
    """The contrastive term's weight in the autoencoder's loss. The two reconstruction terms share the remainder."""
    epochs: PositiveInt = 15
    patience: PositiveInt = 4
    weight_decay: NonNegativeFloat = 0

    space: ClassVar[dict[str, list[Any]]] = {
        "learning_rate": [1e-4, 5e-4, 1e-3, 5e-3],
        "autoencoder_rate": [5e-4, 1e-3, 5e-3],
        "contrast": [0.002, 0.02, 0.2],
    }

    def count_network_parameters(self, interactions: InteractionMatrix) -> int:
        n_domains = interactions.n_domains
        return (n_domains * (n_domains + 14) + 36) * self.factors**2 + interactions.n_items * self.factors

    def build_networks(self, vectors: DomainVectors, data: TrainingData, seed: int) -> list[CatartNetwork]:
        autoencoder = self.fit_autoencoder(vectors, data, seed)
        return [CatartNetwork(autoencoder, domain) for domain in range(data.interactions.n_domains)]

    def fit_autoencoder(self, vectors: DomainVectors, data: TrainingData, seed: int) -> Autoencoder:
        """Early stopping ranks with the reconstructions as queries."""

        def build_scorer() -> Scorer:
            return QueryScorer(lambda rows: model.impute_vectors(rows)[1], vectors.items, data.interactions.offsets)

        model, epochs = Autoencoder(vectors).to(vectors.items.device), self.autoencoder_epochs
        stage = self.with_settings(
            {"epochs": epochs, "patience": epochs // 3 + 1, "learning_rate": self.autoencoder_rate, "weight_decay": 0}
        )
        rows, rng = np.flatnonzero(vectors.seen.any(axis=1)), np.random.default_rng(seed)
        stopping = stage.build_early_stopping(data, build_scorer)
        stage.train_on_users(model, lambda batch, _: model.compute_loss(batch, self.contrast), rows, stopping, rng)
        return model

"""The designs of the paper's Table 4, and the default model without each of its parts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
from torch import Tensor

from driprec.data.matrix import InteractionMatrix
from driprec.models.base import Capabilities, FitResult, Resources, TrainingData
from driprec.models.drip.estimator import Drip, PaperDrip
from driprec.models.drip.trainer import Batch, Trainer
from driprec.runtime.backend import Weights
from driprec.runtime.drip import DripScorer
from driprec.runtime.network import run_network
from driprec.runtime.popularity import UNSEEN_COUNT
from driprec.runtime.scorer import Encoding, Merge, Scorer

_RESCALED_EPOCHS = 60


class RemergedScorer(Scorer):
    """Takes each domain's scores from its own scorer, and merges them with fixed domain weights."""

    def __init__(self, scorers: list[Scorer], merge: Merge, domain_weights: np.ndarray) -> None:
        self.scorers, self.merge, self.domain_weights = scorers, merge, domain_weights.astype(np.float32)

    def encode(self, histories: InteractionMatrix, rows: np.ndarray) -> Encoding:
        encodings = {scorer: scorer.encode(histories, rows) for scorer in set(self.scorers)}
        return Encoding(encodings, np.tile(self.domain_weights, (histories.n_users, 1)))

    def score(self, encoding: Encoding, users: slice, domain: int, out: np.ndarray) -> None:
        self.scorers[domain].score(encoding.queries[self.scorers[domain]], users, domain, out)


def _compute_domain_shares(data: TrainingData) -> np.ndarray:
    counts = data.interactions.counts.sum(axis=0) + UNSEEN_COUNT
    return counts / counts.sum()


class ActiveDomains(Drip):
    """Replaces p(domain | user) by each domain's share of the interactions."""

    capabilities: ClassVar[Capabilities] = Capabilities(serves_new_histories=True)
    share_exponent: ClassVar[float] = 1

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        return self._replace_domain_head(super().fit(data, resources, seed), data)

    def refit(self, previous: FitResult, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        return self._replace_domain_head(super().refit(previous, data, resources, seed), data)

    def _replace_domain_head(self, result: FitResult, data: TrainingData) -> FitResult:
        logits = self.share_exponent * np.log(_compute_domain_shares(data))
        return replace(result, scorer=RemergedScorer([result.scorer] * len(logits), "probability", logits))


class UniformDomains(ActiveDomains):
    """Replaces p(domain | user) by a uniform distribution."""

    share_exponent: ClassVar[float] = 0


class JointSoftmaxTrainer(Trainer):
    """Has no domain head: one softmax spans the items of all domains."""

    def compute_loss(self, weights: Weights, batch: Batch) -> Tensor:
        (n_users, n_domains), backend = batch.visible.shape, self.backend
        _, queries = run_network(backend, weights, self.initial_scorer.architecture, batch.tokens, batch.visible)
        pairs = backend.from_numpy(np.flatnonzero(batch.targets.T)[batch.label_targets])
        queries = self.extend_queries(queries.transpose(0, 1).flatten(0, 1), np.tile(batch.prior_indices, n_domains))
        item_losses, normalizers = self.softmax.compute_losses(
            queries, [n_users] * n_domains, pairs, backend.from_numpy(batch.label_items)
        )
        domain_losses = -normalizers.view(n_domains, n_users).log_softmax(0).flatten()[pairs]
        return (item_losses + domain_losses) @ backend.from_numpy(batch.label_weights)

    def build_scorer(self) -> DripScorer:
        return replace(super().build_scorer(), merge="raw")


class JointSoftmax(PaperDrip):
    """Treats all domains as one, with a single softmax over all items."""

    capabilities: ClassVar[Capabilities] = Capabilities(serves_new_histories=True, can_refit=False)

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        return self.train_model(data, resources, seed, JointSoftmaxTrainer)


class ManyToOne(PaperDrip):
    """One model per target domain, merged by z-scores."""

    capabilities: ClassVar[Capabilities] = Capabilities(serves_new_histories=True, can_refit=False)
    share_exponent: ClassVar[float] = 0

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        def train_models() -> list[Scorer]:
            return [
                self.train_model(data, resources, seed, domain=domain).scorer
                for domain in range(data.interactions.n_domains)
            ]

        scorers = resources.cache.get_or_build(("many-to-one", *self.model_dump().values(), seed), train_models)
        return FitResult(RemergedScorer(scorers, "z-score", _compute_domain_shares(data) ** self.share_exponent))


class WeightedManyToOne(ManyToOne):
    """One model per target domain, merged by z-scores weighted by each domain's share of the interactions."""

    share_exponent: ClassVar[float] = 1


class AdaptiveMasking(PaperDrip):
    """Compresses the paper's masking schedule, because early stopping ends training long before it takes effect."""

    total_slope: ClassVar[float] = 1

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        epochs = min(self.epochs or _RESCALED_EPOCHS, _RESCALED_EPOCHS)
        changes = {"epochs": epochs, "patience": epochs, "adaptive_slope": self.total_slope / epochs}
        return self.with_settings(changes).train_model(data, resources, seed)


class RandomMasking(AdaptiveMasking):
    """Masks domains at random throughout training."""

    total_slope: ClassVar[float] = 0


def register_ablations(register_method: Callable[..., None]) -> None:
    register_for_paper = partial(register_method, groups=("ablations",), base="drip-paper")
    register_for_paper("paper-uniform-domains", UniformDomains)
    register_for_paper("paper-active-domains", ActiveDomains)
    register_for_paper("paper-single-domain", JointSoftmax)
    register_for_paper("paper-many-to-one-a", ManyToOne, changes={"domain_weight": 0})
    register_for_paper("paper-many-to-one-b", WeightedManyToOne, changes={"domain_weight": 0})
    register_for_paper("paper-adaptive-masking", AdaptiveMasking)
    register_for_paper("paper-random-masking", RandomMasking, reference="paper-adaptive-masking")

    register_for_default = partial(register_method, groups=("ablations",), base="drip")
    register_for_default("drip-no-domain-head", ActiveDomains)
    for name, changes in {
        "drip-no-popularity-start": {"popularity_start": False},
        "drip-no-time-prior": {"time_prior": False},
        "drip-no-adoption-examples": {"adoption_examples": False},
        "drip-transformer": {"mixer": "transformer"},
        "drip-no-item-learning": {"item_rate": 0},
        "drip-no-linear-term": {"linear_factors": 0},
        "drip-no-blending": {"blending": False},
        "drip-no-narrowing": {"narrowing": 0},
        "drip-no-index": {"index": False},
        "drip-no-cold-start": {"cold_start": False},
        "drip-no-attributes": {"attributes": False},
        "drip-no-spectral": {"spectral_share": 0},
        "drip-no-token-dropout": {"token_dropout": 0},
        "drip-no-history-weights": {"history_power": 0},
        "drip-no-sampling": {"sample_size": 10**9},
        "drip-bpr-encoders": {"encoder": "bpr", "factors": 64, "encoder_epochs": 40},
    }.items():
        register_for_default(name, Drip, changes=changes)

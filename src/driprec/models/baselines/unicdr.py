"""UniCDR (Cao et al. 2023): a domain-specific and a shared vector for each user, aligned by a contrastive loss."""

from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from driprec.data.matrix import InteractionMatrix
from driprec.models.base import FitResult, Fraction, Resources, TrainingData
from driprec.models.baselines.common import (
    BYTES_PER_PARAMETER,
    BYTES_PER_SAMPLED_ROW,
    MAX_TABLE_BATCHES,
    Examples,
    GradientMethod,
    QueryScorer,
    compute_bce_loss,
    count_parameters,
    create_embeddings,
    sample_examples,
    sample_histories,
)
from driprec.runtime.scorer import Scorer
from driprec.training.devices import to_device

_HISTORY_FRACTION, _MAX_SCORING_HISTORY = 0.9, 100


class DomainBranch(nn.Module):
    """One domain's parameters. Only the users in `rows` have a specific vector."""

    def __init__(self, rows: np.ndarray, n_items: int, width: int) -> None:
        super().__init__()
        self.rows = rows
        self.users, self.items = (create_embeddings(size, width) for size in (len(rows), n_items))
        self.aggregator = nn.Linear(width, width, bias=False)
        self.discriminator = nn.Linear(width, width, bias=False)
        self.bias = nn.Parameter(torch.zeros(()))

    def score_pairs(self, specific: Tensor, shared: Tensor) -> Tensor:
        """Return examples × 2: the discriminator's scores of the matched pair and of one shifted along the batch."""
        shifted = specific.roll(int(torch.randint(1, max(2, len(specific)), ())), 0)
        projected = self.discriminator(shared)
        return torch.stack([(vectors * projected).sum(1) for vectors in (specific, shifted)], 1) + self.bias


class UnicdrNetwork(nn.Module):
    def __init__(self, interactions: InteractionMatrix, settings: Unicdr) -> None:
        super().__init__()
        self.settings, width = settings, settings.factors
        self.users = create_embeddings(interactions.n_users, width)
        self.aggregator = nn.Linear(width, width, bias=False)
        shapes = zip(interactions.seen.T, np.diff(interactions.offsets), strict=True)
        self.branches = [DomainBranch(np.flatnonzero(seen), n_items, width) for seen, n_items in shapes]
        self.add_module("branch_list", nn.ModuleList(self.branches))
        self.dropout = nn.Dropout(settings.dropout)
        # All domains have the same total weight in the loss.
        row_counts = interactions.counts.sum(axis=0)
        self.domain_weights = (row_counts.mean() / row_counts.clip(min=1)).tolist()

    def sum_histories(self, histories: InteractionMatrix) -> Tensor:
        """Return the sums of the histories' item vectors, as users × domains × width."""
        sums = []
        for domain, branch in enumerate(self.branches):
            matrix = histories.matrix[:, histories.get_domain_slice(domain)]
            items, starts = (to_device(array, self.users.device) for array in (matrix.indices, matrix.indptr[:-1]))
            sums.append(embedding_bag(items, branch.items, starts, mode="sum"))
        return torch.stack(sums, 1)

    def compute_shared(self, rows: np.ndarray, histories: InteractionMatrix, sums: Tensor) -> Tensor:
        """Return users × domains × width: each domain's shared vector, from the histories in all other domains."""
        others = 1 - torch.eye(histories.n_domains, device=sums.device)
        means = others @ sums / (others @ to_device(histories.counts, sums.device)[..., None].float()).clamp(min=1)
        return (self.users.index_select(0, to_device(rows, sums.device))[:, None] + self.aggregator(means)) / 2

    def compute_specific(
        self, rows: np.ndarray, histories: InteractionMatrix, sums: Tensor, domain: int, examples: Examples
    ) -> Tensor:
        """Return each example's specific vector, from `domain`'s history `sums` without the positive item."""
        branch, users, device = self.branches[domain], examples.host_users, sums.device
        has_positive = histories.matrix[users, examples.host_positives + histories.offsets[domain]][:, None]
        counts = to_device((histories.counts[users, domain, None] - has_positive).clip(min=1), device).float()
        positives = branch.items.index_select(0, examples.candidates[:, 0])
        totals = sums.index_select(0, to_device(users, device)) - to_device(has_positive, device) * positives
        embeddings = branch.users.index_select(0, to_device(np.searchsorted(branch.rows, rows[users]), device))
        return (embeddings + branch.aggregator(totals / counts)) / 2

    def compute_mean_specific(self, interactions: InteractionMatrix) -> Tensor:
        """Return domains × width: the mean specific vector of each domain's users."""
        history_sizes = interactions.counts[interactions.get_user_indices(), interactions.get_domain_indices()]
        weights = np.bincount(interactions.matrix.indices, 1 / history_sizes, interactions.n_items).astype(np.float32)
        domain_weights = to_device(weights, self.users.device).split(np.diff(interactions.offsets).tolist())
        means = [
            (branch.users.sum(0) + branch.aggregator(item_weights @ branch.items)) / (2 * max(1, len(branch.rows)))
            for branch, item_weights in zip(self.branches, domain_weights, strict=True)
        ]
        return torch.stack(means)

    def compute_loss(
        self, rows: np.ndarray, batch: InteractionMatrix, rng: np.random.Generator, is_warm_up: bool
    ) -> Tensor:
        settings = self.settings
        limits = np.minimum(settings.history, np.floor(_HISTORY_FRACTION * batch.counts))
        histories = sample_histories(batch, limits, rng)
        sums = self.sum_histories(histories)
        domain_sums = sums.unbind(1)
        shared_vectors = None if is_warm_up else self.compute_shared(rows, histories, sums).unbind(1)
        loss = sums[:0].sum()  # a batch with no examples must still have a gradient
        for domain, (branch, weight) in enumerate(zip(self.branches, self.domain_weights, strict=True)):
            matrix = batch.matrix[:, batch.get_domain_slice(domain)]
            examples = sample_examples(matrix, settings.negatives, rng, sums.device)
            if not len(examples.users):
                continue
            specific = self.compute_specific(rows, histories, domain_sums[domain], domain, examples)
            queries = specific = self.dropout(specific)
            if shared_vectors is not None:
                shared = self.dropout(
                    examples.expand_to_examples(shared_vectors[domain].index_select(0, examples.users))
                )
                queries = specific + shared
                loss = loss + weight * settings.contrast * compute_bce_loss(branch.score_pairs(specific, shared))
            # Dropout on the query has the same effect on a score as dropout on the candidate, with fewer draws.
            scores = examples.score_candidates(self.dropout(queries), branch.items)
            loss = loss + weight * (1 - settings.contrast) * compute_bce_loss(scores, 1 / settings.negatives)
        return loss


class Unicdr(GradientMethod):
    """A network that learns one user vector for each domain, and a shared one that scores untried domains."""

    factors: PositiveInt = 128
    history: PositiveInt = 50
    negatives: PositiveInt = 10
    dropout: Fraction = 0.3
    contrast: Fraction = 0.1
    """The contrastive term's weight in the loss."""
    warm_up: Fraction = 0
    """The fraction of the epochs in which only the specific branch trains."""
    mean_specific: bool = True
    """Whether an untried domain's specific vector is the mean of its users', which encodes popularity, or zero."""
    epochs: PositiveInt = 25
    learning_rate: PositiveFloat = 5e-3
    weight_decay: NonNegativeFloat = 5e-3

    space: ClassVar[dict[str, list[Any]]] = GradientMethod.space | {
        "contrast": [0.03, 0.1, 0.3, 0.6],
        "warm_up": [0.0, 0.15],
    }
    max_batches: ClassVar[float] = MAX_TABLE_BATCHES

    def estimate_memory(self, interactions: InteractionMatrix) -> int:
        n_parameters = count_parameters(lambda: UnicdrNetwork(interactions, self))
        n_vectors = 8 * interactions.tried.size + 16 * interactions.matrix.nnz
        batch_bytes = 4 * self.factors * n_vectors // self.count_batches(interactions.n_users)
        return BYTES_PER_PARAMETER * n_parameters + BYTES_PER_SAMPLED_ROW * interactions.matrix.nnz + batch_bytes

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        self.check_memory(data.interactions, resources.device)
        return self.fit_network(UnicdrNetwork(data.interactions, self).to(resources.device), data, seed)

    def fit_network(self, network: UnicdrNetwork, data: TrainingData, seed: int) -> FitResult:
        def compute_loss(rows: np.ndarray, epoch: int) -> Tensor:
            return network.compute_loss(rows, interactions.select_users(rows), rng, epoch < warm_up_epochs)

        def compute_queries(specific: Tensor | float, rows: np.ndarray) -> Tensor:
            histories = scoring_histories.select_users(rows)
            return specific + network.compute_shared(rows, histories, network.sum_histories(histories))

        def build_scorer() -> Scorer:
            items = torch.cat([branch.items for branch in network.branches])
            specific = network.compute_mean_specific(interactions).detach() if self.mean_specific else 0
            return QueryScorer(partial(compute_queries, specific), items, interactions.offsets)

        interactions, rng = data.interactions, np.random.default_rng(seed)
        warm_up_epochs = int(self.warm_up * self.epochs)
        scoring_histories = sample_histories(interactions, _MAX_SCORING_HISTORY, rng)
        stopping = self.build_early_stopping(data, build_scorer, warm_up_epochs=warm_up_epochs)
        curve = self.train_on_users(network, compute_loss, np.arange(interactions.n_users), stopping, rng)
        return FitResult(build_scorer(), curve=curve)

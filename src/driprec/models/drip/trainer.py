"""Training of the network and the item vectors: Algorithm 1 and Eq. 10 of the paper, with priors as logit offsets.

The host samples examples and masks, so it knows every size in a step and never waits for the device.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from driprec.data.splitting import sample_proper_subsets
from driprec.models.drip.examples import Examples
from driprec.models.drip.masking import ScheduledMasking
from driprec.models.drip.settings import DripSettings
from driprec.runtime.backend import Weights
from driprec.runtime.drip import DripScorer
from driprec.runtime.network import run_network
from driprec.runtime.rules import compute_group_ranks
from driprec.training.backend import TorchBackend, TrainableWeights
from driprec.training.loop import Adam, EarlyStopping, compute_one_cycle_factor, train
from driprec.training.losses import FullSoftmax, SampledSoftmax

_SAMPLED_DOMAINS, _MIN_SAMPLE_SIZE = 6, 16
_MAX_SAMPLED_LABELS = 8  # per target and step


@dataclass(frozen=True)
class Batch:
    """A target is a (user, domain) pair to predict, and a label an interaction in it. Targets are ordered by domain."""

    tokens: Tensor
    visible: np.ndarray
    targets: np.ndarray
    prior_indices: np.ndarray
    label_targets: np.ndarray
    label_items: np.ndarray
    label_weights: np.ndarray


class Trainer(nn.Module):
    """Trains a copy of a scorer that has no prior."""

    item_table: Tensor
    """Each item's vector and bias, followed by its logit under each prior."""

    def __init__(
        self,
        scorer: DripScorer,
        examples: Examples,
        settings: DripSettings,
        device: torch.device,
        seed: int,
        target_domain: int | None = None,
    ) -> None:
        """With `target_domain`, masked examples always hide that domain and no other."""
        super().__init__()
        self.target_domain = target_domain
        self.initial_scorer, self.examples, self.settings = scorer, examples, settings
        self.rng, self.backend = np.random.default_rng(seed), TorchBackend(device, is_training=True)
        self.networks = [TrainableWeights(weights, device) for weights in scorer.networks]
        self.add_module("network_list", nn.ModuleList(self.networks))
        self.tokens = self.backend.from_numpy(examples.tokens)
        self.token_indices = examples.seen.cumsum(dtype=np.int32).reshape(examples.seen.shape) - 1

        item_logits = np.stack([prior.item_logits for prior in examples.priors], 1)
        self.domain_logits = np.stack([prior.domain_logits for prior in examples.priors])
        self.register_buffer("item_table", self.backend.from_numpy(np.hstack([scorer.item_vectors, item_logits])))
        self.softmax = FullSoftmax(self.item_table, scorer.offsets)
        if settings.softmax == "sampled":
            popularity = np.exp(item_logits) @ (
                np.bincount(examples.prior_indices, minlength=len(examples.priors)) + 1
            ).astype(np.float32)
            # The domains share a fixed number of samples, so a step's cost hardly grows with their number.
            shares = np.sqrt(examples.labels.seen.sum(axis=0) + 1)
            sizes = np.minimum(1, _SAMPLED_DOMAINS * shares / shares.sum()) * settings.sample_size
            sizes = np.maximum(sizes, min(_MIN_SAMPLE_SIZE, settings.sample_size)).astype(np.int64)
            bias_column = scorer.item_vectors.shape[1] - 1
            # A prior is estimated from all users, and training the bias on the few overlapping ones would add noise.
            trained_width = bias_column + (not settings.popularity_start)
            self.softmax = SampledSoftmax(
                self.item_table, scorer.offsets, popularity, sizes, bias_column, trained_width
            )

    def build_scorer(self) -> DripScorer:
        item_vectors = self.item_table[:, : self.initial_scorer.item_vectors.shape[1]].numpy(force=True).copy()
        return replace(
            self.initial_scorer, networks=tuple(each.to_numpy() for each in self.networks), item_vectors=item_vectors
        )

    @property
    def steps_per_pass(self) -> int:
        return max(1, math.ceil(len(self.examples) / self.settings.batch_size))

    def run_epochs(
        self, n_epochs: int, n_steps: int, stopping: EarlyStopping | None, peak_factor: float | None
    ) -> list[tuple[int, float]]:
        """Train for `n_epochs` of `n_steps`. With `peak_factor`, learning rates follow one cycle up to that factor."""
        settings = self.settings
        optimizer = Adam(self.parameters(), settings.learning_rate, settings.weight_decay, settings.decoupled_decay)
        streams = [self._iter_example_batches() for _ in self.networks]

        def iter_losses(epoch: int) -> Iterator[Tensor]:
            for step, batches in enumerate(islice(zip(*streams, strict=True), n_steps), epoch * n_steps):
                factor = 1 if peak_factor is None else peak_factor * compute_one_cycle_factor(step, n_epochs * n_steps)
                optimizer.learning_rate = settings.learning_rate * factor
                for network, rows in zip(self.networks, batches, strict=True):
                    targets = self.sample_targets(network.tensors, rows, epoch)
                    if (has_target := targets.any(axis=1)).any():
                        yield self.compute_loss(
                            network.tensors, self.build_batch(rows[has_target], targets[has_target])
                        )
                        self.softmax.step(settings.item_rate * factor / len(self.networks))

        return train(self, iter_losses, optimizer, n_epochs, stopping)

    def sample_targets(self, weights: Weights, rows: np.ndarray, epoch: int) -> np.ndarray:
        targets, is_masked = self.examples.labels.counts[rows] > 0, self.examples.prior_indices[rows] == 0
        seen, settings = targets[is_masked], self.settings

        @torch.no_grad()
        def compute_domain_logits() -> np.ndarray:
            backend = TorchBackend(self.backend.device)
            tokens = backend.take_rows(self.tokens, self.token_indices[rows[is_masked]][seen])
            logits, _ = run_network(
                backend, weights, self.initial_scorer.architecture, tokens, seen, np.zeros_like(seen)
            )
            return backend.to_numpy(logits) + self.domain_logits[0]

        if self.target_domain is not None:
            targets &= np.arange(targets.shape[1]) == self.target_domain
        elif settings.masking == "redrawn":
            targets[is_masked] = sample_proper_subsets(seen, self.rng, settings.mask_ratio)
        else:
            masking = ScheduledMasking(settings.mask_ratio, settings.adaptive_slope)
            targets[is_masked] = masking.sample_mask(seen, epoch, compute_domain_logits, self.rng)
        return targets

    def build_batch(self, rows: np.ndarray, targets: np.ndarray) -> Batch:
        labels, visible = self.examples.labels, self.examples.seen[rows] & ~targets
        domains, users = np.nonzero(targets.T)
        lengths = labels.counts[rows[users], domains].astype(np.int64)
        starts = labels.user_domain_starts[rows[users] * labels.n_domains + domains]
        weights = lengths ** -float(self.settings.history_power)
        weights /= len(rows) if self.settings.loss_mean == "users" else weights @ lengths
        # The sampled softmax also samples a long history's labels: evenly spaced, from a random start.
        counts = np.minimum(lengths, _MAX_SAMPLED_LABELS) if self.settings.softmax == "sampled" else lengths
        label_targets, strides = np.arange(len(counts)).repeat(counts), lengths / counts
        ranks = compute_group_ranks(label_targets) + self.rng.random(len(counts))[label_targets]
        positions = starts[label_targets] + (ranks * strides[label_targets]).astype(np.int64)
        return Batch(
            self.backend.take_rows(self.tokens, self.token_indices[rows][visible]),
            visible,
            targets,
            self.examples.prior_indices[rows],
            label_targets,
            labels.matrix.indices[positions].astype(np.int64),
            (weights * strides).astype(np.float32)[label_targets],
        )

    def compute_loss(self, weights: Weights, batch: Batch) -> Tensor:
        """Eq. 10: each label contributes −log p(item | user, domain) and −log p(domain | user)."""
        backend, architecture = self.backend, self.initial_scorer.architecture
        domain_logits, queries = run_network(backend, weights, architecture, batch.tokens, batch.visible, batch.targets)
        domains, users = np.nonzero(batch.targets.T)
        domain_offsets = self.domain_logits[batch.prior_indices]
        target_weights = np.zeros(batch.targets.shape, np.float32)
        if self.settings.domain_softmax == "unseen":
            domain_offsets[batch.visible] = -1e4
        target_weights[users, domains] = np.bincount(batch.label_targets, batch.label_weights, len(users))
        log_preferences = (domain_logits + backend.from_numpy(domain_offsets)).log_softmax(1)
        domain_loss = -(log_preferences.flatten() @ backend.from_numpy(target_weights).flatten())
        item_losses, _ = self.softmax.compute_losses(
            self.extend_queries(queries, batch.prior_indices[users]),
            batch.targets.sum(axis=0).tolist(),
            backend.from_numpy(batch.label_targets),
            backend.from_numpy(batch.label_items),
        )
        return item_losses @ backend.from_numpy(batch.label_weights) + self.settings.domain_weight * domain_loss

    def extend_queries(self, queries: Tensor, prior_indices: np.ndarray) -> Tensor:
        """Append the ones that select the bias and each query's prior from `item_table`."""
        selectors = np.zeros((len(prior_indices), 1 + len(self.examples.priors)), np.float32)
        selectors[:, 0] = selectors[np.arange(len(selectors)), 1 + prior_indices] = 1
        return torch.cat([queries, self.backend.from_numpy(selectors)], 1)

    def _iter_example_batches(self) -> Iterator[np.ndarray]:
        while True:
            yield from np.array_split(self.rng.permutation(len(self.examples)), self.steps_per_pass)

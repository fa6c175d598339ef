"""Training of Bayesian personalized ranking (Rendle et al. 2009), the paper's domain encoder."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from pydantic import PositiveInt
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn.functional import softplus

from driprec.data.matrix import InteractionMatrix
from driprec.models.base import Method, Resources, TrainingData
from driprec.runtime.encoders import BPR_L2, BprEncoder, compute_row_norms
from driprec.training.loop import Adam, train
from driprec.training.sampling import NegativeSampler

_LEARNING_RATE, _BATCH_SIZE = 5e-3, 8192
_MIN_STEPS_PER_EPOCH = 4  # a small domain gets smaller batches, or its vectors would barely move


class BprSettings(Method):
    """Methods with equal values of these settings share one copy of the domain encoders."""

    factors: PositiveInt = 64
    encoder_epochs: PositiveInt = 40


def compute_bpr_loss(positive_scores: Tensor, negative_scores: Tensor) -> Tensor:
    """Return −log σ(positive − negative) for each triple."""
    return softplus(negative_scores - positive_scores)


class BprFactors(nn.Module):
    def __init__(self, users: Tensor, items: Tensor) -> None:
        super().__init__()
        self.users, self.items = nn.Parameter(users), nn.Parameter(items)

    def iter_losses(self, sampler: NegativeSampler, batch_size: int, l2: float) -> Iterator[Tensor]:
        """Yield one epoch's losses. Each is a sum over its batch, with an L2 term on the batch's vectors."""
        for users, positives, negatives in sampler.iter_batches(batch_size):
            user_vectors = self.users.index_select(0, users)
            item_vectors = self.items.index_select(0, torch.cat([positives, negatives]))
            scores = (item_vectors.view(2, len(users), -1) * user_vectors).sum(2)
            penalty = sum(part.flatten() @ part.flatten() for part in (user_vectors, item_vectors))
            yield compute_bpr_loss(*scores).sum() + l2 * penalty


def fit_bpr(
    interactions: InteractionMatrix,
    factors: int,
    n_epochs: int,
    resources: Resources,
    seed: int,
    initial: BprEncoder | None = None,
) -> BprEncoder:
    """With `initial`, training continues from its vectors, in the same spaces."""
    users, domains = np.nonzero(interactions.seen)
    rng = np.random.default_rng(seed)
    if initial is None:
        shapes = (len(users), factors), (interactions.n_items, factors)
        user_vectors, item_vectors = (rng.standard_normal(shape, np.float32) * 0.01 for shape in shapes)
    else:
        user_vectors = initial.compute_tokens(interactions, np.arange(interactions.n_users))
        item_vectors = initial.item_vectors.copy()
    slices = [interactions.get_domain_slice(domain) for domain in range(interactions.n_domains)]
    tasks = (
        (
            interactions.matrix[users[domains == domain]][:, items],
            user_vectors[domains == domain],
            item_vectors[items],
            task_rng,
        )
        for domain, (items, task_rng) in enumerate(zip(slices, rng.spawn(len(slices)), strict=True))
    )
    user_norms = np.ones(len(slices), np.float32)
    for domain, vectors in enumerate(resources.executor.map(partial(_train_domain, n_epochs, resources.device), tasks)):
        user_vectors[domains == domain], item_vectors[slices[domain]] = vectors
        user_norms[domain] = compute_row_norms(vectors[0]).mean() if len(vectors[0]) else 1
    return BprEncoder(item_vectors, users * interactions.n_domains + domains, user_vectors, user_norms)


def _train_domain(
    n_epochs: int, device: torch.device, task: tuple[csr_array, np.ndarray, np.ndarray, np.random.Generator]
) -> tuple[np.ndarray, np.ndarray]:
    matrix, user_vectors, item_vectors, rng = task
    model = BprFactors(torch.tensor(user_vectors, device=device), torch.tensor(item_vectors, device=device))
    sampler = NegativeSampler(matrix, rng, device)
    batch_size = min(_BATCH_SIZE, len(sampler) // _MIN_STEPS_PER_EPOCH + 1)
    optimizer = Adam(model.parameters(), _LEARNING_RATE)
    train(model, lambda _: model.iter_losses(sampler, batch_size, BPR_L2), optimizer, n_epochs, None, "BPR encoder")
    return model.users.numpy(force=True), model.items.numpy(force=True)


def get_shared_bpr(data: TrainingData, resources: Resources, settings: BprSettings, seed: int) -> BprEncoder:
    # The interaction count is in the key because DRIP drops new domains from `data`, and the baselines do not.
    return resources.cache.get_or_build(
        ("bpr", data.interactions.matrix.nnz, settings.factors, settings.encoder_epochs, seed),
        lambda: fit_bpr(data.interactions, settings.factors, settings.encoder_epochs, resources, seed),
    )

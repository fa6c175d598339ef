"""Shared by the baselines: the memory check, the training schedule, training examples, layers and the scorer."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag, softplus

from driprec.data.matrix import InteractionMatrix
from driprec.errors import LimitError
from driprec.models.base import PAPER_GRID, Capabilities, Method, TrainingData, build_validator
from driprec.runtime.rules import compute_group_ranks
from driprec.runtime.scorer import Encoding, Scorer, VectorScorer
from driprec.training.devices import to_device
from driprec.training.loop import Adam, EarlyStopping, train
from driprec.training.sampling import NegativeSampler
from driprec.utils.memory import require_memory

BYTES_PER_PARAMETER = 28
"""Seven float32 copies: the weight, two gradient buffers, two Adam moments, and two checkpoints."""
BYTES_PER_SAMPLED_ROW = 100
"""The index arrays of one epoch of `NegativeSampler`."""
MAX_TABLE_BATCHES = 32
"""Batches per epoch for a network with a user table, because every Adam step reads and writes the whole table."""
_DECAY_STEPS_PER_EPOCH = 1000
_MAX_STALE_VALIDATIONS = 10  # a validation pass can cost more than an epoch


class Baseline(Method):
    """A method that checks its memory requirement before it allocates anything."""

    @abstractmethod
    def estimate_memory(self, interactions: InteractionMatrix) -> int:
        """Return the peak bytes of a fit, beyond `interactions` itself."""

    def check_memory(self, interactions: InteractionMatrix, device: torch.device | None = None) -> None:
        """A method that trains on `device` needs the memory there too."""
        job = f"{type(self).__name__} on {interactions.n_users:,} users and {interactions.n_items:,} items"
        hint = "Use another method, smaller sizes in `config`, or less data."
        n_bytes = self.estimate_memory(interactions)
        if device is not None and device.type == "cuda":
            torch.cuda.empty_cache()
            if n_bytes > (free_bytes := torch.cuda.mem_get_info(device)[0]):
                sizes = f"about {n_bytes / 1e9:,.1f} GB of GPU memory, and {free_bytes / 1e9:,.1f} GB is free"
                raise LimitError(f"{job} needs {sizes}. {hint}")
        require_memory(n_bytes, job, hint)


class GradientMethod(Baseline):
    """A method that trains with Adam and stops early."""

    epochs: PositiveInt = 40
    patience: PositiveInt = 8
    """The number of epochs without improvement on the validation users after which training stops."""
    batch_size: PositiveInt | None = None
    """None scales it with the square root of the data's size."""
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 1e-3

    capabilities: ClassVar[Capabilities] = Capabilities(can_refit=False)
    space: ClassVar[dict[str, list[Any]]] = {"learning_rate": PAPER_GRID, "weight_decay": PAPER_GRID}
    max_batches: ClassVar[float] = math.inf
    """The limit on batches per epoch when `batch_size` is None."""

    def count_batches(self, n_users: int) -> int:
        return math.ceil(n_users / self.batch_size if self.batch_size else min(n_users**0.5 / 2, self.max_batches))

    def compute_step_decay(self, steps_per_epoch: int) -> float:
        """Losses are sums and the decay per epoch is fixed, so `weight_decay` is independent of the batch size."""
        return self.weight_decay * _DECAY_STEPS_PER_EPOCH / steps_per_epoch

    def build_optimizer(self, model: Any, steps_per_epoch: int) -> Adam:
        return Adam(model.parameters(), self.learning_rate, self.compute_step_decay(steps_per_epoch))

    def build_early_stopping(
        self, data: TrainingData, build_scorer: Callable[[], Scorer], domain: int | None = None, warm_up_epochs: int = 0
    ) -> EarlyStopping:
        validator = build_validator(data, build_scorer, domain)
        interval = math.ceil(self.patience / _MAX_STALE_VALIDATIONS)
        return EarlyStopping(validator, interval, math.ceil(self.patience / interval), warm_up_epochs)

    def train_on_users(
        self,
        model: nn.Module,
        compute_loss: Callable[[np.ndarray, int], Tensor],
        rows: np.ndarray,
        stopping: EarlyStopping,
        rng: np.random.Generator,
    ) -> list[tuple[int, float]]:
        """Minimize `compute_loss(batch_rows, epoch)` over batches of whole users, and return the validation curve."""
        if not len(rows):
            model.eval()
            return []
        n_batches = self.count_batches(len(rows))

        def iter_losses(epoch: int) -> Iterator[Tensor]:
            return (compute_loss(batch, epoch) for batch in np.array_split(rng.permutation(rows), n_batches))

        optimizer = self.build_optimizer(model, n_batches)
        return train(model, iter_losses, optimizer, self.epochs, stopping, type(self).__name__)


@dataclass(frozen=True)
class Examples:
    """A batch's interactions in one domain, each with sampled negatives."""

    users: Tensor
    """Batch indices of the users who have examples."""
    user_indices: Tensor
    """Each example's index into `users`."""
    candidates: Tensor
    """Examples × (1 + negatives): item indices within the domain, the positive first."""
    host_users: np.ndarray
    """Each example's batch index. It stays on the host, because reading a CUDA tensor synchronizes the device."""
    host_positives: np.ndarray

    def expand_to_examples(self, user_vectors: Tensor) -> Tensor:
        return user_vectors.index_select(0, self.user_indices)

    def score_candidates(self, queries: Tensor, item_vectors: Tensor) -> Tensor:
        """Return the dot products of each example's query and its candidates' vectors."""
        return _CandidateScores.apply(queries, item_vectors, self.candidates)


def sample_examples(matrix: csr_array, n_negatives: int, rng: np.random.Generator, device: torch.device) -> Examples:
    sampler = NegativeSampler(matrix, rng, device)
    candidates = np.column_stack([sampler.items, sampler.sample_negatives(sampler.users, n_negatives)])
    users, user_indices = (to_device(array, device) for array in np.unique(sampler.users, return_inverse=True))
    return Examples(users, user_indices, to_device(candidates, device), sampler.users, sampler.items)


class _CandidateScores(torch.autograd.Function):
    """Computes both gradients as weighted embedding bags, without a tensor of examples × candidates × width."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, items: Tensor, candidates: Tensor) -> Tensor:
        ctx.save_for_backward(queries, items, candidates)
        return torch.stack([(embedding(column, items).mul_(queries)).sum(1) for column in candidates.T], 1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        queries, items, candidates = ctx.saved_tensors
        grad_queries = embedding_bag(candidates, items, mode="sum", per_sample_weights=grad_output)
        if not ctx.needs_input_grad[1]:
            return grad_queries, None, None
        columns, order = candidates.flatten().sort(stable=True)
        starts = torch.searchsorted(columns, torch.arange(len(items), device=items.device))
        examples, weights = order // candidates.shape[1], grad_output.flatten()[order]
        return grad_queries, embedding_bag(examples, queries, starts, mode="sum", per_sample_weights=weights), None


def compute_bce_loss(scores: Tensor, negative_weight: float = 1) -> Tensor:
    """Return the summed binary cross-entropy, where the first column is positive and the others are negative."""
    return softplus(-scores[:, 0]).sum() + negative_weight * softplus(scores[:, 1:]).sum()


def sample_histories(
    histories: InteractionMatrix, limits: np.ndarray | int, rng: np.random.Generator
) -> InteractionMatrix:
    """Keep at most `limits` (a number, or users × domains) random items of each user in each domain."""
    keys = histories.get_user_indices() * histories.n_domains + histories.get_domain_indices()
    is_kept = np.empty(len(keys), bool)
    is_within_limit = compute_group_ranks(keys) < np.broadcast_to(limits, histories.tried.shape).ravel()[keys]
    is_kept[np.argsort(keys + rng.random(len(keys)) / 2)] = is_within_limit
    return histories.filter_interactions(is_kept, histories.tried)


def build_mlp(*widths: int, activation: Callable[[], nn.Module] = nn.ReLU, bias: bool = True) -> nn.Sequential:
    """Return affine layers with `activation` between them. `bias` applies to the last layer."""
    hidden = [layer for shape in pairwise(widths[:-1]) for layer in (nn.Linear(*shape), activation())]
    return nn.Sequential(*hidden, nn.Linear(widths[-2], widths[-1], bias=bias))


def count_parameters(build_network: Callable[[], nn.Module]) -> int:
    with torch.device("meta"):  # allocates nothing, and draws no random numbers
        return sum(parameter.numel() for parameter in build_network().parameters())


def create_embeddings(n_rows: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(n_rows, width) * 0.01)


class QueryScorer(VectorScorer):
    """Serves training users. `compute_queries` maps their rows to users × (domains or 1) × width."""

    merge = "z-score"

    def __init__(self, compute_queries: Callable[[np.ndarray], Tensor], items: Tensor, offsets: np.ndarray) -> None:
        super().__init__(items.numpy(force=True), offsets)
        self.compute_queries = compute_queries

    def encode(self, histories: InteractionMatrix, rows: np.ndarray) -> Encoding:
        with torch.no_grad():
            queries = self.compute_queries(rows).expand(-1, histories.n_domains, -1)
        return Encoding(queries.contiguous().numpy(force=True))

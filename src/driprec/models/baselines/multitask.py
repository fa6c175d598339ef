"""Shared by MMOE and PLE: one user table, one task for each domain, and all layers except the mixture of experts."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import pad

from driprec.data.matrix import InteractionMatrix
from driprec.models.base import FitResult, Resources, TrainingData
from driprec.models.baselines.common import (
    BYTES_PER_PARAMETER,
    MAX_TABLE_BATCHES,
    Examples,
    GradientMethod,
    QueryScorer,
    build_mlp,
    compute_bce_loss,
    count_parameters,
    create_embeddings,
    sample_examples,
)
from driprec.runtime.scorer import Scorer
from driprec.training.devices import to_device
from driprec.training.loop import Adam

_LAYER_RATE_FACTOR = 0.1


class Experts(nn.Module):
    """Two-layer networks with stacked weights, so that each layer of all experts is one batched product."""

    def __init__(self, n_experts: int, input_width: int, factors: int) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for n_inputs, n_outputs in pairwise((input_width, 4 * factors, 2 * factors)):
            # He initialization. With nn.Linear's, the biases dominate a small user vector after a few layers.
            self.weights.append(torch.randn(n_experts, n_inputs, n_outputs) * (2 / n_inputs) ** 0.5)
            self.biases.append(torch.zeros(n_experts, 1, n_outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return users × experts × width."""
        for weight, bias in zip(self.weights, self.biases, strict=True):
            inputs = torch.baddbmm(bias, inputs.expand(len(weight), -1, -1), weight).relu_()
        return inputs.transpose(0, 1)


class Gate(nn.Module):
    def __init__(self, n_experts: int, input_width: int, factors: int) -> None:
        super().__init__()
        self.weights = build_mlp(input_width, factors, n_experts, bias=False).append(nn.Softmax(1))

    def forward(self, inputs: Tensor, *outputs: Tensor) -> Tensor:
        """Return the mixture of the experts' `outputs`."""
        return (self.weights(inputs)[:, :, None] * torch.cat(outputs, 1)).sum(1)


def split_by_task(values: Tensor, task_users: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return each task's rows of `values`. One gather for all tasks has one gradient buffer."""
    return values.index_select(0, torch.cat(list(task_users))).split([len(users) for users in task_users])


class MultiTaskNetwork(nn.Module):
    def __init__(self, interactions: InteractionMatrix, factors: int, n_negatives: int) -> None:
        super().__init__()
        self.users = create_embeddings(interactions.n_users, factors)
        self.items = nn.ParameterList(create_embeddings(size, factors) for size in np.diff(interactions.offsets))
        self.towers = nn.ModuleList(build_mlp(2 * factors, factors, factors) for _ in self.items)
        # The optimal logits of a model with no user input. The vectors learn only the residual.
        counts = np.split(interactions.count_item_users() + 0.5, interactions.offsets[1:-1])
        self.item_logits = nn.ParameterList(
            nn.Parameter(torch.tensor(np.log(values / values.mean() / n_negatives)).float(), requires_grad=False)
            for values in counts
        )

    @abstractmethod
    def mix_experts(self, inputs: Tensor, task_users: Sequence[Tensor]) -> list[Tensor]:
        """Return each domain's tower input, for the batch indices that `task_users` has for that domain."""

    def forward(self, rows: np.ndarray, task_users: Sequence[Tensor]) -> list[Tensor]:
        mixtures = self.mix_experts(self.users.index_select(0, to_device(rows, self.users.device)), task_users)
        return [tower(mixture) for tower, mixture in zip(self.towers, mixtures, strict=True)]

    def compute_loss(self, rows: np.ndarray, examples: Sequence[Examples]) -> Tensor:
        tasks = zip(examples, self(rows, [task.users for task in examples]), self.items, self.item_logits, strict=True)
        scores = [
            task.score_candidates(task.expand_to_examples(queries), items) + logits[task.candidates]
            for task, queries, items, logits in tasks
        ]
        return compute_bce_loss(torch.cat(scores))


class MultiTaskOptimizer(Adam):
    """Decays only the embeddings. With decay on every layer, ignoring the user is a local minimum of the loss."""

    def __init__(self, network: MultiTaskNetwork, learning_rate: float, weight_decay: float) -> None:
        embeddings = [network.users, *network.items]
        super().__init__(embeddings, learning_rate, weight_decay)
        layers = [
            parameter for parameter in network.parameters() if all(parameter is not table for table in embeddings)
        ]
        self.layer_optimizer = Adam(layers, learning_rate * _LAYER_RATE_FACTOR)

    def step(self) -> None:
        super().step()
        self.layer_optimizer.step()


class MultiTaskMethod(GradientMethod):
    factors: PositiveInt = 64
    """The width of the embeddings. The layers' widths are multiples of it."""
    experts: PositiveInt = 3
    negatives: PositiveInt = 4
    epochs: PositiveInt = 50
    patience: PositiveInt = 20
    """Large, because accuracy stays at that of popularity for many epochs before it improves."""
    learning_rate: PositiveFloat = 1e-2

    space: ClassVar[dict[str, list[Any]]] = GradientMethod.space | {"experts": [2, 3, 5, 8, 10]}
    max_batches: ClassVar[float] = MAX_TABLE_BATCHES

    @abstractmethod
    def build_network(self, interactions: InteractionMatrix) -> MultiTaskNetwork: ...

    def count_experts(self, n_domains: int) -> int:
        """Return the number of experts that read every user."""
        return self.experts

    def build_optimizer(self, model: MultiTaskNetwork, steps_per_epoch: int) -> Adam:
        return MultiTaskOptimizer(model, self.learning_rate, self.compute_step_decay(steps_per_epoch))

    def estimate_memory(self, interactions: InteractionMatrix) -> int:
        """A batch holds each expert's activations for each user, and a few vectors for each example."""
        n_parameters = count_parameters(lambda: self.build_network(interactions))
        n_vectors = 12 * self.count_experts(interactions.n_domains) * interactions.n_users + 6 * interactions.matrix.nnz
        batch_bytes = 4 * self.factors * n_vectors // self.count_batches(interactions.n_users)
        return BYTES_PER_PARAMETER * n_parameters + batch_bytes

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        def compute_loss(rows: np.ndarray, epoch: int) -> Tensor:
            batch = interactions.matrix[rows]
            matrices = (batch[:, interactions.get_domain_slice(domain)] for domain in range(interactions.n_domains))
            examples = [sample_examples(matrix, self.negatives, rng, resources.device) for matrix in matrices]
            return network.compute_loss(rows, examples)

        def compute_queries(rows: np.ndarray) -> Tensor:
            all_users = [torch.arange(len(rows), device=resources.device)] * interactions.n_domains
            return pad(torch.stack(network(rows, all_users), 1), (0, 1), value=1.0)

        def build_scorer() -> Scorer:
            items = torch.column_stack([torch.cat([*network.items]), torch.cat([*network.item_logits])])
            return QueryScorer(compute_queries, items, interactions.offsets)

        self.check_memory(data.interactions, resources.device)
        interactions, rng = data.interactions, np.random.default_rng(seed)
        network = self.build_network(interactions).to(resources.device)
        stopping = self.build_early_stopping(data, build_scorer)
        curve = self.train_on_users(network, compute_loss, np.arange(interactions.n_users), stopping, rng)
        return FitResult(build_scorer(), curve=curve)

"""−log p(item | user, domain) (Eq. 8 of the paper), over all of a domain's items or an importance sample of them."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from driprec.runtime.explain import compute_inclusion_probabilities

_LOG2_E = math.log2(math.e)  # PyTorch's exp2 is several times as fast as its exp
_SAMPLING_POWER = 0.75
_INITIAL_ACCUMULATOR = 1e-3  # without it, Adagrad moves a rare item by a full step on its first label


class LogNormalizers(torch.autograd.Function):
    """log Σ exp(query · item), for queries and items that are both grouped by domain.

    Autograd would keep several queries × items blocks per domain. This keeps one, and updates it in place.
    """

    @staticmethod
    def forward(ctx: Any, queries: Tensor, items: Tensor, n_queries: list[int], n_items: list[int]) -> Tensor:
        ctx.queries, ctx.n_queries, ctx.items = queries, n_queries, items.split(n_items)
        ctx.powers = [
            part @ block.T for part, block in zip((queries * _LOG2_E).split(n_queries), ctx.items, strict=True)
        ]
        maxima = [logits.amax(1, keepdim=True) for logits in ctx.powers]
        ctx.totals = torch.cat([part.sub_(top).exp2_().sum(1) for part, top in zip(ctx.powers, maxima, strict=True)])
        return ctx.totals.log() + torch.cat(maxima)[:, 0] / _LOG2_E

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        scales = (grad_outputs[0] / ctx.totals)[:, None]
        query_gradient = (
            torch.cat([powers @ block for powers, block in zip(ctx.powers, ctx.items, strict=True)]) * scales
        )
        if not ctx.needs_input_grad[1]:
            return query_gradient, None, None, None
        scaled = (ctx.queries * scales).split(ctx.n_queries)
        return (
            query_gradient,
            torch.cat([powers.T @ part for powers, part in zip(ctx.powers, scaled, strict=True)]),
            None,
            None,
        )


class FullSoftmax:
    """The paper's loss: every item of the domain, with frozen vectors."""

    def __init__(self, item_vectors: Tensor, offsets: np.ndarray) -> None:
        self.item_vectors, self.domain_sizes = item_vectors, np.diff(offsets).tolist()

    def compute_losses(
        self, queries: Tensor, n_queries: list[int], label_queries: Tensor, label_items: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each label's loss and each query's log normalizer. `n_queries` counts the queries of each domain."""
        normalizers = LogNormalizers.apply(queries, self.item_vectors, n_queries, self.domain_sizes)
        logits = (queries.index_select(0, label_queries) * self.item_vectors.index_select(0, label_items)).sum(1)
        return normalizers.index_select(0, label_queries) - logits, normalizers

    def step(self, learning_rate: float) -> None:
        """Item vectors are frozen."""


class SampledSoftmax(FullSoftmax):
    """A step reads and updates only the sampled and labeled items, so its cost is independent of the catalogue's size.

    The first `trained_width` columns of `item_vectors` are trained. Column `bias_column` of every query is 1.
    """

    def __init__(
        self,
        item_vectors: Tensor,
        offsets: np.ndarray,
        popularity: np.ndarray,
        sample_sizes: np.ndarray,
        bias_column: int,
        trained_width: int,
    ) -> None:
        self.item_vectors, self.bias_column, self.trained_width = item_vectors, bias_column, trained_width
        self.domain_sizes = np.minimum(np.diff(offsets), sample_sizes).tolist()
        parts = np.split(popularity.astype(np.float64) ** _SAMPLING_POWER, offsets[1:-1])
        probabilities = torch.as_tensor(
            np.concatenate(list(map(compute_inclusion_probabilities, parts, self.domain_sizes, strict=True)))
        )
        self._cumulative = probabilities.cumsum(0).to(item_vectors.device)
        self._points = torch.arange(sum(self.domain_sizes)).to(self._cumulative)
        self._log_probabilities = probabilities.log().to(item_vectors)
        self._log_odds = (1 / probabilities - 1).log().to(item_vectors)
        self._accumulators = item_vectors.new_full((len(item_vectors),), _INITIAL_ACCUMULATOR)

    def sample_items(self) -> Tensor:
        """Systematic sampling: each item has its inclusion probability, and each domain a fixed sample size."""
        start = self._cumulative.new_empty(1).uniform_(1e-6, 1 - 1e-6)  # clear of rounding at domain boundaries
        return torch.searchsorted(self._cumulative, self._points + start)

    def compute_losses(
        self, queries: Tensor, n_queries: list[int], label_queries: Tensor, label_items: Tensor
    ) -> tuple[Tensor, Tensor]:
        sample = self.sample_items()
        sampled, labeled = (self.item_vectors.index_select(0, items) for items in (sample, label_items))
        sampled[:, self.bias_column] -= self._log_probabilities[sample]
        self._used = (sample, sampled.requires_grad_()), (label_items, labeled.requires_grad_())
        normalizers = LogNormalizers.apply(queries, sampled, n_queries, self.domain_sizes)
        logits = (queries.index_select(0, label_queries) * labeled).sum(1)
        # The label joins its own normalizer for the steps whose sample lacks it, which keeps the loss bounded.
        corrected = normalizers.index_select(0, label_queries).logaddexp(logits + self._log_odds[label_items])
        return corrected - logits, normalizers

    def step(self, learning_rate: float) -> None:
        """Apply Adagrad, with one accumulator per item."""
        gradients = [(items, vectors.grad) for items, vectors in self._used if vectors.grad is not None]
        for items, gradient in gradients:
            gradient[:, self.trained_width :] = 0
            self._accumulators.index_add_(
                0, items, torch.linalg.vector_norm(gradient, dim=1).square_() / self.trained_width
            )
        for items, gradient in gradients:
            self.item_vectors.index_add_(
                0, items, gradient.mul_(-learning_rate * self._accumulators[items, None].rsqrt())
            )

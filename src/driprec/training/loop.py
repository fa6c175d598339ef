"""The training loop, its optimizer and early stopping."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from driprec.errors import TrainingError
from driprec.utils.progress import track_progress

_WARM_UP_FRACTION = 0.15


class Adam:
    """PyTorch's fused Adam in its functional form. `torch.optim.Adam` imports the compiler, which takes seconds."""

    def __init__(
        self, parameters: Iterable[Tensor], learning_rate: float, weight_decay: float = 0, is_decoupled: bool = False
    ) -> None:
        self.learning_rate, self.weight_decay, self.is_decoupled = learning_rate, weight_decay, is_decoupled
        self._states = [
            (parameter, torch.zeros_like(parameter), torch.zeros_like(parameter), parameter.new_zeros(()))
            for parameter in parameters
            if parameter.requires_grad
        ]

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have a gradient, and clear it."""
        active = [(state[0].grad, *state) for state in self._states if state[0].grad is not None]
        gradients, parameters, first_moments, second_moments, step_counts = map(list, zip(*active, strict=True))
        adam(
            *(parameters, gradients, first_moments, second_moments, [], step_counts),
            fused=True,
            lr=self.learning_rate,
            weight_decay=self.weight_decay,
            decoupled_weight_decay=self.is_decoupled,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
        for parameter in parameters:
            parameter.grad = None


def compute_one_cycle_factor(step: int, n_steps: int) -> float:
    """Return the fraction of the peak learning rate: a linear warm-up from zero, then a linear decay to zero."""
    progress = (step + 0.5) / n_steps
    return min(progress / _WARM_UP_FRACTION, (1 - progress) / (1 - _WARM_UP_FRACTION))


@dataclass(frozen=True)
class EarlyStopping:
    validator: Callable[[], np.ndarray] | None
    """Returns one score per validation user; higher is better. With None, all epochs run."""
    interval: int = 1
    """Epochs between validations."""
    max_stale_checks: int = 10
    """Training stops after this many consecutive validations without improvement."""
    warm_up_epochs: int = 0
    """Epochs without validation. With -1, the initial weights are validated too."""
    tolerance: float = 0
    """Later weights are kept unless worse by this many standard errors. If negative, they must be better by as many."""

    def is_due(self, epoch: int, n_epochs: int) -> bool:
        return epoch > self.warm_up_epochs and (epoch % self.interval == 0 or epoch == n_epochs)

    def is_improvement(self, scores: np.ndarray, best_scores: np.ndarray) -> bool:
        gains = scores - best_scores
        if self.tolerance:
            return bool(gains.mean() >= -self.tolerance * gains.std() / len(gains) ** 0.5)
        return bool(gains.mean() > 0)


def train(
    module: nn.Module,
    iter_losses: Callable[[int], Iterable[Tensor]],
    optimizer: Adam,
    n_epochs: int,
    stopping: EarlyStopping | None = None,
    description: str = "Training",
) -> list[tuple[int, float]]:
    """Take one step per loss of `iter_losses(epoch)`, and return the (epoch, mean validation score) curve.

    `module` ends in evaluation mode, with the best validated weights.
    """
    curve, best_scores, best_weights, remaining_checks = [], None, None, 0
    for epoch in track_progress(range(n_epochs + 1), description):
        module.train()
        for loss in iter_losses(epoch - 1) if epoch else ():
            loss.backward()
            optimizer.step()
        module.eval()
        if not all(tensor.sum().isfinite() for tensor in module.state_dict().values()):
            raise TrainingError("Training diverged: some weights are not finite. Decrease learning_rate in `config`.")
        if stopping is None or stopping.validator is None or not stopping.is_due(epoch, n_epochs):
            continue
        with torch.no_grad():
            scores = stopping.validator()
        curve.append((epoch, float(scores.mean())))
        if best_scores is None or stopping.is_improvement(scores, best_scores):
            best_scores, best_weights = scores, deepcopy(module.state_dict())
            remaining_checks = stopping.max_stale_checks
        elif not (remaining_checks := remaining_checks - 1):
            break
    if best_weights is not None:
        module.load_state_dict(best_weights)
    return curve

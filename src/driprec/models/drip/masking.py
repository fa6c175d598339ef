"""The paper's adaptive masking schedule (Algorithm 1)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

_MIN_RANDOM_PROBABILITY = 0.5


@dataclass(frozen=True)
class ScheduledMasking:
    """Masks domains at random at first, then increasingly by the model's own domain preferences."""

    ratio: float
    slope: float

    def get_random_probability(self, epoch: int) -> float:
        return max(_MIN_RANDOM_PROBABILITY, 1 - self.slope * epoch)

    def compute_adaptive_probabilities(self, seen: np.ndarray, domain_logits: np.ndarray) -> np.ndarray:
        """Proportional to p(domain | user), with as many masks in expectation as random masking gives."""
        preferences = softmax(np.where(seen, domain_logits, -np.inf), axis=1)
        return np.minimum(1, self.ratio * seen.sum(axis=1, keepdims=True) * preferences)

    def sample_mask(
        self, seen: np.ndarray, epoch: int, compute_domain_logits: Callable[[], np.ndarray], rng: np.random.Generator
    ) -> np.ndarray:
        """Return a users × domains mask. It is empty for a user whose draw masked every seen domain."""
        probabilities = seen * self.ratio
        is_adaptive = rng.random(len(seen)) >= self.get_random_probability(epoch)
        if is_adaptive.any():
            probabilities[is_adaptive] = self.compute_adaptive_probabilities(seen, compute_domain_logits())[is_adaptive]
        masked = rng.random(seen.shape) < probabilities
        return masked & (masked != seen).any(axis=1, keepdims=True)

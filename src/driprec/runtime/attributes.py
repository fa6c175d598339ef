"""User attributes at inference: each adds one row of a levels × domains table to the user's domain logits."""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from driprec.data.matrix import InteractionMatrix
from driprec.runtime.popularity import Popularity
from driprec.runtime.scorer import Encoding


def sum_attribute_logits(table: np.ndarray | None, histories: InteractionMatrix) -> np.ndarray:
    """Return users × domains, with zeros if there is no `table` or the users have no attributes."""
    if table is None or histories.attributes is None:
        return np.zeros(histories.tried.shape, np.float32)
    return table[histories.attributes].sum(axis=1)


class AttributePopularity(Popularity):
    """Ranks each domain by popularity, and weights the domains by the user's attributes."""

    def __init__(self, counts: np.ndarray, offsets: np.ndarray, attribute_logits: np.ndarray) -> None:
        super().__init__(counts, offsets)
        self.attribute_logits = attribute_logits
        self.domain_logits = np.array([logsumexp(self.get_domain_vectors(index)) for index in range(len(offsets) - 1)])

    def encode(self, histories: InteractionMatrix, rows: np.ndarray) -> Encoding:
        domain_logits = self.domain_logits + sum_attribute_logits(self.attribute_logits, histories)
        return replace(super().encode(histories, rows), domain_weights=domain_logits)

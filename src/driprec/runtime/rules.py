"""Business rules, in user, item and domain indices."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from driprec.data.matrix import InteractionMatrix


@dataclass(frozen=True)
class Rules:
    allowed: np.ndarray | None = None
    """Boolean mask of the items that lists may contain."""
    excluded: csr_array | None = None
    """Users × items: each stored entry excludes the item from that user's list."""
    at_most: np.ndarray | None = None
    """Maximum number of list entries for each domain."""
    at_least: np.ndarray | None = None
    """Number of list entries reserved for each domain, while it has eligible items."""
    weights: np.ndarray | None = None
    """Positive multiplier of each domain's probability."""


def get_seen_items(users: InteractionMatrix, eligible_domains: np.ndarray) -> csr_array | None:
    """Return the interactions to exclude, or None if no user has any in an eligible domain."""
    return users.matrix if np.count_nonzero(users.seen & eligible_domains) else None


def compute_group_ranks(sorted_keys: np.ndarray) -> np.ndarray:
    """Return each element's zero-based index within its group of equal `sorted_keys`."""
    return np.arange(len(sorted_keys)) - sorted_keys.searchsorted(sorted_keys)

"""The users of one call, as model row indices plus the interactions that the call adds."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from driprec.data.matrix import InteractionMatrix
from driprec.runtime.state import ModelState


@dataclass(frozen=True)
class Batch:
    ids: pl.Series
    histories: InteractionMatrix
    """The union of stored and added interactions."""
    rows: np.ndarray
    """Each user's row in the model, or −1 if their history differs from the stored one."""


@dataclass(frozen=True)
class UserSelection:
    """An id may repeat. Each entry is ranked independently."""

    ids: pl.Series
    rows: np.ndarray
    """Each user's row in the model, or −1."""
    day: int
    """The first day after the as-of date, counted from 1970. 0 for a model with no timestamps."""
    added: InteractionMatrix | None = None
    """Interactions to add to the stored ones, with one row for each entry of `ids`."""
    target_domains: np.ndarray | None = None
    """For each entry, the only domain to recommend from, or −1 for no restriction."""

    def __len__(self) -> int:
        return len(self.rows)

    def select_users(self, indices: np.ndarray) -> UserSelection:
        added = None if self.added is None else self.added.select_users(indices)
        target_domains = None if self.target_domains is None else self.target_domains[indices]
        return UserSelection(self.ids.gather(indices), self.rows[indices], self.day, added, target_domains)

    def build_batch(self, state: ModelState, start: int, size: int) -> Batch:
        rows = self.rows[start : start + size]
        is_complete = len(rows) == len(self)
        histories = stored = state.histories.select_users(rows)
        if self.added is not None:
            added = self.added if is_complete else self.added.select_users(np.arange(start, start + len(rows)))
            histories = stored.merge_with(added)
            rows = np.where(histories.sizes == stored.sizes, rows, -1)
        return Batch(self.ids if is_complete else self.ids.slice(start, size), histories, rows)

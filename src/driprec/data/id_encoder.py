"""Assigns consecutive integer codes to string ids."""

import numpy as np
import polars as pl

_SLOTS_PER_ID = 8


class IdEncoder:
    """Encodes through a Polars categorical type, behind a direct-mapped cache from an id's hash to its code.

    Polars' hash table is bound by memory latency once it outgrows the CPU cache. The cache's lookups are vectorised.
    """

    def __init__(self) -> None:
        self.count = 0
        self._dtype = pl.Categorical(pl.Categories.random())
        self._cached_codes = np.zeros(1, np.uint32)
        self._ids = pl.Series(dtype=pl.String)
        self._encoded = pl.Series(dtype=self._dtype)  # Polars discards the codes once no series has their type

    def encode(self, ids: pl.Series) -> np.ndarray:
        slots = self._compute_slots(ids)
        codes = self._cached_codes.take(slots)
        misses = self._ids.gather(codes, null_on_oob=True).ne_missing(ids).arg_true().to_numpy()
        if len(misses):
            self._encoded = ids.gather(misses).cast(self._dtype)
            codes[misses] = self._cached_codes[slots[misses]] = self._encoded.to_physical().to_numpy()
            self.count = max(self.count, int(codes.max()) + 1)
        if self.count > len(self._ids) * 1.05:  # each refresh copies all ids
            self._refresh_cache()
        return codes

    def get_ids(self, start: int = 0) -> pl.Series:
        """Return the ids of the codes from `start`, in order."""
        return pl.int_range(start, self.count, dtype=pl.UInt32, eager=True).cat.to(self._dtype).cast(pl.String)

    def sort_ids(self) -> tuple[pl.Series, np.ndarray]:
        """Return the sorted ids, and each code's index among them."""
        self._refresh_cache()
        ids = self._ids.sort()
        indices = np.empty(len(ids), np.int32)
        indices[self.encode(ids)] = np.arange(len(ids))
        return ids, indices

    def _refresh_cache(self) -> None:
        self._ids = pl.concat([self._ids, self.get_ids(len(self._ids))], rechunk=True)
        if len(self._cached_codes) < self.count * _SLOTS_PER_ID:
            self._cached_codes = np.zeros(1 << (self.count * _SLOTS_PER_ID).bit_length(), np.uint32)
            self._cached_codes[self._compute_slots(self._ids)] = np.arange(self.count)

    def _compute_slots(self, ids: pl.Series) -> np.ndarray:
        return (ids.hash().to_numpy() & len(self._cached_codes) - 1).view(np.int64)

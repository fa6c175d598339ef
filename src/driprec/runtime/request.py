"""The validated request that Python, the command line and HTTP all build."""

from dataclasses import dataclass

import numpy as np

from driprec.data.dataset import Catalog
from driprec.runtime.rules import Rules
from driprec.runtime.selection import UserSelection


@dataclass(frozen=True)
class Request:
    selection: UserSelection
    k: int
    domains: np.ndarray
    """Boolean mask of the requested domains."""
    rules: Rules
    """`rules.excluded` has one row for each entry of `selection`."""
    explain: bool = False

    def compute_max_list_length(self, catalog: Catalog) -> int:
        allowed, at_most = self.rules.allowed, self.rules.at_most
        sizes = np.diff(catalog.offsets) if at_most is None else np.minimum(np.diff(catalog.offsets), at_most)
        return min(self.k, int(sizes @ self.domains), self.k if allowed is None else int(np.count_nonzero(allowed)))

"""The item index: for each domain, a tree of item clusters with the mean and variance of their vectors."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from threading import get_ident

import numpy as np

from driprec.data.matrix import find_item_domains
from driprec.errors import ModelFileError
from driprec.runtime.kernels.selection import Constraints, Lists, allocate_workspace
from driprec.runtime.kernels.simd import LANES
from driprec.runtime.kernels.tree import Boosts, Frontier, Tree, search_tree
from driprec.runtime.scorer import Encoding

_MAX_ROOT_NODES = 128
_NO_BOOSTS = np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0, np.float32)


@dataclass(frozen=True, eq=False)
class ItemIndex:
    """`driprec.runtime.calibration.build_index` creates it. It is valid only for the item vectors that it was given."""

    order: np.ndarray
    """Permutation of each domain's items, in which aligned runs of 16, 256, ... items are clusters."""
    bases: np.ndarray
    """Domains × width × width: eigenvectors of the second moment of each domain's queries, as columns."""
    margins: np.ndarray
    """For each domain, the multiplier of the distance from a cluster's mean score to its expected maximum."""
    log_tolerance: float
    """A cluster is expanded if ln(its share of the domain × its score variance) reaches this. -inf is exact."""
    tree: Tree
    item_vectors: np.ndarray

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The tree is omitted, because `from_arrays` derives it from the item vectors."""
        tolerance = np.array([self.log_tolerance])
        return {"order": self.order, "bases": self.bases, "margins": self.margins, "log_tolerance": tolerance}

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray], item_vectors: np.ndarray, offsets: np.ndarray) -> ItemIndex:
        order = np.ascontiguousarray(arrays["order"], np.int32)
        bases, margins = (np.ascontiguousarray(arrays[name], np.float32) for name in ("bases", "margins"))
        (item_count, width), domain_count = item_vectors.shape, len(offsets) - 1
        # The kernels do not check array bounds.
        if not (
            (order.shape, bases.shape, margins.shape) == ((item_count,), (domain_count, width, width), (domain_count,))
            and np.isfinite(margins).all()
            and arrays["log_tolerance"][0] < np.inf
            and np.array_equal(np.sort(order), np.arange(item_count))
            and np.array_equal(find_item_domains(order, offsets), np.repeat(np.arange(domain_count), np.diff(offsets)))
        ):
            raise ModelFileError(f"The item index does not match the {item_count:,} item vectors of width {width}.")
        tree = _build_tree(item_vectors, offsets, order, bases)
        return ItemIndex(order, bases, margins, float(arrays["log_tolerance"][0]), tree, item_vectors)

    def search_batch(self, encoding: Encoding, users: np.ndarray, constraints: Constraints, lists: Lists) -> int:
        """Write the rows `users` of `lists`. Return the number of evaluated blocks, or -1 for non-finite scores."""
        (block_count, width, _), queries, boosts = self.tree.means.shape, encoding.queries, encoding.boosts
        assert encoding.domain_weights is not None
        if queries.shape != (expected_shape := (len(users), len(self.margins), width)):
            raise ValueError(f"Expected queries of shape {expected_shape}, got {queries.shape}.")
        indptr, items, values = _NO_BOOSTS if boosts is None else (boosts.indptr, boosts.indices, boosts.data)
        return search_tree(
            self.tree,
            self.margins,
            self.log_tolerance,
            queries,
            encoding.domain_weights,
            (-encoding.domain_weights).argsort(axis=1),
            Boosts(indptr, items, values, self.item_vectors, np.empty_like(values)),
            users,
            constraints,
            allocate_workspace(constraints),
            _get_frontier(get_ident(), block_count, width),
            lists,
        )


def get_root_cluster_size(item_count: int) -> int:
    """Return the number of items in each top-level node of a domain: a power of `LANES`."""
    size = 1
    while size * _MAX_ROOT_NODES < item_count:
        size *= LANES
    return size


@lru_cache(maxsize=64)
def _get_frontier(thread_id: int, block_count: int, width: int) -> Frontier:
    """Cached for each thread, because allocation takes longer than one user's search."""
    bounds, log_masses, log_errors = np.empty((3, block_count * LANES), np.float32)
    squared_query = np.empty(-(-width // LANES) * LANES, np.float32)
    return Frontier(
        np.empty(block_count, np.int64), bounds, log_masses, log_errors, squared_query, np.empty(block_count, bool)
    )


def _build_tree(item_vectors: np.ndarray, offsets: np.ndarray, order: np.ndarray, bases: np.ndarray) -> Tree:
    width = item_vectors.shape[1]
    leaf_starts = np.r_[0, np.cumsum(-(-np.diff(offsets) // LANES))]
    leaves, roots, next_block = [], [], leaf_starts[-1]
    clusters = []
    for domain, (start, stop) in enumerate(pairwise(offsets.tolist())):
        items = order[start:stop]
        means, counts = _group_into_blocks(item_vectors[items]), _group_into_blocks(np.ones(len(items), np.float32))
        leaves.append((means, _group_into_blocks(items, -1)))
        blocks, variances = np.arange(leaf_starts[domain], leaf_starts[domain + 1]), np.zeros((), np.float32)
        while counts.max(initial=1) < get_root_cluster_size(len(items)):
            totals = counts.sum(axis=1)
            shares = (counts / totals[:, None])[:, None]
            centers = shares @ means
            residuals = ((means - centers).reshape(-1, width) @ bases[domain]).reshape(means.shape)
            variances = _group_into_blocks((shares @ (residuals**2 + variances))[:, 0])
            means, counts = _group_into_blocks(centers[:, 0]), _group_into_blocks(totals)
            clusters.append((means, _group_into_blocks(blocks, -1), variances, np.log(np.maximum(counts, 1))))
            blocks = next_block + np.arange(len(means))
            next_block += len(means)
        roots.append((blocks[0], blocks[-1] + 1) if len(blocks) else (0, 0))
    return Tree(
        means=_stack_blocks([level[0].mT for level in leaves + clusters], (width, LANES)),
        children=_stack_blocks([level[1] for level in leaves + clusters], (LANES,), np.int32),
        variances=_stack_blocks([level[2].mT for level in clusters], (width, LANES)),
        log_counts=_stack_blocks([level[3] for level in clusters], (LANES,)),
        bases=_stack_blocks([_group_into_blocks(basis.T).mT for basis in bases], (width, LANES)),
        roots=np.array(roots, np.int64),
    )


def _group_into_blocks(values: np.ndarray, padding: int = 0) -> np.ndarray:
    """Reshape n × ... to ceil(n / `LANES`) × `LANES` × ..."""
    tail = np.full((-len(values) % LANES, *values.shape[1:]), padding, values.dtype)
    return np.concatenate([values, tail]).reshape(-1, LANES, *values.shape[1:])


def _stack_blocks(parts: list[np.ndarray], block_shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """Concatenate into a C-contiguous array of 4-byte elements whose vectors are aligned to cache lines."""
    size = sum(part.size for part in parts)
    buffer: np.ndarray = np.empty(size + LANES, dtype)
    out = buffer[-buffer.ctypes.data // 4 % LANES :][:size].reshape(-1, *block_shape)
    return np.concatenate(parts, out=out) if parts else out

"""Builds one user's list, domain by domain: item filters, quotas, tie-breaking and domain probabilities.

A search calls `offer_item` for the candidates of a domain, `merge_domain` after each domain and `write_list` at the
end. Items are ordered by merged score = score × scale + shift, and equal scores by ascending item index, so the
result does not depend on the order of visits.
"""

import math
from typing import NamedTuple

import numpy as np

from driprec.runtime.jit import (
    BoolMatrix,
    BoolVector,
    Float64Matrix,
    Float64Vector,
    Int64Matrix,
    Int64Vector,
    Output,
    compile_helper,
)
from driprec.runtime.kernels.heap import decode_item, decode_score, encode_key, sift_down, sift_up

LOWEST_SCORE = float(np.finfo(np.float32).min)  # above -inf, which marks padding


class Constraints(NamedTuple):
    """`Rules` with defaults filled in. `allowed` and `excluded_indptr` are empty if there is no such filter."""

    k: int
    offsets: Int64Vector
    eligible_domains: BoolMatrix
    allowed: BoolVector
    excluded_indptr: Int64Vector
    excluded_items: Int64Vector
    at_most: Int64Vector
    at_least: Int64Vector
    log_weights: Float64Vector


class Lists(NamedTuple):
    """Users × k. Unused entries keep the item -1."""

    items: Output[Int64Matrix]
    scores: Output[Float64Matrix]
    domain_scores: Output[Float64Matrix]


class Workspace(NamedTuple):
    """One thread's buffers."""

    heap: Output[Int64Vector]
    """Min-heap of the current domain's best candidates, as keys from `encode_key`."""
    items: Output[Int64Vector]
    """The list so far, best first. It has room for the heap's entries too, as do `scores` and `is_reserved`."""
    scores: Output[Float64Vector]
    is_reserved: Output[BoolVector]
    """Whether the entry counts towards its domain's `at_least`."""
    domain_logits: Output[Float64Vector]


def allocate_lists(constraints: Constraints) -> Lists:
    shape = (len(constraints.eligible_domains), constraints.k)
    return Lists(np.full(shape, -1, np.int64), np.empty(shape), np.empty(shape))


def allocate_workspace(constraints: Constraints) -> Workspace:
    size = 2 * constraints.k
    heap, items = np.empty(constraints.k, np.int64), np.empty(size, np.int64)
    return Workspace(heap, items, np.empty(size), np.empty(size, bool), np.empty(len(constraints.at_most)))


@compile_helper
def get_entry_score(constraints: Constraints, workspace: Workspace, list_size: int, domain: int) -> float:
    """Return the merged score below which no item of `domain` can enter the list."""
    if constraints.at_most[domain] == 0:
        return math.inf
    if list_size < constraints.k or constraints.at_least[domain] > 0:
        return -math.inf
    position = list_size - 1
    while position > 0 and workspace.is_reserved[position]:
        position -= 1
    return workspace.scores[position]


@compile_helper
def compute_threshold(entry_score: float, scale: float, shift: float) -> np.float32:
    """Convert a merged score to the domain's own scale, with a margin for rounding."""
    threshold = (entry_score - shift) / scale if shift > -math.inf else math.inf
    return np.float32(max(min(threshold * (1 - 1e-6), threshold * (1 + 1e-6)), LOWEST_SCORE))


@compile_helper
def offer_item(
    constraints: Constraints,
    heap: np.ndarray,
    user: int,
    domain: int,
    item: int,
    score: np.float32,
    heap_size: int,
    threshold: np.float32,
) -> tuple[int, np.float32]:
    """Add an item to the heap unless a filter or a better item excludes it. Return the new size and threshold."""
    if score < threshold or (len(constraints.allowed) > 0 and not constraints.allowed[item]):
        return heap_size, threshold
    if len(constraints.excluded_indptr) > 0:
        start, stop = constraints.excluded_indptr[user], constraints.excluded_indptr[user + 1]
        if contains_value(constraints.excluded_items, item, start, stop):
            return heap_size, threshold
    key, capacity = encode_key(score, item), constraints.at_most[domain]
    if heap_size < capacity:
        sift_up(heap, heap_size, key)
        heap_size += 1
    elif key > heap[0]:
        sift_down(heap, heap_size, key)
    return heap_size, decode_score(heap[0]) if heap_size == capacity else threshold


@compile_helper
def merge_domain(
    constraints: Constraints,
    workspace: Workspace,
    list_size: int,
    heap_size: int,
    domain: int,
    scale: float,
    shift: float,
) -> int:
    """Move the heap into the list, keep the reserved and then the best entries up to k, and return the list size."""
    if heap_size == 0:
        return list_size
    heap, items, scores, is_reserved, _ = workspace
    source = list_size - 1
    for rank in range(heap_size - 1, -1, -1):
        item, score = decode_item(heap[0]), decode_score(heap[0]) * scale + shift
        sift_down(heap, rank, heap[rank])
        while source >= 0 and (scores[source] < score or (scores[source] == score and items[source] > item)):
            _move_entry(workspace, source, source + rank + 1)
            source -= 1
        target = source + rank + 1
        items[target], scores[target], is_reserved[target] = item, score, rank < constraints.at_least[domain]

    free_count, kept_count = constraints.k, 0
    for position in range(list_size + heap_size):
        free_count -= is_reserved[position]
    for position in range(list_size + heap_size):
        if kept_count < constraints.k and (is_reserved[position] or free_count > 0):
            free_count -= not is_reserved[position]
            _move_entry(workspace, position, kept_count)
            kept_count += 1
    return kept_count


@compile_helper
def write_list(
    constraints: Constraints, workspace: Workspace, list_size: int, user: int, normalize: bool, lists: Lists
) -> bool:
    """`normalize` turns scores and `domain_logits` into log probabilities. Return whether the normalizer is finite."""
    logits, offsets, normalizer = workspace.domain_logits, constraints.offsets, 0.0
    if normalize:
        maximum, total = -math.inf, 0.0
        for domain in range(len(logits)):
            maximum = max(maximum, logits[domain])
        for domain in range(len(logits)):
            total += math.exp(logits[domain] - maximum)
        normalizer = maximum + math.log(total)
    for position in range(list_size):
        item = workspace.items[position]
        lists.items[user, position] = item
        lists.scores[user, position] = workspace.scores[position] - normalizer
        domain = bisect_right(offsets, item, 0, len(offsets)) - 1
        lists.domain_scores[user, position] = logits[domain] - normalizer if normalize else 0.0
    return math.isfinite(normalizer)


@compile_helper
def _move_entry(workspace: Workspace, source: int, target: int) -> None:
    workspace.items[target] = workspace.items[source]
    workspace.scores[target] = workspace.scores[source]
    workspace.is_reserved[target] = workspace.is_reserved[source]


@compile_helper
def contains_value(values: np.ndarray, value: int, start: int, stop: int) -> bool:
    """`values` is sorted from `start` to `stop`."""
    position = bisect_right(values, value, start, stop)
    return position > start and values[position - 1] == value


@compile_helper
def bisect_right(values: np.ndarray, value: int, start: int, stop: int) -> int:
    while start < stop:
        middle = start + stop >> 1
        start, stop = (middle + 1, stop) if values[middle] <= value else (start, middle)
    return start

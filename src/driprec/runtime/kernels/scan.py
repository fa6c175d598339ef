"""Exact search: selects lists from the scores of all items."""

import math

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from driprec.runtime.jit import Float32Matrix, Float32Vector, Int64Vector, Output, compile_helper, compile_kernel
from driprec.runtime.kernels.selection import (
    Constraints,
    Lists,
    Workspace,
    compute_threshold,
    get_entry_score,
    merge_domain,
    offer_item,
    write_list,
)
from driprec.runtime.kernels.simd import (
    LANES,
    add_vectors,
    broadcast_scalar,
    compute_log_sum_exp,
    fill_range,
    load_vector,
    mask_not_below,
    multiply_add,
    reduce_sum,
)

PROBABILITY, Z_SCORE, RAW = range(3)
MERGE_CODES = {"probability": PROBABILITY, "z-score": Z_SCORE, "raw": RAW}


@compile_kernel
def scan_scores(
    scores: Output[Float32Vector],
    columns: Int64Vector,
    users: Int64Vector,
    merge: int,
    domain_weights: Float32Matrix,
    constraints: Constraints,
    workspace: Workspace,
    lists: Lists,
) -> bool:
    """Write the lists of `users`, and return whether all scores are valid.

    `scores` has one row of `columns[-1]` elements for each user. Domain d starts at `columns[d]`, a multiple of
    `LANES`. `domain_weights` has a row for each user, or none.
    """
    for row in range(len(users)):
        user, list_size = users[row], np.int64(0)
        for domain in range(len(columns) - 1):
            workspace.domain_logits[domain] = -math.inf
            first_item = constraints.offsets[domain]
            item_count = constraints.offsets[domain + 1] - first_item
            if item_count == 0 or not constraints.eligible_domains[user, domain]:
                continue
            start, stop = row * columns[-1] + columns[domain], row * columns[-1] + columns[domain + 1]
            scale, shift, workspace.domain_logits[domain] = _compute_merge_transform(
                scores, start, item_count, stop, merge, domain_weights, row, domain, constraints.log_weights[domain]
            )
            if not (scale < math.inf and shift < math.inf):
                return False
            threshold = compute_threshold(get_entry_score(constraints, workspace, list_size, domain), scale, shift)
            heap_size = np.int64(0)
            for offset in range(start, stop, LANES):
                mask = mask_not_below(load_vector(scores, offset), broadcast_scalar(threshold))
                while mask:
                    position, mask = offset + trailing_zeros(mask), mask & mask - 1
                    item, score = first_item + position - start, scores[position]
                    if not score < math.inf:
                        return False
                    heap_size, threshold = offer_item(
                        constraints, workspace.heap, user, domain, item, score, heap_size, threshold
                    )
            list_size = merge_domain(constraints, workspace, list_size, heap_size, domain, scale, shift)
        if not write_list(constraints, workspace, list_size, user, merge == PROBABILITY, lists):
            return False
    return True


@compile_helper
def _compute_merge_transform(
    scores: np.ndarray,
    start: int,
    item_count: int,
    stop: int,
    merge: int,
    domain_weights: np.ndarray,
    row: int,
    domain: int,
    log_weight: float,
) -> tuple[float, float, float]:
    """Return one domain's scale, shift and logit, from all of its scores before any filter. Pads with -inf."""
    has_weights, scale, shift, logit = len(domain_weights) > 0, 1.0, 0.0, 0.0
    if merge == Z_SCORE:
        mean, deviation = _compute_mean_and_deviation(scores, start, item_count, stop)
        scale = max(domain_weights[row, domain] if has_weights else 1.0, 1e-30) / max(deviation, 1e-12)
        shift = -mean * scale
    fill_range(scores, start + item_count, stop, -math.inf)
    if merge == PROBABILITY:
        normalizer = compute_log_sum_exp(scores, start, stop)
        # Without domain logits, domains of equal weight get an identical shift, which preserves ties.
        shift = log_weight + (domain_weights[row, domain] - normalizer if has_weights else 0.0)
        logit = shift + normalizer
    return scale, shift, logit


@compile_helper
def _compute_mean_and_deviation(scores: np.ndarray, start: int, count: int, stop: int) -> tuple[float, float]:
    """The first pass centres on the first score, and the second on the mean. Both overwrite the padding."""
    mean, variance = np.float64(scores[start]), 0.0
    for _ in range(2):
        center = np.float32(mean)
        fill_range(scores, start + count, stop, np.float64(center))
        sums = squares = broadcast_scalar(0)
        for offset in range(start, stop, LANES):
            deviations = add_vectors(load_vector(scores, offset), broadcast_scalar(-center))
            sums, squares = add_vectors(sums, deviations), multiply_add(deviations, deviations, squares)
        correction = reduce_sum(sums) / count
        mean, variance = center + correction, reduce_sum(squares) / count - correction * correction
    return mean, math.sqrt(max(variance, 0.0))

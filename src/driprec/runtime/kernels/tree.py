"""Indexed search: selects lists from a tree of item clusters, evaluating only the clusters that can contribute.

Each domain is searched in two phases. The first estimates the softmax normalizer, and depends only on the query. The
second collects the list. It clips each item's score to the estimated bounds of its ancestors that the first phase left
unexpanded. Those bounds then hold by construction, so lists are exact for the clipped scores under any k and rules.
Items with a boost are scored exactly, between the two phases.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from driprec.runtime.jit import (
    BoolVector,
    Float32Matrix,
    Float32Tensor,
    Float32Vector,
    Int32Matrix,
    Int32Vector,
    Int64Matrix,
    Int64Vector,
    Output,
    compile_helper,
    compile_kernel,
)
from driprec.runtime.kernels.selection import (
    LOWEST_SCORE,
    Constraints,
    Lists,
    Workspace,
    bisect_right,
    compute_threshold,
    contains_value,
    get_entry_score,
    merge_domain,
    offer_item,
    write_list,
)
from driprec.runtime.kernels.simd import (
    LANES,
    add_approximate_logarithms,
    add_vectors,
    broadcast_scalar,
    compute_log_sum_exp,
    compute_square_roots,
    load_vector,
    mask_not_below,
    multiply_add,
    multiply_vectors,
    reduce_maximum,
    reduce_sum,
    select_minimum,
    store_vector,
)


class Tree(NamedTuple):
    """A block holds up to `LANES` sibling nodes. Blocks of items (leaves) come first, then blocks of clusters."""

    means: Float32Tensor
    """Blocks × width × `LANES`: item vectors, or the mean vectors of clusters."""
    children: Int32Matrix
    """Blocks × `LANES`: an item's index, or the block of a cluster's children. Padding is -1."""
    variances: Float32Tensor
    """Cluster blocks × width × `LANES`: variance of a cluster's item vectors along each axis of the domain's basis."""
    log_counts: Float32Matrix
    """Cluster blocks × `LANES`: logarithm of the number of items."""
    bases: Float32Tensor
    """Each domain's orthonormal basis, as ceil(width / `LANES`) blocks of axes."""
    roots: Int64Matrix
    """Domains × 2: the range of top-level blocks."""


class Frontier(NamedTuple):
    """One thread's stack of evaluated blocks. Padding and expanded clusters have the value -inf."""

    blocks: Output[Int64Vector]
    bounds: Output[Float32Vector]
    """`LANES` elements for each block: an item's score, or a cluster's estimated maximum score."""
    log_masses: Output[Float32Vector]
    """An item's score, or a cluster's estimated log-sum-exp of scores."""
    log_errors: Output[Float32Vector]
    """A cluster's log mass plus the logarithm of its score variance, to which the estimate's error is proportional."""
    squared_query: Output[Float32Vector]
    """Squared coordinates of the query in the domain's basis."""
    has_allowed_items: Output[BoolVector]
    """For each block of the tree, if there is an `allowed` filter."""


class Boosts(NamedTuple):
    """`Encoding.boosts` as compressed rows. `indptr` is empty if there are none."""

    indptr: Int32Vector
    items: Int32Vector
    values: Float32Vector
    item_vectors: Float32Matrix
    scores: Output[Float32Vector]
    """A buffer for each entry's boosted score."""


@compile_kernel
def search_tree(
    tree: Tree,
    margins: Float32Vector,
    log_tolerance: float,
    queries: Float32Tensor,
    domain_logits: Float32Matrix,
    domain_order: Int64Matrix,
    boosts: Boosts,
    users: Int64Vector,
    constraints: Constraints,
    workspace: Workspace,
    frontier: Frontier,
    lists: Lists,
) -> int:
    """Write the lists of `users`. Return the number of evaluated blocks, or -1 if a score is not finite."""
    if len(constraints.allowed) > 0:
        _mark_allowed_blocks(tree, constraints.allowed, frontier.has_allowed_items)
    block_count = 0
    for row in range(len(users)):
        user, list_size = users[row], np.int64(0)
        for domain in domain_order[row]:
            is_eligible = constraints.eligible_domains[user, domain] and tree.roots[domain, 0] < tree.roots[domain, 1]
            logit = domain_logits[row, domain] + constraints.log_weights[domain] if is_eligible else -math.inf
            workspace.domain_logits[domain] = logit
            entry_score = get_entry_score(constraints, workspace, list_size, domain)
            if not math.isfinite(logit) or logit < entry_score:  # p(item | domain) is at most 1
                continue
            query, margin = queries[row, domain], margins[domain]
            stack_size, normalizer = _estimate_normalizer(tree, frontier, query, domain, margin, log_tolerance)
            boost_range = _find_boosts(boosts, row, constraints.offsets[domain], constraints.offsets[domain + 1])
            normalizer = _score_boosted_items(boosts, boost_range, query, normalizer)
            if not math.isfinite(normalizer):
                return -1
            threshold = compute_threshold(entry_score, 1.0, logit - normalizer)
            heap_size, evaluated_count = _collect_items(
                tree,
                frontier,
                stack_size,
                query,
                margin,
                normalizer,
                boosts,
                boost_range,
                constraints,
                workspace,
                user,
                domain,
                threshold,
            )
            list_size = merge_domain(constraints, workspace, list_size, heap_size, domain, 1.0, logit - normalizer)
            block_count += evaluated_count
        if not write_list(constraints, workspace, list_size, user, True, lists):
            return -1
    return block_count


@compile_helper
def _estimate_normalizer(
    tree: Tree, frontier: Frontier, query: np.ndarray, domain: int, margin: np.float32, log_tolerance: float
) -> tuple[int, float]:
    """Expand clusters until all errors are within the tolerance. Return the stack size and the log-sum-exp."""
    basis_block_count = len(frontier.squared_query) // LANES
    for part in range(basis_block_count):
        coordinates = _multiply_block(tree.bases, domain * basis_block_count + part, query)
        store_vector(frontier.squared_query, part * LANES, multiply_vectors(coordinates, coordinates))
    size = tree.roots[domain, 1] - tree.roots[domain, 0]
    for slot in range(size):
        frontier.blocks[slot] = tree.roots[domain, 0] + slot
    evaluated_size, normalizer = 0, 0.0
    while evaluated_size < size:
        for slot in range(evaluated_size, size):
            _evaluate_block(tree, frontier, slot, query, margin, np.float32(math.inf))
        evaluated_size = size
        normalizer = compute_log_sum_exp(frontier.log_masses, np.int64(0), size * LANES)
        if not math.isfinite(normalizer):
            break
        threshold = broadcast_scalar(max(normalizer + log_tolerance, LOWEST_SCORE))
        for slot in range(evaluated_size):
            block = frontier.blocks[slot]
            mask = (
                0
                if _is_leaf(tree, block)
                else mask_not_below(load_vector(frontier.log_errors, slot * LANES), threshold)
            )
            while mask:
                lane, mask = trailing_zeros(mask), mask & mask - 1
                _clear_node(frontier, slot * LANES + lane)
                frontier.blocks[size] = tree.children[block, lane]
                size += 1
    return size, normalizer


@compile_helper
def _find_boosts(boosts: Boosts, row: int, first_item: int, stop_item: int) -> tuple[int, int]:
    """Return the range of the row's entries whose items are in the given range."""
    if len(boosts.indptr) == 0:
        return np.int64(0), np.int64(0)
    stop = np.int64(boosts.indptr[row + 1])
    start = bisect_right(boosts.items, first_item - 1, np.int64(boosts.indptr[row]), stop)
    return start, bisect_right(boosts.items, stop_item - 1, start, stop)


@compile_helper
def _score_boosted_items(boosts: Boosts, entries: tuple[int, int], query: np.ndarray, normalizer: float) -> float:
    """Write the scores of `entries`, and return `normalizer` with the mass that their boosts add."""
    width, added_mass = len(query), 0.0
    for entry in range(*entries):
        item, sums = np.int64(boosts.items[entry]), broadcast_scalar(0)
        for column in range(0, width - LANES + 1, LANES):
            sums = multiply_add(
                load_vector(query, column), load_vector(boosts.item_vectors, item * width + column), sums
            )
        score = reduce_sum(sums)
        for column in range(width - width % LANES, width):
            score += query[column] * boosts.item_vectors[item, column]
        score = min(score, np.float32(normalizer))  # the normalizer is an estimate, and a probability is at most 1
        boosts.scores[entry] = score + math.log1p(boosts.values[entry])
        added_mass += boosts.values[entry] * math.exp(score - np.float32(normalizer))
    return normalizer + math.log1p(added_mass)


@compile_helper
def _collect_items(
    tree: Tree,
    frontier: Frontier,
    size: int,
    query: np.ndarray,
    margin: np.float32,
    normalizer: float,
    boosts: Boosts,
    boost_range: tuple[int, int],
    constraints: Constraints,
    workspace: Workspace,
    user: int,
    domain: int,
    threshold: np.float32,
) -> tuple[int, int]:
    """Search depth-first, highest bound first. Return the heap size and the number of blocks in both phases."""
    heap_size, block_count = np.int64(0), size
    for entry in range(*boost_range):
        item, score = np.int64(boosts.items[entry]), boosts.scores[entry]
        heap_size, threshold = offer_item(constraints, workspace.heap, user, domain, item, score, heap_size, threshold)
    while size > 0:
        block, offset = frontier.blocks[size - 1], (size - 1) * LANES
        bounds = load_vector(frontier.bounds, offset)
        mask = mask_not_below(bounds, broadcast_scalar(threshold))
        if mask and not _is_leaf(tree, block):
            bound = reduce_maximum(bounds)
            lane = trailing_zeros(mask & mask_not_below(bounds, broadcast_scalar(bound)))
            frontier.bounds[offset + lane] = -math.inf
            child = tree.children[block, lane]
            if len(constraints.allowed) == 0 or frontier.has_allowed_items[child]:
                frontier.blocks[size] = child
                _evaluate_block(tree, frontier, size, query, margin, np.float32(min(bound, normalizer)))
                size, block_count = size + 1, block_count + 1
            continue
        while mask:
            lane, mask = trailing_zeros(mask), mask & mask - 1
            item, score = np.int64(tree.children[block, lane]), frontier.bounds[offset + lane]
            if not contains_value(boosts.items, item, boost_range[0], boost_range[1]):
                heap_size, threshold = offer_item(
                    constraints, workspace.heap, user, domain, item, score, heap_size, threshold
                )
        size -= 1
    return heap_size, block_count


@compile_helper
def _evaluate_block(
    tree: Tree, frontier: Frontier, slot: int, query: np.ndarray, margin: np.float32, ceiling: np.float32
) -> None:
    """Model a cluster's n scores as normal with mean m and deviation s, and let c = sqrt(2 ln n).

    Its bound is m + `margin` × c × s. Its log mass is m + ln n + t × (s − t / 2) with t = min(s, c): the log-normal
    mean while s < c, and the expected maximum beyond.
    """
    block, offset = frontier.blocks[slot], slot * LANES
    bounds = log_masses = means = _multiply_block(tree.means, block, query)
    if not _is_leaf(tree, block):
        row = block - (len(tree.means) - len(tree.variances))
        variances = _multiply_block(tree.variances, row, frontier.squared_query)
        deviations = compute_square_roots(variances)
        log_counts = load_vector(tree.log_counts, row * LANES)
        factors = compute_square_roots(add_vectors(log_counts, log_counts))
        bounds = multiply_add(multiply_vectors(factors, broadcast_scalar(margin)), deviations, means)
        tilts = select_minimum(deviations, factors)
        slopes = multiply_add(tilts, broadcast_scalar(-0.5), deviations)
        log_masses = multiply_add(tilts, slopes, add_vectors(means, log_counts))
        store_vector(frontier.log_errors, offset, add_approximate_logarithms(log_masses, variances))
    store_vector(frontier.bounds, offset, select_minimum(bounds, broadcast_scalar(ceiling)))
    store_vector(frontier.log_masses, offset, log_masses)
    lane = LANES - 1
    while tree.children[block, lane] < 0:
        _clear_node(frontier, offset + lane)
        lane -= 1


@compile_helper
def _clear_node(frontier: Frontier, position: int) -> None:
    frontier.bounds[position] = frontier.log_masses[position] = frontier.log_errors[position] = -math.inf


@compile_helper
def _multiply_block(blocks: np.ndarray, block: int, vector: np.ndarray) -> Any:
    """Return `vector` @ `blocks[block]`. Two accumulators halve the chain of dependent additions."""
    width = blocks.shape[1]
    start, first_sum, second_sum = block * width * LANES, broadcast_scalar(0), broadcast_scalar(0)
    for row in range(0, width - 1, 2):
        first_sum = multiply_add(broadcast_scalar(vector[row]), load_vector(blocks, start + row * LANES), first_sum)
        second_sum = multiply_add(
            broadcast_scalar(vector[row + 1]), load_vector(blocks, start + (row + 1) * LANES), second_sum
        )
    if width % 2:
        first_sum = multiply_add(
            broadcast_scalar(vector[width - 1]), load_vector(blocks, start + (width - 1) * LANES), first_sum
        )
    return add_vectors(first_sum, second_sum)


@compile_helper
def _is_leaf(tree: Tree, block: int) -> bool:
    return block < len(tree.means) - len(tree.variances)


@compile_helper
def _mark_allowed_blocks(tree: Tree, allowed: np.ndarray, out: np.ndarray) -> None:
    """Children precede their parents, so one pass suffices."""
    for block in range(len(out)):
        out[block] = False
        for lane in range(LANES):
            child = tree.children[block, lane]
            if child >= 0 and (allowed[child] if _is_leaf(tree, block) else out[child]):
                out[block] = True
                break

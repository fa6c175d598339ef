"""Orders points by recursive bisection, so that consecutive runs form compact clusters."""

import math

import numpy as np

from driprec.runtime.jit import Float32Matrix, Float32Vector, Int64Vector, Output, compile_helper, compile_kernel
from driprec.runtime.kernels.heap import decode_item, decode_score, encode_key, sift_down, sift_up
from driprec.runtime.kernels.simd import LANES, broadcast_scalar, load_vector, multiply_add, reduce_sum, store_vector

_SAMPLE_SIZE, _POWER_ITERATIONS = 256, 3


def order_points(points: np.ndarray, cluster_size: int) -> np.ndarray:
    """Return a permutation whose aligned runs of `LANES`, `LANES`², ... up to `cluster_size` points are clusters."""
    padded = np.zeros((len(points), -(-points.shape[1] // LANES) * LANES), np.float32)
    padded[:, : points.shape[1]] = points
    order, (stops, heap) = np.arange(len(points)), np.empty((2, len(points) + 1), np.int64)
    _bisect_recursively(padded, cluster_size, order, stops, heap, *np.empty((3, padded.shape[1]), np.float32))
    return order


@compile_kernel
def _bisect_recursively(
    points: Float32Matrix,
    cluster_size: int,
    order: Output[Int64Vector],
    stops: Output[Int64Vector],
    heap: Output[Int64Vector],
    mean: Output[Float32Vector],
    axis: Output[Float32Vector],
    product: Output[Float32Vector],
) -> None:
    """`stops` is the stack of the ends of pending segments."""
    start, depth = np.int64(0), 0
    stops[0] = len(order)
    while depth >= 0:
        count = stops[depth] - start
        if count <= LANES:
            start, depth = stops[depth], depth - 1
            continue
        _find_principal_axis(points, order, start, count, mean, axis, product)
        total = 0.0
        for position in range(count):
            projection = _project_point(points, order[start + position], axis)
            sift_up(heap, position, encode_key(projection, order[start + position]))
            total += projection

        # Sort by projection, and split where the variance between the two parts is largest. Each part gets at least
        # an eighth of the units, which bounds the depth.
        unit = cluster_size
        while unit >= count:
            unit //= LANES
        split, best_gain, prefix_sum = unit, -1.0, 0.0
        minimum_size = count // unit // 8 * unit
        for size in range(1, count + 1):
            order[start + size - 1] = decode_item(heap[0])
            prefix_sum += decode_score(heap[0]) - total / count
            sift_down(heap, count - size, heap[count - size])
            if size & unit - 1 == 0 and minimum_size <= size < count - minimum_size:
                gain = prefix_sum * prefix_sum / (size * (count - size))
                if gain > best_gain:
                    split, best_gain = size, gain
        depth += 1
        stops[depth] = start + split


@compile_helper
def _find_principal_axis(
    points: np.ndarray,
    order: np.ndarray,
    start: int,
    count: int,
    mean: np.ndarray,
    axis: np.ndarray,
    product: np.ndarray,
) -> None:
    """Run power iteration on a sample of the segment, from the point that is farthest from the mean."""
    sample = range(start, start + count, count // _SAMPLE_SIZE + 1)
    mean[:] = 0
    for position in sample:
        _add_scaled(mean, 1 / len(sample), points, order[position])
    farthest, largest_distance = order[start], -math.inf
    for position in sample:
        point = order[position]
        distance = _project_point(points, point, points[point]) - 2 * _project_point(points, point, mean)
        if distance > largest_distance:
            farthest, largest_distance = point, distance
    for column in range(len(axis)):
        axis[column] = points[farthest, column] - mean[column]
    for _ in range(_POWER_ITERATIONS):
        center, total_weight, norm = _project_point(mean, np.int64(0), axis), 0.0, 1e-30
        product[:] = 0
        for position in sample:
            weight = np.float64(_project_point(points, order[position], axis) - center)
            _add_scaled(product, weight, points, order[position])
            total_weight, norm = total_weight + weight, norm + abs(weight)
        for column in range(len(axis)):
            axis[column] = (product[column] - total_weight * mean[column]) / norm


@compile_helper
def _add_scaled(out: np.ndarray, scale: float, points: np.ndarray, point: int) -> None:
    for column in range(0, len(out), LANES):
        values = load_vector(points, point * len(out) + column)
        store_vector(out, column, multiply_add(broadcast_scalar(scale), values, load_vector(out, column)))


@compile_helper
def _project_point(points: np.ndarray, point: int, axis: np.ndarray) -> np.float32:
    sums = broadcast_scalar(0)
    for column in range(0, len(axis), LANES):
        sums = multiply_add(load_vector(points, point * len(axis) + column), load_vector(axis, column), sums)
    return reduce_sum(sums)

"""A binary min-heap of int64 keys, each of which packs a float32 score and an item index."""

import numpy as np

from driprec.runtime.jit import compile_helper

_ITEM_MASK, _MAGNITUDE_MASK = 2**32 - 1, 2**31 - 1


@compile_helper
def encode_key(score: np.float32, item: int) -> int:
    """Return an integer that increases with `score` and, for equal scores, decreases with `item`."""
    bits = np.int64(np.float32(score + np.float32(0)).view(np.int32))  # adding 0 turns -0.0 into 0.0
    return (bits ^ (bits >> 31 & _MAGNITUDE_MASK)) << 32 | _ITEM_MASK - item


@compile_helper
def decode_score(key: int) -> np.float32:
    return np.int32(key >> 32 ^ (key >> 63 & _MAGNITUDE_MASK)).view(np.float32)


@compile_helper
def decode_item(key: int) -> int:
    return _ITEM_MASK - (key & _ITEM_MASK)


@compile_helper
def sift_up(heap: np.ndarray, position: int, key: int) -> None:
    """Append `key` to a heap of `position` elements."""
    while position > 0 and key < heap[position - 1 >> 1]:
        heap[position] = heap[position - 1 >> 1]
        position = position - 1 >> 1
    heap[position] = key


@compile_helper
def sift_down(heap: np.ndarray, size: int, key: int) -> None:
    """Replace the root by `key`."""
    position, child = 0, 1
    while child < size:
        child += heap[min(child + 1, size - 1)] < heap[child]
        if key <= heap[child]:
            break
        heap[position] = heap[child]
        position, child = child, 2 * child + 1
    heap[position] = key

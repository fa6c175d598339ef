"""Runs batches in threads. Kernels and BLAS release the GIL, so each thread processes whole batches."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from threading import Lock

import numpy as np
from threadpoolctl import ThreadpoolController

_HEAP_BLOCK_BYTES = 2**24


class _SharedBlasLimit:
    """Limits BLAS to one thread. The limit is process-wide, so the last of overlapping users restores it."""

    def __init__(self) -> None:
        self._lock, self._user_count = Lock(), 0

    @cached_property
    def _controller(self) -> ThreadpoolController:
        return ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        with self._lock:
            if self._user_count == 0:
                self._limiter = self._controller.limit(limits=1)
            self._user_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._user_count -= 1
            if self._user_count == 0:
                self._limiter.restore_original_limits()


_single_threaded_blas = _SharedBlasLimit()


def get_thread_count() -> int:
    """Return the number of CPUs in the process's affinity mask, limited by OMP_NUM_THREADS."""
    cpu_count = os.process_cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(limit) or cpu_count, cpu_count) if limit.isdecimal() else cpu_count


def map_in_threads[Batch, Result](function: Callable[[Batch], Result], batches: Sequence[Batch]) -> list[Result]:
    """BLAS uses one thread while the pool runs."""
    # Freeing a large block raises glibc's trim threshold to twice its size. Otherwise each batch's temporary arrays
    # are returned to the kernel and faulted in again, which takes up to 40% of the time.
    if len(batches) > 1:
        np.empty(_HEAP_BLOCK_BYTES, np.uint8)
    if len(batches) <= 1 or (thread_count := get_thread_count()) == 1:
        return [function(batch) for batch in batches]
    with _single_threaded_blas, ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, batches))

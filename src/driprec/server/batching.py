"""Runs work off the event loop, on one thread that batches compatible waiting requests."""

import asyncio
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from fastapi import HTTPException

from driprec.server.metrics import GROUPS

MAX_GROUP_SIZE = 32
_LOOP_PASSES = 6
THREAD_PREFIX = "drip-lane"


class RequestBatcher:
    def __init__(self, name: str, capacity: int) -> None:
        self._capacity, self._admitted_count, self._group_sizes = capacity, 0, GROUPS.labels(name)
        self._thread, self._lock = ThreadPoolExecutor(1, f"{THREAD_PREFIX}-{name}"), asyncio.Lock()
        self._open_groups: dict[Hashable, tuple[list[Any], asyncio.Task[list[Any]]]] = {}

    def require_capacity(self) -> None:
        if self._admitted_count >= self._capacity:
            raise HTTPException(503, "The server is overloaded. Retry shortly.", {"Retry-After": "1"})

    @contextmanager
    def admit_request(self) -> Iterator[None]:
        self.require_capacity()
        self._admitted_count += 1
        try:
            yield
        finally:
            self._admitted_count -= 1

    async def run_single[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        with self.admit_request():
            return await self.run_admitted(function, *arguments)

    async def run_admitted[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        async with self._lock:
            return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    async def run_batched[Query, Result](
        self, key: Hashable, function: Callable[[Sequence[Query]], list[Result]], query: Query
    ) -> Result:
        """Queries with the same `key` share a call of `function`. There is no timer: groups form while it is busy."""
        if key not in self._open_groups:
            queries: list[Query] = []
            self._open_groups[key] = queries, asyncio.create_task(self._run_group(key, function, queries))
        queries, task = self._open_groups[key]
        index = len(queries)
        queries.append(query)
        if len(queries) == MAX_GROUP_SIZE:
            del self._open_groups[key]
        result = (await asyncio.shield(task))[index]
        if isinstance(result, Exception):
            raise result
        return result

    async def _run_group(self, key: Hashable, function: Callable[..., list[Any]], queries: list[Any]) -> list[Any]:
        async with self._lock:
            # Each call has a high fixed cost, so the loop first sends pending responses and reads pending requests.
            for _ in range(_LOOP_PASSES):
                await asyncio.sleep(0)
            if len(queries) < MAX_GROUP_SIZE:
                del self._open_groups[key]
            self._group_sizes.observe(len(queries))
            return await asyncio.wrap_future(self._thread.submit(_isolate_errors, function, queries))


def _isolate_errors(function: Callable[..., list[Any]], queries: list[Any]) -> list[Any]:
    """Return a result or an exception for each query, by bisecting a group that fails."""
    try:
        return function(queries)
    except Exception as error:
        if len(queries) == 1:
            return [error]
    middle = len(queries) // 2
    return _isolate_errors(function, queries[:middle]) + _isolate_errors(function, queries[middle:])

"""Runs fits as Ray tasks and exports on Ray Data. Ray schedules the jobs and retries those of a failed node."""

import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.metadata import version
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import ray
from ray import cloudpickle
from threadpoolctl import threadpool_limits

from driprec.errors import ClusterError, DripError, import_extra, logger
from driprec.parallel.executor import Executor


class _TaskContext(NamedTuple):
    function_reference: Any
    """An object store reference, so that the function's data is sent to each node once."""
    n_threads: int
    version: str


class RayExecutor(Executor):
    def map[Job, Result](self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        buffered, next_index = {}, 0
        for index, result in self.map_unordered(function, jobs):
            buffered[index] = _raise_if_error(result)
            while next_index in buffered:
                yield buffered.pop(next_index)
                next_index += 1

    def map_unordered[Job, Result](
        self, function: Callable[[Job], Result], jobs: Iterable[Job]
    ) -> Iterator[tuple[int, Result | DripError]]:
        # Rounding in training depends on the thread count, so a task uses that of this process. It reserves no more
        # CPUs than the smallest node has, or it might never be scheduled.
        n_threads = torch.get_num_threads() if (torch := sys.modules.get("torch")) else 1
        cpus = [node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        task = ray.remote(num_cpus=min(n_threads, min(cpus, default=1)))(_run_pickled_job)
        pending = {}
        try:
            with _translate_ray_errors():
                # Bytes, because Ray's shared arrays are read-only, which implicit rejects. cloudpickle includes the
                # code of a method that the calling script defines.
                context = _TaskContext(ray.put(cloudpickle.dumps(function)), n_threads, version("driprec"))
                for index, job in enumerate(jobs):
                    pending[task.remote(context, cloudpickle.dumps(job))] = index
            while pending:
                (finished,), _ = ray.wait(list(pending))
                try:
                    result = _unpack_outcome(ray.get(finished))
                except ray.exceptions.RayError as error:
                    result = _build_cluster_error(error)
                yield pending.pop(finished), result
        finally:
            for reference in pending if ray.is_initialized() else ():
                ray.cancel(reference)

    def map_batches[Result](self, function: Callable[[int], Result], starts: range) -> Iterator[Result]:
        ray_data = import_extra("ray.data", "ray")
        with _translate_ray_errors(), _mute_ray_data_console():
            indices = ray_data.range(len(starts), override_num_blocks=len(starts))
            indices.context.execution_options.preserve_order = True
            indices.context.enable_progress_bars = indices.context.print_on_execution_start = False
            context, n_results = _TaskContext(ray.put(function), 1, version("driprec")), 0
            for row in indices.map(lambda row: {"outcome": _run_job(context, starts[row["id"]])}).iter_rows():
                n_results += 1
                yield _raise_if_error(_unpack_outcome(row["outcome"]))
        if n_results != len(starts):  # the calling program's DataContext may tell Ray to drop failed blocks
            raise ClusterError(f"Ray returned {n_results:,} of {len(starts):,} batches. Set max_errored_blocks to 0.")


@lru_cache(maxsize=1)
def _fetch_function(reference: Any) -> Callable[[Any], Any]:
    """Cached between jobs, so that a worker deserializes a model once and methods share their encoders."""
    function = ray.get(reference)
    return pickle.loads(function) if isinstance(function, bytes) else function


def _run_pickled_job(context: _TaskContext, job: bytes) -> bytes:
    return _run_job(context, pickle.loads(job))


def _run_job(context: _TaskContext, job: Any) -> bytes:
    """Return the pickled result or error, with the messages that the job logged."""
    n_threads = min(context.n_threads, os.cpu_count() or 1)
    logger.addHandler(handler := BufferingHandler(10**6))
    try:
        if (node_version := version("driprec")) != context.version:
            raise ClusterError(f"A node has driprec {node_version}, not {context.version}. Install one version on all.")
        function = _fetch_function(context.function_reference)
        if torch := sys.modules.get("torch"):  # imported only by jobs that train
            torch.set_num_threads(n_threads)
        with threadpool_limits(n_threads):
            result = function(job)
    except DripError as error:
        result = error
    except Exception as error:  # Ray Data would replace the cause by a generic message
        result = _build_cluster_error(repr(error))
    finally:
        logger.removeHandler(handler)
    return pickle.dumps((result, [(record.levelno, record.getMessage()) for record in handler.buffer]))


def _unpack_outcome(outcome: bytes) -> Any:
    """Log the job's messages in this process, and return its result or error."""
    result, messages = pickle.loads(outcome)
    for level, message in messages:
        logger.log(level, message)
    return result


def _raise_if_error[Result](result: Result | DripError) -> Result:
    if isinstance(result, DripError):
        raise result
    return result


def _build_cluster_error(cause: object) -> ClusterError:
    return ClusterError(
        f"The cluster failed: {str(cause).strip().splitlines()[-1][:300]}. Check that its nodes are running, have "
        "enough memory, and have this version of driprec and any plug-in methods installed."
    )


@contextmanager
def _translate_ray_errors() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise _build_cluster_error(error) from error


@contextmanager
def _mute_ray_data_console() -> Iterator[None]:
    """Ray Data logs its progress to the terminal. Its log files keep the same messages."""
    handlers = [handler for handler in logging.getLogger("ray.data").handlers if handler.name == "console"]
    reject_all = logging.Filter("no-such-logger")
    for handler in handlers:
        handler.addFilter(reject_all)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(reject_all)

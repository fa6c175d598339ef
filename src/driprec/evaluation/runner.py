"""Runs every method, seed and date of an evaluation, and reuses the runs that an earlier call stored."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from driprec.errors import DripError, ParameterError, build_unknown_name_error, log_warning, logger
from driprec.evaluation.protocol import Protocol
from driprec.evaluation.scoring import ALL_DOMAINS, PRIMARY_METRIC, Run, pool_runs
from driprec.io.files import make_directory, write_text
from driprec.models.base import Method
from driprec.models.config import Config
from driprec.models.registry import get_registry
from driprec.parallel.executor import Executor


class Job(NamedTuple):
    name: str
    method: Method
    seed: int
    protocol_index: int = 0


def build_methods(names: str | Iterable[str], effort: str, config: Config) -> dict[str, Method]:
    """A group's name stands for all its members."""
    registry = get_registry()
    members = {name: [name] for name in registry} | registry.list_groups()
    methods: dict[str, Method] = {}
    for name in [names] if isinstance(names, str) else names:
        if name not in members:
            raise build_unknown_name_error("method", name, members, "methods")
        methods |= {member: registry.build_method(member, effort, config.tables) for member in members[name]}
    if not methods:
        raise ParameterError("`methods` is empty. Name at least one method.", "methods")
    return methods


def run_job(protocols: Sequence[Protocol], job: Job) -> Run | DripError:
    """Return the error of a method that fails, so that the other jobs continue."""
    try:
        return protocols[job.protocol_index].run_method(job.name, job.method, job.seed)
    except DripError as error:
        return error.with_traceback(None)  # its frames would keep the model in memory
    except Exception as error:
        logger.debug(f"{job.name} failed.", exc_info=True)
        return DripError(repr(error))


def run_methods(
    protocols: Sequence[Protocol], methods: Mapping[str, Method], n_seeds: int, executor: Executor, cache: Path | None
) -> tuple[list[Run], dict[str, str]]:
    """Return a run for each method and seed, pooled over `protocols`, and the error of each method that failed.

    Each job's run is written to the directory `cache` as soon as it ends.
    """
    jobs = [
        Job(name, method, seed, index)
        for index in range(len(protocols))
        for seed in range(n_seeds)
        for name, method in methods.items()
    ]
    paths = [cache and cache / _format_file_name(protocols[job.protocol_index], job) for job in jobs]
    labels = [f"{job.name}, seed {job.seed}" for job in jobs]
    if len(protocols) > 1:
        labels = [f"{label}, {protocols[job.protocol_index].date}" for label, job in zip(labels, jobs, strict=True)]
    runs, failures = list(map(_read_cached_run, paths, labels, strict=True)), dict[str, str]()
    pending = [index for index, run in enumerate(runs) if run is None]
    for position, run in executor.map_unordered(partial(run_job, protocols), [jobs[index] for index in pending]):
        index = pending[position]
        if isinstance(run, DripError):
            failures[jobs[index].name] = str(run)
            log_warning(f"{labels[index]} failed: {run}")
            continue
        runs[index], values = run, run.values[ALL_DOMAINS]
        logger.info(f"{labels[index]}: NDCG@20 {values[PRIMARY_METRIC]:.4f}, fitted in {values['fit_seconds']:.1f} s.")
        if path := paths[index]:
            make_directory(path.parent)
            write_text(path, run.model_dump_json())
    # A method that failed at one date has no pooled run, because it would cover other users than the rest.
    stride = n_seeds * len(methods)
    groups = ([run for run in runs[start::stride] if run] for start in range(stride))
    return [pool_runs(group) for group in groups if len(group) == len(protocols)], failures


def _format_file_name(protocol: Protocol, job: Job) -> str:
    """A stored run is reused only for the same data, split, settings, device and version of driprec."""
    key = f"{protocol.fingerprint} {job.method!r} {protocol.resources.device.type} {version('driprec')}"
    return f"{job.name}-{job.seed}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def _read_cached_run(path: Path | None, label: str) -> Run | None:
    if path:
        with suppress(OSError, ValueError):
            run = Run.model_validate_json(path.read_bytes())
            logger.info(f"{label}: reused from an earlier evaluation.")
            return run
    return None

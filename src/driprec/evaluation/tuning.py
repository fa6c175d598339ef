"""`driprec.tune`: a search of each method's declared space, on validation users only."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import polars as pl

from driprec.errors import (
    DripError,
    ParameterError,
    build_unknown_name_error,
    import_extra,
    log_warning,
    logger,
    validate_integer,
)
from driprec.evaluation.holdout import HoldoutProtocol
from driprec.evaluation.runner import Job, build_methods, run_job
from driprec.evaluation.scoring import ALL_DOMAINS, PRIMARY_METRIC, TESTED_METRICS, Run
from driprec.io.files import check_output, write_text
from driprec.io.interactions import read_interactions
from driprec.io.options import LogOptions, validate_options
from driprec.io.reader import list_source_files
from driprec.io.writer import write_table
from driprec.models.base import Method
from driprec.models.config import Config, ConfigSource, read_config
from driprec.parallel.connection import create_executor
from driprec.parallel.executor import Executor
from driprec.training.devices import resolve_device

DEFAULT_TRIALS = 10
_RANDOM_TRIALS, _ROUNDS, _DRAWS_PER_TRIAL = 3, 5, 20

type Changes = tuple[tuple[str, Any], ...]


class Tuner:
    """Caches one method's validation metrics for each set of changed settings."""

    def __init__(self, protocol: HoldoutProtocol, name: str, method: Method, executor: Executor) -> None:
        self.protocol, self.name, self.method, self.executor = protocol, name, method, executor
        self.results: dict[Changes, dict[str, float]] = {}

    def find_changes(self, settings: Mapping[str, Any]) -> Changes:
        return tuple((key, value) for key, value in settings.items() if value != getattr(self.method, key))

    def run_trials(self, trials: list[dict[str, Any]]) -> list[dict[str, float]]:
        """A trial that fails scores zero, unless it has the initial settings."""
        keys = list(map(self.find_changes, trials))
        new_keys = [key for key in dict.fromkeys(keys) if key not in self.results]
        runs = self.executor.map_unordered(partial(_run_trial, self.protocol, self.name, self.method), new_keys)
        outcomes = {}
        for index, run in runs:
            changes = dict(new_keys[index])
            if isinstance(run, DripError):
                if not changes:
                    raise run
                log_warning(f"{self.name} failed with {changes}: {run}")
            outcomes[index] = run.values[ALL_DOMAINS] if isinstance(run, Run) else dict.fromkeys(TESTED_METRICS, 0.0)
            logger.info(f"{self.name} {changes or 'unchanged'}: NDCG@20 {outcomes[index][PRIMARY_METRIC]:.4f}")
        self.results |= {key: outcomes[index] for index, key in enumerate(new_keys)}
        return [self.results[key] for key in keys]

    def search_space(self, n_trials: int) -> None:
        """The first trial has the initial settings, so the result is never worse than those.

        Trials are drawn in rounds, so that a cluster runs a round in parallel and gets the same result as one machine.
        """
        optuna = import_extra("optuna", "tune")
        initial = {key: getattr(self.method, key) for key in self.method.space}
        space = {key: list(dict.fromkeys([*values, initial[key]])) for key, values in self.method.space.items()}
        round_size, verbosity = max(_RANDOM_TRIALS, n_trials // _ROUNDS), optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=_RANDOM_TRIALS, constant_liar=True)
            study = optuna.create_study(direction="maximize", sampler=sampler)
            study.enqueue_trial(initial)
            pending: dict[int, dict[str, Any]] = {}
            for n_remaining_draws in reversed(range(_DRAWS_PER_TRIAL * n_trials)):  # duplicates are not trials
                trial = study.ask()
                pending[trial.number] = {key: trial.suggest_categorical(key, values) for key, values in space.items()}
                n_new = len(set(map(self.find_changes, pending.values())) - self.results.keys())
                if n_new >= min(round_size, n_trials - len(self.results)) or not n_remaining_draws:
                    for number, values in zip(pending, self.run_trials(list(pending.values())), strict=True):
                        study.tell(number, values[PRIMARY_METRIC])
                    pending = {}
                if len(self.results) >= n_trials:
                    break
        finally:
            optuna.logging.set_verbosity(verbosity)

    def sweep_setting(self, setting: str) -> list[tuple[object, float]]:
        values = self.method.space[setting]
        results = self.run_trials([{}, *({setting: value} for value in values)])[1:]
        return [(value, result["recall@20"]) for value, result in zip(values, results, strict=True)]


def _run_trial(protocol: HoldoutProtocol, name: str, method: Method, changes: Changes) -> Run | DripError:
    try:
        return run_job([protocol], Job(name, method.with_settings(dict(changes)), seed=0))
    except ParameterError as error:  # a value of the space may conflict with a configured setting
        return error


def tune(
    data: Any,
    methods: str | Iterable[str],
    *,
    trials: int | None = None,
    sweep: str | Iterable[str] = (),
    split: Any = None,
    held_out: float | None = None,
    effort: str = "default",
    config: ConfigSource = None,
    device: str = "auto",
    output: str | os.PathLike[str] | None = None,
    ray: str | None = None,
    **reading: Unpack[LogOptions],
) -> Config:
    """Return the settings with the best validation NDCG@20, starting from `config`, for `fit` and `evaluate`.

    `sweep` tries each value of those settings, one setting at a time, and writes a plot next to `output`.
    Other methods' tables in an existing `output` are kept. `ray` is the address of a cluster for the trials.
    """
    initial, path = read_config(config), None if output is None else Path(output)
    selected, swept = build_methods(methods, effort, initial), [sweep] if isinstance(sweep, str) else list(sweep)
    _validate_sweep(swept, selected, trials)
    n_trials = validate_integer("trials", DEFAULT_TRIALS if trials is None else trials, 1, 10_000)
    if path and path.suffix != ".toml":
        raise ParameterError(f"`output` is a config file and must end in .toml, got {path}.", "output", path)
    existing = read_config(path) if path and path.is_file() else Config()
    tuned = Config(existing.tables | initial.tables, existing.tuned_on | initial.tuned_on)

    torch_device, executor = resolve_device(device, ray is not None), create_executor(ray)
    log, options = read_interactions(data, **reading), validate_options(reading, LogOptions)
    protocol = HoldoutProtocol(log, split, held_out, "validation", torch_device, options)
    initial.check_split(**protocol.fingerprints)
    if path:
        for suffix in (".toml", ".sweep.csv", ".sweep.svg"):
            check_output(path.with_suffix(suffix), (*log.files, *list_source_files(split)))
    for name, method in selected.items():
        tuner = Tuner(protocol, name, method, executor)
        sweeps = {setting: tuner.sweep_setting(setting) for setting in swept}
        if not swept:
            tuner.search_space(n_trials)
        changes, values = max(tuner.results.items(), key=lambda trial: trial[1][PRIMARY_METRIC])
        tuned.tables[name] = initial.tables.get(name, {}) | dict(changes)
        summary = {"trials": len(tuner.results), "validation_ndcg": round(values[PRIMARY_METRIC], 5)}
        tuned.tuned_on[name] = protocol.fingerprints | summary
        if path:
            tuned.write_toml(path)
            if sweeps:
                _write_sweeps(sweeps, path)
    return tuned


def _validate_sweep(settings: list[str], methods: Mapping[str, Method], trials: int | None) -> None:
    if settings and (trials is not None or len(methods) > 1):
        raise ParameterError("`sweep` tries every value of a setting. Name one method, and omit `trials`.", "sweep")
    name, method = next(iter(methods.items()))
    for setting in settings:
        if setting not in method.space:
            raise build_unknown_name_error(f"setting of {name} to sweep", setting, method.space, "sweep")


def _write_sweeps(sweeps: Mapping[str, list[tuple[object, float]]], path: Path) -> None:
    from driprec.evaluation.plots import build_sweep_plot  # Matplotlib is slow to import

    rows = [(setting, str(value), score) for setting, points in sweeps.items() for value, score in points]
    write_table(pl.DataFrame(rows, ["setting", "value", "recall@20"], orient="row"), path.with_suffix(".sweep.csv"))
    write_text(path.with_suffix(".sweep.svg"), build_sweep_plot(sweeps).render_svg())

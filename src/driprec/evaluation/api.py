"""`driprec.evaluate`: methods compared by the paper's protocol, by backtests or on a launch."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any, Unpack

from driprec.data.activity import parse_days
from driprec.errors import ParameterError, log_warning, validate_integer
from driprec.evaluation.backtest import Backtest
from driprec.evaluation.comparison import collect_scored_users
from driprec.evaluation.external_lists import score_external_lists
from driprec.evaluation.holdout import HoldoutProtocol
from driprec.evaluation.launch import Launch
from driprec.evaluation.protocol import Protocol, compute_log_fingerprint
from driprec.evaluation.results import Evaluation, prepare_output_directory
from driprec.evaluation.runner import build_methods, run_methods
from driprec.evaluation.scoring import Run
from driprec.io.features import read_features
from driprec.io.interactions import read_interactions
from driprec.io.options import LogOptions, validate_options
from driprec.io.reader import list_source_files
from driprec.io.timestamps import parse_day
from driprec.models.base import Method
from driprec.models.config import ConfigSource, read_config
from driprec.models.registry import get_registry
from driprec.parallel.connection import create_executor
from driprec.parallel.executor import LOCAL_EXECUTOR, Executor
from driprec.training.devices import resolve_device

DEFAULT_LISTS_NAME = "given-lists"


def evaluate(
    data: Any,
    methods: str | Iterable[str] | None = None,
    *,
    split: Any = None,
    held_out: float | None = None,
    part: str = "test",
    split_at: str | date | Iterable[str | date] | None = None,
    horizon: str | int | None = None,
    launch: str | None = None,
    launch_users: int = 0,
    items: Any = None,
    text_column: str | Iterable[str] | None = None,
    text_encoder: str | os.PathLike[str] | None = None,
    vectors: Any = None,
    user_features: Any = None,
    lists: Any = None,
    seeds: int = 1,
    effort: str = "default",
    config: ConfigSource = None,
    device: str = "auto",
    output: str | os.PathLike[str] | None = None,
    ray: str | None = None,
    **reading: Unpack[LogOptions],
) -> Evaluation:
    """Compare methods by the paper's protocol or, with `split_at`, by backtests pooled over one or more dates.

    `launch` instead removes that domain's rows, except those of `launch_users` users, and scores lists in it. `items`,
    `text_column`, `text_encoder`, `vectors` and `user_features` are as in `driprec.fit`.

    `lists` is a table of another system's lists, or a mapping from names to such tables. With `output`, finished runs
    are stored in that directory and reused, and the results and the report are written there. A method that fails is
    listed in `failures`, and the others continue. `ray` is the address of a cluster that runs each fit as a task.
    """
    _validate_protocol_options(
        split is not None or held_out is not None or part != "test", split_at, horizon, launch, launch_users
    )
    days, horizon_days = _parse_split_days(split_at), None if horizon is None else parse_days(horizon, "horizon")
    settings, n_seeds = read_config(config), validate_integer("seeds", seeds, 1, 100)
    default_names = ["launch-defaults" if launch is not None else "backtest-defaults" if days else "holdout-defaults"]
    default_names += ["popularity"] * bool(launch_users)
    selected = build_methods(default_names if methods is None else methods, effort, settings)
    for name, method in selected.items():
        if method.capabilities.requires_timestamps and not days:
            raise ParameterError(f"{name} needs timestamps. Use it in a backtest, with `split_at`.", "methods", name)
    list_sources = _name_list_sources(lists)
    torch_device, executor = resolve_device(device, ray is not None), create_executor(ray)

    log, options = read_interactions(data, **reading), validate_options(reading, LogOptions)
    tables = read_features(log, options, items, text_column, text_encoder, vectors, user_features, str(torch_device))
    if not tables.items["text"].count():
        for name in [name for name, method in selected.items() if method.capabilities.requires_text]:
            message = f"{name} needs item text: give `items` with titles or `text_column`."
            if methods is not None:
                raise ParameterError(message, "methods", name)
            log_warning(message)
            del selected[name]
    protocols: Sequence[Protocol]
    if launch is not None:
        protocols = [Launch(log, launch, launch_users, torch_device, tables)]
    elif days:
        settings.check_split(compute_log_fingerprint(log), None)
        protocols = [Backtest(log, day, horizon_days, torch_device, tables=tables) for day in days]
    else:
        protocols = [holdout := HoldoutProtocol(log, split, held_out, part, torch_device, options, tables)]
        settings.check_split(**holdout.fingerprints)
    external_runs = [score_external_lists(name, source, protocols, options) for name, source in list_sources.items()]
    inputs = (*log.files, *list_source_files(split, items, vectors, user_features, *list_sources.values()))
    directory = None if output is None else Path(output)
    return evaluate_protocols(protocols, selected, n_seeds, directory, executor, external_runs, inputs)


def evaluate_protocols(
    protocols: Sequence[Protocol],
    methods: Mapping[str, Method],
    n_seeds: int,
    directory: Path | None,
    executor: Executor = LOCAL_EXECUTOR,
    external_runs: Sequence[Run] = (),
    inputs: tuple[Path, ...] = (),
) -> Evaluation:
    """`protocols` is one holdout or launch, or backtests in date order. No output replaces one of `inputs`."""
    if directory:
        prepare_output_directory(directory, inputs)
    runs, failures = run_methods(protocols, methods, n_seeds, executor, directory and directory / "runs")
    first = protocols[0]
    evaluation = Evaluation(
        runs=[*external_runs, *runs],
        failures=failures,
        notes=[line for protocol in protocols for line in protocol.describe_split()],
        users=collect_scored_users(protocols),
        registrations={name: get_registry()[name] for name in methods},
        split=first.split.to_frame(first.log) if isinstance(first, HoldoutProtocol) else None,
        inputs=inputs,
    )
    if directory:
        evaluation.save(directory)
    return evaluation


def _validate_protocol_options(has_split: bool, split_at: Any, horizon: Any, launch: str | None, n_users: int) -> None:
    if split_at is not None and has_split:
        raise ParameterError("`split_at` divides the log by date. Omit `split`, `held_out` and `part`.", "split_at")
    if launch is not None and (split_at is not None or has_split):
        raise ParameterError("`launch` holds out a domain. Omit `split_at`, `split`, `held_out` and `part`.", "launch")
    if launch is None and n_users:
        raise ParameterError("`launch_users` needs the domain: give `launch`.", "launch_users", n_users)
    if horizon is not None and split_at is None:
        message = "`horizon` is the period of a backtest. Give its date with `split_at`."
        raise ParameterError(message, "horizon", horizon)


def _parse_split_days(split_at: str | date | Iterable[str | date] | None) -> list[int]:
    if split_at is None:
        return []
    dates = list(split_at) if isinstance(split_at, Iterable) and not isinstance(split_at, str) else [split_at]
    if not dates:
        raise ParameterError("`split_at` is empty. Give at least one date.", "split_at", split_at)
    return sorted({parse_day(value, "split_at") for value in dates})


def _name_list_sources(lists: Any) -> dict[str, Any]:
    if not isinstance(lists, Mapping):
        return {} if lists is None else {DEFAULT_LISTS_NAME: lists}
    for name in lists:
        if not re.fullmatch(r"[^\W_][\w.-]*", str(name)) or name in get_registry():
            message = f"A name in `lists` must have only letters, digits and -_. and differ from all methods: {name!r}."
            raise ParameterError(message, "lists", name)
    return {str(name): source for name, source in lists.items()}

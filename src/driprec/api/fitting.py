"""The public `fit`: parses its inputs, runs the pipeline and the retraining checks, and builds a `Model`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import reduce
from importlib.metadata import version
from itertools import compress
from typing import Any, Unpack

import numpy as np
import polars as pl

from driprec.api import retraining
from driprec.api.exclusions import match_users, require_match, split_sources
from driprec.api.model import Model
from driprec.api.selection import read_user_ids
from driprec.campaigns.paths import compute_paths
from driprec.data import summary
from driprec.data.activity import parse_days
from driprec.data.dataset import Log, find_ids
from driprec.errors import build_unknown_name_error, log_warning, validate_integer
from driprec.io.features import read_features
from driprec.io.interactions import read_interactions
from driprec.io.options import LogOptions, validate_options
from driprec.io.reader import list_source_files
from driprec.models.base import Resources
from driprec.models.config import read_config
from driprec.models.registry import get_registry
from driprec.parallel.connection import create_executor
from driprec.pipeline import build_training_data, run_pipeline
from driprec.runtime.adoption import ATTRIBUTE_KEY
from driprec.runtime.drip import DripScorer
from driprec.runtime.hashed_ids import HashedIds
from driprec.runtime.metadata import DomainRecord, ModelMetadata
from driprec.runtime.state import ModelState
from driprec.training.devices import resolve_device

_PATH_HORIZON_DAYS, _PATH_ACTIVE_DAYS = 90, 180


def fit(
    data: Any,
    *,
    method: str = "drip",
    effort: str = "default",
    items: Any = None,
    text_column: str | Iterable[str] | None = None,
    text_encoder: str | os.PathLike[str] | None = None,
    vectors: Any = None,
    user_features: Any = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    seed: int = 0,
    device: str = "auto",
    horizon: str | int | None = None,
    exclude: Any = None,
    compare: Model | str | os.PathLike[str] | None = None,
    replaces: str | os.PathLike[str] | None = None,
    allow_drop: bool = False,
    ray: str | None = None,
    **reading: Unpack[LogOptions],
) -> Model:
    """Train on a `Log`, or on any source that `read_interactions` accepts, with its keywords.

    `items` has titles, and the items that have no rows yet. These are ranked by their titles and `text_column`, or by
    `vectors`, the platform's own item vectors. `text_encoder` is the name or directory of a sentence-transformers
    model. `user_features` has numbers and categories for each user, and `exclude` the users to omit.
    `horizon` is the period of the audiences' probabilities. `ray` is the address of a cluster that trains the encoders.

    `replaces` is the file that the model will be saved over, if it exists. The users forgotten in it or in `compare`
    are omitted. A sharp drop in data or accuracy from `compare`, or else from that file, raises unless `allow_drop`.
    """
    registry = get_registry()
    exportable = [name for name, entry in registry.items() if entry.method_type.capabilities.is_exportable]
    if method not in exportable:
        raise build_unknown_name_error("method", method, [name for name in exportable if not registry[name].base])
    estimator = registry.build_method(method, effort, read_config(config).tables)
    seed, torch_device = validate_integer("seed", seed, 0, 2**31), resolve_device(device, ray is not None)
    horizon_days = None if horizon is None else parse_days(horizon, "horizon")
    previous, forgotten = retraining.read_previous_models(
        compare.info if isinstance(compare, Model) else compare, replaces, allow_drop
    )
    executor = create_executor(ray)

    options = validate_options(reading, LogOptions)
    exclusions = [] if exclude is None else [read_user_ids(source, options) for source in split_sources(exclude)]
    logged = read_interactions(data, **reading)
    tables = read_features(logged, options, items, text_column, text_encoder, vectors, user_features, str(torch_device))
    log = _remove_users(tables.add_users(logged), exclusions, forgotten)
    is_logged = find_ids(logged.users, log.users) >= 0 if tables.users is not None else None
    del logged
    summary.require_overlap(log)
    log, features = tables.align_with(log)
    table = summary.summarize_domains(log)
    stalled_domains = log.activity.find_stalled_domains() if log.activity else {}
    if previous:
        retraining.check_data(previous, log, table, stalled_domains)

    training_data = build_training_data(log, horizon_days, features)
    fitted = run_pipeline(estimator, training_data, Resources(torch_device, executor), seed)
    assert isinstance(fitted.scorer, DripScorer)
    assert fitted.adoption is not None
    assert fitted.fallback_popularity is not None
    for warning in summary.collect_warnings(log, fitted.scorer.content_domains):
        log_warning(warning)
    if previous:
        retraining.check_accuracy(previous, fitted.validation)
    table = table.with_columns(is_new=fitted.scorer.new_domains, has_content=fitted.scorer.content_domains)
    metadata = ModelMetadata(
        version=version("driprec"),
        trained_at=datetime.now(UTC).isoformat(timespec="seconds"),
        sources=[file.name for file in log.files[:20]],
        method=method,
        effort=effort,
        seed=seed,
        settings=estimator.model_dump(),
        choices=fitted.choices,
        users=len(log.users),
        domains=[
            DomainRecord(**row, is_stalled=index in stalled_domains if log.activity else None)
            for index, row in enumerate(table.to_dicts())
        ],
        validation=fitted.validation,
        rule=log.rule,
        min_rating=log.min_rating,
        end_day=log.activity.end if log.activity else None,
        horizon_days=fitted.adoption.horizon_days,
        text_columns=tables.text_columns,
        text_encoder=None if text_encoder is None else os.fspath(text_encoder),
        forgotten=forgotten,
        excluded=reduce(HashedIds.add_ids, exclusions, HashedIds()),
    )
    parts = (features.titles, log.users, log.histories, fitted.fallback_popularity, fitted.scorer, fitted.adoption)
    paths = _compute_stored_paths(log, features.titles, metadata.horizon_days)
    state = ModelState(metadata, log.catalog, *parts, paths, fitted.fallback_attribute_logits)
    if tables.users is not None and is_logged is not None:
        state = _drop_unused_attributes(state, tables.users.columns[1:], is_logged)
    return Model(state, (*log.files, *list_source_files(items, vectors, user_features)))


def _drop_unused_attributes(state: ModelState, names: list[str], is_logged: np.ndarray) -> ModelState:
    """Store only the columns that have weights. If there is none, also drop the users who have nothing else."""
    levels, is_used = state.histories.attributes, np.zeros(len(names), bool)
    assert levels is not None
    for table in (
        state.scorer.attribute_logits,
        state.adoption.weights.get(ATTRIBUTE_KEY),
        state.fallback_attribute_logits,
    ):
        if table is not None:
            is_used |= table.any(axis=1)[levels].any(axis=0)
    used_names = list(compress(names, is_used))
    if unused_names := list(compress(names, ~is_used)):
        log_warning(
            f"Not used, because they showed no gain in validation: {', '.join(unused_names)} of `user_features`."
        )
    state = replace(
        state,
        metadata=state.metadata.model_copy(update={"user_features": used_names}),
        histories=replace(state.histories, attributes=levels[:, is_used] if used_names else None),
    )
    return state if used_names else state.select_users(np.flatnonzero(is_logged))


def _compute_stored_paths(log: Log, titles: pl.Series | None, horizon_days: int | None) -> pl.DataFrame:
    """Return the table of `drip paths`, with each path's entry items as a list, and its two periods as columns."""
    paths = compute_paths(log, horizon_days or _PATH_HORIZON_DAYS, _PATH_ACTIVE_DAYS, titles)
    entries = paths.entry_items.group_by("source", "target").agg(entry_items=pl.struct("item", "title", "users"))
    table = paths.table.drop("entry_items", strict=False)
    return table.join(entries, ["source", "target"], "left", maintain_order="left").with_columns(
        horizon_days=pl.lit(paths.horizon_days, pl.Int64), active_within_days=pl.lit(paths.active_within_days, pl.Int64)
    )


def _remove_users(log: Log, exclusions: list[pl.Series], forgotten: HashedIds) -> Log:
    for ids in exclusions:
        # An erased user stays on the list after leaving the log, so only ids of another form are an error.
        is_matched = match_users(ids, log.users, forgotten, "exclude")
        require_match(ids, is_matched, log.users, "exclude", may_be_absent=True)
    is_removed = forgotten.match_ids(log.users)
    if is_removed.any():
        log_warning(f"Omitted {is_removed.sum():,} forgotten user(s).")
    if exclusions:
        ids = pl.concat(exclusions).unique()
        is_excluded = log.users.is_in(ids.implode()).to_numpy()
        log_warning(f"Excluded {is_excluded.sum():,} user(s), of {len(ids):,} listed.")
        is_removed |= is_excluded
    return log.compact_users(~is_removed) if is_removed.any() else log

"""Reads tables of events into a `Log`, and applies its filters and its as-of date."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import polars as pl

from driprec.data.activity import DAY, TriedRule, format_day
from driprec.data.builder import DatasetBuilder
from driprec.data.dataset import Log
from driprec.data.filters import classify_rows, reduce_to_core
from driprec.data.matrix import InteractionMatrix
from driprec.errors import (
    DataError,
    InsufficientDataError,
    ParameterError,
    build_unknown_name_error,
    log_warning,
    validate_integer,
)
from driprec.io.options import LogOptions, validate_options
from driprec.io.reader import read_blocks
from driprec.io.schema import BLOCK_ROWS, ID_ROLES, Block, TableRequest
from driprec.io.sources import expand_sources
from driprec.io.timestamps import parse_day

_BLOCKS_PER_COMPACTION = 24


def read_interactions(*sources: Any, **options: Unpack[LogOptions]) -> Log:
    """Read an interaction log from files, databases or data frames.

    Keywords are those of `LogOptions`. A `Log` is returned unchanged.
    """
    return read_log(sources, options)


def read_measurement_log(data: Any, domains: Iterable[str], since: int, **options: Unpack[LogOptions]) -> Log:
    """Read a log in which the rows of `domains` from the day `since` are never outliers."""
    return read_log([data], options, trusted=(list(domains), since))


def read_log(
    sources: Sequence[Any],
    options: LogOptions,
    trusted: tuple[list[str], int] | None = None,
    block_rows: int = BLOCK_ROWS,
) -> Log:
    reading = validate_options(options, LogOptions)
    if len(sources) == 1 and isinstance(log := sources[0], Log):
        for name, value in options.items():
            if name not in reading and value is not None and value is not False:
                raise ParameterError(
                    f"This log has been read already. Give `{name}` to read_interactions.", name, value
                )
        end = _find_trusted_end(log, trusted)
        return _set_end(log, end) if log.activity and end > log.activity.end else log

    rule = TriedRule.parse(options.get("tried_on"), options.get("lapsed_after"))
    min_rating, as_of = options.get("min_rating"), options.get("as_of")
    if min_rating is not None and not (isinstance(min_rating, Real) and math.isfinite(min_rating)):
        raise ParameterError(f"`min_rating` must be a number, got {min_rating!r}.", "min_rating", min_rating)
    minimums = {
        name: validate_integer(name, options.get(name) or 0, 0, 10**9) for name in ("min_user_rows", "min_item_rows")
    }
    end_day = None if as_of is None else parse_day(as_of, "as_of") + 1
    is_used = {"timestamp": not options.get("ignore_time"), "rating": min_rating is not None, "event": rule.events}
    optional = [role for role in is_used if is_used[role]]
    requests = [
        TableRequest(each, ID_ROLES, optional, reading, block_rows=block_rows)
        for source in sources
        for each in expand_sources(source)
    ]
    if not requests:
        raise ParameterError("No data was given. Give a table with user, item and domain columns.", "data")
    log = _LogReader(rule, min_rating, end_day, block_rows).read_sources(requests)
    log = replace(log, ignores_time=not is_used["timestamp"])
    if rule.lapse_days:
        log.require_activity("`lapsed_after`")
    if end_day is not None:
        log = _apply_as_of(log, end_day)
    elif log.activity:
        end = _find_trusted_end(log, trusted)
        _warn_about_outliers(log, end)
        log = _set_end(log, end)
    return _apply_minimum_counts(log, minimums)


class _LogReader:
    """Passes filtered blocks to a `DatasetBuilder`, and collects the statistics that checks and warnings need."""

    def __init__(self, rule: TriedRule, min_rating: float | None, end_day: int | None, block_rows: int) -> None:
        self._rule, self._min_rating, self._end_day = rule, min_rating, end_day
        self._builder = DatasetBuilder(block_rows * _BLOCKS_PER_COMPACTION)
        self._row_count = self._rated_count = 0
        self._undated_counts: Counter[str] = Counter()
        self._low_rated_counts: Counter[str] = Counter()
        self._events: set[str] = set()
        self._explicit_roles: set[str] = set()

    def read_sources(self, requests: list[TableRequest]) -> Log:
        with ThreadPoolExecutor(1) as executor:  # encodes one block while the next is parsed
            future = executor.submit(lambda: None)
            for request in requests:
                # Distributed jobs write empty part files, so those are accepted within a directory or a glob.
                for block in read_blocks(request, allow_empty=request.source.relative_path is not None):
                    future.result()
                    future = executor.submit(self._add_block, block, request.source.label)
            future.result()
        label = requests[0].source.label
        if not self._row_count:
            raise DataError(f"{label}: it is empty: no row has a user, an item and a domain. Check the export.")
        for role, name in requests[0].explicit_names.items():
            if role in requests[0].roles and role not in self._explicit_roles:
                raise DataError(f"{label}: it has no column {name!r}. Check `{role}_column`.", f"{role}_column", name)
        self._check_events()
        files = tuple(request.source.data for request in requests if isinstance(request.source.data, Path))
        log = replace(self._builder.build_log(), files=files, rule=self._rule, min_rating=self._min_rating)
        self._report_ratings(log)
        if log.activity and (counts := +self._undated_counts):
            log_warning(
                f"{counts.total():,} row(s) have no timestamp and are undated history, first in {next(iter(counts))}."
            )
        return log

    def _add_block(self, block: Block, label: str) -> None:
        rows = block.frame
        self._explicit_roles |= block.spec.explicit_roles
        if rows.is_empty():
            return
        is_history, marks_tried = classify_rows(rows, self._rule.events, self._min_rating)
        self._row_count += len(rows)
        self._undated_counts[label] += rows["timestamp"].null_count() if "timestamp" in rows else len(rows)
        if "event" in rows:
            self._events.update(rows["event"].drop_nulls().unique()[:100])
        if "rating" in rows:
            self._rated_count += rows["rating"].count()
            self._low_rated_counts.update(dict(rows["domain"].filter(~is_history).value_counts().rows()))
        if self._end_day is not None and "timestamp" in rows:
            is_history &= (rows["timestamp"] < self._end_day * DAY).fill_null(True).to_numpy()
        self._builder.add_rows(rows, is_history, marks_tried)

    def _check_events(self) -> None:
        if self._rule.events and not self._events:
            raise DataError("`tried_on` needs events, and the log has none. Give `event_column`.", "tried_on")
        for event in sorted(set(self._rule.events) - self._events):
            raise build_unknown_name_error("event", event, sorted(self._events)[:30], "tried_on")

    def _report_ratings(self, log: Log) -> None:
        if self._min_rating is None:
            return
        setting, counts = f"`min_rating` {self._min_rating:g}", self._low_rated_counts
        if not self._rated_count:
            raise DataError(f"{setting} needs ratings, and the log has none. Give `rating_column`.", "min_rating")
        domains = log.catalog.find_domains(list(counts))
        _require_items(
            log, log.histories, setting, np.bincount(domains, list(counts.values()), log.histories.n_domains)
        )
        unrated_count = self._row_count - self._rated_count
        suffix = f" Kept {unrated_count:,} row(s) with no rating." if unrated_count else ""
        log_warning(f"{setting} removed {counts.total():,} of {self._row_count:,} rows.{suffix}")


def _find_trusted_end(log: Log, trusted: tuple[list[str], int] | None) -> int:
    """Return the log's end day, extended to cover the rows of the `trusted` domains from the `trusted` day."""
    if not (activity := log.activity) or not trusted:
        return activity.end if activity else 0
    is_trusted = np.isin(activity.domains, log.catalog.find_domains(trusted[0])) & (activity.days >= trusted[1])
    return int(activity.days[is_trusted].max(initial=activity.end - 1)) + 1


def _warn_about_outliers(log: Log, end: int) -> None:
    assert log.spellings is not None
    outliers = log.spellings.filter(pl.col("day") >= end).sort("day", "name")
    if len(days := outliers["day"].unique(maintain_order=True)):
        dates = ", ".join(map(format_day, days[:5])) + (f" and {len(days) - 5} more" if len(days) > 5 else "")
        log_warning(
            f"Outlying rows dated {dates} do not move the as-of date from {format_day(end - 1)}. There are "
            f"{outliers['row_count'].sum():,}, first in {outliers['name'][0]!r}. To set the date, give `as_of`."
        )


def _set_end(log: Log, end: int) -> Log:
    """Clip later timestamps to the last second before the day `end`. Later rows still make their domains tried."""
    activity, histories = replace(log.require_activity("`as_of`"), end=end), log.histories
    assert histories.first_time is not None
    assert histories.last_time is not None
    first_time, last_time = (np.minimum(times, end * DAY - 1) for times in (histories.first_time, histories.last_time))
    if log.rule.lapse_days:
        tried = activity.find_tried(end, log.rule.lapse_days) | activity.find_active(end, np.inf)
        histories = replace(histories, tried=tried)
    return replace(log, activity=activity, histories=replace(histories, first_time=first_time, last_time=last_time))


def _apply_as_of(log: Log, end: int) -> Log:
    """The reader has excluded the rows from the day `end` from the history. Of those, only `tried` remains."""
    log = _set_end(log, end)
    activity = log.require_activity("`as_of`").truncate_at(end)
    if not log.histories.matrix.nnz:
        raise ParameterError(f"No row is dated on or before `as_of` {format_day(end - 1)}.", "as_of")
    return replace(log, activity=activity).compact_users(np.ones(len(log.users), bool))


def _apply_minimum_counts(log: Log, minimums: dict[str, int]) -> Log:
    setting = " with ".join(f"`{name}` {minimum}" for name, minimum in minimums.items() if minimum > 1)
    if not setting:
        return log

    def select_interactions(data: InteractionMatrix) -> np.ndarray:
        is_active_user = np.repeat(data.sizes >= minimums["min_user_rows"], data.sizes)
        return is_active_user & (data.count_item_users() >= minimums["min_item_rows"])[data.matrix.indices]

    before, after = log.histories, reduce_to_core(log.histories, select_interactions)
    _require_items(log, after, setting, before.counts.sum(axis=0))
    log = replace(log, histories=after, filtered_by_count=True).compact_users(np.ones(len(log.users), bool))
    log_warning(
        f"{setting} removed {before.matrix.nnz - after.matrix.nnz:,} of {before.matrix.nnz:,} interactions, with "
        f"{before.n_items - log.histories.n_items:,} item(s) and the whole history of "
        f"{np.count_nonzero(before.sizes) - np.count_nonzero(after.sizes):,} user(s)."
    )
    return log


def _require_items(log: Log, histories: InteractionMatrix, setting: str, counts_before: np.ndarray) -> None:
    for domain in np.flatnonzero((counts_before > 0) & ~histories.seen.any(axis=0)):
        raise InsufficientDataError(
            f"{setting} empties the domain {log.catalog.domains[domain]!r}: {int(counts_before[domain]):,} row(s) "
            "before, 0 after. Decrease it, or omit that domain."
        )

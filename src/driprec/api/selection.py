"""Parses `users`, `history` and `exclude` into a `UserSelection`."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from driprec.api.exclusions import check_user_list, split_sources
from driprec.data.activity import DAY, find_as_of_day, format_day
from driprec.data.dataset import Catalog, check_id_spellings, find_ids
from driprec.data.filters import classify_rows
from driprec.data.matrix import InteractionMatrix, build_interaction_matrix
from driprec.errors import DataError, FileError, ParameterError, log_warning
from driprec.io.options import ReadOptions
from driprec.io.reader import read_table
from driprec.io.timestamps import parse_day
from driprec.io.values import MAX_ID_BYTES
from driprec.runtime.hashed_ids import HashedIds
from driprec.runtime.selection import UserSelection
from driprec.runtime.state import ModelState

ANONYMOUS = ""
"""The user id of a history with no user column. The reader never returns an empty id."""
_MIN_CONTINUING_USERS = 30


def parse_selection(
    state: ModelState, users: Any, history: Any, everyone: bool, as_of: str | date | None, options: ReadOptions
) -> UserSelection:
    """Select `users`; else the users of `history`, plus the stored users if `everyone`; else the stored users.

    The control group of `users` is skipped. Each treated row of a campaign file is an entry, restricted to its domain.
    """
    ids, invitations = (None, None) if users is None else _read_recipients(users, options)
    selection = _select_users(state, ids, history, everyone, as_of, options)
    if invitations is None:
        return selection
    domain_indices = {
        name: state.catalog.get_domain_index(name) for name in invitations["domain"].drop_nulls().unique()
    }
    target_domains = invitations["domain"].replace_strict(domain_indices, default=-1, return_dtype=pl.Int64)
    selection = selection.select_users(_find_unsorted_ids(selection.ids, invitations["user"]))
    return replace(selection, target_domains=target_domains.to_numpy())


def parse_candidates(
    state: ModelState, users: Any, history: Any, exclude: Any, as_of: str | date | None, options: ReadOptions
) -> UserSelection:
    """Select the distinct users whom a campaign may invite."""
    ids = None if users is None else _read_recipients(users, options)[0]
    selection = _select_users(state, ids, history, True, as_of, options)
    if ANONYMOUS in selection.ids:
        raise DataError("`history` has no user column, so it selects no user to invite. Add one.", "history")
    is_removed = np.zeros(len(selection), bool)
    is_new = selection.rows < 0
    is_removed[is_new] = _match_removed(state.metadata.removed_users, selection.ids.filter(is_new))
    if exclude is not None:
        excluded_ids = parse_user_list(state, exclude, selection.ids, "exclude", options)
        is_excluded = selection.ids.is_in(excluded_ids.implode()).to_numpy()
        log_warning(f"The exclusion list of {len(excluded_ids):,} user(s) removed {is_excluded.sum():,}.")
        is_removed |= is_excluded
    return selection.select_users(np.flatnonzero(~is_removed)) if is_removed.any() else selection


def parse_user_list(
    state: ModelState, source: Any, selected_ids: pl.Series | None, parameter: str, options: ReadOptions
) -> pl.Series:
    """Return the distinct ids of an opt-out or deletion list. Raise if it would not take effect."""
    parts = [read_user_ids(part, options) for part in split_sources(source)]
    for ids in parts:
        check_user_list(state, ids, selected_ids, parameter)
    return pl.concat(parts).unique(maintain_order=True)


def read_user_ids(source: Any, options: ReadOptions) -> pl.Series:
    """Return the distinct ids of a list of ids or a table. A missing header or an empty id is an error."""
    users = _normalize_user_source(source)
    if isinstance(users, pl.Series):
        return users
    return read_table(users, ["user"], (), options, skip_incomplete=False)["user"].unique(maintain_order=True)


def is_record_list(source: Any) -> bool:
    return isinstance(source, list | tuple) and all(isinstance(row, Mapping) for row in source)


def _is_plain_id(value: Any) -> bool:
    """Whether the reader would return `value` unchanged."""
    return (
        isinstance(value, str)
        and 0 < len(value) <= MAX_ID_BYTES // 4
        and value.isprintable()
        and value == value.strip()
        and "E+" not in value.upper()
    )


def _match_removed(removed_users: HashedIds, ids: pl.Series) -> np.ndarray:
    is_removed = removed_users.match_ids(ids)
    if is_removed.any():
        log_warning(f"Skipped {is_removed.sum():,} user(s) who were forgotten, or excluded from the fit.")
    return is_removed


def _normalize_user_source(source: Any) -> Any:
    """Return distinct ids as a series if `source` is a list that needs no parsing; else a source for the reader."""
    if isinstance(source, str) and re.fullmatch(r"[\w-]{2,}", source) and not Path(source).exists():
        raise FileError(f"The file {source} does not exist. For one user, pass a list: [{source!r}].", value=source)
    if isinstance(source, Iterable) and not isinstance(source, str | Mapping) and not hasattr(source, "columns"):
        source = source.to_pylist() if hasattr(source, "to_pylist") else list(source)
        if all(map(_is_plain_id, source)):
            return pl.Series("user", list(dict.fromkeys(source)), pl.String)
        if not any(isinstance(entry, os.PathLike | Mapping | list) or hasattr(entry, "columns") for entry in source):
            source = [{"user": user} for user in source]
    return source


def _read_recipients(source: Any, options: ReadOptions) -> tuple[pl.Series, pl.DataFrame | None]:
    """Return the distinct ids outside the control group and, for a campaign file, its (user, domain) rows."""
    users = _normalize_user_source(getattr(source, "table", source) if is_dataclass(source) else source)
    if isinstance(users, pl.Series):
        return users, None
    table = read_table(users, ["user"], ["group", "campaign", "domain"], options, allow_empty=True)
    if "group" in table and len(control_ids := table.filter(group="control")["user"].unique()):
        log_warning(f"Skipped {len(control_ids):,} user(s) of the control group.")
        table = table.filter(~table["user"].is_in(control_ids.implode()))
    invitations = None
    if "campaign" in table and "domain" in table:
        invitations = table.select("user", domain=pl.when(pl.col("campaign").is_not_null()).then("domain"))
        invitations = invitations.unique(maintain_order=True)
    return table["user"].unique(maintain_order=True), invitations


def _select_users(
    state: ModelState,
    ids: pl.Series | None,
    history: Any,
    everyone: bool,
    as_of: str | date | None,
    options: ReadOptions,
) -> UserSelection:
    day = _parse_as_of(state, as_of)
    if history is None:
        if ids is not None:
            return UserSelection(ids, find_users(state, ids), day)
        if state.users.is_empty():
            raise ParameterError("This model stores no users. Pass their interactions as `history`.", "history")
        return UserSelection(state.users, np.arange(len(state.users)), day)
    table = _read_history(state, history, ids, options)
    check_id_spellings(table["user"], state.users, "user")
    if as_of is None and "timestamp" in table:
        day = _advance_day(state, table, day)
    if ids is None:
        ids = table["user"].unique(maintain_order=True)
        # A batch of every user omits those whom the fit excluded too. Held-out users can still be served alone.
        if removed_users := state.metadata.removed_users if everyone else state.metadata.forgotten:
            ids = ids.filter(~_match_removed(removed_users, ids))
        if everyone:
            ids = pl.concat([state.users, ids.filter(find_ids(state.users, ids) < 0)])
    user_indices = _find_unsorted_ids(ids, table["user"])
    if not (is_selected := user_indices >= 0).all():
        table, user_indices = table.filter(is_selected), user_indices[is_selected]
    added = build_history_matrix(state, table, user_indices, len(ids), day) if len(table) else None
    return UserSelection(ids, find_users(state, ids), day, added)


def find_users(state: ModelState, ids: pl.Series) -> np.ndarray:
    """Return each user's row, or −1. Raise if one is unknown only because it is written as 7.0 for 7."""
    rows = find_ids(state.users, ids)
    if np.count_nonzero(rows < 0):
        check_id_spellings(ids, state.users, "user")
    return rows


def _parse_as_of(state: ModelState, as_of: str | date | None) -> int:
    """Return the first day after `as_of`, or after the model's as-of date."""
    end_day = state.metadata.end_day
    if as_of is None:
        return end_day or 0
    if end_day is None:
        raise ParameterError("`as_of` requires a model that was fitted on a log with timestamps.", "as_of", as_of)
    if (day := parse_day(as_of, "as_of") + 1) < end_day:
        raise ParameterError(
            f"`as_of` is {as_of}, which precedes the model's as-of date, {format_day(end_day - 1)}.", "as_of", as_of
        )
    return day


def _advance_day(state: ModelState, history: pl.DataFrame, day: int) -> int:
    """Return the day after the as-of date of `history` if it continues the model's log, and otherwise `day`.

    It must have half of the log's rate. After an excerpt, all other users would appear to have been inactive.
    """
    later_rows = history.filter(pl.col("timestamp") >= day * DAY)
    if later_rows["user"].n_unique() < _MIN_CONTINUING_USERS:
        return day
    earlier_times = state.histories.last_time
    if state.users.is_empty() or earlier_times is None:
        earlier_times = history["timestamp"].filter(history["timestamp"] < day * DAY).to_numpy()
    end = find_as_of_day(later_rows["timestamp"].to_numpy() // DAY) + 1
    earlier_count = np.count_nonzero(earlier_times >= (2 * day - end) * DAY)
    return end if 0 < earlier_count <= 2 * len(later_rows) else day


def _find_unsorted_ids(ids: pl.Series, query_ids: pl.Series) -> np.ndarray:
    """Return the index in the distinct `ids` of each of `query_ids`, or −1."""
    if len(ids) <= 1:
        return find_ids(ids, query_ids)
    order = ids.arg_sort()
    return np.append(order.to_numpy().astype(np.int64), -1)[find_ids(ids[order], query_ids)]


def _read_history(state: ModelState, source: Any, ids: pl.Series | None, options: ReadOptions) -> pl.DataFrame:
    """A list of dicts with no user column is the history of the one user in `ids`, or of `ANONYMOUS`."""
    metadata = state.metadata
    is_used = {"timestamp": metadata.end_day, "event": metadata.rule.events or None, "rating": metadata.min_rating}
    optional_roles = [role for role, setting in is_used.items() if setting is not None]
    if is_record_list(source):
        table = read_item_rows(source, ["user", *optional_roles], options)
        if "user" not in table:
            if ids is not None and len(ids) != 1 and source:
                raise DataError(f"`history` has no user column, but `users` has {len(ids)} ids. Add one.", "history")
            user = ids[0] if ids is not None and len(ids) else ANONYMOUS
            return table.hstack([pl.Series("user", [user] * len(table), pl.String)])
        if not table["user"].has_nulls():
            return table
    return read_table(source, ["user", "item", "domain"], optional_roles, options, allow_empty=True)


def read_item_rows(
    source: Any,
    optional_roles: list[str],
    options: ReadOptions,
    allow_empty: bool = False,
    skip_incomplete: bool = True,
) -> pl.DataFrame:
    """Read a table with `domain` and `item`. Dicts of only these two plain ids bypass the reader's fixed cost."""
    if not options and is_record_list(source) and all(map(_is_plain_item, source)):
        return build_item_table([row["domain"] for row in source], [row["item"] for row in source])
    return read_table(
        source, ["domain", "item"], optional_roles, options, allow_empty=allow_empty, skip_incomplete=skip_incomplete
    )


def _is_plain_item(row: Mapping[str, Any]) -> bool:
    return row.keys() == {"domain", "item"} and all(map(_is_plain_id, row.values()))


def build_item_table(domains: list[str], items: list[str]) -> pl.DataFrame:
    return pl.DataFrame([pl.Series("domain", domains, pl.String), pl.Series("item", items, pl.String)])


def find_items(catalog: Catalog, table: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """As `Catalog.find_items`, but raise if an item is unknown only because 7.0 and 7 are different ids."""
    domains, items = catalog.find_items(table)
    for domain in set(domains[items < 0].tolist()) - {-1}:
        start, stop = catalog.offsets[domain : domain + 2].tolist()
        check_id_spellings(table["item"].filter((domains == domain) & (items < 0)), catalog.items[start:stop], "item")
    return domains, items


def build_history_matrix(
    state: ModelState, history: pl.DataFrame, user_indices: np.ndarray, user_count: int, day: int
) -> InteractionMatrix:
    """Translate history rows into indices, applying the model's event, lapse and rating rules.

    `user_indices` gives each row's user. A row with no timestamp, or on or after `day`, is dated just before `day`.
    """
    rule = state.metadata.rule
    domains, items = find_items(state.catalog, history)
    marks_tried, is_stored = domains >= 0, items >= 0
    if not marks_tried.all():
        names = history["domain"].filter(~marks_tried)
        log_warning(
            f"Ignored {len(names):,} history row(s) in domains that the model does not know, such as {names[0]!r}. "
            f"It knows {', '.join(state.catalog.domains)}."
        )
    if unknown_count := np.count_nonzero(marks_tried & ~is_stored):
        log_warning(
            f"{unknown_count:,} history row(s) have items that the model does not know. Their domains still count."
        )
    times = np.full(len(history), day * DAY - 1)
    if "timestamp" in history:
        timestamps = history["timestamp"].to_numpy()  # NaN where null
        if later_count := np.count_nonzero(timestamps > times):
            log_warning(
                f"{later_count:,} history row(s) are dated up to {format_day(int(np.nanmax(timestamps)) // DAY)}, and "
                f"count as rows of the as-of date, {format_day(day - 1)}. `as_of` sets that date."
            )
        times = np.fmin(timestamps, times).astype(np.int64)
    has_rating, has_event = classify_rows(history, rule.events, state.metadata.min_rating)
    if not has_event.all():
        events = ", ".join(map(repr, history["event"].filter(~has_event).unique().sort()[:5]))
        log_warning(f"History rows of {events} do not make a domain tried, which takes {rule}.")
    is_stored &= has_rating
    marks_tried &= has_event
    if rule.lapse_days:
        marks_tried &= times >= (day - rule.lapse_days) * DAY
    tried = np.zeros((user_count, len(state.catalog.domains)), bool)
    tried[user_indices[marks_tried], domains[marks_tried]] = True
    times = times[is_stored]
    return build_interaction_matrix(
        user_indices[is_stored], items[is_stored], state.catalog.offsets, tried, (times, times)
    )

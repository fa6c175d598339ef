"""Translates validated HTTP bodies into the typed request that Python builds, and renders the results."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import polars as pl
from scipy.special import expit

from driprec.api.exclusions import find_denied_items
from driprec.api.request import ItemFilters, build_item_filters, build_request
from driprec.api.selection import ANONYMOUS, build_history_matrix, build_item_table, find_users
from driprec.data.matrix import build_binary_csr
from driprec.io.timestamps import parse_timestamp
from driprec.runtime.ranking import rank_batch, render_frame
from driprec.runtime.request import Request
from driprec.runtime.selection import UserSelection
from driprec.runtime.state import BASES, HISTORY, ModelState
from driprec.server.metrics import LISTS
from driprec.server.reloader import ServingSnapshot
from driprec.server.schema import Item, Preference, PreferencesResponse, Query, UserQuery


def rank_queries(snapshot: ServingSnapshot, queries: Sequence[Query]) -> list[bytes]:
    """Return a JSON array for each of `queries`, which have the same `batch_key`."""
    lists = rank_batch(snapshot.state, _build_request(snapshot, queries), 0, len(queries))
    frame = render_frame(snapshot.state, lists)
    spans = list(pairwise(lists.entries.users.searchsorted(np.arange(len(queries) + 1)).tolist()))
    for start, stop in spans:
        LISTS["empty" if start == stop else BASES[lists.bases[start]]].inc()
    return [frame.slice(start, stop - start).write_json().encode() for start, stop in spans]


def build_selection(state: ModelState, queries: Sequence[UserQuery]) -> UserSelection:
    """Return one entry for each query, so that two queries for the same user are independent."""
    ids = pl.Series("user", [query.user or ANONYMOUS for query in queries], pl.String)
    day, added = state.metadata.end_day or 0, None
    if rows := [row for query in queries for row in query.history or ()]:
        history = _convert_items(rows)
        timestamps = [parse_timestamp(row.timestamp) for row in rows]
        if state.metadata.end_day is not None and any(timestamps):
            history = history.hstack([pl.Series("timestamp", timestamps, pl.Int64)])
        if state.metadata.rule.events and any(row.event for row in rows):
            history = history.hstack([pl.Series("event", [row.event for row in rows], pl.String)])
        user_indices = np.arange(len(queries)).repeat([len(query.history or ()) for query in queries])
        added = build_history_matrix(state, history, user_indices, len(queries), day)
    return UserSelection(ids, find_users(state, ids), day, added)


def _build_request(snapshot: ServingSnapshot, queries: Sequence[Query]) -> Request:
    """Intersect the queries' rules with the server's allow and deny files."""
    first, catalog, filters = queries[0], snapshot.state.catalog, snapshot.filters
    if first.allow is not None:
        allowed = build_item_filters(catalog, _convert_items(first.allow), None).allowed
        filters = replace(filters, allowed=allowed if filters.allowed is None else allowed & filters.allowed)
    rules = (first.k, first.domains, first.max_per_domain, first.min_per_domain, first.weights, first.explain)
    request = build_request(catalog, build_selection(snapshot.state, queries), filters, *rules)
    if not (deny_rows := [row for query in queries for row in query.deny or ()]):
        return request
    items = find_denied_items(catalog, _convert_items(deny_rows))
    indptr = np.flatnonzero(items >= 0).searchsorted(np.cumsum([0, *(len(query.deny or ()) for query in queries)]))
    excluded = build_binary_csr(items[items >= 0], indptr, len(catalog.items))
    excluded.sum_duplicates()
    if request.rules.excluded is not None:
        excluded += request.rules.excluded
    return replace(request, rules=replace(request.rules, excluded=excluded))


def _convert_items(rows: Sequence[Item]) -> pl.DataFrame:
    return build_item_table([row.domain for row in rows], [row.item for row in rows])


def compute_preferences(snapshot: ServingSnapshot, query: UserQuery) -> PreferencesResponse:
    state, catalog = snapshot.state, snapshot.state.catalog
    selection = build_selection(state, [query])
    # A list of each untried domain's best item contains each domain's probability.
    request = build_request(catalog, selection, ItemFilters(), len(catalog.domains), max_per_domain=1)
    entries = rank_batch(state, request, 0, 1).entries
    probabilities = dict(zip(catalog.item_domains[entries.items], np.exp(entries.domain_scores), strict=True))
    batch = selection.build_batch(state, 0, 1)
    tried, scores = batch.histories.tried[0], state.score_adoption(batch.histories, batch.rows, selection.day)[0]
    can_adopt = ~tried & (selection.rows[0] >= 0 or tried.any() or batch.histories.seen.any())
    has_history = state.drop_new_domains(batch.histories).seen.any()
    return PreferencesResponse(
        model=snapshot.name,
        basis=BASES[HISTORY if has_history else state.find_fallback_bases(batch.histories)[0]],
        horizon_days=state.metadata.horizon_days,
        domains=[
            Preference(
                domain=name,
                tried=tried[index],
                preference=probabilities.get(index),
                adoption_score=score if can_adopt[index] else None,
                adoption_probability=expit(score) if can_adopt[index] and state.has_forecast(index) else None,
            )
            for index, (name, score) in enumerate(zip(catalog.domains, scores, strict=True))
        ],
    )

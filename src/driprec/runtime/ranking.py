"""Executes a `Request` in batches of users, and renders the result arrays as frames."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from driprec.errors import log_warning
from driprec.parallel.executor import LOCAL_EXECUTOR, Executor
from driprec.runtime.request import Request
from driprec.runtime.rules import get_seen_items
from driprec.runtime.state import BASES, FALLBACK, ModelState
from driprec.runtime.topk import TopKResult, find_top_k
from driprec.utils.progress import track_progress

REASON_COUNT = 3
MAX_BATCH_USERS, MAX_BATCH_ROWS = 8192, 250_000
_MAX_SHORT_LENGTH = 100
_BASES = pl.Series("basis", BASES)
_OUTCOME_MESSAGES = (
    "had no usable history, and got the popular list",
    "have tried every domain asked for, and got no list",
    "got no list, because the rules left them no item",
)


@dataclass(frozen=True)
class RankedLists:
    """The lists of one batch. `bases` and `reasons` are aligned with the arrays of `entries`."""

    ids: pl.Series
    entries: TopKResult
    bases: np.ndarray
    """Indices in `BASES`."""
    reasons: np.ndarray | None
    """Entries × `REASON_COUNT` indices of the history items that explain each entry, padded with −1."""
    outcome_counts: tuple[int, int, int]
    """Users who got a fallback list, who had no eligible domain, and who had no eligible item."""


def iter_list_frames(
    state: ModelState, request: Request, executor: Executor = LOCAL_EXECUTOR
) -> Iterator[pl.DataFrame]:
    """Yield at least one frame, and then log how many users got a fallback list or no list."""
    size = min(MAX_BATCH_USERS, MAX_BATCH_ROWS // request.k)
    starts, totals = range(0, max(1, len(request.selection)), size), Counter[str]()
    batches = executor.map_batches(partial(_build_batch_frame, state, request, size), starts)
    for _, (frame, outcome_counts) in zip(track_progress(starts, "Ranking"), batches, strict=True):
        if any(outcome_counts):
            totals.update(dict(zip(_OUTCOME_MESSAGES, outcome_counts, strict=True)))
        yield frame
    for message, count in totals.items():
        if count:
            log_warning(f"{count:,} user(s) {message}.")


def _build_batch_frame(
    state: ModelState, request: Request, size: int, start: int
) -> tuple[pl.DataFrame, tuple[int, int, int]]:
    lists = rank_batch(state, request, start, size)
    return render_frame(state, lists), lists.outcome_counts


def rank_batch(state: ModelState, request: Request, start: int, size: int) -> RankedLists:
    """Rank the entries of `request.selection` from index `start` to `start + size`."""
    batch, rules = request.selection.build_batch(state, start, size), request.rules
    histories, eligible_domains = state.drop_new_domains(batch.histories), ~batch.histories.tried & request.domains
    if request.selection.target_domains is not None:
        targets = request.selection.target_domains[start : start + size, None]
        eligible_domains &= (targets < 0) | (targets == np.arange(histories.n_domains))
    excluded = get_seen_items(batch.histories, eligible_domains)
    if rules.excluded is not None:
        denied = rules.excluded if size >= len(request.selection) else rules.excluded[start : start + size]
        excluded = denied if excluded is None else denied + excluded
    rules = rules if excluded is None else replace(rules, excluded=excluded)

    has_history = histories.sizes > 0
    entries = find_top_k(state.scorer, histories, batch.rows, eligible_domains & has_history[:, None], request.k, rules)
    bases, is_complete = state.item_bases.take(entries.items), len(entries.items) == len(has_history) * request.k
    if not is_complete and not has_history.all():
        fallback_domains = eligible_domains & ~has_history[:, None]
        fallback_entries = find_top_k(state.fallback, histories, batch.rows, fallback_domains, request.k, rules)
        entries = TopKResult.concatenate([entries, fallback_entries])
        fallback_bases = state.find_fallback_bases(histories)[entries.users]
        bases = np.where(has_history[entries.users], state.item_bases[entries.items], fallback_bases)

    reasons = None
    if request.explain:
        reasons, is_learned = np.full((len(bases), REASON_COUNT), -1), (bases != FALLBACK) & has_history[entries.users]
        weights = eligible_domains * (1 if rules.weights is None else rules.weights)
        reasons[is_learned] = state.explainer.find_reasons(
            histories, weights, entries.users[is_learned], entries.items[is_learned], REASON_COUNT
        )

    outcome_counts = (0, 0, 0)
    if not is_complete:
        has_list = np.bincount(entries.users, minlength=len(has_history)) > 0
        list_count, eligible_count = int(has_list.sum()), int(eligible_domains.any(axis=1).sum())
        fallback_count = int((has_list & ~has_history).sum())
        outcome_counts = (fallback_count, len(has_history) - eligible_count, eligible_count - list_count)
    return RankedLists(batch.ids, entries, bases, reasons, outcome_counts)


def render_frame(state: ModelState, lists: RankedLists) -> pl.DataFrame:
    entries = lists.entries
    # Indexing by a UInt32 series is 25 times as fast as `gather`, which starts the query engine.
    users, items, bases = (_build_series("", part, pl.UInt32) for part in (entries.users, entries.items, lists.bases))
    domain, item, *title = (values[items].alias(name) for name, values in state.descriptions.items())
    columns = [
        _build_series("rank", entries.ranks, pl.Int64),
        domain,
        item,
        _build_series("score", np.exp(entries.scores), pl.Float64),
        _build_series("domain_probability", np.exp(entries.domain_scores), pl.Float64),
        _build_series("item_probability", np.exp(entries.scores - entries.domain_scores), pl.Float64),
        _BASES[bases],
        *title,
    ]
    for number, reason_items in enumerate(() if lists.reasons is None else lists.reasons.T, 1):
        indices = pl.Series([None if index < 0 else index for index in reason_items.tolist()], dtype=pl.UInt32)
        columns += [values[indices].alias(f"reason_{number}_{name}") for name, values in state.descriptions.items()]
    return lists.ids[users].to_frame("user").hstack(columns, in_place=True)


def _build_series(name: str, values: np.ndarray, dtype: type[pl.DataType]) -> pl.Series:
    """Polars converts a short list faster than an array."""
    return pl.Series(name, values.tolist() if len(values) <= _MAX_SHORT_LENGTH else values, dtype)

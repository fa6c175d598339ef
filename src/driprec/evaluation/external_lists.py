"""Lists from another system, scored like a method's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from driprec.data.activity import format_day
from driprec.data.dataset import find_ids
from driprec.data.matrix import concatenate_ranges, find_item_domains
from driprec.data.splitting import Holdout
from driprec.errors import DataError, log_warning
from driprec.evaluation.protocol import Protocol
from driprec.evaluation.scoring import Run, pool_runs, score_lists
from driprec.io.options import ReadOptions
from driprec.io.reader import read_table
from driprec.io.timestamps import parse_day
from driprec.runtime.rules import compute_group_ranks
from driprec.runtime.topk import TopKResult


def score_external_lists(name: str, source: Any, protocols: Sequence[Protocol], options: ReadOptions) -> Run:
    """Rows are ordered by `rank`, else by `score`, else as in the table. `split_at` assigns a row to one date."""
    table = read_table(source, ["user", "domain", "item"], ["rank", "score", "split_at"], options)
    if column := next((role for role in ("rank", "score") if role in table), None):
        table = table.sort(column, descending=column == "score", nulls_last=True, maintain_order=True)
    has_dates = "split_at" in table and protocols[0].date is not None
    if has_dates:
        dates = {text: format_day(parse_day(text, "lists")) for text in table["split_at"].drop_nulls().unique()}
        table = table.with_columns(pl.col("split_at").replace(dates))
    elif len(protocols) > 1:  # one list for all dates would be scored on rows that it was built from
        message = f"With several dates, `lists` {name!r} needs a column split_at that has the date of each row."
        raise DataError(message, "lists", name)
    runs = []
    for protocol in protocols:
        lists = ExternalLists(table.filter(split_at=protocol.date) if has_dates else table, protocol)
        lists.check_coverage(name, protocol)
        runs.append(score_lists(name, 0, lists.rank_holdout, protocol.holdout, protocol.log.catalog.domains))
    return pool_runs(runs)


class ExternalLists:
    """Unknown items and items of tried domains are skipped, and later entries move up."""

    def __init__(self, table: pl.DataFrame, protocol: Protocol) -> None:
        rows, (domains, items) = find_ids(protocol.log.users, table["user"]), protocol.log.catalog.find_items(table)
        is_first = pl.DataFrame({"row": rows, "item": items}).to_struct().is_first_distinct().to_numpy()
        entries = np.flatnonzero((rows >= 0) & (items >= 0) & is_first)
        entries = entries[rows[entries].argsort(kind="stable")]
        self.rows, self.domains, self.items = rows[entries], domains[entries], items[entries]

    def rank_holdout(self, holdout: Holdout, k: int) -> TopKResult:
        starts, stops = (self.rows.searchsorted(holdout.rows, side) for side in ("left", "right"))
        entries, users = concatenate_ranges(starts, stops - starts), np.arange(len(starts)).repeat(stops - starts)
        is_eligible = holdout.eligible_domains[users, self.domains[entries]]
        users, items = users[is_eligible], self.items[entries[is_eligible]]
        is_top = compute_group_ranks(users) < k
        return TopKResult(users[is_top], items[is_top], *np.zeros((2, is_top.sum())))

    def check_coverage(self, name: str, protocol: Protocol) -> None:
        ground_truth, subject = protocol.holdout.ground_truth, f"`lists` {name!r}"
        subject += f" at {protocol.date}" if protocol.date else ""
        lists = self.rank_holdout(protocol.holdout, len(self.items))
        if not len(lists.users):
            message = f"{subject} has no known item of an untried domain for any scored user. Check the ids."
            raise DataError(message, "lists", name)
        if not ground_truth.seen[lists.users, find_item_domains(lists.items, ground_truth.offsets)].any():
            raise DataError(
                f"{subject} avoids every domain that is scored, as lists built from the full log do. Build them from "
                "the split's training rows, or from the rows before the backtest's date.",
                "lists",
                name,
            )
        if n_missing := ground_truth.n_users - len(np.unique(lists.users)):
            log_warning(f"{subject} has no entry for {n_missing:,} of the {ground_truth.n_users:,} users, who score 0.")

"""Adoption paths: how often, how soon and through which items the users of one domain enter another.

`fit` stores them in each model, so computing them uses bounded memory and imports no statistics library.
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from driprec.data.activity import DAY, UNDATED_DAY, DomainActivity, format_day
from driprec.data.dataset import Catalog, Log
from driprec.data.matrix import InteractionMatrix
from driprec.errors import InsufficientDataError
from driprec.reporting.result import Result, TextTable, format_rows

if TYPE_CHECKING:
    from driprec.reporting.plots import Plot

NEVER = np.iinfo(np.int32).max
"""The adoption day of a user who has not adopted."""
_BATCH_SIZE = 2**18
_Z = NormalDist().inv_cdf(0.975)
_ENTRY_ITEM_COUNT = 3
_ENTRY_SCHEMA = pl.Schema(dict.fromkeys(("source", "target", "item", "title"), pl.String) | {"users": pl.Int64})


@dataclass(frozen=True, repr=False)
class AdoptionPaths(Result):
    """Aggregates only: no user ids. Without timestamps, `table` has overlaps and the other fields are empty."""

    table: pl.DataFrame
    """One row for each source and target domain, in descending order of `left_to_invite` times the rate."""
    entry_items: pl.DataFrame
    """The commonest first items of each path's adopters."""
    as_of: str | None = None
    horizon_days: int | None = None
    active_within_days: int | None = None

    @property
    def summary(self) -> str:
        caveat = "These are associations, not effects: only a campaign with a control group shows what a message adds."
        if self.as_of is None:
            return f"The log has no timestamps, so these are overlaps between domains, not adoption rates.\n{caveat}"
        if not self.table["rate"].count():
            return (
                f"No user has been followed for {self.horizon_days} days, so there are no rates. "
                f"Give a shorter `horizon`.\n{caveat}"
            )
        top = self.table.row(0, named=True)
        return (
            f"The largest opportunity is from {top['source']} to {top['target']}: {top['left_to_invite']:,} active "
            f"users are left to invite.\nWithin {self.horizon_days} days of starting {top['source']}, "
            f"{top['rate']:.1%} of users have gone on to {top['target']}.\n{caveat}"
        )

    @property
    def plots(self) -> dict[str, Plot]:
        from driprec.campaigns.plots import build_heat_map, build_overlap_plot

        if self.as_of is None:
            return {"heat_map": build_overlap_plot(self.table)}
        return {"heat_map": build_heat_map(self.table, "rate", f"Adoption within {self.horizon_days} days")}

    def to_frame(self) -> pl.DataFrame:
        return self.table

    def to_dict(self) -> dict[str, Any]:
        return {
            "summary": self.summary,
            "as_of": self.as_of,
            "horizon_days": self.horizon_days,
            "active_within_days": self.active_within_days,
            "paths": self.table.to_dicts(),
            "entry_items": self.entry_items.to_dicts(),
        }

    def format_table(self) -> TextTable:
        templates = {"Path": "{source} → {target}", "Left to invite": "{left_to_invite:,}"}
        if self.as_of is None:
            templates |= {"Overlap": "{overlap:.1%}", "Ratio": "{ratio:.2f}", "Shared users": "{shared_users:,}"}
        else:
            templates |= {"Rate": "{rate:.1%}", "95% interval": "{rate_low:.1%} to {rate_high:.1%}"}
            templates |= {"Ratio": "{ratio:.2f}", "Median days": "{median_days}", "Entry items": "{entry_items}"}
        return format_rows(self.table, templates)

    def render_html(self) -> str:
        from driprec.reporting.pages import render_page

        return render_page("driprec.campaigns", "paths.html", result=self)


def compute_paths(log: Log, horizon_days: int, active_within_days: int, titles: pl.Series | None) -> AdoptionPaths:
    """`titles` has a title or null for each item of the catalogue."""
    catalog, tried, activity = log.catalog, log.histories.tried, log.activity
    if len(catalog.domains) < 2:
        raise InsufficientDataError(f"Paths need at least two domains, and the log has only {catalog.domains[0]}.")
    if activity is None:
        columns = _compute_overlaps(tried)
        return AdoptionPaths(_build_table(catalog, columns, "overlap"), pl.DataFrame(schema=_ENTRY_SCHEMA))

    entry_times, entries = _find_entries(log.histories, activity)
    cohorts, entry_frames = [], []
    for source in range(len(catalog.domains)):
        counts, is_adopter = _follow_cohort(entry_times, entry_times[:, source], activity.end, horizon_days)
        cohorts.append(estimate_adoption(counts))
        entry_frames.append(_count_entry_items(catalog, titles, source, entries, is_adopter))
    counts, _ = _follow_cohort(entry_times, entry_times.min(axis=1), activity.end, horizon_days)
    base_rates = estimate_adoption(counts)["rate"]

    is_active = activity.find_active(activity.end - active_within_days, activity.end) & tried
    columns = {"left_to_invite": _count_pairs(is_active, ~tried)}
    columns |= {name: np.stack([cohort[name] for cohort in cohorts]) for name in cohorts[0]}
    columns |= {
        "base_rate": np.tile(base_rates, (len(cohorts), 1)),
        "ratio": _compute_ratios(columns["rate"], base_rates),
    }
    entry_items = pl.concat(entry_frames)
    labels = entry_items.group_by("source", "target").agg(entry_items=pl.coalesce("title", "item").str.join("; "))
    table = _build_table(catalog, columns, "rate").cast({"median_days": pl.Int64})
    table = table.join(labels, ["source", "target"], "left", maintain_order="left")
    return AdoptionPaths(table, entry_items, format_day(activity.end - 1), horizon_days, active_within_days)


def find_first_days(activity: DomainActivity, start: float, stop: float) -> np.ndarray:
    """Return the users × domains first active day in [start, stop), or `NEVER`."""
    first_days = np.full(activity.shape, NEVER, np.int32)
    for offset in range(0, len(activity.days), _BATCH_SIZE):
        batch = slice(offset, offset + _BATCH_SIZE)
        days = activity.days[batch].astype(np.int32)
        days[(days < start) | (days >= stop)] = NEVER
        indices = np.ravel_multi_index((activity.users[batch], activity.domains[batch]), activity.shape)
        np.minimum.at(first_days.ravel(), indices, days)
    return first_days


def count_daily_outcomes(delays: np.ndarray, follow_up: np.ndarray, last_day: int) -> np.ndarray:
    """Return three targets × days counts: of adoptions, of exits from the risk set, and of ends of follow-up.

    `delays` is users × targets: the days until adoption, `NEVER`, or −1 if the user already had the target. A user who
    has not adopted is censored after `follow_up` days, or on `last_day`.
    """
    users, targets = np.nonzero(delays >= 0)
    shape, offsets = (delays.shape[1], last_day + 1), targets * (last_day + 1)
    delays, final_days = delays[users, targets], follow_up.clip(max=last_day)[users]
    exits = offsets + np.minimum(delays, final_days)
    indices = exits[delays <= last_day], exits, offsets + final_days
    return np.stack([np.bincount(each, minlength=shape[0] * shape[1]).reshape(shape) for each in indices])


def estimate_adoption(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Return each target's Kaplan–Meier rate, its interval and the median delay from `count_daily_outcomes`.

    The rate is NaN if no user was followed to the last day. The interval is Wilson's at Greenwood's effective size.
    """
    adoptions, exits, complete_counts = counts[0], counts[1], counts[2, :, -1]
    at_risk = exits[:, ::-1].cumsum(axis=1)[:, ::-1]
    cumulative = 1 - np.cumprod(1 - adoptions / at_risk.clip(min=1), axis=1)
    rates = np.where(complete_counts > 0, cumulative[:, -1], np.nan)
    greenwood_sums = (adoptions / (at_risk * (at_risk - adoptions)).clip(min=1)).sum(axis=1)
    sizes = _compute_ratios(rates, (1 - rates) * greenwood_sums)
    # statsmodels has this interval, but importing it would add most of a second to every fit.
    weights = _Z**2 / np.where(np.isnan(sizes), complete_counts.clip(min=1), sizes)
    centers, margins = rates + weights / 2, np.sqrt(weights * (rates * (1 - rates) + weights / 4))
    return {
        "users": at_risk[:, 0].copy(),
        "adopters": adoptions.sum(axis=1),
        "rate": rates,
        "rate_low": ((centers - margins) / (1 + weights)).clip(0, rates),
        "rate_high": ((centers + margins) / (1 + weights)).clip(rates, 1),
        "median_days": np.where(rates > 0, (cumulative >= rates[:, None] / 2 - 1e-12).argmax(axis=1), np.nan),
    }


def _find_entries(histories: InteractionMatrix, activity: DomainActivity) -> tuple[np.ndarray, InteractionMatrix]:
    """Return the users × domains time of entry, and the interactions that are their user's earliest in a domain."""
    assert histories.first_time is not None
    seen = histories.seen
    first_times = np.minimum.reduceat(histories.first_time, histories.user_domain_starts[seen.ravel()])
    is_entry = histories.first_time == first_times.repeat(histories.counts[seen])
    # Activity has the day on which the domain became tried. The rows' times order two entries on the same day.
    times = find_first_days(activity, UNDATED_DAY, activity.end) * np.int64(DAY)
    day_starts = times[seen]
    times[seen] = first_times.clip(day_starts, day_starts + DAY - 1)
    return times, histories.drop_timestamps().filter_interactions(is_entry, histories.tried)


def _follow_cohort(
    entry_times: np.ndarray, origins: np.ndarray, end: int, horizon_days: int
) -> tuple[np.ndarray, np.ndarray]:
    """Follow each user from a dated time in `origins`. Return daily counts, and a users × targets mask of adopters."""
    cohort = np.flatnonzero((origins >= (UNDATED_DAY + 1) * DAY) & (origins < end * DAY))
    # A horizon beyond the longest follow-up has no rate, whatever its length.
    last_day = min(horizon_days, end - int(origins[cohort].min(initial=end * DAY)) // DAY)
    counts, is_adopter = np.zeros((3, entry_times.shape[1], last_day + 1), int), np.zeros(entry_times.shape, bool)
    for rows in np.array_split(cohort, 1 + len(cohort) * entry_times.shape[1] // _BATCH_SIZE):
        times, origin_days = entry_times[rows], origins[rows] // DAY
        delays = np.where(times >= end * DAY, NEVER, times // DAY - origin_days[:, None])
        delays[times <= origins[rows, None]] = -1
        counts += count_daily_outcomes(delays, end - 1 - origin_days, last_day)
        is_adopter[rows] = (delays >= 0) & (delays <= last_day)
    return counts, is_adopter


def _count_entry_items(
    catalog: Catalog, titles: pl.Series | None, source: int, entries: InteractionMatrix, is_adopter: np.ndarray
) -> pl.DataFrame:
    rows = np.flatnonzero(is_adopter.any(axis=1))
    entries = entries.select_users(rows)
    is_counted = is_adopter[rows[entries.get_user_indices()], entries.get_domain_indices()]
    items, counts = np.unique(entries.matrix.indices[is_counted], return_counts=True)
    columns = {
        "source": catalog.domain_names.new_from_index(source, len(items)),
        "target": catalog.item_domain_names.gather(items),
        "item": catalog.items.gather(items),
        "title": None if titles is None else titles.gather(items),
        "users": counts,
    }
    frame = pl.DataFrame(columns).cast(_ENTRY_SCHEMA)
    frame = frame.sort("target", "users", descending=[False, True], maintain_order=True)
    return frame.filter(pl.int_range(pl.len()).over("target") < _ENTRY_ITEM_COUNT)


def _compute_overlaps(tried: np.ndarray) -> dict[str, np.ndarray]:
    shared = _count_pairs(tried, tried)
    sizes = np.tile(shared.diagonal()[:, None], len(shared))
    overlaps = _compute_ratios(shared, sizes)
    # The base is the target's share among the users who have any other domain.
    has_other = tried.sum(axis=1, keepdims=True) > tried
    base = _compute_ratios((has_other & tried).sum(axis=0), has_other.sum(axis=0))
    return {
        "left_to_invite": sizes - shared,
        "users": sizes,
        "shared_users": shared,
        "overlap": overlaps,
        "base_overlap": np.tile(base, (len(shared), 1)),
        "ratio": _compute_ratios(overlaps, base),
    }


def _count_pairs(is_source: np.ndarray, is_target: np.ndarray) -> np.ndarray:
    return np.stack([is_target[column].sum(axis=0) for column in is_source.T])


def _build_table(catalog: Catalog, columns: dict[str, np.ndarray], rate_column: str) -> pl.DataFrame:
    """Flatten sources × targets arrays, without the diagonal."""
    sources, targets = np.nonzero(~np.eye(len(catalog.domains), dtype=bool))
    names = {"source": catalog.domain_names.gather(sources), "target": catalog.domain_names.gather(targets)}
    table = pl.DataFrame(names | {name: values[sources, targets] for name, values in columns.items()}, nan_to_null=True)
    opportunity = pl.col("left_to_invite") * pl.col(rate_column)
    return table.sort(opportunity, "left_to_invite", descending=True, nulls_last=True, maintain_order=True)


def _compute_ratios(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    return numerators / np.where(denominators > 0, denominators, np.nan)

"""Days and periods, the as-of date, and users' daily activity in each domain. Days count from 1970-01-01 UTC."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cached_property

import numpy as np

from driprec.errors import ParameterError
from driprec.utils.text import normalize_name

DAY = 86_400
UNDATED_DAY = -100_000
"""The day of a row with no timestamp in a dated log. It precedes every valid timestamp."""
_EPOCH = date(1970, 1, 1)
_DAYS_PER_UNIT = {"d": 1, "w": 7, "y": 365}

_YEAR_DAYS = 366
_MIN_GAP_DAYS = 3  # shorter gaps are weekends and late deliveries
_OUTLIER_RATE_RATIO = 20
_MAX_OUTLIER_SHARE, _MIN_OUTLIER_LIMIT = 0.01, 10
_STRAY_ROW_COUNT = 2
_MIN_MISSING_ROWS = 30
_MIN_ACTIVE_DAYS, _REFERENCE_DAYS = 6, 28


def parse_days(period: str | int, parameter: str) -> int:
    match = re.fullmatch(r"([0-9]{1,5})\s*(d|w|y)?(?:ays?|eeks?|ears?)?", str(period).strip().lower())
    if not match or not int(match[1]):
        message = f"`{parameter}` {period!r} is not a period. Give days, weeks or years, such as 90d, 12w or 1y."
        raise ParameterError(message, parameter, period)
    return int(match[1]) * _DAYS_PER_UNIT[match[2] or "d"]


def format_day(day: int) -> str:
    return (_EPOCH + timedelta(days=int(day))).isoformat()


def find_as_of_day(days: np.ndarray, row_counts: np.ndarray | None = None, domains: np.ndarray | None = None) -> int:
    """Return the last of `days` that is not an outlier, or `UNDATED_DAY`. By default each element is one row.

    The rows after a day are outliers if they extend the log by 3 days or more, at under a twentieth of both its
    preceding rate and its median active day's. They are at most 1% of the log or 10 rows, unless they follow a gap of
    a year. They are not outliers if a domain continues in them, which occurs when a much larger domain stalls; with
    `domains`, each element is a distinct (domain, day).
    """
    if not (is_dated := days != UNDATED_DAY).any():
        return UNDATED_DAY
    first = int(days[is_dated].min())
    weights = None if row_counts is None else row_counts[is_dated]
    counts = np.bincount(days[is_dated] - first, weights)
    offsets, totals = np.flatnonzero(counts), np.r_[0, counts.cumsum()]
    limit = max(_MIN_OUTLIER_LIMIT, _MAX_OUTLIER_SHARE * totals[-1])
    candidates = offsets[:-1][(totals[-1] - totals[offsets[:-1] + 1] <= limit) | (np.diff(offsets) > _YEAR_DAYS)]
    last = int(offsets[-1])
    for cutoff in candidates[::-1].tolist():
        span, past_year = last - cutoff, counts[max(0, cutoff - _YEAR_DAYS) : cutoff + 1]
        earlier_count = totals[cutoff + 1] - totals[max(0, cutoff + 1 - span)]
        expected_count = min(earlier_count, span * np.median(past_year[past_year > 0]))
        is_sparse = expected_count >= _OUTLIER_RATE_RATIO * (totals[last + 1] - totals[cutoff + 1])
        if span >= _MIN_GAP_DAYS and is_sparse and not _has_continuing_domain(days, domains, first + cutoff, span):
            last = cutoff
    return first + last


def _has_continuing_domain(days: np.ndarray, domains: np.ndarray | None, cutoff: int, span: int) -> bool:
    """Whether a domain has rows on half of the `span` days up to `cutoff`, and on half of those after it."""
    if domains is None:
        return False
    before, after = (
        np.bincount(domains[(days > start) & (days <= start + span)], minlength=domains.max() + 1)
        for start in (cutoff - span, cutoff)
    )
    return bool((2 * np.minimum(before, after) >= span).any())


@dataclass(frozen=True)
class TriedRule:
    """Which rows make a domain tried. By default every row does, regardless of its event and age."""

    events: tuple[str, ...] = ()
    lapse_days: int | None = None

    @staticmethod
    def parse(tried_on: str | Iterable[str] | None, lapsed_after: str | int | None) -> TriedRule:
        names = tried_on if isinstance(tried_on, Iterable) and not isinstance(tried_on, str) else [tried_on or ""]
        events = tuple(sorted({normalize_name(part) for name in names for part in str(name).split(",")} - {""}))
        if tried_on is not None and not events:
            raise ParameterError("`tried_on` names no event. Give events such as purchase,play.", "tried_on", tried_on)
        return TriedRule(events, None if lapsed_after is None else parse_days(lapsed_after, "lapsed_after"))

    def __str__(self) -> str:
        rows = f"a row of {' or '.join(self.events)}" if self.events else "any row"
        return f"{rows} in the last {self.lapse_days} days" if self.lapse_days else rows


@dataclass(frozen=True)
class DomainActivity:
    """Each distinct (user, domain, day) of the rows that make a domain tried, including rows that a filter removed.

    `days` may contain `UNDATED_DAY`, and outliers at or after `end`.
    """

    users: np.ndarray
    domains: np.ndarray
    days: np.ndarray
    shape: tuple[int, int]
    end: int
    """The day after the as-of date."""

    @cached_property
    def start(self) -> int:
        """The first day, ignoring undated rows, and outliers such as 1970-01-01 that precede a gap of over a year."""
        dated = self.days[self.days != UNDATED_DAY]
        if not len(dated):
            return self.end
        early = np.unique(dated[dated <= -find_as_of_day(-dated)])
        return int(early[np.diff(early, prepend=2 * UNDATED_DAY) > _YEAR_DAYS][-1])

    def find_active(self, start: float, stop: float) -> np.ndarray:
        """Return a users × domains mask of activity on the days in [start, stop)."""
        return self._build_mask((self.days >= start) & (self.days < stop))

    def find_tried(self, day: float, lapse_days: int | None = None) -> np.ndarray:
        """Return a users × domains mask of the domains tried at the start of `day`. Undated rows never lapse."""
        is_recent = (self.days >= day - lapse_days) | (self.days == UNDATED_DAY) if lapse_days else True
        return self._build_mask((self.days < day) & is_recent)

    def count_active_days(self, start: float, stop: float) -> np.ndarray:
        """Return a users × domains count of the active days in [start, stop)."""
        is_selected = (self.days >= start) & (self.days < stop)
        indices = np.ravel_multi_index((self.users[is_selected], self.domains[is_selected]), self.shape)
        return np.bincount(indices, minlength=self.shape[0] * self.shape[1]).reshape(self.shape)

    def find_stalled_domains(self) -> dict[int, int]:
        """Map each domain whose rows stop before `end`, while the other domains' rows continue, to its last day."""
        is_dated = (self.days != UNDATED_DAY) & (self.days < self.end)
        days, domains = self.days[is_dated], self.domains[is_dated]
        if not len(days):
            return {}
        first = int(days.min())
        shape = (self.shape[1], self.end - first)
        counts = np.bincount(np.ravel_multi_index((domains, days - first), shape), minlength=shape[0] * shape[1])
        totals = counts.reshape(shape).sum(axis=0)
        offsets = (_find_stall(row, totals - row) for row in counts.reshape(shape))
        return {domain: first + offset for domain, offset in enumerate(offsets) if offset is not None}

    def truncate_at(self, day: int) -> DomainActivity:
        is_past = self.days < day
        return DomainActivity(self.users[is_past], self.domains[is_past], self.days[is_past], self.shape, day)

    def reindex_axes(self, users: np.ndarray, domains: np.ndarray) -> DomainActivity:
        """`users` and `domains` give the old index of each new one, or −1."""
        new_users, new_domains = (np.full(size + 1, -1, np.int32) for size in self.shape)
        new_users[users], new_domains[domains] = np.arange(len(users)), np.arange(len(domains))
        rows, columns = new_users[self.users], new_domains[self.domains]
        is_kept = (rows >= 0) & (columns >= 0)
        shape = (len(users), len(domains))
        return replace(self, users=rows[is_kept], domains=columns[is_kept], days=self.days[is_kept], shape=shape)

    def _build_mask(self, is_selected: np.ndarray) -> np.ndarray:
        mask = np.zeros(self.shape, bool)
        mask[self.users[is_selected], self.domains[is_selected]] = True
        return mask


def _find_stall(counts: np.ndarray, other_counts: np.ndarray) -> int | None:
    """Return the index of a stalled domain's last day, given its own and the other domains' daily row counts.

    A gap is a period with at most two stray rows. The final gap is a stall if, at the domain's previous rate and share
    of the log, it would have had 30 rows. It is not one if the domain has resumed after a gap half as long, at a time
    when it had already reached a tenth of its last rate: that is a seasonal or intermittent service.
    """
    row_days = np.repeat(np.arange(len(counts)), np.minimum(counts, _STRAY_ROW_COUNT + 1))
    if len(row_days) <= _STRAY_ROW_COUNT:
        return None
    last = int(row_days[-1 - _STRAY_ROW_COUNT])
    silent_days = len(counts) - 1 - last
    # A burst that is both short and a small part of the log, such as a holiday range, does not establish a rate.
    if silent_days < _MIN_GAP_DAYS or last - row_days[0] < np.clip(last // 2, _MIN_ACTIVE_DAYS, _REFERENCE_DAYS):
        return None
    reference = slice(max(0, last + 1 - max(silent_days, _REFERENCE_DAYS)), last + 1)
    other_ratio = other_counts[last + 1 :].sum() / max(1, other_counts[reference].sum())
    missing_rows = counts[reference].sum() * min(silent_days / len(counts[reference]), other_ratio)
    starts, stops = row_days[: -1 - _STRAY_ROW_COUNT], row_days[1 + _STRAY_ROW_COUNT :]
    rates = np.convolve(counts, np.ones(_REFERENCE_DAYS))
    was_established = 10 * np.maximum.accumulate(rates)[starts] >= rates[last]
    has_precedent = np.any((stops <= last) & (2 * (stops - starts) >= silent_days) & was_established)
    return last if missing_rows >= _MIN_MISSING_ROWS and not has_precedent else None

"""The outcomes of a campaign's members, after the checks that its groups are still comparable."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import scipy  # loads scipy.stats on first use

from driprec.campaigns.audience import GROUPS
from driprec.campaigns.paths import NEVER, find_first_days
from driprec.data.activity import DomainActivity, format_day
from driprec.data.dataset import Log, check_id_spellings, find_ids
from driprec.errors import CheckError, DataError, ParameterError, log_warning

CHECK_ALPHA = 0.001


@dataclass(frozen=True)
class Campaign:
    """A parsed campaign file. Files of earlier releases record no name, control share or as-of date."""

    members: pl.DataFrame
    """One row for each user and domain: user, domain, is_treated, and the file's other columns."""
    name: str | None
    control_share: float | None
    as_of_day: int | None


@dataclass(frozen=True)
class Outcomes:
    members: pl.DataFrame
    """The members who had not tried their domain before `start`."""
    rows: np.ndarray
    """Each member's row in the log, or −1."""
    domains: np.ndarray
    """Each member's domain index in the log."""
    adoption_days: np.ndarray
    start: int
    stop: int
    checks: tuple[str, ...]
    """What each check found."""


def observe_outcomes(campaign: Campaign, log: Log, start: int, until: int | None, allow_drop: bool) -> Outcomes:
    """Find who adopted on the days in [start, until). Raises `CheckError` if the comparison would be biased."""
    members, activity = campaign.members, log.require_activity("Measuring a campaign")
    for name in members["domain"].unique():
        log.catalog.get_domain_index(name)
    domains, rows = log.catalog.find_domains(members["domain"]), find_ids(log.users, members["user"])
    is_treated, is_first = members["is_treated"].to_numpy(), members["user"].is_first_distinct().to_numpy()
    _require_both_groups(is_treated)
    checks = [_check_sample_ratio(campaign, is_first)]
    stop = _resolve_stop(activity, start, until)
    check_id_spellings(members["user"].filter(rows < 0), log.users, "user")
    checks.append(_check_absence(log, rows[is_first], is_treated[is_first], start))
    if not allow_drop:
        _check_feeds(log, activity.truncate_at(stop), np.unique(domains))

    is_prior = activity.find_tried(start, log.rule.lapse_days)[rows, domains] & (rows >= 0)
    if is_prior.any():
        message = f"{_describe_counts(is_prior, is_treated)} had tried their domain before {format_day(start)}"
        advice = "Check that `since` is the campaign's first day, and give the model's `tried_on` and `lapsed_after`."
        if is_unbalanced(is_prior, is_treated):
            raise CheckError(f"{message}, which chance does not explain, so there is no verdict. {advice}", "since")
        checks.append(f"{message}, and are left out.")
        log_warning(f"{checks[-1]} {advice}")
        _require_both_groups(is_treated[~is_prior])
    if campaign.as_of_day is not None and start < campaign.as_of_day:
        log_warning(f"`since` precedes {format_day(campaign.as_of_day)}, the date as of which the users were selected.")
    if activity.start > start:
        log_warning(f"The log's first row that counts is from {format_day(activity.start)}, after `since`.")
    days = np.where(rows >= 0, find_first_days(activity, start, stop)[rows, domains], NEVER)
    kept = ~is_prior
    return Outcomes(members.filter(kept), rows[kept], domains[kept], days[kept], start, stop, tuple(checks))


def is_unbalanced(is_marked: np.ndarray, is_treated: np.ndarray, test_count: int = 1) -> bool:
    """Test whether the groups' shares of marked users differ by more than randomization explains."""
    counts = np.bincount(2 * is_marked + is_treated, minlength=4).reshape(2, 2)
    return scipy.stats.fisher_exact(counts).pvalue < CHECK_ALPHA / test_count


def check_ranks(members: pl.DataFrame) -> None:
    """Raise unless the ranks have no gap, within each domain or over the file."""
    is_complete = (pl.col("rank").drop_nulls().n_unique() == pl.col("rank").max()) & (pl.col("rank").min() == 1)
    by_domain = (
        members.group_by("domain").agg(is_complete.alias("is_complete"), pl.max("rank"), pl.len()).sort("domain")
    )
    for domain, _, max_rank, row_count in by_domain.filter(~pl.col("is_complete")).iter_rows():
        if not members.select(is_complete).item():
            raise CheckError(
                f"Ranks are missing from the campaign file: {domain} has {row_count:,} rows, with ranks up to "
                f"{max_rank:,}. Removing rows biases the comparison, so there is no verdict. Give the file as it was "
                "written, including the users whom the message did not reach."
            )


def _require_both_groups(is_treated: np.ndarray) -> None:
    for group, count in zip(GROUPS, (is_treated.sum(), (~is_treated).sum()), strict=True):
        if not count:
            raise DataError(f"The campaign has no {group} user to measure. Give a campaign file with both groups.")


def _check_sample_ratio(campaign: Campaign, is_first: np.ndarray) -> str:
    if (share := campaign.control_share) is None:
        return "The sample ratio was not checked, because the file records no control share."
    partitions = campaign.members.select("domain", "is_treated").partition_by("domain")
    samples = [("the campaign", campaign.members.filter(is_first), CHECK_ALPHA)]
    samples += [(rows["domain"][0], rows, CHECK_ALPHA / len(partitions)) for rows in partitions]
    for scope, rows, alpha in samples:
        control_count = int((~rows["is_treated"]).sum())
        if (p_value := scipy.stats.binomtest(control_count, len(rows), share).pvalue) < alpha:
            raise CheckError(
                f"Sample ratio mismatch: {scope} has {len(rows) - control_count:,} treated and {control_count:,} "
                f"control users, but its control share is {share:g} (p = {p_value:.1g}). Rows were removed or added "
                "after the draw, so there is no verdict. Give the file as it was written."
            )
    return f"The group sizes match the control share of {share:g}."


def _resolve_stop(activity: DomainActivity, start: int, until: int | None) -> int:
    last_date = format_day(activity.end - 1)
    if until is not None and until <= start:
        raise ParameterError(f"`until` must be after `since`, {format_day(start)}.", "until", format_day(until))
    if start >= activity.end:
        message = f"`since` is {format_day(start)}, but the log ends on {last_date}. Give one that covers the campaign."
        raise ParameterError(message, "since", format_day(start))
    if until is not None and until > activity.end:
        message = f"`until` is {format_day(until)}, but the log ends on {last_date}. Give one that covers the campaign."
        raise ParameterError(message, "until", format_day(until))
    return activity.end if until is None else until


def _check_absence(log: Log, rows: np.ndarray, is_treated: np.ndarray, start: int) -> str:
    """Compare the groups' shares of users who are absent from the log.

    A campaign can make a dormant user appear, so only rows before `start` count, unless most users have none.
    """
    assert log.activity is not None
    is_absent = rows < 0
    if is_absent.all():
        raise DataError("No user of the campaign is in the log. Check that both use the same user ids.")
    has_no_history = is_absent | ~log.activity.find_tried(start).any(axis=1)[rows]
    uses_history = (~has_no_history).sum() >= (has_no_history & ~is_absent).sum()
    is_missing = has_no_history if uses_history else is_absent
    if is_unbalanced(is_missing, is_treated):
        period = f" before {format_day(start)}" if uses_history else ""
        raise CheckError(
            f"{_describe_counts(is_missing, is_treated)} are absent from the log{period}. Unequal absence biases the "
            "comparison, so there is no verdict. Check that no id has changed, as by losing leading zeros, and give "
            "the whole log."
        )
    if not is_absent.any():
        return "Every user of the campaign is in the log."
    message = f"{_describe_counts(is_absent, is_treated)} are absent from the log, and count as not having adopted."
    log_warning(message)
    return message


def _check_feeds(log: Log, activity: DomainActivity, domains: Sequence[int] | np.ndarray) -> None:
    for domain, last_day in activity.find_stalled_domains().items():
        if domain in domains:
            raise CheckError(
                f"The rows of {log.catalog.domains[domain]} stop on {format_day(last_day)}, while the log continues "
                f"to {format_day(activity.end - 1)}. Give a complete export or an earlier `until`, or pass "
                "`allow_drop` if the service closed.",
                "allow_drop",
            )


def _describe_counts(is_marked: np.ndarray, is_treated: np.ndarray) -> str:
    treated, control = (f"{is_marked[mask].sum():,} of {mask.sum():,}" for mask in (is_treated, ~is_treated))
    return f"{treated} treated and {control} control user(s)"

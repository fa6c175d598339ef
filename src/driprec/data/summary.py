"""Log statistics, and checks that a log has enough overlap to train on."""

import numpy as np
import polars as pl

from driprec.data.activity import format_day
from driprec.data.dataset import Log
from driprec.data.matrix import InteractionMatrix
from driprec.errors import InsufficientDataError

MIN_SHARED_USERS = 10
"""A domain that shares fewer users with the others is served by popularity."""
MIN_OVERLAPPING_USERS = 200
"""With fewer overlapping users, the model rarely outperforms popularity."""


def count_overlap(histories: InteractionMatrix) -> np.ndarray:
    """Return the domains × domains count of the users in both (the paper's Table 5)."""
    shared = histories.seen[histories.find_overlapping_users()].astype(np.float64)
    counts = (shared.T @ shared).astype(np.int64)
    np.fill_diagonal(counts, histories.seen.sum(axis=0))
    return counts


def count_shared_users(histories: InteractionMatrix) -> np.ndarray:
    """Return each domain's count of users who are also in another domain."""
    return histories.seen[histories.find_overlapping_users()].sum(axis=0)


def summarize_domains(log: Log) -> pl.DataFrame:
    """Return the paper's Table 1, with each domain's counts of shared users and of users who have tried it."""
    histories = log.histories
    return pl.DataFrame(
        {
            "domain": log.catalog.domain_names,
            "users": histories.seen.sum(axis=0),
            "items": np.diff(histories.offsets),
            "interactions": histories.counts.sum(axis=0),
            "shared_users": count_shared_users(histories),
            "tried_users": histories.tried.sum(axis=0),
        }
    )


def find_new_domains(histories: InteractionMatrix) -> np.ndarray:
    """Return a mask of the domains with too few shared users to train on; in a tiny log, of those with none."""
    shared = count_shared_users(histories)
    too_few = shared < MIN_SHARED_USERS
    return too_few if (histories.seen[:, ~too_few].sum(axis=1) >= 2).any() else shared == 0


def find_dataset_error(log: Log) -> str | None:
    """Return the reason why `log` cannot be trained on, or None."""
    domains = log.catalog.domains
    if len(domains) < 2:
        return (
            f"The log has {f'only one domain, {domains[0]!r}' if domains else 'no rows left'}. Recommending across "
            "domains needs two or more: check the domain column, or add another domain's file as NAME=PATH."
        )
    if len(log.histories.find_overlapping_users()):
        return None
    sizes = ", ".join(
        f"{name} {users:,}" for name, users in summarize_domains(log)[:10].select("domain", "users").rows()
    )
    return (
        f"No user is in two domains: the overlap is 0, with these users in each: {sizes}. Do all domains use the same "
        "user ids, and are the columns right? Name them with `user_column`, `item_column` and `domain_column`."
    )


def require_overlap(log: Log) -> None:
    if reason := find_dataset_error(log):
        raise InsufficientDataError(reason)


def collect_warnings(log: Log, has_content: np.ndarray | np.bool = np.False_) -> list[str]:
    """`has_content` is a mask of the domains that a model ranks by their items' content."""
    warnings = []
    if (n_users := len(log.histories.find_overlapping_users())) < MIN_OVERLAPPING_USERS:
        warnings.append(
            f"Too little overlap to learn much: only {n_users:,} users are in two or more domains. "
            f"Below about {MIN_OVERLAPPING_USERS}, expect lists close to popularity's."
        )
    if new := log.catalog.domain_names.filter(find_new_domains(log.histories) & ~has_content).to_list():
        warnings.append(
            f"Fewer than {MIN_SHARED_USERS} shared users in {', '.join(new)}: lists there fall back to popularity, "
            "and audiences to activity."
        )
    for domain, last_day in (log.activity.find_stalled_domains() if log.activity else {}).items():
        name, date = log.catalog.domains[domain], format_day(last_day)
        warnings.append(f"The rows of {name} stop on {date}, while other domains continue.")
    return warnings

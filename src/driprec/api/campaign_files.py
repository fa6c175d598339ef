"""Reads campaign files, and writes one without replacing the record of another campaign."""

import os
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from driprec.campaigns.audience import GROUPS, Experiment, validate_share
from driprec.campaigns.outcomes import Campaign, check_ranks
from driprec.errors import DataError, DripError, FileError, ParameterError, build_unknown_name_error, log_warning
from driprec.io.options import ReadOptions
from driprec.io.reader import read_blocks, read_table
from driprec.io.schema import TableRequest
from driprec.io.sources import expand_sources
from driprec.io.timestamps import parse_day
from driprec.io.writer import write_table
from driprec.utils.text import normalize_name, normalize_names

_DESIGN_ROLES = ["group", "domain", "campaign", "control_share"]
_PREVIEW_ROWS = 1000


def read_campaign(source: Any, domain: str | None, control: float | None, options: ReadOptions) -> Campaign:
    """Read a campaign file or a plan. `domain` selects one of its domains, or names the domain to measure it in."""
    members = _read_members(source, domain, options)
    name, share, as_of = (_get_constant(members, role) for role in ("campaign", "control_share", "as_of"))
    for user in members.filter(pl.col("is_treated").min().over("user") < pl.col("is_treated"))["user"]:
        raise DataError(f"User {user!r} is in both groups of the campaign file. Measure one campaign at a time.")
    if "rank" in members:
        check_ranks(members)
        members = members.sort("rank", nulls_last=True, maintain_order=True)
    if domain is not None and (key := normalize_name(str(domain))) in members["domain"]:
        members = members.filter(domain=key)
    elif domain is not None:
        log_warning(f"The campaign file has no rows for {domain}, so all of its users are measured there.")
        members = members.with_columns(domain=pl.lit(str(domain)))
    if share is not None and control is not None and control != share:
        raise ParameterError(f"`control` is {control!r}, but the campaign file records {share:g}.", "control", control)
    if share is not None or control is not None:
        share = validate_share("control", control if share is None else share, allow_zero=True)
    as_of_day = None if as_of is None else parse_day(as_of, "as_of")
    return Campaign(members.unique(["user", "domain"], keep="first", maintain_order=True), name, share, as_of_day)


def _read_members(source: Any, domain: str | None, options: ReadOptions) -> pl.DataFrame:
    roles = [*_DESIGN_ROLES, "as_of", "rank", "score", "probability"]
    members = read_table(_get_table(source), ["user"], roles, options, skip_incomplete=False, other_columns=True)
    members = members.drop(role for role in roles if role in members and not members[role].count())
    if "group" not in members:
        raise DataError("The campaign file has no groups, so no control group. Draw it with a control share.")
    for group in set(members["group"].unique()) - set(GROUPS):
        raise build_unknown_name_error("group", group or "", GROUPS)
    if "domain" not in members:
        if domain is None:
            raise ParameterError("The campaign file has no domain column. Name its domain with `domain`.", "domain")
        members = members.with_columns(domain=pl.lit(str(domain)))
    if members["domain"].has_nulls():
        raise DataError("Some rows of the campaign file have no domain. Give the file as it was written.")
    return members.with_columns(normalize_names(members["domain"]), is_treated=pl.col("group") == GROUPS[0])


def write_campaign(campaign: Any, path: str | os.PathLike[str]) -> None:
    """Write a plan or an audience as a table, unless `path` holds the record of a different campaign."""
    check_campaign_output(Path(path), _get_table(campaign))
    write_table(_get_table(campaign), Path(path))


def check_campaign_output(path: Path, table: pl.DataFrame | None = None) -> None:
    """Raise if `path` records a campaign's groups, unless `table` is a new version of that campaign."""
    if not path.exists():
        return
    try:
        # Only the first block is read of a file with no groups, which may be a large export.
        requests = (TableRequest(each, ["user"], ["group"], {}, False, _PREVIEW_ROWS) for each in expand_sources(path))
        if not any("group" in block.frame for block in islice(chain.from_iterable(map(read_blocks, requests)), 1)):
            return
        old = read_table(path, ["user"], _DESIGN_ROLES)
    except DripError:
        return
    if old["group"].is_in(GROUPS).any() and not _is_same_campaign(old, table):
        raise FileError(
            f"{path} is the record of another campaign's groups, and is needed to measure it. Choose another output, "
            "or delete the file if that campaign was never sent.",
            "output",
            str(path),
        )


def _is_same_campaign(old: pl.DataFrame, new: pl.DataFrame | None) -> bool:
    """Whether `new` has the name, groups and domains of `old`, and mostly the same users.

    Campaigns from one model share a default name, and a file of an earlier release records only users and groups.
    """
    if new is None or "campaign" not in new or new.is_empty():
        return False
    experiment = Experiment(new["campaign"][0], new["control_share"][0], None)
    shared_count = old["user"].unique().is_in(new["user"].implode()).sum()
    return bool(
        ("campaign" not in old or old["campaign"].eq_missing(experiment.name).all())
        and np.array_equal(experiment.find_treated(old["user"]), old["group"].eq_missing(GROUPS[0]))
        and ("domain" not in old or set(normalize_names(old["domain"])) <= set(normalize_names(new["domain"])))
        and 2 * shared_count >= min(old["user"].n_unique(), new["user"].n_unique())
    )


def _get_table(source: Any) -> Any:
    return source.table if hasattr(source, "experiment") and hasattr(source, "table") else source


def _get_constant(members: pl.DataFrame, role: str) -> Any:
    values = members[role].drop_nulls().unique().sort() if role in members else pl.Series()
    if len(values) > 1:
        raise DataError(
            f"The campaign file has more than one {role}: {values[0]} and {values[1]}. Measure one campaign at a time."
        )
    return values[0] if len(values) else None

"""`driprec.inspect_log`: a log's counts and overlap, and whether they are enough to train on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import polars as pl

from driprec.data import summary
from driprec.data.activity import TriedRule, format_day
from driprec.io.interactions import read_interactions
from driprec.io.options import LogOptions
from driprec.reporting.result import Result, TextTable, format_rows

if TYPE_CHECKING:
    from driprec.reporting.plots import Plot


@dataclass(frozen=True, repr=False)
class Inspection(Result):
    domains: pl.DataFrame
    overlap: np.ndarray
    """Domains × domains: the count of the users in both."""
    users: int
    overlapping_users: int
    rule: TriedRule
    as_of: str | None
    warnings: list[str]
    """Reasons to expect a weak model."""
    error: str | None
    """The reason why `fit` would refuse the log."""

    @property
    def summary(self) -> str:
        share = self.overlapping_users / max(1, self.users)
        lines = [
            f"{self.users:,} users, of whom {self.overlapping_users:,} ({share:.1%}) are in two or more domains.",
            f"A domain counts as tried after {self.rule}.",
            self.as_of and f"The log ends on {self.as_of}.",
            *self.warnings,
            self.error,
        ]
        return "\n".join(filter(None, lines))

    @property
    def plots(self) -> dict[str, Plot]:
        from driprec.campaigns.plots import build_domain_size_plot, build_overlap_plot

        pairs = self.domains.select("users", source="domain").join(
            self.domains.select(target="domain"), how="cross", maintain_order="left_right"
        )
        pairs = pairs.with_columns(overlap=pl.lit(self.overlap.ravel()) / pl.col("users"))
        pairs = pairs.filter(pl.col("source") != pl.col("target"))
        plots = {"domains": build_domain_size_plot(self.domains)}
        return plots | ({"overlap": build_overlap_plot(pairs)} if len(pairs) else {})

    def to_frame(self) -> pl.DataFrame:
        return self.domains

    def to_dict(self) -> dict[str, Any]:
        return {
            "summary": self.summary,
            "users": self.users,
            "overlapping_users": self.overlapping_users,
            "as_of": self.as_of,
            "domains": self.domains.to_dicts(),
            "overlap": self.overlap.tolist(),
        }

    def format_table(self) -> TextTable:
        templates = {name.replace("_", " "): f"{{{name}:,}}" for name in self.domains.columns}
        return format_rows(self.domains, templates | {"domain": "{domain}", "density": "{density:.3%}"})


def inspect_log(data: Any, **reading: Unpack[LogOptions]) -> Inspection:
    """Count the users, items and overlap of a `Log`, or of anything that `read_interactions` takes."""
    log = read_interactions(data, **reading)
    histories, error = log.histories, summary.find_dataset_error(log)
    domains = summary.summarize_domains(log).select(
        *("domain", "users", "items", "interactions"),
        density=pl.col("interactions") / (pl.col("users") * pl.col("items")).clip(1),
        shared_users="shared_users",
        left_to_invite=histories.n_users - pl.col("tried_users"),
    )
    return Inspection(
        domains,
        summary.count_overlap(histories),
        histories.n_users,
        len(histories.find_overlapping_users()),
        log.rule,
        None if log.as_of is None else format_day(log.as_of),
        [] if error else summary.collect_warnings(log),
        error,
    )

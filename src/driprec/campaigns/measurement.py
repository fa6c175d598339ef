"""The effect of a campaign on adoption and on activity in the users' existing domains, against its control group."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from statsmodels.stats.weightstats import CompareMeans

from driprec.campaigns.audience import GROUPS
from driprec.campaigns.outcomes import Outcomes, is_unbalanced
from driprec.campaigns.paths import NEVER
from driprec.campaigns.statistics import ALPHA, compute_detectable_effect, compute_difference_interval
from driprec.data.dataset import Log
from driprec.errors import CheckError
from driprec.reporting.result import Result, TextTable, format_rows

if TYPE_CHECKING:
    from driprec.reporting.plots import Plot

_MAX_NUMERIC_LEVELS, _MAX_LEVELS = 10, 30
_TABLE_SCHEMA = {
    "decile": pl.String,
    **{
        f"{group}_{figure}": dtype
        for group in GROUPS
        for figure, dtype in (("users", pl.Int64), ("adopters", pl.Int64), ("rate", pl.Float64))
    },
    **dict.fromkeys(("extra_adopters", "extra_low", "extra_high"), pl.Float64),
    **dict.fromkeys(("domain", "by", "subgroup"), pl.String),
    **dict.fromkeys(("effect", "effect_low", "effect_high", "confidence"), pl.Float64),
    "finding": pl.String,
}


@dataclass(frozen=True)
class ActivityChange:
    """Mean active days per user in the domains that the user had before the campaign, with Welch's 95% interval."""

    treatment_mean: float
    control_mean: float
    low: float
    high: float

    def __str__(self) -> str:
        change = "fell" if self.high < 0 else "rose" if self.low > 0 else "did not clearly change"
        return (
            f"Activity in the domains that users already had {change}: {self.treatment_mean:.2f} active days per "
            f"treated user, against {self.control_mean:.2f} (95% interval of the difference {self.low:+.2f} to "
            f"{self.high:+.2f})."
        )


@dataclass(frozen=True, repr=False)
class Measurement(Result):
    total: pl.DataFrame
    """One row over distinct users. A user who adopted any of their domains is an adopter."""
    domains: pl.DataFrame
    """One row for each domain, if there are several. The intervals hold jointly at 95%."""
    subgroups: pl.DataFrame
    """The deciles by rank, then the levels of each `by` column. The intervals hold jointly at 95%."""
    cumulative: pl.DataFrame
    """Each group's adoption rate up to each date."""
    activity: ActivityChange | None
    detectable_effect: float | None
    checks: tuple[str, ...]
    campaign: str | None

    @property
    def table(self) -> pl.DataFrame:
        """All comparisons. `effect` is the difference in rates, and `extra_adopters` that times the treated users."""
        return pl.concat([self.total, self.domains, self.subgroups])

    @property
    def conclusion(self) -> str:
        total = self.total.row(0, named=True)
        if total["finding"]:
            return f"The campaign {total['finding']} adoption."
        if self.detectable_effect is None or not total["treatment_adopters"] + total["control_adopters"]:
            return "The groups are too small to tell: use a larger audience or control share, or wait longer."
        adopters = self.detectable_effect * total["treatment_users"]
        return f"The groups are too small to tell an effect of under {adopters:,.0f} adopters from none."

    @property
    def comparison(self) -> str:
        total, dates = self.total.row(0, named=True), self.cumulative["date"]
        return (
            f"From {dates[0]} to {dates[-1]}, {total['treatment_rate']:.2%} of the treatment group adopted, against "
            f"{total['control_rate']:.2%} of the control group:\n{_describe_extra(total)}."
        )

    @property
    def verdict(self) -> str:
        return f"{self.comparison}\n{self.conclusion}"

    @property
    def summary(self) -> str:
        """The verdict, and a sentence for each domain, for each subgroup that has a finding, and for activity."""
        rows = pl.concat([self.domains.drop_nulls("effect"), self.subgroups.drop_nulls("finding")])
        lines = [f"{row['scope']}: {_describe_extra(row)}." for row in _add_scope(rows).iter_rows(named=True)]
        return "\n".join([self.verdict, *lines, *[str(self.activity)] * (self.activity is not None)])

    @property
    def plots(self) -> dict[str, Plot]:
        from driprec.campaigns.plots import build_cumulative_plot, build_effect_plot

        frames = {"domains": pl.concat([self.total, self.domains]), "subgroups": self.subgroups.drop_nulls("effect")}
        return {"cumulative": build_cumulative_plot(self.cumulative)} | {
            name: build_effect_plot(_add_scope(rows)) for name, rows in frames.items() if len(rows)
        }

    def to_frame(self) -> pl.DataFrame:
        return self.table

    def to_dict(self) -> dict[str, Any]:
        return {
            "summary": self.summary,
            "campaign": self.campaign,
            "finding": self.total["finding"].item(),
            "total": self.total.row(0, named=True),
            "domains": self.domains.to_dicts(),
            "subgroups": self.subgroups.to_dicts(),
            "cumulative": self.cumulative.cast({"date": pl.String}).to_dicts(),
            "activity": self.activity and asdict(self.activity),
            "detectable_effect": self.detectable_effect,
            "checks": list(self.checks),
        }

    def format_table(self, rows: pl.DataFrame | None = None) -> TextTable:
        """Format `rows`, by default `table`."""
        templates = {
            "Scope": "{scope}",
            "Extra adopters": "{extra_adopters:z,.0f}",
            "Interval": "{extra_low:z,.0f} to {extra_high:z,.0f}",
            "Finding": "{finding}",
            "Treated": "{treatment_adopters:,} of {treatment_users:,}",
            "Control": "{control_adopters:,} of {control_users:,}",
        }
        rows = _add_scope(self.table if rows is None else rows)
        return format_rows(rows.with_columns(pl.col("finding").fill_null("unclear")), templates)

    def render_html(self) -> str:
        from driprec.reporting.pages import render_page

        return render_page("driprec.campaigns", "measurement.html", result=self)


def measure_effects(outcomes: Outcomes, log: Log, attributes: Sequence[pl.Series], campaign: str | None) -> Measurement:
    """`attributes` are the columns that define subgroups, with a value for each of `outcomes.members`."""
    members = outcomes.members.select("user", "is_treated", decile=_compute_deciles(outcomes.members))
    members = members.with_columns(domain=log.catalog.domain_names.gather(outcomes.domains), day=outcomes.adoption_days)
    is_first = members["user"].is_first_distinct().to_numpy()
    users = members.with_columns(pl.min("day", "decile").over("user")).filter(is_first)
    total, domains, subgroups = compare_groups(members, users, [values.filter(is_first) for values in attributes])
    treated_count, control_count = (total[f"{group}_users"].item() for group in GROUPS)
    return Measurement(
        total,
        domains,
        subgroups,
        _compute_cumulative_rates(users, outcomes.start, outcomes.stop),
        _compare_activity(log, outcomes.rows[is_first], users["is_treated"].to_numpy(), outcomes.start, outcomes.stop),
        compute_detectable_effect(float((users["day"] != NEVER).sum() / len(users)), treated_count, control_count),
        outcomes.checks,
        campaign,
    )


def compare_groups(
    members: pl.DataFrame, users: pl.DataFrame, attributes: Sequence[pl.Series]
) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Return the total, the domains and the subgroups. Each is a family with a Bonferroni error rate of `ALPHA`."""
    domain_counts = [{"domain": name} | counts for name, counts in _count_adopters(members, members["domain"])]
    scope = {"domain": domain_counts[0]["domain"] if len(domain_counts) == 1 else "all"}
    subgroup_counts = [
        scope | {"decile": decile, "by": "decile", "subgroup": decile} | counts
        for decile, counts in _count_adopters(users, users["decile"])
    ]
    for values in attributes:
        levels = _bin_values(values)
        _check_balance(levels, users["is_treated"].to_numpy())
        subgroup_counts += [
            scope | {"by": values.name, "subgroup": level} | counts for level, counts in _count_adopters(users, levels)
        ]
    return (
        _estimate_effects([scope | counts for _, counts in _count_adopters(users, pl.zeros(len(users), eager=True))]),
        _estimate_effects(domain_counts if len(domain_counts) > 1 else []),
        _estimate_effects(subgroup_counts, is_exact=True),
    )


def _compute_deciles(members: pl.DataFrame) -> pl.Expr:
    """Return each member's decile within its domain, by rank or else by score, and null if the file has neither."""
    if "rank" not in members and "score" not in members:
        return pl.lit(None, pl.Int64)
    key = pl.col("rank") if "rank" in members else -pl.col("score")
    # Ties are broken by a hash, because the file's order may follow the group or the outcome.
    position = pl.int_range(pl.len()).sort_by(key, pl.col("user").hash(), nulls_last=True).arg_sort()
    return (position.cast(pl.Int64) * 10 // pl.len() + 1).over("domain")


def _count_adopters(users: pl.DataFrame, levels: pl.Series) -> Iterator[tuple[str, dict[str, int]]]:
    sums: dict[str, pl.Expr] = {}
    for group, is_member in zip(GROUPS, (pl.col("is_treated"), ~pl.col("is_treated")), strict=True):
        sums |= {f"{group}_users": is_member.sum(), f"{group}_adopters": (is_member & (pl.col("day") != NEVER)).sum()}
    counts = users.group_by(levels.alias("level")).agg(**sums).drop_nulls("level").sort("level")
    for row in counts.iter_rows(named=True):
        yield str(row.pop("level")), row


def _bin_values(values: pl.Series) -> pl.Series:
    """Return an ordered Enum: quartiles of a numeric column with many values, or else its commonest values."""
    distinct = values.drop_nulls().unique().sort()
    if values.dtype.is_numeric():
        if len(distinct) > _MAX_NUMERIC_LEVELS:
            distinct = pl.Series(np.quantile(values.drop_nulls(), [0.25, 0.5, 0.75, 1], method="lower")).unique().sort()
        codes = distinct.search_sorted(values).set(values.is_null(), None)
        bounds = pl.DataFrame({"code": codes, "value": values}).drop_nulls().group_by("code").min().sort("code")
        names = [
            f"{low:.12g}" if low == high else f"{low:.6g} to {high:.6g}"
            for low, high in zip(bounds["value"], distinct, strict=True)
        ]
        labels = pl.Series(names, dtype=pl.String).gather(codes)
    else:
        counts = values.drop_nulls().rename("value").value_counts().sort("count", "value", descending=[True, False])
        names = sorted(counts["value"][:_MAX_LEVELS])
        labels = values.set(~values.is_in(names) & values.is_not_null(), "(other)")
    levels = pl.Enum(list(dict.fromkeys([*names, "(other)", "(missing)"])))
    return labels.fill_null("(missing)").cast(levels).rename(values.name)


def _check_balance(levels: pl.Series, is_treated: np.ndarray) -> None:
    names = levels.unique().sort()
    for name in names:
        if is_unbalanced((levels == name).to_numpy(), is_treated, len(names)):
            raise CheckError(
                f"The groups have unequal shares of users whose {levels.name} is {name}, so its subgroups are not "
                "comparable. `by` takes only columns that were fixed before the campaign.",
                "by",
                levels.name,
            )


def _estimate_effects(rows: list[dict[str, Any]], is_exact: bool = False) -> pl.DataFrame:
    """Add rates, intervals and findings to rows of counts. A row that lacks a group gets no interval."""
    for row in rows:
        row.setdefault("decile", "all")
        for group in GROUPS:
            row[f"{group}_rate"] = row[f"{group}_adopters"] / row[f"{group}_users"] if row[f"{group}_users"] else None
    if comparable := [row for row in rows if row["treatment_users"] and row["control_users"]]:
        alpha = ALPHA / len(comparable)
        counts = pl.DataFrame(comparable, _TABLE_SCHEMA).select("^.*_users$", "treatment_adopters", "control_adopters")
        treated_users, control_users, treated_adopters, control_adopters = counts.to_numpy().T
        lows, highs = compute_difference_interval(
            treated_adopters, treated_users, control_adopters, control_users, alpha, is_exact
        )
        for row, low, high in zip(comparable, lows.tolist(), highs.tolist(), strict=True):
            effect, size = row["treatment_rate"] - row["control_rate"], row["treatment_users"]
            row |= {"effect": effect, "effect_low": low, "effect_high": high, "confidence": 1 - alpha}
            row |= {"extra_adopters": effect * size, "extra_low": low * size, "extra_high": high * size}
            row["finding"] = "raised" if low > 0 else "lowered" if high < 0 else None
    return pl.DataFrame(rows, _TABLE_SCHEMA)


def _compute_cumulative_rates(users: pl.DataFrame, start: int, stop: int) -> pl.DataFrame:
    days, is_treated = users["day"].to_numpy(), users["is_treated"].to_numpy()
    rates = {
        f"{group}_rate": np.bincount(days[mask & (days < stop)] - start, minlength=stop - start).cumsum() / mask.sum()
        for group, mask in zip(GROUPS, (is_treated, ~is_treated), strict=True)
    }
    return pl.DataFrame({"date": pl.int_range(start, stop, eager=True).cast(pl.Date)} | rates)


def _compare_activity(
    log: Log, rows: np.ndarray, is_treated: np.ndarray, start: int, stop: int
) -> ActivityChange | None:
    assert log.activity is not None
    is_existing = log.activity.find_tried(start, log.rule.lapse_days)
    days = log.activity.count_active_days(start, stop).sum(axis=1, where=is_existing)[rows] * (rows >= 0)
    treated, control = days[is_treated], days[~is_treated]
    if min(len(treated), len(control)) < 2 or not days.any():
        return None
    low = high = treated.mean() - control.mean()
    if treated.var() or control.var():
        low, high = CompareMeans.from_data(treated, control).tconfint_diff(ALPHA, usevar="unequal")
    return ActivityChange(float(treated.mean()), float(control.mean()), float(low), float(high))


def _add_scope(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(scope=pl.concat_str("by", "subgroup", separator=" ").fill_null(pl.col("domain")))


def _describe_extra(row: dict[str, Any]) -> str:
    return (
        f"{row['extra_adopters']:z,.0f} extra adopters ({100 * row['confidence']:.4g}% interval "
        f"{row['extra_low']:z,.0f} to {row['extra_high']:z,.0f})"
    )

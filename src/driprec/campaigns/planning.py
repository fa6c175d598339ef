"""One plan for several domains: who gets which message, and what effect the experiment can detect."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from scipy.special import expit
from scipy.stats import rankdata

from driprec.campaigns.allocation import allocate_messages
from driprec.campaigns.audience import GROUPS, Candidates, Experiment, UpliftScorer, format_audience, score_candidates
from driprec.campaigns.statistics import ALPHA, POWER, compute_detectable_effect, compute_required_size
from driprec.parallel.executor import Executor
from driprec.reporting.result import Result, TextTable, format_rows
from driprec.runtime.selection import UserSelection
from driprec.runtime.state import ModelState

if TYPE_CHECKING:
    from driprec.reporting.plots import Plot

_WORST_BASE_RATE = 0.5
_DOMAIN_SCHEMA = {
    "domain": pl.String,
    "budget": pl.Int64,
    "eligible_users": pl.Int64,
    "treatment_users": pl.Int64,
    "control_users": pl.Int64,
    "base_rate": pl.Float64,
    "expected_adopters": pl.Float64,
    "expected_extra_adopters": pl.Float64,
    "detectable_effect": pl.Float64,
    "required_budget": pl.Int64,
}


@dataclass(frozen=True)
class PlanRequest:
    """Validated arguments of `Model.plan_campaign`. `budgets` and `values` are keyed by domain index."""

    budgets: Mapping[int, int]
    values: Mapping[int, float]
    max_messages: int
    explore_share: float
    min_effect: float
    base_rate: float | None
    experiment: Experiment


@dataclass(frozen=True, repr=False)
class CampaignPlan(Result):
    table: pl.DataFrame
    """The campaign file: one row for each selected user and domain."""
    domains: pl.DataFrame
    """Each domain's group sizes, expected adopters, detectable effect, and the budget that `min_effect` requires."""
    experiment: Experiment
    min_effect: float
    horizon_days: int | None

    @cached_property
    def _counts(self) -> dict[str, int]:
        groups = self.table.unique("user")["group"]
        counts = {f"{group}_users": int((groups == group).sum()) for group in GROUPS}
        return {"messages": int(self.domains["treatment_users"].sum())} | counts

    @property
    def summary(self) -> str:
        first_line = (
            "Campaign {name}: {messages:,} messages to {treatment_users:,} users, "
            "and a control group of {control_users:,}."
        ).format(name=self.experiment.name, **self._counts)
        rows = self.domains.iter_rows(named=True)
        return "\n".join([first_line, *(line for row in rows for line in self._describe_domain(row))])

    @property
    def plots(self) -> dict[str, Plot]:
        from driprec.campaigns.plots import build_detectable_effect_plot

        return {"detectable_effects": build_detectable_effect_plot(self.domains, self.min_effect)}

    def to_frame(self) -> pl.DataFrame:
        return self.domains

    def to_dict(self) -> dict[str, Any]:
        return {
            "summary": self.summary,
            "campaign": self.experiment.name,
            "control_share": self.experiment.control_share,
            "as_of": self.experiment.as_of,
            "horizon_days": self.horizon_days,
            "min_effect": self.min_effect,
            **self._counts,
            "domains": self.domains.to_dicts(),
        }

    def format_table(self) -> TextTable:
        templates = {
            "Domain": "{domain}",
            "Eligible": "{eligible_users:,}",
            "Treated": "{treatment_users:,}",
            "Control": "{control_users:,}",
            "Base rate": "{base_rate:.1%}",
            "Detectable rise": "{detectable_effect:.1%}",
            "Required budget": "{required_budget:,}",
        }
        return format_rows(self.domains, templates)

    def _describe_domain(self, row: dict[str, Any]) -> Iterator[str]:
        yield f"{row['domain']}: {row['treatment_users']:,} treated, {row['control_users']:,} control."
        if row["treatment_users"] < row["budget"]:
            no_uplift = ", have no positive uplift" * (row["expected_extra_adopters"] is not None)
            cause = f"the other eligible users are control users{no_uplift} or have reached `max_messages`"
            if row["treatment_users"] + row["control_users"] == row["eligible_users"]:
                cause = "no other user is eligible"
            yield f"  Only {row['treatment_users']:,} of the budget of {row['budget']:,} is spent: {cause}."
        if not row["treatment_users"]:
            return
        if row["expected_adopters"] is not None:
            extra = row["expected_extra_adopters"]
            yield (
                f"  With no campaign, about {row['expected_adopters']:,.0f} of the treated would adopt within "
                f"{self.horizon_days} days." + ("" if extra is None else f" The messages should add {extra:,.0f}.")
            )
        if row["base_rate"] is None:
            yield "  There is no forecast, so the sizes below assume the worst case. Give `base_rate` to tighten them."
        if not row["control_users"]:
            yield "  With no control group, the effect cannot be measured."
        elif row["detectable_effect"] is None:
            yield "  The groups are too small to detect any effect."
        else:
            yield f"  A rise of {100 * row['detectable_effect']:.3g} points is detectable at {POWER:.0%} power."
        if row["required_budget"] is not None:
            yield f"  Detecting a {100 * self.min_effect:g}-point rise needs a budget of {row['required_budget']:,}."


def plan_campaign(
    state: ModelState,
    selection: UserSelection,
    request: PlanRequest,
    executor: Executor,
    score_uplift: UpliftScorer | None = None,
) -> CampaignPlan:
    domains, experiment = list(request.budgets), request.experiment
    candidates = score_candidates(state, selection, domains, executor, score_uplift)
    is_treated = experiment.draw_groups(candidates.users)
    priorities = candidates.uplifts
    if priorities is None:
        priorities = _compute_propensities(candidates.scores, state.new_domains[domains])
    is_random, is_ranked = _select_pairs(request, priorities, is_treated)

    tables, summaries = [], []
    for column, domain in enumerate(domains):
        rows = np.flatnonzero(is_random[:, column] | is_ranked[:, column])
        rows = rows[np.argsort(-priorities[rows, column], kind="stable")]
        members = {"user": candidates.users.gather(rows), "score": candidates.scores[rows, column]}
        table = format_audience(pl.DataFrame(members | {"is_treated": is_treated[rows]}), state, domain, experiment)
        if candidates.uplifts is not None:
            table = table.with_columns(uplift=priorities[rows, column])
        if request.explore_share:
            table = table.with_columns(selection=pl.Series(np.where(is_random[rows, column], "random", "ranked")))
        tables.append(table)
        summaries.append(_summarize_domain(table, request, candidates, column, state.catalog.domains[domain]))
    table = pl.concat(tables, how="diagonal").select(max((table.columns for table in tables), key=len))
    summary = pl.DataFrame(summaries, _DOMAIN_SCHEMA)
    return CampaignPlan(table, summary, experiment, request.min_effect, state.metadata.horizon_days)


def _compute_propensities(scores: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    """Return the scores as probabilities. A new domain's scores only order users, and get the others' mean."""
    propensities = expit(scores)
    modeled = propensities[:, ~is_new]
    mean = np.nanmean(modeled) if np.isfinite(modeled).any() else 1
    for column in np.flatnonzero(is_new):
        ranks = rankdata(scores[:, column], nan_policy="omit")
        propensities[:, column] = 2 * mean * ranks / (1 + np.isfinite(ranks).sum())
    return propensities


def _select_pairs(
    request: PlanRequest, priorities: np.ndarray, is_treated: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return users × domains masks of the pairs that are selected at random, and of those selected by priority."""
    rng = np.random.default_rng(list(request.experiment.name.encode()))
    budgets = np.array(list(request.budgets.values()))
    capacities = np.full(len(priorities), request.max_messages)
    is_random = np.zeros(priorities.shape, bool)
    if request.explore_share:
        weights = rng.random(priorities.shape) * np.isfinite(priorities)
        is_random = allocate_messages(weights, np.round(budgets * request.explore_share), capacities, is_treated, rng)
    weights = np.where(is_random, 0, priorities * [request.values.get(domain, 1) for domain in request.budgets])
    budgets, capacities = budgets - is_random[is_treated].sum(axis=0), capacities - is_random.sum(axis=1)
    return is_random, allocate_messages(weights, budgets, capacities, is_treated, rng)


def _summarize_domain(
    table: pl.DataFrame, request: PlanRequest, candidates: Candidates, column: int, name: str
) -> dict[str, Any]:
    treated = table.filter(group="treatment")
    control_count, control_share = len(table) - len(treated), request.experiment.control_share
    base_rate = request.base_rate
    if base_rate is None and "probability" in table and len(table):
        base_rate = float(table["probability"].to_numpy().mean())
    rate, alpha = _WORST_BASE_RATE if base_rate is None else base_rate, ALPHA / len(request.budgets)
    return {
        "domain": name,
        "budget": list(request.budgets.values())[column],
        "eligible_users": int(np.isfinite(candidates.scores[:, column]).sum()),
        "treatment_users": len(treated),
        "control_users": control_count,
        "base_rate": base_rate,
        "expected_adopters": treated["probability"].sum() if "probability" in table else None,
        "expected_extra_adopters": treated["uplift"].sum() if "uplift" in table else None,
        "detectable_effect": compute_detectable_effect(rate, len(treated), control_count, alpha),
        "required_budget": compute_required_size(request.min_effect, rate, control_share, alpha),
    }

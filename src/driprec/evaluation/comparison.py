"""The runs of an evaluation, with the queries that tables, plots and the verdict make on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from driprec.data.dataset import find_ids
from driprec.evaluation.protocol import Protocol
from driprec.evaluation.scoring import ALL_DOMAINS, NEW_ITEMS, PRIMARY_METRIC, Run, get_task_name
from driprec.evaluation.statistics import Comparison, compare_scores
from driprec.models.base import Capabilities
from driprec.models.registry import Registration


@dataclass(frozen=True)
class ScoredUsers:
    """One entry for each scored user at each date, in the order of a run's `user_scores`."""

    domains: tuple[str, ...]
    dates: list[str | None]
    scope: str | None
    """The only eligible domain, or None."""
    date_indices: np.ndarray
    user_indices: np.ndarray
    history_sizes: np.ndarray
    label_counts: np.ndarray
    """Entries × domains: the number of ground-truth items."""
    new_item_user_indices: np.ndarray
    """The user of each entry of the task `NEW_ITEMS`."""


def collect_scored_users(protocols: Sequence[Protocol]) -> ScoredUsers:
    """`protocols` are in date order, so the last one's log has every user and domain."""
    log, columns = protocols[-1].log, []
    for index, protocol in enumerate(protocols):
        holdout = protocol.holdout
        label_counts = np.zeros((len(holdout.rows), len(log.catalog.domains)), np.int32)
        label_counts[:, log.catalog.find_domains(protocol.log.catalog.domains)] = holdout.ground_truth.counts
        new_item_rows = protocol.new_item_holdout.rows if protocol.new_item_holdout else holdout.rows[:0]
        users, new_item_users = (
            find_ids(log.users, protocol.log.users.gather(rows)) for rows in (holdout.rows, new_item_rows)
        )
        columns.append((np.full(len(users), index), users, holdout.known.sizes, label_counts, new_item_users))
    dates = [protocol.date for protocol in protocols]
    arrays = map(np.concatenate, zip(*columns, strict=True))
    return ScoredUsers(log.catalog.domains, dates, protocols[0].scope, *arrays)


@dataclass(frozen=True, repr=False)
class EvaluationResults:
    runs: list[Run]
    failures: dict[str, str]
    """The error message of each method that failed."""
    notes: list[str]
    users: ScoredUsers
    registrations: dict[str, Registration]
    """Of the evaluated methods. External lists have none."""

    @cached_property
    def methods(self) -> list[str]:
        """Best first."""
        return sorted(dict.fromkeys(run.method for run in self.runs), key=lambda name: -self.get_values(name).mean())

    @cached_property
    def ablations(self) -> dict[str, str]:
        """Each ablation's name, and that of the method that it is compared with."""
        entries = self.registrations.items()
        return {name: entry.reference for name, entry in entries if entry.reference and name in self.methods}

    @property
    def main_methods(self) -> list[str]:
        """Without ablations, unless nothing else ran."""
        return [name for name in self.methods if name not in self.ablations] or self.methods

    @property
    def baselines(self) -> list[str]:
        """External lists, and the methods that `fit` cannot export."""
        names = [name for name in self.methods if name not in self.ablations]
        return [name for name in names if not self.get_capabilities(name).is_exportable]

    @property
    def tasks(self) -> list[str]:
        """All untried domains, and then each single domain."""
        return [task for task in self.runs[0].values if task != NEW_ITEMS] if self.runs else [ALL_DOMAINS]

    @property
    def scope_label(self) -> str:
        return "over all untried domains" if self.users.scope is None else f"in {self.users.scope}"

    def get_capabilities(self, method: str) -> Capabilities:
        entry = self.registrations.get(method)
        return entry.method_type.capabilities if entry else Capabilities()

    def get_runs(self, method: str) -> list[Run]:
        return [run for run in self.runs if run.method == method]

    def get_values(self, method: str, metric: str = PRIMARY_METRIC, task: str = ALL_DOMAINS) -> np.ndarray:
        """Return one value for each seed."""
        return np.array(
            [run.values[task][metric] for run in self.get_runs(method) if metric in run.values.get(task, ())]
        )

    def get_user_scores(self, method: str, metric: str = PRIMARY_METRIC, task: str = ALL_DOMAINS) -> np.ndarray:
        """Return seeds × scored users."""
        return np.array([run.user_scores[task][metric] for run in self.get_runs(method)])

    def compare_methods(
        self, method: str, reference: str, metric: str = PRIMARY_METRIC, task: str = ALL_DOMAINS
    ) -> Comparison:
        is_in_task = [task in (ALL_DOMAINS, get_task_name(domain)) for domain in self.users.domains]
        user_indices = self.users.user_indices[self.users.label_counts[:, is_in_task].any(axis=1)]
        user_indices = self.users.new_item_user_indices if task == NEW_ITEMS else user_indices
        scores, reference_scores = (self.get_user_scores(name, metric, task) for name in (method, reference))
        return compare_scores(scores, reference_scores, user_indices)

    @cached_property
    def audiences(self) -> pl.DataFrame:
        """A backtest's audience metrics by ranking, seed and domain, and by `split_at` if there are several dates."""
        records = [{"seed": run.seed} | record for run in self.runs for record in run.audiences]
        if not records:
            return pl.DataFrame()
        table = pl.DataFrame(records, schema_overrides={"predicted": pl.Float64})
        table = table.unique(["split_at", "ranking", "seed", "domain", "days"], keep="first", maintain_order=True)
        return table if len(self.users.dates) > 1 else table.drop("split_at")

    @cached_property
    def verdict(self) -> list[str]:
        """The best method, compared with the second best, the best baseline and the best unpersonalized one."""
        if not self.methods:
            return ["Every method failed."]
        best, *others = self.main_methods
        value, article = self.get_values(best).mean(), "the best" if others else "an"
        unpersonalized = [name for name in others if not self.get_capabilities(name).is_personalized]
        references = dict.fromkeys([*others[:1], *self.baselines[:1], *unpersonalized[:1]])
        return [
            f"{best} has {article} NDCG@20 {self.scope_label}: {value:.4f}.",
            *(self._describe_lead(best, name) for name in references if name != best),
        ]

    def _describe_lead(self, method: str, reference: str) -> str:
        comparison = self.compare_methods(method, reference)
        gain = "" if comparison.gain is None else f", or {comparison.gain:.1%}"
        conclusion = "a clear lead" if comparison.is_significant_over_users else "which may be chance"
        seed_test = "" if comparison.p_value is None else f"; t-test over seeds, p = {comparison.p_value:.2g}"
        return (
            f"It is above {reference} ({self.get_values(reference).mean():.4f}) by {comparison.difference:.4f}{gain}, "
            f"{conclusion} (95% interval over users {comparison.interval[0]:+.4f} to {comparison.interval[1]:+.4f}"
            f"{seed_test})."
        )

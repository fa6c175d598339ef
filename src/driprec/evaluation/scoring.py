"""The metrics of one method's lists, for one seed."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel

from driprec import metrics
from driprec.data.splitting import Holdout
from driprec.runtime.rules import Rules
from driprec.runtime.scorer import Scorer
from driprec.runtime.topk import TopKResult, find_top_k

ALL_DOMAINS = "all"
"""The task of ranking all untried domains in one list."""
NEW_ITEMS = "new items"
"""The task of ranking only the items that have no rows. Every other task is one domain."""
CUTOFFS = (20, 50)
PRIMARY_METRIC = "ndcg@20"
TESTED_METRICS = ("recall@20", "recall@50", "ndcg@20", "ndcg@50")


class Run(BaseModel):
    method: str
    seed: int
    values: dict[str, dict[str, float]]
    """By task, then by metric."""
    user_scores: dict[str, dict[str, list[float]]]
    """By task, then by each of `TESTED_METRICS`."""
    domain_shares: dict[str, float]
    """Each domain's mean share of the top 20."""
    settings: dict[str, Any] = {}
    choices: dict[str, Any] = {}
    curve: list[tuple[int, float]] = []
    audiences: list[dict[str, Any]] = []


def get_task_name(domain: str) -> str:
    return f"{domain} (domain)" if domain in (ALL_DOMAINS, NEW_ITEMS) else domain


def score_lists(
    name: str, seed: int, rank: Callable[[Holdout, int], TopKResult], holdout: Holdout, domains: Sequence[str]
) -> Run:
    """Score `rank(holdout, k)` on every task."""
    start_time = time.perf_counter()
    lists, ground_truth = rank(holdout, max(CUTOFFS)), holdout.ground_truth
    rank_seconds = time.perf_counter() - start_time
    scores = {ALL_DOMAINS: _compute_user_scores(lists, holdout)}
    for index, domain in enumerate(domains):
        if len((restricted := holdout.restrict_to_domain(index)).rows):
            scores[get_task_name(domain)] = _compute_user_scores(rank(restricted, max(CUTOFFS)), restricted)
    values = {task: {metric: float(array.mean()) for metric, array in scores[task].items()} for task in scores}
    values[ALL_DOMAINS]["rank_seconds"] = rank_seconds
    shares = {k: metrics.compute_domain_shares(lists, ground_truth, k) for k in CUTOFFS}
    for k in CUTOFFS:
        values[ALL_DOMAINS][f"kld@{k}"] = metrics.compute_kld(shares[k], ground_truth, holdout.eligible_domains).mean()
        values[ALL_DOMAINS][f"coverage@{k}"] = len(np.unique(lists.items[lists.ranks <= k])) / ground_truth.n_items
    return Run(
        method=name,
        seed=seed,
        values=values,
        user_scores={task: {metric: scores[task][metric].tolist() for metric in TESTED_METRICS} for task in scores},
        domain_shares=dict(zip(domains, shares[20].mean(axis=0).tolist(), strict=True)),
    )


def score_new_items(run: Run, scorer: Scorer, holdout: Holdout, is_new: np.ndarray) -> None:
    """Add to `run` the accuracy of lists that are restricted to the items in the mask `is_new`."""
    lists = find_top_k(
        scorer, holdout.known, holdout.rows, holdout.eligible_domains, max(CUTOFFS), Rules(allowed=is_new)
    )
    scores = _compute_user_scores(lists, holdout)
    run.values[NEW_ITEMS] = {metric: float(array.mean()) for metric, array in scores.items()}
    run.user_scores[NEW_ITEMS] = {metric: scores[metric].tolist() for metric in TESTED_METRICS}


def _compute_user_scores(lists: TopKResult, holdout: Holdout) -> dict[str, np.ndarray]:
    hits, n_relevant = metrics.compute_hits(lists, holdout.ground_truth, max(CUTOFFS)), holdout.ground_truth.sizes
    functions = metrics.ACCURACY_METRICS.items()
    return {f"{name}@{k}": compute(hits[:, :k], n_relevant) for name, compute in functions for k in CUTOFFS}


def pool_runs(runs: Sequence[Run]) -> Run:
    """Pool one method's runs at several dates, weighted by scored users. Times are plain means.

    The choices and the curve are those of the last date.
    """
    if len(runs) == 1:
        return runs[0]
    values: dict[str, dict[str, float]] = {}
    user_scores: dict[str, dict[str, list[float]]] = {}
    for task in dict.fromkeys(task for run in reversed(runs) for task in run.values):
        scored = [run for run in runs if task in run.values]
        user_counts = [len(run.user_scores[task][PRIMARY_METRIC]) for run in scored]
        values[task] = {
            metric: np.average(
                [run.values[task][metric] for run in scored],
                weights=None if metric.endswith("_seconds") else user_counts,
            ).item()
            for metric in scored[0].values[task]
        }
        user_scores[task] = {
            metric: [score for run in scored for score in run.user_scores[task][metric]] for metric in TESTED_METRICS
        }
    user_counts = [len(run.user_scores[ALL_DOMAINS][PRIMARY_METRIC]) for run in runs]
    shares = {
        domain: np.average([run.domain_shares.get(domain, 0) for run in runs], weights=user_counts).item()
        for domain in runs[-1].domain_shares
    }
    audiences = [row for run in runs for row in run.audiences]
    return runs[-1].model_copy(
        update={"values": values, "user_scores": user_scores, "domain_shares": shares, "audiences": audiences}
    )

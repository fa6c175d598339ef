"""Backtests on four public logs, each pooled over its dates: NDCG@20 beside the baselines, and audiences.

    python benchmarks/backtests.py DATA_DIRECTORY [--logs ciao28 tafeng] [--methods drip als] [-o DIRECTORY]

With -o, finished runs are reused. They are keyed by data and settings, not by code: after changing a method, delete
its files in DIRECTORY/*/runs. Each log's report.html is written there too.
"""

import argparse
import logging
from pathlib import Path

import driprec
from driprec.evaluation.api import evaluate_protocols
from driprec.evaluation.backtest import Backtest
from driprec.evaluation.results import Evaluation
from driprec.evaluation.runner import build_methods
from driprec.evaluation.tables import Table, build_audience_table
from driprec.io.timestamps import parse_day
from driprec.models.base import Method
from driprec.models.baselines.popularity import RecentPopularity
from driprec.models.config import read_config
from driprec.training.devices import resolve_device

LOGS = {
    "ciao28": ("interactions.csv.gz", 365, [f"{year}-01-01" for year in range(2004, 2009)]),
    "tafeng": ("events.parquet", 14, ["2001-02-01", "2001-02-15"]),
    "yelp2019": ("events.parquet", 45, ["2019-09-01", "2019-10-20"]),
    "amazon4t": ("events.parquet", 180, ["2013-01-01", "2013-07-01", "2014-01-01"]),
}
"""The file, the horizon in days, and the dates."""
HALF_LIVES_IN_HORIZONS, HINDSIGHT = (1 / 16, 1 / 4, 1, 16), "-hindsight-"


def build_hindsight_methods(methods: dict[str, Method], horizon_days: int) -> dict[str, Method]:
    """Return a variant for each fixed half-life of the methods that would select one on the past."""
    variants = {
        f"{name}{HINDSIGHT}{index}": method.model_copy(update={"half_life_days": multiple * horizon_days})
        for name, method in methods.items()
        if isinstance(method, RecentPopularity)
        for index, multiple in enumerate(HALF_LIVES_IN_HORIZONS)
    }
    for name, method in variants.items():
        driprec.register_method(name, type(method))
    return variants


def run_backtests(name: str, arguments: argparse.Namespace) -> Evaluation:
    file_name, horizon_days, dates = LOGS[name]
    log, device = driprec.read_interactions(arguments.data / name / file_name), resolve_device(arguments.device)
    days = [parse_day(date, "split_at") for date in dates]
    if arguments.development:
        days = [days[0] - horizon_days]
    backtests = [Backtest(log, day, horizon_days, device, arguments.no_horizon) for day in days]
    methods = build_methods(arguments.methods, arguments.effort, read_config(arguments.config))
    methods |= build_hindsight_methods(methods, horizon_days)
    return evaluate_protocols(backtests, methods, arguments.seeds, arguments.output and arguments.output / name)


def build_accuracy_table(evaluations: dict[str, Evaluation]) -> Table:
    def format_mean(evaluation: Evaluation, method: str, metric: str, format_spec: str) -> str:
        values = evaluation.get_values(method, metric)
        return f"{values.mean():{format_spec}}" if len(values) else "failed"

    def format_ratio(evaluation: Evaluation, method: str) -> str:
        if not evaluation.baselines or method not in evaluation.methods:
            return ""
        comparison = evaluation.compare_methods(method, evaluation.baselines[0])
        return f"{1 + (comparison.gain or 0):.2f}" + "†" * comparison.is_significant_over_users

    results, first = evaluations.values(), next(iter(evaluations.values()))
    rows = [["Users", *(f"{len(result.users.user_indices):,}" for result in results)]]
    variants = [name for name in first.registrations if HINDSIGHT in name]
    for name in (name for name in first.registrations if name not in variants):
        rows.append([name, *(format_mean(result, name, "ndcg@20", ".4f") for result in results)])
    if variants:
        best = (max(result.get_values(name, "ndcg@20").mean() for name in variants) for result in results)
        rows.append(["popularity, best in hindsight", *(f"{value:.4f}" for value in best)])
    for name in first.registrations:
        if first.get_capabilities(name).is_exportable:
            rows.append([f"{name} / best baseline", *(format_ratio(result, name) for result in results)])
            rows.append([f"{name}, fit (s)", *(format_mean(result, name, "fit_seconds", ".1f") for result in results)])
    return Table("NDCG@20 over all untried domains", ["", *evaluations], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="Has one subdirectory for each log.")
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    parser.add_argument("--methods", nargs="+", default=["backtest-defaults"])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--effort", default="default")
    parser.add_argument("--config", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--no-horizon", action="store_true", help="Fit with no horizon; scoring still uses the log's.")
    parser.add_argument(
        "--development", action="store_true", help="For choosing settings: one date, a horizon before the first."
    )
    parser.add_argument("-o", "--output", type=Path)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("driprec").setLevel(logging.INFO)

    evaluations = {name: run_backtests(name, arguments) for name in arguments.logs}
    print(build_accuracy_table(evaluations).format_markdown())
    audiences = {name: build_audience_table(evaluation.audiences) for name, evaluation in evaluations.items()}
    if rows := [[name, *row] for name, table in audiences.items() for row in table.rows]:
        print(Table("Audiences", ["Log", *next(iter(audiences.values())).header], rows).format_markdown())
    if any(evaluation.failures for evaluation in evaluations.values()):
        raise SystemExit(2)


if __name__ == "__main__":
    main()

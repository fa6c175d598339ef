"""The paper's study: tunes and evaluates its methods, and writes the tables and the figure of docs/paper.md.

    python benchmarks/paper.py DATA_DIRECTORY -o DIRECTORY [--logs amazon7] [--device cuda] [--processes 16]

DATA_DIRECTORY/LOG holds interactions.csv.gz and split.csv. DIRECTORY/LOG gets study.md, sweeps.svg, tuned.toml and
the files of `drip evaluate`. Finished trials and runs are reused. They are keyed by data, settings and device, not by
code: after changing a method, delete its files in DIRECTORY/*/trials and DIRECTORY/*/runs.
"""

import argparse
import hashlib
import logging
import math
import multiprocessing
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

import driprec
from driprec.evaluation.api import evaluate_protocols
from driprec.evaluation.holdout import HoldoutProtocol
from driprec.evaluation.plots import build_sweep_plot
from driprec.evaluation.results import Evaluation
from driprec.evaluation.runner import Job, build_methods, run_methods
from driprec.evaluation.scoring import ALL_DOMAINS, PRIMARY_METRIC, TESTED_METRICS, Run
from driprec.evaluation.statistics import compare_scores
from driprec.evaluation.tables import Table
from driprec.evaluation.tuning import Tuner
from driprec.io.files import make_directory, write_text
from driprec.models.base import Method
from driprec.models.config import Config
from driprec.models.registry import get_registry
from driprec.parallel.executor import Executor

MAIN_METHOD, REFERENCES = "drip-paper", ["drip", "als", "popularity"]
BASELINES = [name for name in get_registry().list_groups()["paper"] if name != MAIN_METHOD]
ABLATIONS = [name for name, entry in get_registry().items() if entry.base == MAIN_METHOD]
SWEPT_SETTINGS = ("mask_ratio", "heads", "layers")
SHARED_FITS = {
    "paper-uniform-domains": MAIN_METHOD,
    "paper-active-domains": MAIN_METHOD,
    "paper-many-to-one-b": "paper-many-to-one-a",
}
"""These ablations only merge another method's fit differently, so they run in the process that has cached it."""
MALLOC_SETTINGS = ("mmap_max=0", f"trim_threshold={2**34}", "hugetlb=1")
METRIC_HEADER = ["R@20", "R@50", "N@20", "N@50"]


class StudyProtocol(HoldoutProtocol):
    """Is pickled by reference, so that a worker reads the log once and keeps its encoders. Stores tuning trials."""

    def __init__(self, data_directory: Path, part: str, device: str, output_directory: Path) -> None:
        log = driprec.read_interactions(data_directory / "interactions.csv.gz")
        super().__init__(log, data_directory / "split.csv", None, part, torch.device(device), {})
        self.arguments = data_directory, part, device, output_directory
        self.trial_directory = output_directory / "trials"

    def __reduce__(self) -> tuple[Any, ...]:
        return load_protocol, self.arguments

    def run_method(self, name: str, method: Method, seed: int) -> Run:
        if self.part == "test":
            return super().run_method(name, method, seed)
        key = f"{self.fingerprint} {method!r} {self.resources.device} {seed}"
        path = self.trial_directory / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
        if not path.exists():
            run = super().run_method(name, method, seed)
            write_text(path, run.model_copy(update={"user_scores": {}}).model_dump_json())
        return Run.model_validate_json(path.read_bytes())


@cache
def load_protocol(*arguments: Any) -> StudyProtocol:
    return StudyProtocol(*arguments)


class PoolExecutor(Executor):
    def __init__(self, pool: ProcessPoolExecutor) -> None:
        self.pool = pool

    def map_unordered(self, function: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        groups: dict[Any, dict[int, Any]] = defaultdict(dict)
        for index, job in enumerate(jobs):
            groups[(SHARED_FITS.get(job.name, job.name), job.seed) if isinstance(job, Job) else index][index] = job
        for future in as_completed([self.pool.submit(run_group, function, group) for group in groups.values()]):
            yield from future.result()


def run_group(function: Callable[[Any], Any], jobs: dict[int, Any]) -> list[tuple[int, Any]]:
    return [(index, function(job)) for index, job in jobs.items()]


def run_study(log_name: str, arguments: argparse.Namespace, executor: Executor) -> None:
    """One thread for each method submits its trials, and then its test runs."""

    def evaluate_methods(names: list[str], n_seeds: int = arguments.seeds) -> None:
        run_methods([test], build_methods(names, "default", config), n_seeds, executor, directory / "runs")

    def collect_results(names: list[str], n_seeds: int) -> Evaluation:
        evaluation = evaluate_protocols([test], build_methods(names, "default", config), n_seeds, directory, executor)
        if evaluation.failures:
            raise SystemExit(f"Methods failed on {log_name}: {evaluation.failures}")
        return evaluation

    def create_tuner(name: str) -> Tuner:
        method = get_registry().build_method(name)
        epochs = math.ceil(method.model_dump()["epochs"] * arguments.trial_epochs)
        return Tuner(validation, name, method.with_settings({"epochs": epochs}), executor)

    def sweep_setting(setting: str) -> list[tuple[object, float]]:
        """The other settings keep their defaults, so that the sweeps of different logs are comparable."""
        return create_tuner(MAIN_METHOD).sweep_setting(setting)

    def study_method(name: str) -> None:
        tuner = create_tuner(name)
        tuner.search_space(arguments.trials)
        changes, values = max(tuner.results.items(), key=lambda trial: trial[1][PRIMARY_METRIC])
        config.tables[name] = dict(changes)
        summary = {"trials": len(tuner.results), "validation_ndcg": round(values[PRIMARY_METRIC], 5)}
        config.tuned_on[name] = validation.fingerprints | summary
        if name == MAIN_METHOD:
            evaluate_methods([name, *arguments.ablations], ablation_seeds)
        evaluate_methods([name])

    directory, tuned_names = arguments.output / log_name, [MAIN_METHOD, *BASELINES]
    ablation_seeds = arguments.ablation_seeds or arguments.seeds
    make_directory(directory / "trials")
    validation, test = (
        load_protocol(arguments.data / log_name, part, arguments.device, directory) for part in ("validation", "test")
    )
    config = Config({name: {} for name in tuned_names})
    with ThreadPoolExecutor(len(tuned_names) + len(SWEPT_SETTINGS) + 2) as threads:
        futures = [threads.submit(study_method, name) for name in tuned_names]
        futures.append(threads.submit(evaluate_methods, REFERENCES))
        sweep_futures = {setting: threads.submit(sweep_setting, setting) for setting in arguments.sweeps}
        for future in futures:
            future.result()
        sweeps = {setting: future.result() for setting, future in sweep_futures.items()}

    ablations = collect_results([MAIN_METHOD, *arguments.ablations], ablation_seeds)
    evaluation = collect_results([*tuned_names, *REFERENCES], arguments.seeds)
    tables = [
        build_all_domain_table(evaluation),
        build_single_domain_table(evaluation),
        build_ablation_table(ablations),
        build_sweep_table(sweeps),
        build_tuning_table(config),
    ]
    config.write_toml(directory / "tuned.toml")
    if sweeps:
        write_text(directory / "sweeps.svg", build_sweep_plot(sweeps).render_svg())
    write_text(directory / "study.md", text := "\n".join(table.format_markdown() for table in tables))
    print(f"## {log_name}\n\n{text}")


def format_accuracy(evaluation: Evaluation, name: str) -> list[str]:
    """NDCG@20 has its standard deviation over seeds."""
    cells = {metric: f"{evaluation.get_values(name, metric).mean():.4f}" for metric in TESTED_METRICS}
    if len(values := evaluation.get_values(name)) > 1:
        cells[PRIMARY_METRIC] += f" ± {values.std(ddof=1):.4f}"
    return [name, *cells.values()]


def compare_with_best_baseline(evaluation: Evaluation, metric: str, task: str = ALL_DOMAINS) -> str:
    best = max(BASELINES, key=lambda name: evaluation.get_values(name, metric, task).mean())
    return str(evaluation.compare_methods(MAIN_METHOD, best, metric, task))


def build_all_domain_table(evaluation: Evaluation) -> Table:
    rows = [
        [
            *format_accuracy(evaluation, name),
            *(f"{evaluation.get_values(name, f'kld@{k}').mean():.2f}" for k in (20, 50)),
        ]
        for name in evaluation.main_methods
    ]
    gains = [compare_with_best_baseline(evaluation, metric) for metric in TESTED_METRICS]
    rows.append([f"{MAIN_METHOD} over the best of the seven", *gains, "", ""])
    return Table("All untried domains", ["Method", *METRIC_HEADER, "KLD@20", "KLD@50"], rows)


def build_single_domain_table(evaluation: Evaluation) -> Table:
    def pool_domains(name: str) -> np.ndarray:
        """Return seeds × lists, weighted so that every domain has the same weight in their mean."""
        parts = [evaluation.get_user_scores(name, task=task) for task in tasks]
        return np.hstack([part * len(user_indices) / len(tasks) / part.shape[1] for part in parts])

    tasks, user_indices = evaluation.tasks[1:], np.nonzero(evaluation.users.label_counts.T)[1]
    pooled = {name: pool_domains(name) for name in evaluation.main_methods}
    names = sorted(pooled, key=lambda name: -pooled[name].mean())
    rows = [
        [
            name,
            *(f"{evaluation.get_values(name, task=task).mean():.4f}" for task in tasks),
            f"{pooled[name].mean():.4f}",
            "" if name == "popularity" else str(compare_scores(pooled[name], pooled["popularity"], user_indices)),
        ]
        for name in names
    ]
    gains = [compare_with_best_baseline(evaluation, PRIMARY_METRIC, task) for task in tasks]
    best = next(name for name in names if name in BASELINES)
    mean_gain = str(compare_scores(pooled[MAIN_METHOD], pooled[best], user_indices))
    rows.append([f"{MAIN_METHOD} over the best of the seven", *gains, mean_gain, ""])
    return Table("N@20 in one domain", ["Method", *tasks, "Mean", "Over popularity"], rows)


def build_ablation_table(evaluation: Evaluation) -> Table:
    rows = [[*format_accuracy(evaluation, MAIN_METHOD), ""]] + [
        [*format_accuracy(evaluation, name), f"{evaluation.compare_methods(name, reference)} from {reference}"]
        for name, reference in evaluation.ablations.items()
    ]
    return Table("Ablations", ["Design", *METRIC_HEADER, "Change in N@20"], rows)


def build_sweep_table(sweeps: dict[str, list[tuple[object, float]]]) -> Table:
    rows = [[f"{setting} = {value}", f"{recall:.4f}"] for setting in sweeps for value, recall in sweeps[setting]]
    return Table("Sweeps", ["Setting", "Validation R@20"], rows)


def build_tuning_table(config: Config) -> Table:
    rows = [
        [name, str(config.tuned_on[name]["trials"]), ", ".join(f"{key} {value}" for key, value in changes.items())]
        for name, changes in config.tables.items()
    ]
    return Table("Tuning", ["Method", "Trials", "Changed from the defaults"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--logs", nargs="+", default=["amazon7", "amazon4"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--processes", type=int, default=1, help="The number of concurrent fits.")
    parser.add_argument("--trials", type=int, default=9, help="The number of tuning trials for each method.")
    parser.add_argument(
        "--trial-epochs", type=float, default=1, help="The share of each method's maximum epochs that a trial gets."
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--ablation-seeds", type=int, help="By default, --seeds.")
    parser.add_argument("--ablations", nargs="*", choices=ABLATIONS, default=ABLATIONS)
    parser.add_argument("--sweeps", nargs="*", choices=SWEPT_SETTINGS, default=SWEPT_SETTINGS)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("driprec").setLevel(logging.INFO)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.process_cpu_count() or 1) // arguments.processes)))
    # By default glibc unmaps each large tensor when it is freed, and the page faults take a quarter of a `ple` step.
    os.environ.setdefault("GLIBC_TUNABLES", ":".join(f"glibc.malloc.{setting}" for setting in MALLOC_SETTINGS))
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        for log_name in arguments.logs:
            run_study(log_name, arguments, PoolExecutor(pool))


if __name__ == "__main__":
    main()

"""driprec beside implicit's ALS in one run: accuracy, fit time, ranking speed and peak memory.

    python benchmarks/peers.py [LOG ...] [--sizes small medium large] [-o DIR]

Both train on a split's training part and are scored on its test users. ALS has 64 factors and its regularisation is
chosen beforehand on the validation users; the fastest of six fits counts. It ranks with the better of one and all BLAS
threads. Each measurement runs in its own process. Times in Python exclude imports; the commands' include them. Kernels
are compiled before any measurement.
"""

import argparse
import json
import logging
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from timing import DRIP, run_in_new_process, time_call, time_command

SIZES = {
    "small": {"n_users": 5000, "n_items": 4000, "n_domains": 4},
    "medium": {"n_users": 50_000, "n_items": 40_000, "n_domains": 6, "n_clusters": 30},
    "large": {"n_users": 200_000, "n_items": 160_000, "n_domains": 8, "n_clusters": 60},
}
EFFORTS = ("fast", "default", "best")
K, RANKED_USERS, SINGLE_CALLS, ROUNDS, ALS_FITS = 20, 20_000, 900, 3, 6
type Source = Path | dict[str, Any]
"""A log's path, or the arguments of `generate_platform`."""


def write_split(source: Source, directory: Path, ignore_time: bool = True) -> Any:
    """Write train.csv and ground_truth.csv, and return the protocol. A split.csv beside the log defines the split."""
    import torch

    import driprec
    from driprec.datasets.synthetic import generate_platform
    from driprec.evaluation.holdout import HoldoutProtocol
    from driprec.io.options import ReadOptions

    is_file = isinstance(source, Path)
    log = driprec.read_interactions(source if is_file else generate_platform(**source).events, ignore_time=ignore_time)
    split = path if is_file and (path := source.with_name("split.csv")).exists() else None
    protocol = HoldoutProtocol(log, split, None, "test", torch.device("cpu"), ReadOptions())
    for name, interactions, users in (
        ("train", log.histories.hide_domains(protocol.split.hidden), log.users),
        ("ground_truth", protocol.holdout.ground_truth, log.users.gather(protocol.holdout.rows)),
    ):
        rows = log.catalog.to_frame()[interactions.matrix.indices]
        times = {} if interactions.first_time is None else {"timestamp": interactions.first_time}
        rows.with_columns(user=users.gather(interactions.get_user_indices()), **times).write_csv(
            directory / f"{name}.csv"
        )
    return protocol


def prepare_run(source: Source, directory: Path) -> tuple[float, dict[str, dict[str, float]]]:
    """Write the split and fill the kernel cache. Return ALS's regularisation and the simple baselines' results."""
    from driprec.models.registry import get_registry
    from driprec.runtime.jit import warm_up_kernels

    protocol, registry = write_split(source, directory), get_registry()
    warm_up_kernels()
    regularisation = protocol.fit_method(registry.build_method("als"), 0).choices["regularisation"]
    baselines = {}
    for name in ("item-knn", "popularity"):
        values = protocol.run_method(name, registry.build_method(name), 0).values["all"]
        baselines[name] = {"ndcg": values["ndcg@20"], "fit_seconds": values["fit_seconds"]}
    return regularisation, baselines


def read_ground_truth(directory: Path) -> Any:
    import polars as pl

    return pl.read_csv(directory / "ground_truth.csv", infer_schema=False)


def compute_mean_ndcg(lists: Any, ground_truth: Any, list_keys: tuple[str, ...] = ("user",)) -> float:
    """`list_keys` are the columns that identify one list."""
    import numpy as np

    from driprec.metrics import compute_ndcg

    counts = ground_truth.group_by(list_keys).len().with_row_index()
    matches = lists.join(ground_truth, ["user", "domain", "item"]).join(counts, list_keys)
    hits = np.zeros((len(counts), K), bool)
    hits[matches["index"].to_numpy(), matches["rank"].to_numpy() - 1] = True
    return float(compute_ndcg(hits, counts["len"].to_numpy()).mean())


def measure_speed(rank_users: Callable[[Any], Any], rank_user: Callable[[int], Any], n_users: int) -> dict[str, float]:
    import numpy as np

    rows = np.random.default_rng(0).permutation(n_users)[:RANKED_USERS]
    seconds = min(time_call(rank_users, rows)[1] for _ in range(ROUNDS))
    latency = min(
        statistics.median(time_call(rank_user, row)[1] for row in part.tolist())
        for part in np.array_split(rows[:SINGLE_CALLS], ROUNDS)
    )
    return {"users_a_second": len(rows) / seconds, "one_user_ms": 1000 * latency}


def measure_model_speed(model: Any) -> dict[str, float]:
    logging.getLogger("driprec").setLevel(logging.ERROR)
    ids = model.state.users.to_list()
    return measure_speed(
        lambda rows: model.recommend([ids[row] for row in rows]), lambda row: model.recommend([ids[row]]), len(ids)
    )


def measure_driprec(directory: Path, effort: str) -> dict[str, float]:
    import driprec

    log, ground_truth = driprec.read_interactions(directory / "train.csv"), read_ground_truth(directory)
    model, seconds = time_call(driprec.fit, log, effort=effort)
    ndcg = compute_mean_ndcg(model.recommend(ground_truth["user"].unique()), ground_truth)
    return {"ndcg": ndcg, "fit_seconds": seconds} | measure_model_speed(model)


def fit_als(directory: Path, regularisation: float) -> tuple[Any, Any, Any, float]:
    """Return the log, its matrix, the model and the seconds of `fit`."""
    from implicit.cpu.als import AlternatingLeastSquares
    from scipy.sparse import csr_matrix
    from threadpoolctl import threadpool_limits

    import driprec

    log = driprec.read_interactions(directory / "train.csv")
    matrix = csr_matrix(log.histories.matrix)
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(64, regularisation, 10, random_state=0)
        return log, matrix, model, time_call(model.fit, matrix, show_progress=False)[1]


def time_als_fit(directory: Path, regularisation: float) -> float:
    return fit_als(directory, regularisation)[3]


def measure_implicit(directory: Path, regularisation: float) -> dict[str, float]:
    """The timed lists exclude only the user's own items, which is less work than excluding their domains."""
    from threadpoolctl import threadpool_limits

    log, matrix, model, seconds = fit_als(directory, regularisation)

    def rank_rows(rows: Any) -> Any:
        return model.recommend(rows, matrix[rows], K)

    speeds = []
    for thread_count in (1, os.process_cpu_count()):
        with threadpool_limits(thread_count, "blas"):
            speeds.append(measure_speed(rank_rows, rank_rows, matrix.shape[0]))

    from driprec.data.dataset import find_ids
    from driprec.runtime.scorer import TableScorer
    from driprec.runtime.topk import find_top_k

    ground_truth = read_ground_truth(directory)
    users = ground_truth["user"].unique()
    rows, interactions = find_ids(log.users, users), log.histories
    scorer = TableScorer(model.user_factors, model.item_factors, interactions.offsets)
    result = find_top_k(scorer, interactions.select_users(rows), rows, ~interactions.tried[rows], K)
    lists = log.catalog.to_frame()[result.items].with_columns(user=users.gather(result.users), rank=result.ranks)
    return {
        "ndcg": compute_mean_ndcg(lists, ground_truth),
        "fit_seconds": seconds,
        "users_a_second": max(speed["users_a_second"] for speed in speeds),
        "one_user_ms": min(speed["one_user_ms"] for speed in speeds),
    }


def run_implicit_command(action: str, directory: str, regularisation: str) -> None:
    """The equivalent of `drip fit` or `drip recommend` as a script around implicit, with driprec's reader."""
    import numpy as np
    import polars as pl
    from implicit.cpu.als import AlternatingLeastSquares
    from scipy.sparse import load_npz, save_npz
    from threadpoolctl import threadpool_limits

    os.chdir(directory)
    if action == "fit":
        log, matrix, model, _ = fit_als(Path(), float(regularisation))
        model.save("als.npz")
        save_npz("matrix.npz", matrix, compressed=False)
        log.users.to_frame().write_parquet("users.parquet")
        log.catalog.to_frame().write_parquet("items.parquet")
        return
    with threadpool_limits(1, "blas"):
        matrix = load_npz("matrix.npz")
        rows = np.arange(matrix.shape[0])
        items, scores = AlternatingLeastSquares.load("als.npz").recommend(rows, matrix, K)
    users = pl.read_parquet("users.parquet")["user"].gather(rows.repeat(K))
    lists = pl.read_parquet("items.parquet")[items.ravel()].with_columns(users, score=scores.ravel())
    lists.write_parquet("als.parquet")


def measure_source(source: Source, efforts: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        regularisation, baselines = run_in_new_process(prepare_run, source, directory)
        als = run_in_new_process(measure_implicit, directory, regularisation)
        # implicit's fit time varies by up to 50% between processes.
        fit_times = [run_in_new_process(time_als_fit, directory, regularisation) for _ in range(ALS_FITS - 1)]
        python = {"implicit ALS": als | {"fit_seconds": min(als["fit_seconds"], *fit_times)}}
        python |= {f"drip, {effort}": run_in_new_process(measure_driprec, directory, effort) for effort in efforts}
        log, model = directory / "train.csv", directory / "model.drip"

        def time_implicit(action: str) -> tuple[float, float]:
            return time_command(sys.executable, __file__, "--implicit", action, directory, regularisation)

        commands = {
            "fit": (time_command(DRIP, "fit", log, "-o", model), min(time_implicit("fit") for _ in range(ROUNDS))),
            "recommend, everyone": (
                time_command(DRIP, "recommend", model, "-o", directory / "all.parquet"),
                time_implicit("recommend"),
            ),
            "inspect": (time_command(DRIP, "inspect", log), None),
            "info": (time_command(DRIP, "info", model), None),
            "--help": (min(time_command(DRIP, "--help") for _ in range(5)), None),
        }
    return {"python": python, "commands": commands, "baselines": baselines}


def print_method_table(name: str, methods: dict[str, dict[str, float]]) -> None:
    """Print each method's results, with ratios to those of the first."""
    formats = {"ndcg": ".4f", "fit_seconds": ".1f", "users_a_second": ",.0f", "one_user_ms": ".2f"}
    print(f"\n| {name} | NDCG@20 | Fit (s) | Users a second | One user (ms) |\n|---|" + "--:|" * 4)
    reference = next(iter(methods.values()))
    for method, values in methods.items():
        cells = [
            f"{values[key]:{spec}}" + f" ({values[key] / reference[key]:.2f}×)" * (values is not reference)
            for key, spec in formats.items()
        ]
        print("|", " | ".join([method, *cells]), "|")


def print_command_table(name: str, commands: dict[str, Any]) -> None:
    print(f"\n| {name} | Seconds | Peak MB | implicit, seconds | implicit, MB | Time ratio |\n|---|" + "--:|" * 5)
    for command, ((seconds, megabytes), peer) in commands.items():
        peer_cells = [f"{peer[0]:.1f}", f"{peer[1]:,.0f}", f"{seconds / peer[0]:.2f}×"] if peer else [""] * 3
        print(
            "|", " | ".join([f"`drip {command}`", f"{seconds:.2f}", f"{megabytes:,.0f}", *peer_cells]), "|", flush=True
        )


def write_plot(results: dict[str, Any], path: Path) -> None:
    from driprec.reporting.plots import Plot

    def draw_panel(axes: Any) -> None:
        methods = results["python"] | results["baselines"]
        points = {name: (values["fit_seconds"], values["ndcg"]) for name, values in methods.items()}
        axes.plot(*zip(*(point for name, point in points.items() if name.startswith("drip")), strict=True), "o-")
        for name, point in points.items():
            axes.plot(*point, "o", color="C0" if name.startswith("drip") else "grey")
            axes.annotate(name, point, xytext=(6, -14), textcoords="offset points")
        axes.margins(0.12)
        axes.set(xlabel="Seconds to fit", ylabel="NDCG@20", ylim=(0, None))

    path.write_text(Plot("Accuracy and fit time", "", [draw_panel]).render_svg())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", nargs="*", type=Path)
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=list(SIZES))
    parser.add_argument("--efforts", nargs="+", choices=EFFORTS, default=list(EFFORTS))
    parser.add_argument("-o", "--output", type=Path, default=Path("bench-results"))
    parser.add_argument("--implicit", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.implicit:
        run_implicit_command(*arguments.implicit)
        return
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # where set, they restrict implicit to an older BLAS kernel
        os.environ.pop(name, None)
    arguments.output.mkdir(exist_ok=True)
    sources = {f"generated, {size}": SIZES[size] for size in arguments.sizes}
    for name, source in (sources | {path.resolve().parent.name: path for path in arguments.logs}).items():
        results = measure_source(source, arguments.efforts)
        print_method_table(name, results["python"])
        print_command_table(name, results["commands"])
        # A child's peak memory starts at its parent's, so this process imports nothing large.
        run_in_new_process(write_plot, results, arguments.output / f"{name}.svg")
        (arguments.output / f"{name}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()

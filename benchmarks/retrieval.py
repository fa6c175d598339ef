"""Indexed against exact ranking: list agreement and NDCG@20 on test users, and speed beside implicit's ALS.

    python benchmarks/retrieval.py [LOG ...] [--generated "many clusters" "few items" "many items"] [--no-speed]

The default model is fitted on a split's training part, with timestamps if the log has them. A single-domain list is
made for each hidden domain of each test user. Speeds are of the whole `recommend` call.
"""

import argparse
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import polars as pl
from peers import (
    SIZES,
    Source,
    compute_mean_ndcg,
    measure_implicit,
    measure_model_speed,
    read_ground_truth,
    write_split,
)
from regimes import GENERATED
from timing import run_in_new_process

import driprec

ALS_REGULARISATION = 100  # not tuned, because only ALS's ranking speed is reported
CATALOG_SIZES = {
    name: SIZES["medium"] | {"n_items": count} for name, count in (("few items", 12_000), ("many items", 140_000))
}


def print_accuracy(name: str, models: dict[str, driprec.Model], ground_truth: pl.DataFrame) -> None:
    print(f"\n| {name} | Entries kept | Mean score error | NDCG@20, exact | NDCG@20, indexed |\n|---|" + "--:|" * 4)
    requests = {
        ("All domains", ("user",)): [(None, ground_truth)],
        ("Single domain", ("user", "domain")): [(key, rows) for (key,), rows in ground_truth.group_by("domain")],
    }
    for (label, list_keys), groups in requests.items():
        exact, indexed = (
            pl.concat(models[kind].recommend(rows["user"].unique(), domains=domain) for domain, rows in groups)
            for kind in ("exact", "indexed")
        )
        common = exact.join(indexed, ["user", "domain", "item"])
        score_error = (common["score_right"] / common["score"] - 1).abs().mean()
        exact_ndcg, ndcg = (compute_mean_ndcg(lists, ground_truth, list_keys) for lists in (exact, indexed))
        print(
            f"| {label} | {len(common) / len(exact):.2%} | {score_error:.2%} | {exact_ndcg:.5f} "
            f"| {ndcg:.5f} ({ndcg / exact_ndcg - 1:+.2%}) |",
            flush=True,
        )


def print_speed(name: str, models: dict[str, driprec.Model], directory: Path) -> None:
    peer = run_in_new_process(measure_implicit, directory, ALS_REGULARISATION)
    speeds = {"implicit ALS": peer} | {f"drip, {kind}": measure_model_speed(model) for kind, model in models.items()}
    print(f"\n| {name} | Users a second | One user (ms) |\n|---|--:|--:|")
    for method, speed in speeds.items():
        formats = {"users_a_second": ",.0f", "one_user_ms": ".2f"}
        cells = [f"{speed[key]:{spec}} ({speed[key] / peer[key]:.2f}×)" for key, spec in formats.items()]
        print("|", " | ".join([method, *cells]), "|", flush=True)


def measure_source(name: str, source: Source, with_speed: bool) -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_split(source, directory, ignore_time=False)
        model = driprec.fit(directory / "train.csv")
        name += f" ({len(model.state.catalog.items):,} items)"
        models = {"exact": driprec.Model(replace(model.state, scorer=replace(model.state.scorer, index=None)))}
        if model.state.scorer.index is None:
            print(f"\n{name}: calibration chose the full scan, so lists are exact.", flush=True)
        else:
            models["indexed"] = model
            print_accuracy(name, models, read_ground_truth(directory))
        if with_speed:
            print_speed(name, models, directory)


def main() -> None:
    generated = GENERATED | SIZES | CATALOG_SIZES
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", nargs="*", type=Path)
    parser.add_argument("--generated", nargs="*", choices=generated, default=[])
    parser.add_argument("--speed", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    logging.getLogger("driprec").setLevel(logging.ERROR)
    sources = {path.resolve().parent.name: path for path in arguments.logs}
    for name, source in (sources | {f"generated, {name}": generated[name] for name in arguments.generated}).items():
        measure_source(name, source, arguments.speed)


if __name__ == "__main__":
    main()

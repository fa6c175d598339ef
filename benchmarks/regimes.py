"""The default model against tuned ALS and popularity on logs of very different shapes, on validation users.

    python benchmarks/regimes.py [LOG ...]

Each given log adds three subsets of itself: its two most overlapping domains, a small overlap, and short histories.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

import driprec
from driprec.data.summary import count_overlap
from driprec.datasets.synthetic import generate_platform

GENERATED = {
    "dense": {"n_users": 3000, "n_items": 800, "history": 60, "adoption_rate": 6},
    "sparse": {"n_users": 20_000, "n_items": 20_000, "history": 2.5, "adoption_rate": 2},
    "two domains": {"n_users": 8000, "n_items": 3000, "n_domains": 2},
    "40 domains": {"n_users": 6000, "n_items": 12_000, "n_domains": 40, "adoption_rate": 10},
    "many clusters": {"n_users": 20_000, "n_items": 16_000, "n_clusters": 100, "adoption_rate": 3},
    "small overlap": {"n_users": 8000, "n_items": 2400, "adoption_rate": 0.15},
    "one cluster": {"n_users": 6000, "n_clusters": 1, "adoption_rate": 3},
}
SMALL_OVERLAP = 1000


def iter_subsets(path: Path) -> Iterator[tuple[str, pl.DataFrame]]:
    log = driprec.read_interactions(path)
    data = log.histories
    rows = log.catalog.to_frame()[data.matrix.indices].with_columns(user=log.users.gather(data.get_user_indices()))
    rows = rows.sample(fraction=1, shuffle=True, seed=0)
    pair = np.unravel_index(np.triu(count_overlap(data), 1).argmax(), (data.n_domains,) * 2)
    yield "two domains", rows.filter(pl.col("domain").is_in([log.catalog.domains[domain] for domain in pair]))
    overlapping_users = log.users.gather(data.find_overlapping_users()).sample(
        min(SMALL_OVERLAP, len(data.find_overlapping_users())), seed=0
    )
    is_first_domain = pl.col("domain") == pl.col("domain").first().over("user")
    yield "small overlap", rows.filter(is_first_domain | pl.col("user").is_in(overlapping_users.implode()))
    yield "two items a domain", rows.filter(pl.int_range(pl.len()).over("user", "domain") < 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", nargs="*", type=Path)
    parser.add_argument("--part", default="validation")
    arguments = parser.parse_args()
    logs = [(f"generated, {name}", generate_platform(**shape).events) for name, shape in GENERATED.items()]
    logs += [(f"{path.parent.name}, {name}", rows) for path in arguments.logs for name, rows in iter_subsets(path)]
    print("| Log | Users scored | drip | als | popularity | over als | over popularity |\n|---|" + "--:|" * 6)
    for name, rows in logs:
        evaluation = driprec.evaluate(rows, ["drip", "als", "popularity"], part=arguments.part)
        scores = [f"{evaluation.get_values(method).mean():.4f}" for method in ("drip", "als", "popularity")]
        gains = [str(evaluation.compare_methods("drip", method)) for method in ("als", "popularity")]
        print("|", " | ".join([name, f"{len(evaluation.users.user_indices):,}", *scores, *gains]), "|", flush=True)


if __name__ == "__main__":
    main()

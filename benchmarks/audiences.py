"""Audiences without timestamps: how well they rank the users from whom a domain was hidden.

    python benchmarks/audiences.py LOG SPLIT [--part test]

The candidates are the split's users of that part, and a quarter of the users who have one domain.
"""

import argparse
import time

import numpy as np
import polars as pl

import driprec
from driprec.evaluation.audiences import compute_audience_metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log")
    parser.add_argument("split")
    parser.add_argument("--part", default="test")
    arguments = parser.parse_args()
    events, split = (pl.read_csv(path, infer_schema=False) for path in (arguments.log, arguments.split))
    train, hidden = events.join(split, ["user", "domain"], "anti"), split.filter(part=arguments.part)
    single_domain_users = events.filter(pl.col("domain").n_unique().over("user") == 1)["user"].unique().sort()
    candidates = pl.concat([hidden["user"].unique(), single_domain_users.sample(fraction=0.25, seed=0)]).implode()
    model, rows = driprec.fit(train, ignore_time=True), []
    print("| Domain | AUC | by activity | Lift in the top 5% | by activity | Seconds, all users |\n|---|" + "--:|" * 5)
    for domain in model.domains:
        start_time = time.perf_counter()
        audience = model.audience(domain)
        seconds = time.perf_counter() - start_time
        audience = audience.filter(pl.col("user").is_in(candidates)).join(train.group_by("user").len(), "user")
        adopted = audience["user"].is_in(hidden.filter(domain=domain)["user"].implode()).to_numpy()
        results = [
            compute_audience_metrics(audience[name].cast(pl.Float64).to_numpy(), adopted) for name in ("score", "len")
        ]
        rows.append([*(metrics[name] for name in ("auc", "lift") for metrics in results), seconds])
    for name, row in zip([*model.domains, "mean"], [*rows, np.mean(rows, axis=0)], strict=True):
        print("| {} | {:.3f} | {:.3f} | {:.1f} | {:.1f} | {:.1f} |".format(name, *row))


if __name__ == "__main__":
    main()

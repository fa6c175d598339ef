"""Simulated launches on two public logs: NDCG@20 in a domain whose rows were removed, and its audience's AUC.

    python benchmarks/launches.py DATA_DIRECTORY [--effort fast] [--users 0 10 100 1000] [--text-encoder NAME]

With several --users, each model is scored on the same users, beside the model that has none of the domain's rows.
Standard errors are of the difference between drip and the best baseline.
"""

import argparse
from pathlib import Path
from statistics import geometric_mean

from scipy.stats import sem

import driprec
from driprec.evaluation.launch import Launch
from driprec.evaluation.tables import Table
from driprec.io.features import read_features
from driprec.metrics import compute_accuracy
from driprec.models.registry import get_registry
from driprec.training.devices import resolve_device

LOGS = {
    "amazon4t": (None, ["toys", "clothing", "beauty"]),
    "yelp2019": ("categories", ["Food", "Nightlife", "Beauty & Spas"]),
}
"""The text column and the launched domains."""


def score_launches(launches: list[Launch], effort: str) -> dict[str, float]:
    """Score every launch on the last one's users, who are in the training data of none."""
    holdout, figures, scores = launches[-1].holdout, dict[str, float](), {}
    for launch in launches:
        for name in ("popularity", "drip") if launch.n_users else ("random", "tfidf", "drip"):
            result = launch.fit_method(get_registry().build_method(name, effort), seed=0)
            scores[name] = compute_accuracy(result.scorer, holdout)
            figures[f"{name}, {launch.n_users:,} users" if launch.n_users else name] = scores[name].mean()
            if name == "drip" and not launch.n_users:
                figures |= {f"AUC, {row['ranking']}": row["auc"] for row in launch.score_audiences(name, result)}
        baseline = max(scores.keys() - {"drip"}, key=lambda name: scores[name].mean())
        figures[f"paired standard error, {launch.n_users:,} users"] = sem(scores["drip"] - scores[baseline])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="Has one subdirectory for each log.")
    parser.add_argument("--domains", nargs="+", default=[domain for _, domains in LOGS.values() for domain in domains])
    parser.add_argument("--users", nargs="+", type=int, default=[0], help="Users who keep their rows in the domain.")
    parser.add_argument("--effort", default="default")
    parser.add_argument("--text-encoder")
    arguments, device, columns = parser.parse_args(), resolve_device("cpu"), {}
    for name, (text_column, domains) in LOGS.items():
        if domains := [domain for domain in domains if domain in arguments.domains]:
            log = driprec.read_interactions(arguments.data / name / "events.parquet")
            tables = read_features(
                log, {}, arguments.data / name / "items.parquet", text_column, arguments.text_encoder
            )
            for domain in domains:
                launches = [Launch(log, domain, n_users, device, tables) for n_users in sorted(arguments.users)]
                columns[domain] = score_launches(launches, arguments.effort)
    values = {label: [column[label] for column in columns.values()] for label in next(iter(columns.values()))}
    rows = [[label, *(f"{value:.4f}" for value in (*row, geometric_mean(row)))] for label, row in values.items()]
    print(Table("Launches", ["", *columns, "Geometric mean"], rows).format_markdown())


if __name__ == "__main__":
    main()

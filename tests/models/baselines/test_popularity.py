from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from planted import build_matrix

import driprec
from driprec.data.splitting import Holdout
from driprec.models.base import Resources
from driprec.models.baselines.popularity import EntrantPopularity, RecentPopularity
from driprec.pipeline import build_training_data


def build_data(rows, horizon_days):
    """`rows` are (user, domain, item, day)."""
    table = pl.DataFrame(rows, ["user", "domain", "item", "day"], orient="row")
    log = driprec.read_interactions(table.with_columns(timestamp=(pl.col("day") + 20_000) * 86_400).drop("day"))
    return build_training_data(log, horizon_days)


def compute_shares(method, data):
    counts = np.exp(method.fit(data, Resources(), seed=0).scorer.item_vectors[:, 0])
    return counts / counts.sum()


def test_worked_example_of_decay_and_entrant_weights():
    rows = [
        ("entrant", "a", "1", 0),
        ("entrant", "b", "2", 10),  # enters b from a
        ("entrant", "b", "3", 20),  # exactly one horizon after entering
        ("entrant", "b", "4", 30),  # no longer an entrant
        ("native", "b", "5", 30),  # b is the first domain
        ("both at once", "a", "1", 30),
        ("both at once", "b", "6", 30),
    ]
    data = build_data(rows, horizon_days=10)
    decayed = np.array([1 / 8 + 1, 1 / 4, 1 / 2, 1, 1, 1])
    weighted = decayed * [0.05, 1, 1, 0.05, 0.05, 0.05]
    assert compute_shares(RecentPopularity(half_life_days=10), data) == pytest.approx(decayed / decayed.sum(), abs=1e-3)
    assert compute_shares(EntrantPopularity(half_life_days=10), data) == pytest.approx(
        weighted / weighted.sum(), abs=1e-3
    )


@pytest.mark.parametrize(("chosen_item", "is_short"), [("new", True), ("old", False)])
def test_the_half_life_is_selected_on_the_validation_users(chosen_item, is_short):
    rows = [("u", "a", "1", 0), ("v", "b", "new", 100), *((f"w{index}", "b", "old", 0) for index in range(5))]
    data = build_data(rows, horizon_days=10)
    known = data.interactions.select_users(np.array([0]))
    ground_truth = build_matrix([[0, chosen_item == "new", chosen_item == "old"]], [1, 2])
    data = replace(data, validation=Holdout(np.array([0]), known, ground_truth, ~known.tried))
    half_life_days = RecentPopularity().fit(data, Resources(), seed=0).choices["half_life_days"]
    assert (half_life_days <= 10) == is_short

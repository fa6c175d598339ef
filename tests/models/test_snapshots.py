import numpy as np
import planted
import polars as pl
import pytest

import driprec
from driprec.data.activity import DAY
from driprec.models.adoption import build_adoption_examples
from driprec.models.snapshots import Timeline
from driprec.pipeline import build_training_data
from driprec.runtime.adoption import run_adoption_head
from driprec.runtime.backend import NUMPY

START = 20_000


@pytest.fixture(scope="module")
def data():
    return build_training_data(driprec.read_interactions(planted.get_timed_platform().events))


def test_adopters_worked_example():
    rows = [
        ("a", "x", "1", 0), ("a", "y", "1", 5), ("a", "y", "2", 6), ("a", "x", "2", 6),  # y2 is unknown on day 5
        ("b", "y", "1", 1), ("b", "x", "1", 10),  # after the period
        ("c", "x", "1", 5), ("c", "y", "1", 6),  # no history on day 5
    ]  # fmt: skip
    events = pl.DataFrame(rows, ["user", "domain", "item", "timestamp"], orient="row")
    log = driprec.read_interactions(events.with_columns((pl.col("timestamp") + START) * DAY))
    timeline = Timeline(build_training_data(log, horizon_days=1))
    adopters = timeline.find_adopters(START + 5, START + 10, 100)
    assert adopters.rows.tolist() == [0]
    assert adopters.known.matrix.toarray().tolist() == [[1, 0, 0, 0]]
    assert adopters.ground_truth.matrix.toarray().tolist() == [[0, 0, 1, 0]]
    assert timeline.is_entrant_row.tolist() == [False, False, True, True, True, False, False, True]


def test_snapshot_histories_precede_and_labels_follow_the_day(data):
    snapshots = Timeline(data).build_snapshots()
    assert len(snapshots) > 3
    for snapshot in snapshots:
        known, labels = snapshot.adopters.known, snapshot.adopters.ground_truth
        assert known.last_time.max() < snapshot.day * DAY <= labels.first_time.min()
        assert not (known.seen & labels.seen).any()


def test_adoption_examples_hold_only_the_past_and_a_complete_horizon(data):
    examples = build_adoption_examples(data, 0)
    assert len(examples.snapshots) > 3
    for snapshot in examples.snapshots:
        assert snapshot.histories.last_time.max() < snapshot.day * DAY
        assert snapshot.day + examples.horizon_days <= data.activity.end


def test_adoption_logit_ignores_the_features_of_its_own_domain(model):
    rng, seen = np.random.default_rng(0), np.ones((1, 3), bool)
    weights = {key: rng.standard_normal(array.shape, np.float32) for key, array in model.state.adoption.weights.items()}
    activity, tokens = (
        rng.random((3, 2), np.float32),
        rng.random((3, model.state.scorer.encoder.token_width), np.float32),
    )
    activity[:, 0] = 1
    original = run_adoption_head(NUMPY, weights, activity, tokens, seen)[0]
    activity[1, 1], tokens[1] = 9, -tokens[1]
    changed = run_adoption_head(NUMPY, weights, activity, tokens, seen)[0]
    assert np.isclose(changed, original, atol=1e-4).tolist() == [False, True, False]

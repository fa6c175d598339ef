from dataclasses import replace

import numpy as np
import pytest

from driprec.data.activity import DAY
from driprec.data.matrix import build_interaction_matrix
from driprec.models.drip.postprocess import reduce_rank
from driprec.runtime.backend import NUMPY
from driprec.runtime.encoders import HistoryPooling, normalize_rows
from driprec.runtime.network import run_network

ROWS = np.arange(300)


@pytest.fixture(scope="module")
def scorer(model):
    """Has a linear term, and a query projection that is not diagonal."""
    scorer = reduce_rank(model.state.scorer, model.state.histories, 0.005)
    rng, (domain_count, _, width) = np.random.default_rng(0), scorer.query_projection.shape
    network_width = scorer.networks[0]["item_head.weight"].shape[2]
    return replace(
        scorer,
        linear_vectors=rng.standard_normal((len(scorer.item_vectors), 5), np.float32),
        query_projection=rng.standard_normal((domain_count, network_width + 5, width), np.float32),
    )


def test_query_is_the_projection_of_the_network_output_and_the_history_direction(model, scorer):
    users = model.state.histories.select_users(ROWS)
    tokens = scorer.encoder.compute_tokens(users, ROWS)
    _, outputs = run_network(NUMPY, scorer.networks[0], scorer.architecture, tokens, users.seen)
    directions = normalize_rows(users.matrix @ scorer.linear_vectors)[:, None].repeat(users.n_domains, 1)
    expected = np.vecmat(np.concatenate([outputs, directions], axis=2), scorer.query_projection)
    queries = scorer.encode(users, ROWS).queries
    assert queries[..., :-1] == pytest.approx(expected, abs=1e-4)
    assert (queries[..., -1] == 1).all()


def test_target_queries_of_a_batch_equal_those_of_single_users(model, scorer):
    """Half of the domains with interactions count as untried, so they are predicted again while masked."""
    rng, users = np.random.default_rng(0), model.state.histories.select_users(ROWS)
    users = replace(users, tried=users.tried & (rng.random(users.tried.shape) < 0.5))
    targets = ~users.tried & (rng.random(users.tried.shape) < 0.4)
    singles = [scorer.encode(users.select_users(row), row) for row in ROWS[:, None]]
    batch = scorer.encode_targets(users, ROWS, targets)
    assert batch.queries[targets] == pytest.approx(np.vstack([each.queries for each in singles])[targets], abs=1e-4)
    assert batch.domain_weights == pytest.approx(np.vstack([each.domain_weights for each in singles]), abs=1e-4)
    assert (batch.queries[targets][:, -1] == 1).all()


def test_recency_weights_halve_from_each_domains_latest_item_and_average_one():
    times = np.array([80, 100, 90, 5]) * DAY
    users = build_interaction_matrix(
        np.zeros(4, int), np.arange(4), np.array([0, 3, 4]), np.ones((1, 2), bool), (times, times)
    )
    weights = np.array([0.25, 1, 0.5]) + 0.1
    assert HistoryPooling(users, 10).weights == pytest.approx([*weights / weights.mean(), 1])

"""What every registered method must do, according to its declared capabilities."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from planted import build_matrix, build_split, get_log, get_platform
from scipy.special import log_softmax

from driprec.data.activity import DAY, DomainActivity
from driprec.data.features import ItemFeatures
from driprec.data.splitting import build_holdout, sample_hidden_domains
from driprec.metrics import compute_accuracy
from driprec.models.base import Resources, TrainingData
from driprec.models.registry import get_registry
from driprec.pipeline import run_pipeline
from driprec.runtime.popularity import Popularity
from driprec.runtime.topk import find_top_k

METHODS = {name: get_registry().build_method(name, "fast") for name in get_registry()}
# Ablations that only change a setting of `drip` get one test, because they run the same code.
DRIP_VARIANTS = [name for name, entry in get_registry().items() if entry.base == "drip" and entry.changes]
K = 10
DATA, TEST = build_split()
RESOURCES = Resources()
# Upper limits for settings of these names, in every method that has them.
LEARNING_LIMITS = {"epochs": 50}
MINIMAL_LIMITS = {"factors": 4, "hidden": 4, "epochs": 2, "encoder_epochs": 2, "autoencoder_epochs": 1, "layers": 1}


def parametrize_methods(capability=None):
    names = [name for name, method in METHODS.items() if capability is None or getattr(method.capabilities, capability)]
    return pytest.mark.parametrize("name", [name for name in names if name not in DRIP_VARIANTS])


def limit_settings(name, limits):
    values = METHODS[name].model_dump()
    return METHODS[name].with_settings(
        {key: min(limit, values[key]) for key, limit in limits.items() if values.get(key)}
    )


def adapt_data(data, method):
    """Add titles or random timestamps if `method` requires them."""
    if method.capabilities.requires_text:
        titles = (
            get_log().catalog.to_frame().join(get_platform().items, ["domain", "item"], maintain_order="left")["title"]
        )
        return replace(data, features=ItemFeatures(texts=titles[: data.interactions.n_items]))
    if not method.capabilities.requires_timestamps:
        return data
    interactions = data.interactions
    days = np.random.default_rng(0).integers(20_000, 20_100, interactions.matrix.nnz)
    pairs = interactions.get_user_indices(), interactions.get_domain_indices()
    activity = DomainActivity(*pairs, days, interactions.tried.shape, end=20_100)
    return replace(
        data, interactions=replace(interactions, first_time=days * DAY, last_time=days * DAY), activity=activity
    )


def fit_scorer(method, data, resources, seed=0):
    return run_pipeline(method, adapt_data(data, method), resources, seed).scorer


@cache
def get_scorer(name):
    return fit_scorer(limit_settings(name, LEARNING_LIMITS), DATA, RESOURCES)


def rank_untried(scorer, histories, rows):
    return find_top_k(scorer, histories, rows, ~histories.tried, K)


def compute_merged_scores(scorer, histories, rows):
    """Return users × items by the definition of each merge, with minus infinity in tried domains."""
    encoding, blocks = scorer.encode(histories, rows), []
    weights, tried = encoding.domain_weights, histories.tried
    for domain, size in enumerate(np.diff(histories.offsets)):
        scores = np.empty((histories.n_users, size), np.float32)
        scorer.score(encoding, slice(None), domain, scores)
        scores = scores.astype(float)
        if scorer.merge == "probability" and weights is not None:
            scores = log_softmax(scores, 1) + log_softmax(np.where(tried, -np.inf, weights), 1)[:, [domain]]
        elif scorer.merge == "z-score":
            scores = (scores - scores.mean(1, keepdims=True)) / scores.std(1, keepdims=True).clip(min=1e-12)
            scores = scores if weights is None else scores * weights[:, [domain]]
        blocks.append(np.where(tried[:, [domain]], -np.inf, scores))
    merged = np.hstack(blocks)
    return log_softmax(merged, 1) if scorer.merge == "probability" and weights is None else merged


def compute_gain_over_popularity(scorer, holdout=TEST):
    popularity = Popularity(DATA.interactions.count_item_users(), DATA.interactions.offsets)
    return compute_accuracy(scorer, holdout).mean() / compute_accuracy(popularity, holdout).mean()


@parametrize_methods()
def test_a_method_learns_planted_clusters_if_and_only_if_it_is_personalized(name):
    assert (compute_gain_over_popularity(get_scorer(name)) > 1.5) == METHODS[name].capabilities.is_personalized


@parametrize_methods()
def test_lists_equal_brute_force_over_untried_domains_in_batches_of_any_size(name):
    scorer = get_scorer(name)
    all_scores = compute_merged_scores(scorer, TEST.known, TEST.rows)
    for batch in (np.arange(len(TEST.rows)), *np.split(np.arange(10), [1, 2, 3])):
        lists, scores = rank_untried(scorer, TEST.known.select_users(batch), TEST.rows[batch]), all_scores[batch]
        items, expected = lists.items.reshape(len(batch), K), -np.sort(-scores, axis=1)[:, :K]
        assert all(len(set(row)) == K for row in items.tolist())
        # Items whose scores differ only by rounding may be in either order.
        np.testing.assert_allclose(np.take_along_axis(scores, items, 1), expected, rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(lists.scores.reshape(-1, K), expected, rtol=1e-4, atol=1e-5)


@parametrize_methods("serves_new_histories")
def test_a_history_is_served_without_a_training_row(name):
    scorer, without_rows = get_scorer(name), replace(TEST, rows=np.full(len(TEST.rows), -1))
    assert compute_gain_over_popularity(scorer, without_rows) > 0.85 * compute_gain_over_popularity(scorer)


@parametrize_methods("can_refit")
def test_a_refit_uses_the_added_rows(name):
    method = limit_settings(name, MINIMAL_LIMITS)
    previous = method.fit(adapt_data(DATA, method), Resources(), seed=0)
    refitted = method.refit(previous, adapt_data(TrainingData(get_log().histories), method), Resources(), seed=0)
    scorers = previous.scorer, refitted.scorer
    before, after = (rank_untried(scorer, TEST.known, TEST.rows).scores for scorer in scorers)
    assert np.isfinite(after).all()
    assert not np.array_equal(before, after)


def get_global_rng_state():
    return (
        random.getstate(),
        str(np.random.get_state()[2:]),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )


@parametrize_methods()
def test_lists_depend_only_on_the_seed_and_global_state_is_unchanged(name):
    lists = []
    for _ in range(2):
        random.random(), np.random.random(), torch.rand(1)
        state = get_global_rng_state()
        scorer = fit_scorer(limit_settings(name, MINIMAL_LIMITS), DATA, Resources(), seed=3)
        lists.append(rank_untried(scorer, TEST.known, TEST.rows))
        assert get_global_rng_state() == state
    assert np.array_equal(lists[0].items, lists[1].items)
    assert np.array_equal(lists[0].scores, lists[1].scores)


def build_irregular_domains():
    """Two ordinary domains, one with a single item, one with no overlapping user, and one with no rows."""
    dense = np.random.default_rng(0).random((30, 20)) < 0.4
    dense[:, 13:] = False
    dense[24:] = False
    dense[24:28, 13:17] = np.tri(4)
    dense[0, :13] = True
    return build_matrix(dense, [6, 6, 1, 4, 3])


DEGENERATE_DATA = {
    "irregular domains": build_irregular_domains(),
    "a user with every item": build_matrix([[1, 1, 1, 1], [1, 0, 1, 0], [0, 1, 0, 1], [1, 0, 0, 0]], [2, 2]),
    "no negatives": build_matrix([[1, 1], [1, 1], [1, 1]], [1, 1]),
    "many sparse domains": build_matrix(np.random.default_rng(0).random((12, 36)) < 0.1, [3] * 12),
}


@pytest.mark.parametrize(
    ("name", "case", "n_validation_users"),
    [(name, "irregular domains", 4) for name in METHODS]
    + [(name, case, 0) for name in METHODS if name not in DRIP_VARIANTS for case in DEGENERATE_DATA],
)
def test_degenerate_data_gives_finite_scores(name, case, n_validation_users):
    interactions = DEGENERATE_DATA[case]
    rows, hidden = sample_hidden_domains(interactions, n_validation_users, seed=0)
    validation = build_holdout(interactions, rows, hidden) if n_validation_users else None
    training = interactions.hide_domains(hidden)
    scorer = fit_scorer(limit_settings(name, MINIMAL_LIMITS), TrainingData(training, validation), Resources())
    lists = find_top_k(scorer, training, np.arange(training.n_users), np.ones_like(training.tried), training.n_items)
    assert len(lists.scores) == training.n_users * training.n_items
    assert np.isfinite(lists.scores).all()


@parametrize_methods()
def test_every_value_of_the_search_space_is_a_valid_setting(name):
    for key, values in METHODS[name].space.items():
        assert [getattr(METHODS[name].with_settings({key: value}), key) for value in values] == values

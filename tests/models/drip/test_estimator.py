from dataclasses import replace

import numpy as np
import planted
import polars as pl
import pytest
import torch
from scipy.special import log_softmax
from torch.utils._python_dispatch import TorchDispatchMode

import driprec
from driprec.datasets.synthetic import generate_platform
from driprec.errors import TrainingError
from driprec.metrics import compute_accuracy, rank_holdout
from driprec.models.base import Resources, TrainingData
from driprec.models.drip import postprocess
from driprec.models.drip.estimator import Drip, PaperDrip
from driprec.models.drip.examples import build_examples
from driprec.models.drip.trainer import Trainer
from driprec.models.encoders.bpr import get_shared_bpr
from driprec.runtime.popularity import Popularity


@pytest.fixture(scope="module")
def result():
    return Drip().fit(planted.build_split()[0], Resources(), 0)


def test_paper_model_keeps_its_encoders_frozen():
    data, method = planted.build_split()[0], PaperDrip(epochs=3, encoder_epochs=5)
    expected = get_shared_bpr(data, Resources(), method, 0).item_vectors
    scorer = method.fit(data, Resources(), 0).scorer
    assert np.array_equal(scorer.encoder.item_vectors, expected)
    assert np.array_equal(scorer.item_vectors, np.pad(expected, [(0, 0), (0, 1)]))


def test_refit_learns_an_item_that_only_held_out_rows_had():
    data, test = planted.build_split()
    interactions, item = data.interactions, int(data.interactions.count_item_users().argmax())
    earlier = interactions.filter_interactions(interactions.matrix.indices != item, interactions.tried)
    first = Drip().fit(replace(data, interactions=earlier), Resources(), 0)
    first_items = rank_holdout(first.scorer, test, 3).items
    assert item not in first_items
    assert item in rank_holdout(Drip().refit(first, TrainingData(interactions), Resources(), 0).scorer, test, 3).items
    assert np.array_equal(rank_holdout(first.scorer, test, 3).items, first_items)


def test_rank_reduction_keeps_probabilities_within_its_tolerance(result):
    data, test = planted.build_split()
    wide, narrow = result.scorer, postprocess.reduce_rank(result.scorer, data.interactions, 0.005)
    assert narrow.item_vectors.shape[1] < wide.item_vectors.shape[1]
    exact, reduced = (
        log_softmax(
            scorer.encode(test.known, test.rows).queries[test.eligible_domains[:, 0], 0]
            @ scorer.get_domain_vectors(0).T,
            1,
        )
        for scorer in (wide, narrow)
    )
    assert 0 < (np.exp(exact) * (exact - reduced)).sum(1).mean() < 2 * 0.005


def test_linear_term_takes_over_from_an_untrained_network():
    data, test = planted.build_split()
    result = Drip(learning_rate=1e-9).fit(data, Resources(), 0)
    popularity = Popularity(data.interactions.count_item_users(), data.interactions.offsets)
    assert result.choices["linear_weight"] > 2
    assert compute_accuracy(result.scorer, test).mean() > 2 * compute_accuracy(popularity, test).mean()


def test_model_shrinks_to_its_prior_when_users_have_no_preferences():
    events = generate_platform(n_users=4000, n_items=300, n_domains=3, n_clusters=1, adoption_rate=3).events
    model = driprec.fit(events)
    lists, popular = model.recommend(domains="games", k=5), model.recommend(["unknown"], domains="games", k=8)
    assert lists["item"].is_in(popular["item"].implode()).mean() > 0.95
    assert lists.group_by("item").agg(spread=pl.col("score").log().std())["spread"].max() < 0.2


def test_diverged_training_raises():
    with pytest.raises(TrainingError, match="not finite"):
        driprec.fit(planted.get_log(), effort="fast", config={"drip": {"learning_rate": 1e30}})


class SynchronizationRecorder(TorchDispatchMode):
    """Records, for each operation, whether the host must read its result or shape, which would stall a GPU."""

    def __init__(self):
        super().__init__()
        self.flags = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        name = function.__name__.split(".")[0]
        indices = arguments[1] if name.startswith("index") and isinstance(arguments[1], list) else []
        has_mask = any(getattr(index, "dtype", None) == torch.bool for index in indices)
        self.flags.append(
            has_mask or name in ("_local_scalar_dense", "nonzero", "_unique2", "bincount", "repeat_interleave")
        )
        return function(*arguments, **keywords or {})


def test_training_steps_do_not_synchronize_with_the_device(result):
    interactions, checkpoint = planted.build_split()[0].interactions, result.checkpoint
    examples = build_examples(
        checkpoint.scorer.encoder, interactions, interactions.find_overlapping_users(), [], [checkpoint.prior]
    )
    counts = []
    for n_steps in (1, 5):
        trainer = Trainer(checkpoint.scorer, examples, Drip(), torch.device("cpu"), 0)
        with SynchronizationRecorder() as recorder:
            trainer.run_epochs(1, n_steps, None, 1)
        counts.append((len(recorder.flags), sum(recorder.flags)))
    assert counts[1][0] > counts[0][0] + 400
    assert counts[1][1] == counts[0][1] > 0  # only the divergence check after each epoch


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", ["drip", "drip-paper"])
def test_model_trained_on_a_gpu_ranks_alike_on_both_devices(method, tmp_path):
    config = {"drip-paper": {"epochs": 45, "learning_rate": 5e-3}}
    driprec.fit(planted.get_log(), method=method, config=config, device="cuda").save(tmp_path / "model.drip")
    on_gpu, on_cpu = (driprec.load(tmp_path / "model.drip", device).recommend(k=5) for device in ("cuda", "cpu"))
    assert on_gpu["score"].to_numpy() == pytest.approx(on_cpu["score"].to_numpy(), rel=1e-3)
    assert planted.compute_cluster_share(on_cpu) > 0.8

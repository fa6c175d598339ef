"""A worked example for each equation of the paper, and for the pooled mixer."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from planted import build_matrix
from scipy.special import erf, softmax

from driprec.models.drip.estimator import Drip, PaperDrip
from driprec.models.drip.examples import build_examples
from driprec.models.drip.masking import ScheduledMasking
from driprec.models.drip.network import build_architecture, initialize_network
from driprec.models.drip.prior import Prior
from driprec.models.drip.trainer import Trainer
from driprec.models.encoders.bpr import compute_bpr_loss
from driprec.runtime.backend import NUMPY
from driprec.runtime.drip import DripScorer
from driprec.runtime.encoders import BprEncoder
from driprec.runtime.network import apply_self_attention, embed_tokens, run_network, run_pooled_mixer, run_transformer
from driprec.runtime.topk import find_top_k
from driprec.training.backend import TorchBackend

TINY = PaperDrip(factors=2, width=2, heads=1, layers=1, feed_forward=3, dropout=0)
SIZES = [1, 3, 2]
ITEMS = np.log([[1, 1], [4, 1], [1, 3], [1, 1], [3, 1], [1, 1]], dtype=np.float32)
USERS = build_matrix([[1, 1, 1, 0, 0, 1], [1, 0, 0, 1, 0, 0]], SIZES)
UNIFORM_PRIOR = Prior(np.zeros(6, np.float32), np.zeros(3, np.float32))


def build_weights(settings, n_domains, **values):
    weights = initialize_network(n_domains, 2, 2, settings, np.random.default_rng(0))
    for name, value in values.items():
        weights[name.replace("__", ".")][:] = value
    return weights


def build_constant_scorer():
    """For any input: p(domain) = 1/8, 2/8, 5/8; p(item | 1) = 4/8, 3/8, 1/8; p(item | 2) = 3/4, 1/4."""
    encoder = BprEncoder(ITEMS, np.arange(6), np.ones((6, 2), np.float32), np.ones(3, np.float32))
    heads = {"domain_head__weight": 0, "domain_head__bias": np.log([1, 2, 5]), "item_head__weight": 0}
    weights = build_weights(TINY, 3, item_head__bias=1, **heads)
    item_vectors = np.pad(ITEMS, [(0, 0), (0, 1)])
    return DripScorer(encoder, build_architecture(TINY), (weights,), item_vectors, USERS.offsets, np.zeros(3, bool))


def normalize_layer(rows):
    return (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)


def test_bpr_loss():
    losses = compute_bpr_loss(torch.tensor([0, math.log(3)]), torch.zeros(2))
    assert losses.tolist() == pytest.approx(np.log([2, 4 / 3]))


def test_eq_3_and_4_project_the_mask_token_per_domain_after_the_summary_token():
    projection = {
        "token_projection__weight": [[[1, 0], [0, 2]], [[0, 3], [1, 0]]],
        "token_projection__bias": [[[0]], [[10]]],
    }
    weights = build_weights(TINY, 2, mask_token=[1, -1], summary_token=[7, 8], **projection)
    states = embed_tokens(NUMPY, weights, np.float32([[2, 3]]), np.array([[True, False]]))
    assert states.tolist() == [[7, 8], [2, 6], [9, 13]]


def test_eq_11_attention_with_two_heads():
    qkv_weight = np.hstack([np.eye(2), np.eye(2) * math.log(3), np.eye(2) * 4])
    # In its own head, a position weights itself 3 to 1. In the other its query is zero, so the weights are equal.
    assert apply_self_attention(NUMPY, qkv_weight, np.eye(2), 2, 2) == pytest.approx(np.array([[3, 2], [2, 3]]))


def test_eq_5_and_11_normalize_after_each_residual_sum():
    settings = TINY.with_settings({"width": 8, "heads": 2})
    weights, tokens, visible = (
        build_weights(settings, 3),
        np.float32([[1, -2], [0.5, 3]]),
        np.array([[True, False, True]]),
    )
    layer = {name.removeprefix("layers.0."): array for name, array in weights.items()}
    states = embed_tokens(NUMPY, weights, tokens, visible)
    parts = [np.split(part, 2, 1) for part in np.split(states @ layer["attention_qkv.weight"], 3, 1)]
    heads = [softmax(query @ key.T / math.sqrt(8 / 2), 1) @ value for query, key, value in zip(*parts, strict=True)]
    states = normalize_layer(states + np.hstack(heads) @ layer["attention_output.weight"])
    hidden = states @ layer["feed_forward_input.weight"] + layer["feed_forward_input.bias"]
    update = (
        hidden * (1 + erf(hidden / 2**0.5)) / 2 @ layer["feed_forward_output.weight"]
        + layer["feed_forward_output.bias"]
    )
    actual = run_transformer(NUMPY, weights, build_architecture(settings), tokens, visible, None)
    assert actual == pytest.approx(normalize_layer(states + update), abs=1e-5)


def test_eq_6_heads_read_the_last_layer():
    settings, visible = TINY.with_settings({"width": 8, "layers": 2}), np.array([[True, False, False]])
    inputs = (NUMPY, weights := build_weights(settings, 3), build_architecture(settings), np.float32([[1, 2]]), visible)
    states, (logits, queries) = run_transformer(*inputs, None), run_network(*inputs)
    assert logits[0] == pytest.approx(states[0] @ weights["domain_head.weight"] + weights["domain_head.bias"], abs=1e-6)
    assert queries[0, 2] == pytest.approx(
        states[3] @ weights["item_head.weight"][2] + weights["item_head.bias"][2, 0], abs=1e-6
    )


def test_pooled_mixer_sums_visible_tokens_with_a_weight_per_source_and_output():
    settings = Drip(width=2)
    weights = build_weights(
        settings,
        2,
        token_projection__weight=np.eye(2),
        token_projection__bias=0,
        mixing=[[1, 2, 3], [4, 5, 6]],
        output_embedding=[[0], [10], [20]],
        layers__0__feed_forward_output__weight=0,
        layers__0__feed_forward_output__bias=0,
    )
    tokens, visible = np.float32([[1, 0], [0, 1], [2, 2]]), np.array([[True, True], [False, True]])
    states = run_pooled_mixer(NUMPY, weights, build_architecture(settings), tokens, visible, None).reshape(3, 2, 2)
    assert states[:, 0] == pytest.approx(np.array([[1, 4], [2, 5], [3, 6]]) / 2**0.5 + [[0], [10], [20]])
    assert states[:, 1].tolist() == [[8, 8], [20, 20], [32, 32]]


@pytest.mark.parametrize("n_users", [1, 200])
@pytest.mark.parametrize(
    "settings", [Drip(popularity_start=False), Drip(mixer="transformer", popularity_start=False), PaperDrip()]
)
def test_numpy_on_all_domains_equals_pytorch_on_target_domains(settings, n_users):
    rng, weights, architecture = np.random.default_rng(1), build_weights(settings, 5), build_architecture(settings)
    visible = rng.random((n_users, 5)) < 0.4
    targets, tokens = ~visible & (rng.random(visible.shape) < 0.7), rng.standard_normal((visible.sum(), 2), np.float32)
    logits, queries = run_network(NUMPY, weights, architecture, tokens, visible)
    tensors = {name: torch.from_numpy(array) for name, array in weights.items()}
    actual = run_network(TorchBackend("cpu"), tensors, architecture, torch.from_numpy(tokens), visible, targets)
    assert actual[0].numpy() == pytest.approx(logits, abs=1e-5)
    assert actual[1].numpy() == pytest.approx(queries.swapaxes(0, 1)[targets.T], abs=1e-5)


def test_eq_2_7_and_8_score_is_the_product_of_two_softmaxes():
    scorer, user = build_constant_scorer(), build_matrix([[1, 0, 0, 0, 0, 0]], SIZES)
    both = find_top_k(scorer, user, np.arange(1), ~user.tried, 9)
    assert both.items.tolist() == [4, 5, 1, 2, 3]
    assert np.exp(both.scores) == pytest.approx(
        [5 / 7 * 3 / 4, 5 / 7 / 4, 2 / 7 / 2, 2 / 7 * 3 / 8, 2 / 7 / 8], rel=1e-5
    )
    single = find_top_k(scorer, user, np.arange(1), np.array([[False, True, False]]), 9)
    assert np.exp(single.scores) == pytest.approx([4 / 8, 3 / 8, 1 / 8], rel=1e-5)


def compute_example_loss(prior):
    scorer = build_constant_scorer()
    trainer = Trainer(
        scorer, build_examples(scorer.encoder, USERS, np.arange(2), [], [prior]), TINY, torch.device("cpu"), 0
    )
    batch = trainer.build_batch(np.arange(2), np.array([[False, True, True], [False, True, False]]))
    assert batch.visible.tolist() == [[True, False, False], [True, False, False]]
    return trainer.compute_loss(trainer.networks[0].tensors, batch).item()


def test_eq_1_9_and_10_loss_counts_the_domain_once_per_masked_interaction():
    first, second = (2 / 8 * 4 / 8) * (2 / 8 * 3 / 8) * (5 / 8 * 1 / 4), 2 / 8 * 1 / 8
    assert compute_example_loss(UNIFORM_PRIOR) == pytest.approx(-math.log(first * second) / 2)


def test_prior_is_an_offset_in_both_softmaxes():
    # These offsets cancel the network's logits, so both distributions become uniform.
    prior = replace(UNIFORM_PRIOR, item_logits=-ITEMS.sum(axis=1), domain_logits=-np.log([1, 2, 5], dtype=np.float32))
    assert compute_example_loss(prior) == pytest.approx(-math.log((1 / 9) ** 3 * (1 / 6)) / 2)


def test_random_masking_probability_falls_to_one_half_at_epoch_250():
    masking = ScheduledMasking(0.3, PaperDrip().adaptive_slope)
    assert [masking.get_random_probability(epoch) for epoch in (0, 100, 250, 900)] == pytest.approx([1, 0.8, 0.5, 0.5])


@pytest.mark.parametrize(("ratio", "expected"), [(0.3, [0.15, 0.45, 0]), (0.9, [0.45, 1, 0])])
def test_adaptive_probabilities_follow_preferences_among_seen_domains(ratio, expected):
    seen, logits = np.array([[True, True, False]]), np.log([[1, 3, 100]])
    assert ScheduledMasking(ratio, 0).compute_adaptive_probabilities(seen, logits)[0] == pytest.approx(expected)


@pytest.mark.parametrize(("epoch", "expected"), [(0, [0.21, 0.21]), (250, [0.14625, 0.29625])])
def test_algorithm_1_mixes_both_schemes_and_discards_a_draw_that_masks_everything(epoch, expected):
    seen, logits = np.tile([True, True, False], (50_000, 1)), np.tile(np.log([1, 3, 9]), (50_000, 1))
    masked = ScheduledMasking(0.3, 0.002).sample_mask(seen, epoch, lambda: logits, np.random.default_rng(0))
    assert masked.mean(axis=0) == pytest.approx([*expected, 0], abs=0.007)
    assert masked.sum(axis=1).max() == 1

import numpy as np
import pytest
import torch
from planted import build_matrix

from driprec.models.base import Resources, TrainingData
from driprec.models.baselines.bprmf import Bprmf
from driprec.models.encoders.bpr import BprFactors, fit_bpr
from driprec.training.sampling import NegativeSampler

# Every user has 8 of the first domain's 10 items, and all 20 items of the second.
DATA = build_matrix(np.tile(~np.isin(np.arange(30), [8, 9]), (200, 1)), [10, 20])


def create_sampler(matrix):
    return NegativeSampler(matrix, np.random.default_rng(0), torch.device("cpu"))


def test_zero_vectors_have_a_loss_of_log_2_for_each_triple():
    losses = BprFactors(torch.zeros(200, 4), torch.zeros(30, 4)).iter_losses(create_sampler(DATA.matrix), 512, l2=0)
    assert sum(losses).item() == pytest.approx(200 * 28 * np.log(2), rel=1e-5)


def test_negatives_fall_in_each_domain_by_its_share_of_the_users_unseen_items():
    data = build_matrix([np.isin(np.arange(30), [*range(8), 10, 11])], [10, 20])
    negatives = create_sampler(data.matrix).sample_negatives(np.array([0]), 6000)
    assert np.mean(negatives < 10) == pytest.approx(2 / 20, abs=0.015)


def test_bprmf_uses_negatives_of_other_domains_and_a_domain_encoder_does_not():
    """The second domain has no negative of its own, so its vectors move only with negatives of the first."""
    scorer = Bprmf(epochs=10, learning_rate=0.02).fit(TrainingData(DATA), Resources(), seed=0).scorer
    encoder = fit_bpr(DATA, 64, 10, Resources(), seed=0)
    initial_norm = 0.01 * 64**0.5
    assert np.linalg.norm(scorer.item_vectors[10:], axis=1).min() > 2 * initial_norm
    assert np.linalg.norm(encoder.item_vectors[10:], axis=1).mean() == pytest.approx(initial_norm, rel=0.1)

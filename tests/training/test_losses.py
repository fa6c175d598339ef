import numpy as np
import pytest
import torch

from driprec.runtime.explain import compute_inclusion_probabilities
from driprec.training.losses import FullSoftmax, LogNormalizers, SampledSoftmax

OFFSETS = np.array([0, 400, 410, 1000])
POPULARITY = np.random.default_rng(0).pareto(1.5, 1000) + 0.1


def build_example(sample_size):
    torch.manual_seed(0)
    vectors = torch.cat([torch.randn(1000, 4) * 0.3, torch.tensor(np.log(POPULARITY)).float()[:, None]], 1)
    queries = torch.cat([torch.randn(3, 4), torch.ones(3, 1)], 1)
    softmax = SampledSoftmax(vectors, OFFSETS, POPULARITY, np.full(3, sample_size), bias_column=4, trained_width=4)
    return softmax, FullSoftmax(vectors, OFFSETS), (queries, [1, 1, 1], torch.arange(3), torch.tensor([7, 405, 999]))


def test_normalizer_gradient_matches_finite_differences():
    queries, items = (torch.randn(rows, 3, dtype=torch.float64, requires_grad=True) for rows in (4, 9))
    assert torch.autograd.gradcheck(LogNormalizers.apply, (queries, items, [3, 0, 1], [2, 3, 4]))


def test_inclusion_probabilities_worked_example():
    assert compute_inclusion_probabilities(np.array([1.0, 100, 2, 1]), 2) == pytest.approx([0.25, 1, 0.5, 0.25])


def test_sample_as_large_as_the_domain_equals_full_softmax():
    sampled, full, batch = build_example(1000)
    assert torch.allclose(sampled.compute_losses(*batch)[0], full.compute_losses(*batch)[0], atol=1e-5)


def test_sampled_normalizer_is_unbiased():
    sampled, full, batch = build_example(32)
    mean = torch.stack([sampled.compute_losses(*batch)[1].exp() for _ in range(500)]).mean(0)
    assert torch.allclose(mean, full.compute_losses(*batch)[1].exp(), rtol=0.03)


def test_step_updates_only_used_rows_and_trained_columns():
    softmax, _, batch = build_example(32)
    initial = softmax.item_vectors.clone()
    softmax.compute_losses(*batch)[0].sum().backward()
    softmax.step(0.1)
    change = softmax.item_vectors - initial
    assert 32 < change.any(1).sum() <= 32 + 10 + 32 + 3
    assert ((change[batch[3]] * batch[0]).sum(1) > 0).all()
    assert not change[:, -1].any()

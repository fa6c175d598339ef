import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

from driprec.training.sampling import NegativeSampler


def test_negatives_are_uniform_over_unseen_items():
    matrix = csr_array(np.array([[1, 0, 1, 1, 0, 0], [1] * 6, [0, 0, 0, 0, 0, 1]]))
    sampler = NegativeSampler(matrix, np.random.default_rng(0), torch.device("cpu"))
    assert set(sampler.users) == {0, 2}
    shares = np.bincount(sampler.sample_negatives(np.array([0]), 9000)[0], minlength=6) / 9000
    assert shares == pytest.approx([0, 1 / 3, 0, 0, 1 / 3, 1 / 3], abs=0.02)

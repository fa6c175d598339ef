import numpy as np
import pytest
from scipy.special import ndtr

from driprec.runtime.backend import LAYER_NORM_EPSILON, NUMPY


def test_gelu_equals_its_definition():
    inputs = np.r_[np.linspace(-12, 12, 4001), -1e30, 1e30, np.nan].astype(np.float32).reshape(4, -1).T
    assert NUMPY.apply_gelu(inputs) == pytest.approx(inputs * ndtr(np.float64(inputs)), abs=1e-6, nan_ok=True)


@pytest.mark.parametrize("width", [1, 7, 64])
def test_layer_norm_equals_its_definition(width):
    rng = np.random.default_rng(0)
    inputs, (weight, bias) = np.float32(rng.normal(5, 2, (9, width))), np.float32(rng.normal(size=(2, width)))
    scores = (inputs - inputs.mean(1, keepdims=True)) / np.sqrt(inputs.var(1, keepdims=True) + LAYER_NORM_EPSILON)
    assert NUMPY.apply_layer_norm(inputs, weight, bias) == pytest.approx(scores * weight + bias, abs=1e-5)

import numpy as np
import pytest
from scipy.special import softmax

from driprec.training.logit import ChoiceData, fit_conditional_logit


def test_two_candidates_give_the_log_odds_minus_the_offset():
    choices = ChoiceData(np.array([[1.0], [0]]), np.array([0, 2]), np.array([6000.0, 1000]), np.log([2, 1]))
    assert fit_conditional_logit([choices], np.zeros(1), 100) == pytest.approx([np.log(3)], abs=0.01)


def test_planted_coefficients_are_recovered_from_a_distant_start():
    rng, expected = np.random.default_rng(0), np.array([1.5, -0.5, 0])
    features = rng.standard_normal((4000, 5, 3))
    counts = rng.multinomial(1, softmax(features @ expected, axis=1))
    choices = ChoiceData(features.reshape(-1, 3), np.full(4000, 5), counts.ravel(), np.zeros(20_000))
    assert fit_conditional_logit([choices], np.array([-8.0, 8, 8]), 10) == pytest.approx(expected, abs=0.07)


def test_without_choices_the_result_is_the_prior_mean():
    assert fit_conditional_logit([], np.array([0.7, 1]), 1).tolist() == [0.7, 1]

import numpy as np
import pytest

from driprec.evaluation.statistics import compare_scores, compute_mean_interval

VALUES, USERS = np.random.default_rng(0).normal(0.2, 1, 900), np.arange(900)


def test_worked_example_of_the_t_test_over_seeds():
    """Differences of 1, 2 and 3 give t = 2√3 with two degrees of freedom, where p = 1 − t / √(t² + 2)."""
    scores, reference = np.array([[2.0], [3], [4]]), np.ones((3, 1))
    assert compare_scores(scores, reference, USERS[:1]).p_value == pytest.approx(1 - (12 / 14) ** 0.5)
    assert compare_scores(scores, reference[:1], USERS[:1]).p_value == pytest.approx(1 - (12 / 14) ** 0.5)
    assert compare_scores(scores[:1], reference[:1], USERS[:1]).p_value is None
    assert compare_scores(scores, scores - 0.1, USERS[:1]).p_value is None


@pytest.mark.parametrize("n_dates", [1, 4])
def test_the_interval_equals_the_normal_one_and_repeated_users_do_not_narrow_it(n_dates):
    expected = VALUES.mean() + np.array([-1.96, 1.96]) * VALUES.std() / 30
    assert compute_mean_interval(np.tile(VALUES, n_dates), np.tile(USERS, n_dates)) == pytest.approx(
        expected, abs=0.006
    )


def test_a_difference_is_marked_only_if_its_interval_excludes_zero():
    reference = np.ones((1, 900))
    assert str(compare_scores(reference + VALUES, reference, USERS)).endswith("%†")
    assert str(compare_scores(reference + VALUES - VALUES.mean(), reference, USERS)).endswith("%")
    assert str(compare_scores(reference, reference, USERS)) == "+0.0%"

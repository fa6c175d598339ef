from typing import ClassVar

import planted
import pytest

import driprec
from driprec.data.activity import DAY
from driprec.metrics import compute_accuracy
from driprec.models.base import Capabilities, FitResult, Method, Resources
from driprec.pipeline import build_training_data, run_pipeline
from driprec.runtime.popularity import Popularity


def record_fits(data, can_refit=True):
    """Return the pipeline's result and the data of each fit."""
    calls = []

    class Recorder(Method):
        capabilities: ClassVar[Capabilities] = Capabilities(can_refit=can_refit)

        def fit(self, data, resources, seed):
            calls.append(data)
            return FitResult(Popularity(data.interactions.count_item_users(), data.interactions.offsets))

    return run_pipeline(Recorder(), data, Resources(), 0), calls


@pytest.fixture(scope="module")
def dated():
    return build_training_data(driprec.read_interactions(planted.get_timed_platform().events))


def test_undated_log_is_validated_on_hidden_domains_and_refitted_on_all_rows():
    data = build_training_data(planted.get_log())
    result, (first, second) = record_fits(data)
    assert result.validation.protocol == "hidden-domains"
    assert not (first.interactions.seen[first.validation.rows] & first.validation.ground_truth.seen).any()
    assert first.interactions.matrix.nnz + first.validation.ground_truth.matrix.nnz == data.interactions.matrix.nnz
    assert second.interactions is data.interactions
    scorer = Popularity(first.interactions.count_item_users(), first.interactions.offsets)
    assert result.validation.ndcg == pytest.approx(compute_accuracy(scorer, first.validation).mean())


def test_dated_log_is_validated_on_its_last_days(dated):
    result, (first, second) = record_fits(dated)
    cutoff = dated.activity.end - result.validation.horizon_days
    assert result.validation.protocol == "later-adoption"
    assert first.interactions.last_time.max() < cutoff * DAY <= first.validation.ground_truth.first_time.min()
    assert first.activity.days.max() < cutoff
    assert first.interactions.matrix.nnz >= 0.8 * dated.interactions.matrix.nnz
    assert second.interactions is dated.interactions


def test_method_that_cannot_refit_keeps_the_last_days(dated):
    result, (only,) = record_fits(dated, can_refit=False)
    assert result.validation.protocol == "hidden-domains"
    assert only.interactions.first_time.max() // DAY == dated.activity.end - 1


def test_callers_split_is_never_refitted():
    data = planted.build_split()[0]
    result, (only,) = record_fits(data)
    assert only is data
    assert result.validation is None

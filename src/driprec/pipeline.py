"""The one path from data to a scorer: fit, validate, refit, export. `fit`, `evaluate` and `tune` all use it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from driprec.data.activity import DAY
from driprec.data.dataset import Log
from driprec.data.features import ItemFeatures
from driprec.data.splitting import build_holdout, sample_hidden_domains
from driprec.errors import ParameterError
from driprec.metrics import compute_accuracy
from driprec.models.adoption import build_adoption_examples
from driprec.models.base import FitCache, Method, Resources, TrainingData, get_validation_user_limit
from driprec.models.drip.estimator import Drip
from driprec.models.snapshots import Timeline
from driprec.runtime.adoption import AdoptionHead
from driprec.runtime.metadata import Validation
from driprec.runtime.popularity import Popularity
from driprec.runtime.scorer import Scorer
from driprec.training.devices import fork_seeded_rng

MIN_VALIDATION_USERS, MAX_VALIDATION_USERS, VALIDATION_FRACTION = 10, 5000, 0.1
MIN_ADOPTERS, TARGET_ADOPTERS, MAX_HELD_OUT_FRACTION = 50, 300, 0.2


@dataclass(frozen=True)
class PipelineResult:
    scorer: Scorer
    choices: dict[str, Any] = field(default_factory=dict)
    curve: list[tuple[int, float]] = field(default_factory=list)
    validation: Validation | None = None
    """Accuracy on the pipeline's own validation users, before the refit."""
    adoption: AdoptionHead | None = None
    fallback_popularity: np.ndarray | None = None
    fallback_attribute_logits: np.ndarray | None = None
    fit_seconds: float = 0


def build_training_data(
    log: Log, horizon_days: int | None = None, features: ItemFeatures | None = None
) -> TrainingData:
    if horizon_days:
        log.require_activity("`horizon`")
    return TrainingData(
        log.histories, None, log.activity, log.rule.lapse_days, horizon_days, features or ItemFeatures()
    )


def run_pipeline(method: Method, data: TrainingData, resources: Resources, seed: int) -> PipelineResult:
    """Fit `method` on `data`.

    If `data.validation` is None, validation rows are held out here and restored by a refit. Otherwise the caller owns
    the split and its rows stay hidden.
    """
    if method.capabilities.requires_timestamps and data.activity is None:
        raise ParameterError("This `method` needs timestamps. Use it in a backtest, with `split_at`.", "method")
    start_time, validation = resources.cache.read_clock(), None
    has_adoption = method.capabilities.is_exportable and data.validation is None
    examples = build_adoption_examples(data, seed) if has_adoption else None
    split, n_days = (data, None) if data.validation is not None else hold_out_validation(method, data, seed)
    with fork_seeded_rng(seed, resources.device):
        result = method.fit(split, resources if split is data else replace(resources, cache=FitCache()), seed)
        if split is not data:
            validation = validate_scorer(result.scorer, split, n_days)
            split = replace(data, horizon_days=split.horizon_days)  # frees the copy without the validation rows
            if method.capabilities.can_refit:
                results = [result]
                del result  # `refit` gets the only reference, so it can free the first model
                result = method.refit(results.pop(), split, replace(resources, cache=FitCache()), seed)
        serving_parts: tuple[Any, Any, Any] = (None, None, None)
        if examples is not None:
            assert isinstance(method, Drip)
            serving_parts = method.export_serving_parts(result, data, examples, resources, seed)
    seconds = resources.cache.read_clock() - start_time
    return PipelineResult(result.scorer, result.choices, result.curve, validation, *serving_parts, seconds)


def hold_out_validation(method: Method, data: TrainingData, seed: int) -> tuple[TrainingData, int | None]:
    """Return the split, which is `data` itself if it is too small, and the number of days held out, if any."""
    # A method that cannot refit would never see the latest days.
    by_date = hold_out_latest_days(data) if data.activity and method.capabilities.can_refit else None
    split, n_days = by_date or (hold_out_domains(data, seed), None)
    if split is not data and method.capabilities.is_exportable:
        # Validation scores only items that have rows, so text is left to the refit.
        split = replace(split, features=split.features.drop_text())
    return split, n_days


def hold_out_latest_days(data: TrainingData) -> tuple[TrainingData, int] | None:
    """Return the data before its last days, validated on the adopters of those days, and the number of days.

    The period is the horizon, halved while it holds too much of the log, or doubled while it has few adopters.
    Returns None if no period has enough.
    """
    timeline, max_users = Timeline(data), min(MAX_VALIDATION_USERS, get_validation_user_limit(data.interactions))
    end, n_days = timeline.get_end_before(timeline.activity.end), timeline.horizon_days

    def get_held_out_fraction(days: int) -> float:
        return 1 - timeline.get_fraction_before(end - days)

    while n_days > 1 and get_held_out_fraction(n_days) > MAX_HELD_OUT_FRACTION:
        n_days //= 2
    adopters = timeline.find_adopters(end - n_days, end, max_users)
    while len(adopters.rows) < TARGET_ADOPTERS and get_held_out_fraction(2 * n_days) <= MAX_HELD_OUT_FRACTION:
        n_days *= 2
        adopters = timeline.find_adopters(end - n_days, end, max_users)
    # With yearly timestamps, even the last day can exceed the fraction.
    if len(adopters.rows) < MIN_ADOPTERS or get_held_out_fraction(n_days) > 2 * MAX_HELD_OUT_FRACTION:
        return None
    past = replace(timeline.truncate_at(end - n_days), horizon_days=max(n_days, timeline.horizon_days))
    return (replace(past, validation=adopters), n_days) if len(past.interactions.find_overlapping_users()) else None


def hold_out_domains(data: TrainingData, seed: int) -> TrainingData:
    """Hide domains of some overlapping users. `data` is returned unchanged if it has too few."""
    interactions = data.interactions
    n_users = int(len(interactions.find_overlapping_users()) * VALIDATION_FRACTION)
    n_users = min(n_users, MAX_VALIDATION_USERS, get_validation_user_limit(interactions))
    if n_users < MIN_VALIDATION_USERS:
        return data
    rows, hidden = sample_hidden_domains(interactions, n_users, seed)
    validation = build_holdout(interactions, np.sort(rows), hidden)
    return replace(data, interactions=interactions.hide_domains(hidden), validation=validation)


def validate_scorer(scorer: Scorer, split: TrainingData, n_days: int | None) -> Validation:
    """Compare with popularity or, when validating on the last `n_days`, with popularity of that half-life."""
    assert split.validation is not None
    interactions, weights = split.interactions, None
    if n_days and interactions.first_time is not None:
        weights = np.exp2((interactions.first_time - interactions.first_time.max()) / (n_days * DAY))
    baseline = Popularity(np.bincount(interactions.matrix.indices, weights, interactions.n_items), interactions.offsets)
    scores, baseline_scores = (compute_accuracy(each, split.validation) for each in (scorer, baseline))
    return Validation(
        protocol="later-adoption" if n_days else "hidden-domains",
        horizon_days=n_days,
        users=len(scores),
        ndcg=scores.mean(),
        error=scores.std(ddof=1) / len(scores) ** 0.5,
        popularity_ndcg=baseline_scores.mean(),
        gain_error=(scores - baseline_scores).std(ddof=1) / len(scores) ** 0.5,
    )

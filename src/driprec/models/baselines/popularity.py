"""Baselines that rank items in the same order for every user."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from driprec.data.activity import DAY
from driprec.metrics import compute_accuracy
from driprec.models.base import Capabilities, FitResult, Method, Resources, TrainingData
from driprec.models.snapshots import Timeline, choose_horizon
from driprec.runtime.popularity import Popularity

_HALF_LIVES_IN_HORIZONS = (1, 1 / 4, 16, 1 / 16)  # the first applies if there are no validation users
_NON_ENTRANT_WEIGHT = 0.05


class OverallPopularity(Method):
    """The items that have the most users."""

    capabilities: ClassVar[Capabilities] = Capabilities(serves_new_histories=True, is_personalized=False)

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        return FitResult(Popularity(data.interactions.count_item_users(), data.interactions.offsets))


class RecentPopularity(Method):
    """The items that have the most users, where a row's weight decays with its age."""

    half_life_days: PositiveFloat | None = None
    """None selects it on the validation users."""

    capabilities: ClassVar[Capabilities] = Capabilities(
        serves_new_histories=True, requires_timestamps=True, is_personalized=False
    )

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        return self.fit_weighted(data, np.ones(data.interactions.matrix.nnz))

    def fit_weighted(self, data: TrainingData, row_weights: np.ndarray) -> FitResult:
        def build_scorer(half_life_days: float) -> Popularity:
            weights = row_weights * np.exp2(-ages / half_life_days)
            counts = np.bincount(interactions.matrix.indices, weights, interactions.n_items)
            return Popularity(counts * (len(weights) / weights.sum()), interactions.offsets)

        interactions, validation = data.interactions, data.validation
        assert interactions.first_time is not None
        ages = (interactions.first_time.max() - interactions.first_time) / DAY
        half_lives = [choose_horizon(data) * float(multiple) for multiple in _HALF_LIVES_IN_HORIZONS]
        half_life = self.half_life_days or half_lives[0]
        if self.half_life_days is None and validation is not None:
            half_life = max(half_lives, key=lambda days: compute_accuracy(build_scorer(days), validation).mean())
        return FitResult(build_scorer(half_life), {"half_life_days": half_life})


class EntrantPopularity(RecentPopularity):
    """The items that users chose most in recent times, shortly after they entered the domain from another one."""

    entrant_days: PositiveInt | None = None
    """How long a user counts as an entrant. None is the horizon."""

    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        is_entrant = Timeline(replace(data, horizon_days=self.entrant_days or data.horizon_days)).is_entrant_row
        return self.fit_weighted(data, np.where(is_entrant, 1, _NON_ENTRANT_WEIGHT))

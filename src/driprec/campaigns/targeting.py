"""Uplift for campaigns: the features of a (user, domain) pair, computed alike for training and for planning."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import expit

from driprec.campaigns.outcomes import Campaign, Outcomes, is_unbalanced
from driprec.campaigns.paths import NEVER
from driprec.campaigns.uplift import UpliftModel, UpliftRecord, fit_uplift
from driprec.data.activity import DAY
from driprec.data.dataset import Catalog, Log, find_ids
from driprec.data.matrix import InteractionMatrix
from driprec.errors import CheckError, ParameterError, log_warning
from driprec.runtime.state import ModelState
from driprec.utils.text import normalize_name

_RECENT_DAYS = (30, 90)
_ITEMS_PREFIX, _ATTRIBUTE_PREFIX = "items_in:", "user:"


def fit_outcome_uplift(
    campaign: Campaign, outcomes: Outcomes, log: Log, attributes: pl.DataFrame | None, seed: int
) -> UpliftModel:
    """Learn from a campaign's outcomes. `attributes` has a sorted, distinct `user` column."""
    if log.filtered_by_count:
        message = "`min_user_rows` and `min_item_rows` depend on rows after the campaign's date. Leave them out."
        raise ParameterError(message, "min_user_rows")
    members, is_treated = outcomes.members, outcomes.members["is_treated"].to_numpy()
    day = outcomes.start if campaign.as_of_day is None else min(outcomes.start, campaign.as_of_day + 1)
    histories = log.histories.select_users(outcomes.rows)
    histories = histories.truncate_at(day * DAY, histories.tried)
    features = _compute_history_features(histories, log.catalog, day, np.flatnonzero(histories.seen.any(axis=0)))
    names = [normalize_name(name) for name in log.catalog.domains]
    features = features.with_columns(domain=pl.Series(names).gather(outcomes.domains))
    # The forecast is a feature only if its model provably ended before the campaign.
    if "probability" in members and campaign.as_of_day is not None and campaign.as_of_day < outcomes.start:
        features = features.with_columns(members["probability"])
    if attributes is not None:
        if is_unbalanced(find_ids(attributes["user"], members["user"]) < 0, is_treated):
            raise CheckError("`user_features` covers the two groups unequally. Give rows for both.", "user_features")
        features = features.hstack(_select_attributes(attributes, members["user"]))
    groups = members["user"].rank("dense").to_numpy()
    model = fit_uplift(features, is_treated, outcomes.adoption_days != NEVER, groups=groups, seed=seed)
    domains = [log.catalog.domains[domain] for domain in np.unique(outcomes.domains)]
    return UpliftModel(model.record.model_copy(update={"domains": domains}))


@dataclass(frozen=True)
class PairScorer:
    """An `UpliftScorer` for a plan's domains."""

    record: UpliftRecord
    catalog: Catalog
    domains: Sequence[int]
    has_forecast: Sequence[bool]
    attributes: pl.DataFrame | None
    day: int

    @staticmethod
    def create(
        model: UpliftModel, state: ModelState, domains: Sequence[int], attributes: pl.DataFrame | None, day: int
    ) -> PairScorer:
        """Raise unless every feature of `model` can be computed for `domains`."""
        catalog, record = state.catalog, model.record
        names = [feature.name for feature in record.features]
        has_forecast = [state.has_forecast(domain) for domain in domains]
        learned = catalog.find_domains(record.domains)
        sources = [name.removeprefix(_ITEMS_PREFIX) for name in names if name.startswith(_ITEMS_PREFIX)]
        problem = None
        if not record.domains:
            problem = "was learned from a table, not from a campaign"
        elif others := [catalog.domains[domain] for domain in domains if domain not in learned]:
            problem = f"was learned for {', '.join(record.domains)}, not for {', '.join(others)}"
        elif unknown := [name for name in sources if catalog.find_domains([name])[0] < 0]:
            problem = f"uses histories in {', '.join(unknown)}, which the model does not have"
        elif state.metadata.end_day is None or ("probability" in names and state.metadata.horizon_days is None):
            problem = "needs a model with timestamps and a forecast"
        if problem:
            raise ParameterError(f"`uplift` {problem}.", "uplift")
        required = [name.removeprefix(_ATTRIBUTE_PREFIX) for name in names if name.startswith(_ATTRIBUTE_PREFIX)]
        if missing := [name for name in required if attributes is None or name not in attributes]:
            raise ParameterError(f"`uplift` needs `user_features` with: {', '.join(missing)}.", "user_features")
        if not model.is_better_than_random:
            log_warning("`uplift` did no better than random on held-out users, so its ranking may gain nothing.")
        return PairScorer(record, catalog, domains, has_forecast, attributes, day)

    def __call__(self, users: pl.Series, histories: InteractionMatrix, scores: np.ndarray) -> np.ndarray:
        features = _compute_history_features(histories, self.catalog, self.day, range(histories.n_domains))
        if self.attributes is not None:
            features = features.hstack(_select_attributes(self.attributes, users))
        rows, columns = np.nonzero(np.isfinite(scores))
        names = pl.Series([normalize_name(self.catalog.domains[domain]) for domain in self.domains])
        probabilities = np.where(self.has_forecast, expit(scores), np.nan)[rows, columns]
        uplifts = np.full(scores.shape, np.nan)
        pairs = features[rows].with_columns(domain=names.gather(columns), probability=probabilities)
        uplifts[rows, columns] = UpliftModel(self.record).predict(pairs)
        return uplifts


def _compute_history_features(
    histories: InteractionMatrix, catalog: Catalog, day: int, domains: Sequence[int] | np.ndarray
) -> pl.DataFrame:
    """Describe each history at the start of `day`. Only first times are used, since later rows cannot change them."""
    assert histories.first_time is not None
    ages, users = (day - histories.first_time // DAY).clip(min=1), histories.get_user_indices()
    columns = {"item_count": histories.sizes, "domain_count": histories.seen.sum(axis=1)}
    for name, extreme in (("days_since_first_item", np.fmax), ("days_since_last_item", np.fmin)):
        columns[name] = np.full(histories.n_users, np.nan)
        columns[name][histories.sizes > 0] = extreme.reduceat(ages, histories.matrix.indptr[:-1][histories.sizes > 0])
    for days in _RECENT_DAYS:
        columns[f"items_in_{days}_days"] = np.bincount(users[ages <= days], minlength=histories.n_users)
    for domain in domains:
        columns[_ITEMS_PREFIX + normalize_name(catalog.domains[domain])] = histories.counts[:, domain]
    return pl.DataFrame(columns)


def _select_attributes(attributes: pl.DataFrame, users: pl.Series) -> pl.DataFrame:
    indices = pl.Series(find_ids(attributes["user"], users)).replace(-1, None)
    return attributes.select(pl.exclude("user").gather(indices).name.prefix(_ATTRIBUTE_PREFIX))

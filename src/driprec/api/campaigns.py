"""The public campaign functions. They parse tables and arguments for `driprec.campaigns`."""

import os
from collections.abc import Iterable, Mapping
from datetime import date
from numbers import Real
from typing import TYPE_CHECKING, Any, Unpack

import polars as pl

from driprec.api.campaign_files import read_campaign
from driprec.campaigns.audience import Experiment, UpliftScorer, validate_share
from driprec.campaigns.measurement import Measurement, measure_effects
from driprec.campaigns.outcomes import Campaign, Outcomes, observe_outcomes
from driprec.campaigns.paths import AdoptionPaths, compute_paths
from driprec.campaigns.planning import PlanRequest
from driprec.data.activity import parse_days
from driprec.data.dataset import Catalog, Log
from driprec.errors import ParameterError, build_unknown_name_error, validate_integer
from driprec.io.features import read_user_features
from driprec.io.interactions import read_interactions, read_measurement_log
from driprec.io.options import LogOptions, ReadOptions, validate_options
from driprec.io.reader import read_table
from driprec.io.timestamps import parse_day
from driprec.runtime.selection import UserSelection
from driprec.runtime.state import ModelState

if TYPE_CHECKING:
    from driprec.campaigns.uplift import UpliftModel

_MAX_VALUE = 1e12


def compute_adoption_paths(
    data: Any,
    horizon: str | int = "90d",
    active_within: str | int = "180d",
    *,
    items: Any = None,
    **reading: Unpack[LogOptions],
) -> AdoptionPaths:
    """For each pair of domains, estimate how many of the source's users enter the target within `horizon`.

    `data` is a `Log`, or anything that `read_interactions` takes. Users are left to invite if they were active within
    `active_within` of the as-of date. `items` is a table with titles for the entry items.
    """
    horizon_days, active_days = parse_days(horizon, "horizon"), parse_days(active_within, "active_within")
    log, titles = read_interactions(data, **reading), None
    if items is not None:
        listed = read_table(items, ["domain", "item", "title"], [], validate_options(reading, LogOptions))
        indices = log.catalog.find_items(listed)[1]
        titles = log.catalog.items.clear(len(log.catalog.items))
        titles.scatter(indices[indices >= 0][::-1], listed["title"].filter(indices >= 0).reverse())
    return compute_paths(log, horizon_days, active_days, titles)


def measure(
    audience: Any,
    data: Any,
    domain: str | None = None,
    since: str | date | None = None,
    until: str | date | None = None,
    *,
    by: str | Iterable[str] | None = None,
    user_features: Any = None,
    control: float | None = None,
    allow_drop: bool = False,
    **reading: Unpack[LogOptions],
) -> Measurement:
    """Compare a campaign's groups by who adopted from `since`, which is required, and before `until`.

    `audience` is a campaign file or a plan. `domain` selects one of its domains. `domain` and `control` also stand in
    for the columns that an older file lacks. `by` names columns of `user_features`, or of the campaign file, that
    define subgroups. A failed validity check raises an error. `allow_drop` accepts a domain whose rows stop early.
    """
    options = validate_options(reading, LogOptions)
    names = list(dict.fromkeys([by] if isinstance(by, str) else by or ()))
    if user_features is not None and not names:
        raise ParameterError("`user_features` is used only for subgroups. Name one of its columns with `by`.", "by")
    campaign = read_campaign(audience, domain, control, options)
    log, outcomes = _observe_campaign(campaign, data, since, until, allow_drop, reading)
    attributes = outcomes.members.drop("user", "domain", "group", "is_treated")
    if user_features is not None:
        users = outcomes.members.select("user")
        features = users.join(
            read_user_features(user_features, users["user"], options), "user", "left", maintain_order="left"
        )
        attributes = pl.DataFrame(attributes.to_dict() | features.drop("user").to_dict())
    for name in names:
        if name not in attributes:
            raise build_unknown_name_error("column", name, attributes.columns, "by")
    return measure_effects(outcomes, log, [attributes[name] for name in names], campaign.name)


def fit_campaign_uplift(
    campaign: Any,
    data: Any,
    since: str | date,
    until: str | date | None = None,
    *,
    domain: str | None = None,
    user_features: Any = None,
    allow_drop: bool = False,
    seed: int = 0,
    **reading: Unpack[LogOptions],
) -> UpliftModel:
    """Learn who responds, from a finished campaign, for `Model.plan_campaign(uplift=...)`.

    The arguments and checks are those of `measure`. The features are each user's history before the campaign's date,
    and the columns of `user_features`, which must also predate it.
    """
    from driprec.campaigns.targeting import fit_outcome_uplift

    options = validate_options(reading, LogOptions)
    # Such a log has moved its rows from the campaign's period, as outliers, to its as-of date.
    if isinstance(data, Log) and data.as_of is not None and data.as_of < parse_day(since, "since"):
        raise ParameterError("The as-of date of `data` precedes `since`. Pass the log's source, not a Log.", "data")
    record = read_campaign(campaign, domain, None, options)
    log, outcomes = _observe_campaign(record, data, since, until, allow_drop, reading)
    attributes = None if user_features is None else read_user_features(user_features, outcomes.members["user"], options)
    return fit_outcome_uplift(record, outcomes, log, attributes, seed)


def build_plan_request(
    catalog: Catalog,
    experiment: Experiment,
    budgets: Mapping[str, int],
    values: Mapping[str, float] | None,
    max_messages: int,
    explore: float,
    min_effect: float,
    base_rate: float | None,
) -> PlanRequest:
    counts = {
        domain: validate_integer("budgets", budget, 1, 10**10)
        for domain, budget in _index_by_domain("budgets", budgets, catalog, range(len(catalog.domains))).items()
    }
    if not counts:
        raise ParameterError("`budgets` is empty. Give a number of messages for at least one domain.", "budgets")
    weights = _index_by_domain("values", {} if values is None else values, catalog, counts)
    for domain, value in weights.items():
        if domain not in counts:
            raise ParameterError(f"`values` names {catalog.domains[domain]}, which has no budget.", "values", value)
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= _MAX_VALUE:
            raise ParameterError(
                f"`values` must be above 0 and at most {_MAX_VALUE:g}, got {value!r}.", "values", value
            )
    return PlanRequest(
        counts,
        {domain: float(value) for domain, value in weights.items()},
        validate_integer("max_messages", max_messages, 1, 1000),
        validate_share("explore", explore, allow_zero=True, allow_one=True),
        validate_share("min_effect", min_effect),
        None if base_rate is None else validate_share("base_rate", base_rate, allow_zero=True),
        experiment,
    )


def build_uplift_scorer(
    state: ModelState,
    selection: UserSelection,
    request: PlanRequest,
    uplift: UpliftModel | str | os.PathLike[str] | None,
    user_features: Any,
    options: ReadOptions,
) -> UpliftScorer | None:
    if uplift is None:
        if user_features is not None:
            raise ParameterError("`user_features` is used only with `uplift`.", "user_features")
        return None
    from driprec.campaigns.targeting import PairScorer
    from driprec.campaigns.uplift import UpliftModel, load_uplift

    model = uplift if isinstance(uplift, UpliftModel) else load_uplift(uplift)
    attributes = None if user_features is None else read_user_features(user_features, selection.ids, options)
    return PairScorer.create(model, state, list(request.budgets), attributes, selection.day)


def _index_by_domain[Value](
    parameter: str, values: Mapping[str, Value], catalog: Catalog, default_domains: Iterable[int]
) -> dict[int, Value]:
    """Key `values` by domain index, in order. The name "*" stands for each of `default_domains`."""
    if not isinstance(values, Mapping):
        raise ParameterError(f"`{parameter}` must map domain names to numbers, got {values!r}.", parameter, values)
    named = {catalog.get_domain_index(name): value for name, value in values.items() if name != "*"}
    if len(named) + ("*" in values) < len(values):
        raise ParameterError(f"`{parameter}` names a domain twice: {', '.join(values)}.", parameter, values)
    return dict(sorted(((dict.fromkeys(default_domains, values["*"]) if "*" in values else {}) | named).items()))


def _observe_campaign(
    campaign: Campaign,
    data: Any,
    since: str | date | None,
    until: str | date | None,
    allow_drop: bool,
    reading: LogOptions,
) -> tuple[Log, Outcomes]:
    if since is None:
        raise ParameterError("`since` is required. Give the campaign's first day.", "since")
    start, stop = parse_day(since, "since"), None if until is None else parse_day(until, "until")
    log = read_measurement_log(data, campaign.members["domain"].unique(), start, **reading)
    return log, observe_outcomes(campaign, log, start, stop, allow_drop)

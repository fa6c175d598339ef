"""A cross-fitted doubly robust learner of treatment effects on LightGBM, its Qini curve, and its file."""

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lightgbm
import numpy as np
import polars as pl
from pydantic import BaseModel, ConfigDict
from scipy.special import ndtri

from driprec.errors import DataError, FileError, FormatVersionError, InsufficientDataError, ModelFileError
from driprec.io.files import write_text
from driprec.reporting.result import Result, TextTable, format_rows
from driprec.utils.progress import track_progress

if TYPE_CHECKING:
    from driprec.reporting.plots import Plot

FORMAT_VERSION = 1
_FOLD_COUNT = 5
_MIN_GROUP_SIZE = 20
_MAX_CATEGORIES, _MIN_CATEGORY_ROWS = 30, 20
_SLOPE_RANGE = (0.25, 2.0)
_QINI_SHARES = np.linspace(0, 1, 21)
_TOP_SHARE = 0.3
_Z = ndtri(0.975)
_CROSS_FIT_VARIANCE_FACTOR = 2
"""Each row is scored once and also trains the other folds' models. With no signal, that doubles the variance."""
_COMMON_PARAMETERS = {
    "objective": "l2",
    "num_leaves": 4,
    "max_bin": 32,
    "max_cat_to_onehot": _MAX_CATEGORIES + 2,
    "feature_pre_filter": False,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


class Feature(_Record):
    name: str
    categories: list[str] | None
    """None for a numeric column. Other values of a categorical column share one code."""


class UpliftValidation(_Record):
    """Figures of out-of-fold predictions. Effects are differences in probability, and intervals are at 95%."""

    row_count: int
    mean_effect: float
    top_effect: float
    """The effect among the 30% of rows with the highest predictions."""
    qini_area: float
    """The area between the Qini curve and the line of random targeting, per row."""
    qini_area_low: float
    qini_area_high: float
    qini: dict[str, list[float]]


class UpliftRecord(_Record):
    """The contents of an uplift file."""

    features: list[Feature]
    boosters: list[str]
    """One LightGBM model for each fold, as text. A prediction is `intercept` plus `slope` times their mean."""
    intercept: float
    slope: float
    validation: UpliftValidation
    domains: list[str] = []
    """The domains of the campaign that it was learned from. Empty if it was learned from a table."""


@dataclass(frozen=True, repr=False)
class UpliftModel(Result):
    record: UpliftRecord

    def predict(self, features: Any) -> np.ndarray:
        """Return the estimated change in the outcome's probability for each row of a table like the training one."""
        matrix = _encode_features(_convert_table(features), self.record.features)
        if not len(matrix):
            return np.zeros(0)
        mean = np.mean([booster.predict(matrix) for booster in self._boosters], axis=0)
        return (self.record.intercept + self.record.slope * mean).clip(-1, 1)

    @cached_property
    def _boosters(self) -> list[lightgbm.Booster]:
        return [lightgbm.Booster(model_str=text) for text in self.record.boosters]

    @property
    def is_better_than_random(self) -> bool:
        return self.record.validation.qini_area_low > 0

    @property
    def qini(self) -> pl.DataFrame:
        """Held-out `extra` outcomes if the top `share` is treated. `low` and `high` bound its gap to `random`."""
        return pl.DataFrame(self.record.validation.qini)

    @property
    def importances(self) -> pl.DataFrame:
        """Each used feature's share of the trees' total gain."""
        gains = np.sum([booster.feature_importance("gain") for booster in self._boosters], axis=0)
        table = pl.DataFrame({"feature": [feature.name for feature in self.record.features], "share": gains})
        return (
            table.filter(pl.col("share") > 0).with_columns(share=pl.col("share") / gains.sum()).sort("share").reverse()
        )

    @property
    def summary(self) -> str:
        figures = self.record.validation
        return (
            f"Targeting by uplift does {'better' if self.is_better_than_random else 'no better'} than random.\n"
            f"On held-out rows, the effect is {100 * figures.top_effect:.1f} points in the top {_TOP_SHARE:.0%}, "
            f"against {100 * figures.mean_effect:.1f} over all {figures.row_count:,}.\nThe Qini area above random is "
            f"{100 * figures.qini_area:.2f} points (95% interval {100 * figures.qini_area_low:.2f} to "
            f"{100 * figures.qini_area_high:.2f})."
        )

    @property
    def plots(self) -> dict[str, Plot]:
        from driprec.campaigns.plots import build_qini_plot

        return {"qini": build_qini_plot(self.qini)}

    def to_frame(self) -> pl.DataFrame:
        return self.qini

    def to_dict(self) -> dict[str, Any]:
        return {
            "summary": self.summary,
            "is_better_than_random": self.is_better_than_random,
            "domains": self.record.domains,
            "validation": self.record.validation.model_dump(exclude={"qini"}),
            "qini": self.qini.to_dicts(),
            "importances": self.importances.to_dicts(),
        }

    def format_table(self) -> TextTable:
        gains = self.qini[2:-1:4].with_columns((pl.col("extra", "low", "high") - pl.col("random")).name.suffix("_gain"))
        templates = {
            "Invited": "top {share:.0%}",
            "Extra adopters": "{extra:z,.0f}",
            "Gain over random": "{extra_gain:z,.0f}",
            "95% interval": "{low_gain:z,.0f} to {high_gain:z,.0f}",
        }
        return format_rows(gains, templates)

    def render_html(self) -> str:
        from driprec.reporting.pages import render_page

        return render_page("driprec.campaigns", "uplift.html", result=self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one JSON file, which `driprec.load_uplift` reads."""
        model = self.record.model_dump(mode="json")
        contents = {"kind": "driprec uplift", "format": FORMAT_VERSION, "checksum": _compute_checksum(model)}
        write_text(Path(path), json.dumps(contents | {"model": model}))


def load_uplift(path: str | os.PathLike[str]) -> UpliftModel:
    """Read a file from `drip uplift` or `UpliftModel.save`."""
    try:
        contents = json.loads(Path(path).read_bytes())
        if contents["format"] > FORMAT_VERSION:
            message = f"{path} has format version {contents['format']}, from a later driprec. Upgrade driprec."
            raise FormatVersionError(message, "uplift", str(path))
        if contents["checksum"] != _compute_checksum(contents["model"]):
            raise ValueError("checksum mismatch")
        return UpliftModel(UpliftRecord.model_validate(contents["model"]))
    except OSError as error:
        raise FileError(f"Cannot read the uplift file {path}: {error.strerror}.", "uplift", str(path)) from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ModelFileError(f"{path} is damaged, or is not an uplift file.", "uplift", str(path)) from error


def fit_uplift(features: Any, treatment: Any, outcome: Any, *, groups: Any = None, seed: int = 0) -> UpliftModel:
    """Learn how a treatment changes the probability of an outcome, from a trial that randomized all rows alike.

    `features` is a table of numbers and categories, known before the treatment. `treatment` and `outcome` are 0 or 1
    for each row. Rows with equal `groups`, such as one user's, stay in one fold.
    """
    table = _convert_table(features)
    is_treated = _parse_binary(treatment, "treatment", len(table))
    outcomes = _parse_binary(outcome, "outcome", len(table))
    if min(is_treated.sum(), (1 - is_treated).sum()) < _MIN_GROUP_SIZE or not outcomes.var():
        raise InsufficientDataError(
            f"Uplift needs {_MIN_GROUP_SIZE} rows in each group and both outcomes. There are {is_treated.sum():,.0f} "
            f"treated and {(1 - is_treated).sum():,.0f} control rows, with {outcomes.sum():,.0f} positive outcome(s)."
        )
    clusters = np.arange(len(table)) if groups is None else np.unique(groups, return_inverse=True)[1]
    if clusters.shape != outcomes.shape or clusters.max() < _MIN_GROUP_SIZE:
        raise DataError(f"`groups` must have a value for each row, and over {_MIN_GROUP_SIZE} distinct ones.", "groups")
    rng = np.random.default_rng(seed)
    folds = rng.permutation(clusters.max() + 1)[clusters] % _FOLD_COUNT
    schema = [_describe_feature(column) for column in table.get_columns()]
    matrix = _encode_features(table, schema)
    cross_fitter = _CrossFitter(
        matrix, [index for index, each in enumerate(schema) if each.categories is not None], folds, seed
    )

    # With a constant propensity e, the doubly robust score is (t − e) / (e(1 − e)) × (y − m(x)), where
    # m = (1 − e) μ1 + e μ0. Regressing y with the squared factors as weights estimates m directly.
    propensity = is_treated.mean()
    factors = (is_treated - propensity) / (propensity * (1 - propensity))
    _, baselines = cross_fitter.fit(outcomes, factors**2 / np.mean(factors**2), 50, learning_rate=0.1)
    scores = factors * (outcomes - baselines)
    # The scores are mostly noise. Random thresholds and bagging keep the trees from fitting it.
    boosters, predictions = cross_fitter.fit(
        scores, np.ones(len(scores)), 150, learning_rate=0.03, extra_trees=True, bagging_fraction=0.5, bagging_freq=1
    )

    # Each fold's model has its own offset, which is negatively correlated with that fold's scores.
    mean_prediction = predictions.mean()
    predictions -= (np.bincount(folds, predictions) / np.bincount(folds))[folds]
    spread = predictions @ predictions
    slope = np.clip(predictions @ scores / spread, *_SLOPE_RANGE) if spread > 1e-12 else 1
    record = UpliftRecord(
        features=schema,
        boosters=[booster.model_to_string() for booster in boosters],
        intercept=scores.mean() - slope * mean_prediction,
        slope=slope,
        validation=validate_ranking(predictions, scores, clusters, _CROSS_FIT_VARIANCE_FACTOR, rng),
    )
    return UpliftModel(record)


@dataclass(frozen=True)
class _CrossFitter:
    matrix: np.ndarray
    categorical_indices: list[int]
    folds: np.ndarray
    seed: int

    def fit(
        self, labels: np.ndarray, weights: np.ndarray, round_count: int, **parameters: Any
    ) -> tuple[list[lightgbm.Booster], np.ndarray]:
        """Return a booster for each fold, trained on the other folds, and the out-of-fold predictions."""
        row_count, feature_count = self.matrix.shape
        parameters |= _COMMON_PARAMETERS | {
            "min_data_in_leaf": int(np.clip(row_count // 50, 10, 200)),
            # About the gain of the best split on pure noise, so boosting stops when the signal is exhausted.
            "min_gain_to_split": 2 * np.log(max(2, feature_count)) * np.mean((weights * (labels - labels.mean())) ** 2),
        }
        boosters, predictions = [], np.zeros(row_count)
        for fold in track_progress(range(_FOLD_COUNT), "Learning uplift"):
            is_train = self.folds != fold
            dataset = lightgbm.Dataset(
                self.matrix[is_train],
                labels[is_train],
                weight=weights[is_train],
                categorical_feature=self.categorical_indices,
            )
            boosters.append(lightgbm.train(parameters | {"seed": self.seed + fold}, dataset, round_count))
            predictions[~is_train] = boosters[-1].predict(self.matrix[~is_train])
        return boosters, predictions


def validate_ranking(
    predictions: np.ndarray, scores: np.ndarray, clusters: np.ndarray, variance_factor: float, rng: np.random.Generator
) -> UpliftValidation:
    """Compute the Qini curve of held-out `predictions`. The mean of `scores` over any rows estimates their effect."""
    row_count, centered = len(scores), scores - scores.mean()
    percentiles = (np.lexsort((rng.random(row_count), -predictions.round(12))).argsort() + 0.5) / row_count

    def estimate_sum(weights: np.ndarray) -> np.ndarray:
        terms = np.bincount(clusters, centered * (weights - weights.mean()))
        return terms.sum() + _Z * np.sqrt(variance_factor * len(terms) * terms.var()) * np.array([0, -1, 1])

    random_line = _QINI_SHARES * scores.sum()
    extra, low, high = random_line + np.array([estimate_sum(1.0 * (percentiles < share)) for share in _QINI_SHARES]).T
    area, area_low, area_high = estimate_sum(1 - percentiles) / row_count
    curve = {"share": _QINI_SHARES.round(2), "extra": extra, "low": low, "high": high, "random": random_line}
    return UpliftValidation(
        row_count=row_count,
        mean_effect=scores.mean(),
        top_effect=scores[percentiles < _TOP_SHARE].mean(),
        qini_area=area,
        qini_area_low=area_low,
        qini_area_high=area_high,
        qini={name: values.tolist() for name, values in curve.items()},
    )


def _convert_table(features: Any) -> pl.DataFrame:
    if isinstance(features, str):
        raise DataError(f"`features` must be a table in memory, got the text {features!r}.", "features", features)
    try:
        if isinstance(features, pl.LazyFrame):
            features = features.collect()
        orient: Any = "row" if isinstance(features, np.ndarray | list) else None
        table = pl.DataFrame(features, orient=orient, infer_schema_length=None, strict=False)
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise DataError(f"`features` must be a table of numbers and categories: {error}", "features") from error
    if not table.width:
        raise DataError("`features` has no columns.", "features")
    for name, dtype in table.schema.items():
        if dtype.is_nested() or dtype in (pl.Object, pl.Binary):
            raise DataError(f"The column {name!r} of `features` holds {dtype}, not numbers or text.", "features", name)
    return table


def _parse_binary(values: Any, parameter: str, row_count: int) -> np.ndarray:
    try:
        array = np.asarray(values, float)
    except TypeError, ValueError:
        array = np.zeros(0)
    if array.shape != (row_count,) or not np.isin(array, (0, 1)).all():
        raise DataError(f"`{parameter}` must be 0 or 1 for each of the {row_count:,} rows of `features`.", parameter)
    return array


def _describe_feature(column: pl.Series) -> Feature:
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return Feature(name=column.name, categories=None)
    counts = column.cast(pl.String).drop_nulls().rename("value").value_counts()
    counts = counts.filter(pl.col("count") >= _MIN_CATEGORY_ROWS).sort("count", "value", descending=[True, False])
    return Feature(name=column.name, categories=counts["value"][:_MAX_CATEGORIES].to_list())


def _encode_features(table: pl.DataFrame, schema: list[Feature]) -> np.ndarray:
    """Return a float matrix with the columns of `schema`, and NaN for a missing number."""
    matrix = np.empty((len(table), len(schema)), np.float32)
    for index, feature in enumerate(schema):
        if feature.name not in table:
            raise DataError(f"`features` lacks the training column {feature.name!r}.", "features", feature.name)
        column, categories = table[feature.name], feature.categories
        if categories is not None:
            # A column of codes is read as numbers if this table happens to have none with a letter.
            text = column.cast(pl.String).str.strip_suffix(".0" if column.dtype.is_float() else "")
            column = text.cast(pl.Enum(categories), strict=False).to_physical().fill_null(len(categories))
        elif column.dtype.is_temporal():
            column = column.dt.total_seconds() if column.dtype == pl.Duration else column.dt.epoch("s")
        try:
            matrix[:, index] = column.cast(pl.Float32).to_numpy()
        except pl.exceptions.PolarsError as error:
            message = f"The column {feature.name!r} held numbers in training, and now holds text."
            raise DataError(message, "features", feature.name) from error
    return matrix


def _compute_checksum(model: Any) -> str:
    return hashlib.sha256(json.dumps(model, sort_keys=True).encode()).hexdigest()

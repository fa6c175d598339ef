"""The interface that every method implements, and the inputs and outputs of a fit."""

import time
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from driprec.data.activity import DomainActivity
from driprec.data.features import ItemFeatures
from driprec.data.matrix import InteractionMatrix
from driprec.data.splitting import Holdout
from driprec.errors import ParameterError, build_unknown_name_error
from driprec.metrics import compute_accuracy
from driprec.parallel.executor import LOCAL_EXECUTOR, Executor
from driprec.runtime.scorer import Scorer

Fraction = Annotated[float, Field(ge=0, lt=1)]

PAPER_GRID = [1e-4, 5e-4, 1e-3, 5e-3, 1e-2]
"""The paper's search range for both the learning rate and the weight decay."""
_SCORES_PER_VALIDATION, _MIN_VALIDATION_USERS = 10**9, 1000


@dataclass(frozen=True)
class TrainingData:
    interactions: InteractionMatrix
    validation: Holdout | None = None
    """Users on whom a method may select settings and stop early. Their ground truth is not in `interactions`."""
    activity: DomainActivity | None = None
    """None if the log has no timestamps."""
    lapse_days: int | None = None
    horizon_days: int | None = None
    """The period over which adoption is predicted. None selects it from the log's length."""
    features: ItemFeatures = field(default_factory=ItemFeatures)


class FitCache:
    """Builds once what several methods share, such as domain encoders. Cached values must not be modified."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Any, float]] = {}
        self._saved_seconds = 0.0

    def read_clock(self) -> float:
        """Return a time in seconds that a cache hit advances by the entry's build time."""
        return time.perf_counter() + self._saved_seconds

    def get_or_build[T](self, key: Hashable, build: Callable[[], T]) -> T:
        if key in self._entries:
            self._saved_seconds += self._entries[key][1]
        else:
            start_time = self.read_clock()
            self._entries[key] = build(), self.read_clock() - start_time
        return self._entries[key][0]


@dataclass(frozen=True)
class Resources:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    executor: Executor = LOCAL_EXECUTOR
    cache: FitCache = field(default_factory=FitCache)
    """Valid for one `TrainingData`."""


@dataclass(frozen=True)
class FitResult:
    scorer: Scorer
    choices: dict[str, Any] = field(default_factory=dict)
    """Values that the method selected from the data."""
    curve: list[tuple[int, float]] = field(default_factory=list)
    """(epoch, validation recall@20) pairs."""
    checkpoint: Any = None
    """Training state for the method's own `refit`."""


@dataclass(frozen=True)
class Capabilities:
    serves_new_histories: bool = False
    """The scorer reads a user's history, not a table of training users."""
    can_refit: bool = True
    """False if training depends on early stopping, so that validation rows cannot be added afterwards."""
    requires_timestamps: bool = False
    requires_text: bool = False
    is_exportable: bool = False
    """`driprec.fit` can store the scorer in a model file."""
    is_personalized: bool = True


class Method(BaseModel):
    """A recommendation method. Its fields are its settings, which config files and `drip tune` can change."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    capabilities: ClassVar[Capabilities] = Capabilities()
    space: ClassVar[dict[str, list[Any]]] = {}
    """The values that `drip tune` tries for each setting."""
    efforts: ClassVar[dict[str, dict[str, Any]]] = {}
    """Changes to the settings for each `effort`."""

    @abstractmethod
    def fit(self, data: TrainingData, resources: Resources, seed: int) -> FitResult: ...

    def refit(self, previous: FitResult, data: TrainingData, resources: Resources, seed: int) -> FitResult:
        """Train on `data`, which includes the validation rows. Choices that name a setting are kept."""
        settings = {name: value for name, value in previous.choices.items() if name in type(self).model_fields}
        scorer = self.with_settings(settings).fit(data, resources, seed).scorer
        return FitResult(scorer, previous.choices, previous.curve)

    def with_settings(self, changes: Mapping[str, Any]) -> Self:
        known_names = type(self).model_fields
        for name in changes:
            if name not in known_names:
                raise build_unknown_name_error("setting", name, known_names, "config")
        try:
            return self.model_validate(self.model_dump() | dict(changes))
        except ValidationError as error:
            first = error.errors()[0]
            subject = f"setting {first['loc'][0]} = {first['input']!r}" if first["loc"] else "settings"
            reason = first["msg"].removeprefix("Value error, ")
            raise ParameterError(f"Invalid {subject}: {reason}.", "config", dict(changes)) from None


def build_validator(
    data: TrainingData, build_scorer: Callable[[], Scorer], domain: int | None = None
) -> Callable[[], np.ndarray] | None:
    """Return a callback that computes each validation user's recall@20, or None if there are no such users.

    With `domain`, lists are restricted to that domain.
    """
    if data.validation is None:
        return None
    holdout = data.validation if domain is None else data.validation.restrict_to_domain(domain)
    holdout = holdout.sample_users(get_validation_user_limit(data.interactions))
    return (lambda: compute_accuracy(build_scorer(), holdout, "recall")) if len(holdout.rows) else None


def get_validation_user_limit(interactions: InteractionMatrix) -> int:
    """Bound the cost of one validation pass, which would exceed that of training on a large catalogue."""
    return max(_MIN_VALIDATION_USERS, _SCORES_PER_VALIDATION // interactions.n_items)

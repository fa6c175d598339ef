"""What holdouts, backtests and launches share: how one method is fitted and scored."""

import hashlib
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import numpy as np

from driprec.data.dataset import Log
from driprec.data.matrix import InteractionMatrix
from driprec.data.splitting import Holdout
from driprec.evaluation.scoring import ALL_DOMAINS, Run, score_lists, score_new_items
from driprec.metrics import rank_holdout
from driprec.models.base import Method, Resources, TrainingData
from driprec.pipeline import PipelineResult, run_pipeline
from driprec.runtime.drip import DripScorer
from driprec.runtime.encoders import iter_user_batches
from driprec.utils.text import normalize_name


class Protocol(ABC):
    """One division of a log into training data and scored users."""

    log: Log
    """Has the ids of the users, items and domains that `data` and `holdout` index."""
    data: TrainingData
    holdout: Holdout
    resources: Resources
    fingerprint: str
    """Changes whenever the data or its division changes."""
    date: str | None = None
    scope: str | None = None
    """The only eligible domain. None if lists span all untried domains."""
    new_item_holdout: Holdout | None = None
    """What users chose among the items that are in the catalogue and have no rows."""

    @abstractmethod
    def describe_split(self) -> list[str]: ...

    def score_audiences(self, name: str, result: PipelineResult) -> list[dict[str, Any]]:
        return []

    def fit_method(self, method: Method, seed: int) -> PipelineResult:
        return run_pipeline(method, self.data, self.resources, seed)

    def run_method(self, name: str, method: Method, seed: int) -> Run:
        result = self.fit_method(method, seed)
        run = score_lists(name, seed, partial(rank_holdout, result.scorer), self.holdout, self.log.catalog.domains)
        run.values[ALL_DOMAINS]["fit_seconds"] = result.fit_seconds
        if self.new_item_holdout:
            score_new_items(run, result.scorer, self.new_item_holdout, self.data.interactions.count_item_users() == 0)
        run.settings, run.curve = method.model_dump(mode="json"), result.curve
        run.choices = {
            key: value.item() if isinstance(value, np.generic) else value for key, value in result.choices.items()
        }
        run.audiences = self.score_audiences(name, result)
        return run


def compute_adoption_logits(result: PipelineResult, histories: InteractionMatrix, day: int) -> np.ndarray:
    """Return users × domains for all training users."""
    assert result.adoption is not None
    assert isinstance(result.scorer, DripScorer)
    batches = iter_user_batches(histories, np.arange(histories.n_users))
    return np.concatenate([result.adoption.score(result.scorer, users, rows, day) for users, rows in batches])


def compute_log_fingerprint(log: Log) -> str:
    """Hash the interactions and their indices, which do not depend on the files' format or row order."""
    matrix = log.histories.matrix
    digest = hashlib.sha256(repr(tuple(map(normalize_name, log.catalog.domains))).encode())
    for array in (matrix.indptr, matrix.indices, log.catalog.offsets):
        digest.update(array.astype(np.int64).data)
    return digest.hexdigest()[:16]

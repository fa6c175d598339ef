"""Model metadata: the JSON part of the model file."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from driprec.data.activity import TriedRule, format_day
from driprec.runtime.hashed_ids import HashedIds

type Verdict = Literal["better", "unclear", "worse"]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class DomainRecord(_Record):
    domain: str
    users: int
    items: int
    interactions: int
    shared_users: int
    tried_users: int
    is_new: bool
    """Too few shared users to learn from, so its lists and audiences come from content, or else are fallbacks."""
    has_content: bool = False
    """It is new, and its items' text or vectors rank it."""
    is_stalled: bool | None = None
    """Its rows stop before the as-of date while other domains continue. None if undated, and in format version 1."""


class Validation(_Record):
    """NDCG@20 of the list over all untried domains, on users whose hidden rows the scored model had not seen."""

    users: int
    ndcg: float
    error: float
    popularity_ndcg: float
    gain_error: float
    """The standard error of the paired difference from popularity."""
    protocol: Literal["hidden-domains", "later-adoption"] = "hidden-domains"
    horizon_days: int | None = None
    """The length of the held-out period, for "later-adoption"."""

    @property
    def verdict(self) -> Verdict:
        """The comparison with popularity, at two standard errors."""
        gain = self.ndcg - self.popularity_ndcg
        return "unclear" if abs(gain) <= 2 * self.gain_error else "better" if gain > 0 else "worse"

    def __str__(self) -> str:
        if self.verdict == "unclear":
            verdict = "no clear difference"
        else:
            verdict = f"{self.ndcg / self.popularity_ndcg:.2f} times as good" if self.popularity_ndcg else "better"
        sample, baseline = "held-out users", "popularity"
        if self.protocol == "later-adoption":
            sample, baseline = f"users' later adoptions (last {self.horizon_days} days)", "recent popularity"
        return (
            f"NDCG@20 on {self.users:,} {sample}: {self.ndcg:.4f}, "
            f"against {self.popularity_ndcg:.4f} for {baseline} ({verdict})."
        )


class ModelMetadata(_Record):
    version: str
    trained_at: str
    sources: list[str]
    method: str
    effort: str
    seed: int
    settings: dict[str, Any]
    choices: dict[str, Any]
    """What `fit` chose from the data."""
    users: int
    domains: list[DomainRecord]
    validation: Validation | None
    rule: TriedRule
    min_rating: float | None
    end_day: int | None
    """The day after the as-of date, counted from 1970. None without timestamps."""
    horizon_days: int | None
    """The period of the audiences' probabilities. None when they are resemblance scores."""
    text_columns: list[str] = []
    """The columns of `items` that were read as text."""
    text_encoder: str | None = None
    user_features: list[str] = []
    """The attribute columns that showed a gain in validation. Only these are stored."""
    forgotten: HashedIds = Field(default_factory=HashedIds)
    """The users whom `forget` removed. A model that replaces this one, or is compared with it, omits them too."""
    excluded: HashedIds = Field(default_factory=HashedIds)
    """The `exclude` list of this fit, so that another command can tell these ids from wrong ones."""

    @property
    def as_of(self) -> str | None:
        """The last day that the log covered, as year-month-day."""
        return None if self.end_day is None else format_day(self.end_day - 1)

    @property
    def removed_users(self) -> HashedIds:
        return self.forgotten | self.excluded

"""Request and response bodies, with their limits."""

import re
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StrictFloat,
    StrictInt,
    StrictStr,
    StringConstraints,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from driprec.io.values import MAX_ID_BYTES
from driprec.runtime.hashed_ids import HashedIds
from driprec.runtime.metadata import ModelMetadata
from driprec.runtime.state import BASES
from driprec.utils.text import normalize_name

MAX_BODY_BYTES = 256 * 1024
MAX_K, MAX_EXPLAINED_K = 1000, 100
MAX_ROWS = 1000  # of a history, an allow list or a deny list
MAX_BATCH = 100
_MAX_QUICK_SIZE = 100
_QUICK_TIMESTAMP = re.compile(r"\d{9,11}(\.\d+)?|\d{13}|\d{4}-\d\d-\d\d([T ][\d:.]+(Z|[+-][\d:]+)?)?")
"""Other forms take a millisecond each to parse."""


Id = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_ID_BYTES)]
Name = Annotated[Id, AfterValidator(normalize_name)]
ItemCount = Annotated[int, Field(ge=0, le=MAX_K, strict=True)]
Basis = Annotated[str, Field(json_schema_extra={"enum": list(BASES)})]
Weight = Annotated[float, Field(ge=1e-6, le=1e6, strict=True)]


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Item(RequestBody):
    domain: Name
    item: Id


class Interaction(Item):
    timestamp: StrictStr | StrictInt | StrictFloat | None = Field(
        None, description="As in a log: ISO 8601 or Unix time. With no zone, UTC."
    )
    event: Name | None = None


class UserQuery(RequestBody):
    """A user, a history, or both. The history adds to what the model stores, for this request alone."""

    user: Id | None = None
    history: list[Interaction] | None = Field(None, max_length=MAX_ROWS)

    @model_validator(mode="after")
    def _require_user_or_history(self) -> Self:
        if self.user is None and self.history is None:
            raise ValueError("give a user, a history, or both")
        return self


class Query(UserQuery):
    domains: list[Name] | None = Field(None, max_length=MAX_ROWS)
    k: int = Field(20, ge=1, le=MAX_K, strict=True)
    allow: list[Item] | None = Field(None, max_length=MAX_ROWS)
    deny: list[Item] | None = Field(None, max_length=MAX_ROWS)
    max_per_domain: ItemCount | dict[Name, ItemCount] | None = None
    min_per_domain: ItemCount | dict[Name, ItemCount] | None = None
    weights: dict[Name, Weight] | None = None
    explain: bool = Field(False, strict=True, description=f"Takes a k of at most {MAX_EXPLAINED_K}.")

    @model_validator(mode="after")
    def _limit_explained_k(self) -> Self:
        if self.explain and self.k > MAX_EXPLAINED_K:
            raise ValueError(f"with explain, give a k of at most {MAX_EXPLAINED_K}")
        return self

    @property
    def is_heavy(self) -> bool:
        history = self.history or ()
        return (
            self.explain
            or max(self.k, len(history), len(self.allow or ())) > _MAX_QUICK_SIZE
            or not all(row.timestamp is None or _QUICK_TIMESTAMP.fullmatch(str(row.timestamp)) for row in history)
        )

    @property
    def batch_key(self) -> Hashable:
        """Equal for queries that can share one ranking call."""
        rules = (self.domains, self.allow, self.max_per_domain, self.min_per_domain, self.weights)
        return self.k, self.explain, repr(rules)


class Queries(RequestBody):
    requests: list[Query] = Field(max_length=MAX_BATCH)


class Row(BaseModel):
    """With explain, also reason_1_domain, reason_1_item and reason_1_title, and the same for 2 and 3."""

    model_config = ConfigDict(extra="allow")
    user: str = Field(description="Empty if the request named no user.")
    rank: int
    domain: str
    item: str
    score: float
    domain_probability: float
    item_probability: float
    basis: Basis
    title: str | None = None


class ErrorResponse(BaseModel):
    detail: str


class ItemList(BaseModel):
    items: list[Row]


class ModelOutput(BaseModel):
    model: str = Field(description="The model that produced the response, as drip info names it.")


class ListResponse(ItemList, ModelOutput):
    pass


class BatchResponse(ModelOutput):
    results: list[ItemList | ErrorResponse]


class Preference(BaseModel):
    domain: str
    tried: bool
    preference: float | None = Field(description="p(domain | user) over the untried domains.")
    adoption_score: float | None = Field(description="An audience's score.")
    adoption_probability: float | None = Field(description="The probability of adopting within horizon_days.")


class PreferencesResponse(ModelOutput):
    basis: Basis
    horizon_days: int | None
    domains: list[Preference]


class ModelResponse(ModelMetadata, ModelOutput):
    forgotten: SkipJsonSchema[HashedIds] = Field(HashedIds(), exclude=True)
    excluded: SkipJsonSchema[HashedIds] = Field(HashedIds(), exclude=True)


def describe_validation_errors(errors: Sequence[Any], skipped_levels: int = 0) -> str:
    """Format the first of pydantic's `errors`, without the first `skipped_levels` of each location."""
    return "; ".join(
        f"{'.'.join(map(str, error['loc'][skipped_levels:]))[:200] or 'body'}: {error['msg']}" for error in errors[:5]
    )

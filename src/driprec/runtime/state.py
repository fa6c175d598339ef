"""The contents of a fitted model."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from driprec.data.dataset import Catalog
from driprec.data.matrix import InteractionMatrix
from driprec.runtime.adoption import AdoptionHead
from driprec.runtime.attributes import AttributePopularity, sum_attribute_logits
from driprec.runtime.drip import DripScorer
from driprec.runtime.explain import Explainer
from driprec.runtime.hashed_ids import HashedIds
from driprec.runtime.metadata import ModelMetadata
from driprec.runtime.popularity import Popularity
from driprec.runtime.threads import map_in_threads

BASES = ("history", "fallback", "content")
HISTORY, FALLBACK, CONTENT = range(len(BASES))
_ADOPTION_BATCH_PAIRS = 18_000


@dataclass(frozen=True)
class ModelState:
    metadata: ModelMetadata
    catalog: Catalog
    titles: pl.Series | None
    users: pl.Series
    histories: InteractionMatrix
    popularity: np.ndarray
    """Item weights for fallback lists. They are stored, so that forgetting users changes no other user's list."""
    scorer: DripScorer
    adoption: AdoptionHead
    paths: pl.DataFrame | None = None
    """The log's adoption paths, for the console: aggregates with no user ids. None in format version 1."""
    fallback_attribute_logits: np.ndarray | None = None
    """Attribute levels × domains, for users with no history."""

    @cached_property
    def fallback(self) -> Popularity:
        if self.fallback_attribute_logits is None:
            return Popularity(self.popularity, self.catalog.offsets)
        return AttributePopularity(self.popularity, self.catalog.offsets, self.fallback_attribute_logits)

    @cached_property
    def item_bases(self) -> np.ndarray:
        """For each item, the index in `BASES` of its entries in the list of a user who has a history."""
        bases = np.where(self.new_domains[self.catalog.item_domains], FALLBACK, HISTORY).astype(np.uint8)
        if self.scorer.content_items is not None:
            bases[self.scorer.content_items] = CONTENT
        return bases

    def find_fallback_bases(self, histories: InteractionMatrix) -> np.ndarray:
        """For each user, return the index in `BASES` of the list that they get if they have no history."""
        return np.where(sum_attribute_logits(self.fallback_attribute_logits, histories).any(axis=1), CONTENT, FALLBACK)

    @cached_property
    def explainer(self) -> Explainer:
        return Explainer(self.scorer)

    @cached_property
    def descriptions(self) -> dict[str, pl.Series]:
        """The output columns that describe each item."""
        titles = {} if self.titles is None else {"title": self.titles}
        return {"domain": self.catalog.item_domain_names, "item": self.catalog.items} | titles

    @property
    def new_domains(self) -> np.ndarray:
        return self.scorer.new_domains

    def drop_new_domains(self, histories: InteractionMatrix) -> InteractionMatrix:
        """Return the interactions that the network can use."""
        return histories.drop_domains(self.new_domains)

    def score_adoption(self, histories: InteractionMatrix, rows: np.ndarray, day: int) -> np.ndarray:
        """Return users × domains adoption logits as of `day`. A new domain's scores only order the users."""

        def score_batch(users: np.ndarray) -> np.ndarray:
            return self.adoption.score(self.scorer, histories.select_users(users), rows[users], day)

        batches = np.array_split(np.arange(len(rows)), histories.tried.size // _ADOPTION_BATCH_PAIRS + 1)
        return np.concatenate(map_in_threads(score_batch, batches))

    def has_forecast(self, domain: int) -> bool:
        """Whether the domain's adoption scores are logits of a probability within `metadata.horizon_days`."""
        return self.metadata.horizon_days is not None and not self.new_domains[domain]

    def forget_users(self, is_removed: np.ndarray, forgotten: HashedIds) -> ModelState:
        """Remove the users in the mask `is_removed`, and replace `metadata.forgotten`."""
        state = self.select_users(np.flatnonzero(~is_removed)) if is_removed.any() else self
        return replace(state, metadata=state.metadata.model_copy(update={"forgotten": forgotten}))

    def select_users(self, rows: np.ndarray) -> ModelState:
        """Keep only the users in the sorted `rows`."""
        return replace(
            self,
            metadata=self.metadata.model_copy(update={"users": len(rows)}),
            users=self.users.gather(rows),
            histories=self.histories.select_users(rows),
            scorer=replace(self.scorer, encoder=self.scorer.encoder.select_users(rows)),
        )

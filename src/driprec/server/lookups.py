"""The console's paged searches of users, items, histories and adoption paths."""

from typing import Annotated, Any, Literal

import numpy as np
import polars as pl
from pydantic import BaseModel, Field, StringConstraints

from driprec.data.activity import DAY, UNDATED_DAY, format_day
from driprec.data.matrix import InteractionMatrix
from driprec.io.values import MAX_ID_BYTES
from driprec.server.handlers import build_selection
from driprec.server.reloader import ServingSnapshot
from driprec.server.schema import MAX_ROWS, ModelOutput, Name, RequestBody, UserQuery

SearchText = Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_ID_BYTES)]
_MAX_SEARCH_WORDS = 20


class _PageQuery(RequestBody):
    offset: int = Field(0, ge=0, le=10**10, strict=True)
    limit: int = Field(50, ge=1, le=100, strict=True)

    @property
    def rows(self) -> slice:
        return slice(self.offset, self.offset + self.limit)


class TextSearch(_PageQuery):
    text: SearchText = ""


class UserSearch(TextSearch):
    """The text is a part of the id, in any case. Ids that begin with it come first."""

    item_text: SearchText = Field("", description="Words that match an item in the user's history.")
    tried: Name | None = None
    untried: Name | None = None
    active_within_days: int | None = Field(None, ge=1, le=10**5, strict=True, description="In the tried domain.")
    order: Literal["id", "activity"] = "id"


class HistoryQuery(UserQuery, _PageQuery):
    pass


class PathSearch(_PageQuery):
    sources: list[Name] | None = Field(None, max_length=MAX_ROWS)
    targets: list[Name] | None = Field(None, max_length=MAX_ROWS)
    limit: int = Field(50, ge=1, le=MAX_ROWS, strict=True)


class _Page(ModelOutput):
    count: int = Field(description="The number of matches, on all pages.")


class ItemSummary(BaseModel):
    domain: str
    item: str
    title: str | None
    date: str | None = Field(None, description="In a history, the day of the latest interaction.")


class ItemPage(_Page):
    items: list[ItemSummary]


class HistoryPage(ItemPage):
    is_known: bool = Field(description="Whether the model stores the user.")


class UserSummary(BaseModel):
    tried: list[str] = Field(description="Most used first.")
    item_count: int
    latest_item: ItemSummary | None


class UserPage(_Page):
    users: list[str]
    summaries: list[UserSummary] = Field(description="One for each of users.")


class PathPage(_Page):
    paths: list[dict[str, Any]] = Field(description="The columns of drip paths, with entry_items as a list.")


def search_users(snapshot: ServingSnapshot, search: UserSearch) -> UserPage:
    state, histories = snapshot.state, snapshot.state.histories
    rows = np.flatnonzero(_match_histories(snapshot, search))
    if search.order == "activity":
        rows = rows[np.argsort(-histories.sizes[rows], kind="stable")]
    if search.text:
        ids, text = state.users.gather(rows).str.to_lowercase(), search.text.lower()
        relevance = sum(
            mask.to_numpy().astype(np.int8)
            for mask in (ids.str.contains(text, literal=True), ids.str.starts_with(text), ids == text)
        )
        rows = np.concatenate([rows[relevance == level] for level in (3, 2, 1)])
    page, summaries = histories.select_users(rows[search.rows]), []
    for row in range(page.n_users):
        domains = np.argsort(-page.counts[row], kind="stable")
        tried = [state.catalog.domains[domain] for domain in domains[page.tried[row, domains]]]
        latest_item = next(iter(_summarize_history(snapshot, page, row, slice(1))), None)
        summaries.append(UserSummary(tried=tried, item_count=page.sizes[row], latest_item=latest_item))
    users = state.users.gather(rows[search.rows]).to_list()
    return UserPage(model=snapshot.name, count=len(rows), users=users, summaries=summaries)


def _match_histories(snapshot: ServingSnapshot, search: UserSearch) -> np.ndarray:
    """Return a mask of the users who meet the conditions on their history."""
    histories, catalog, end_day = snapshot.state.histories, snapshot.state.catalog, snapshot.state.metadata.end_day
    is_match, items = np.ones(histories.n_users, bool), histories.matrix.indices
    if search.untried:
        is_match &= ~histories.tried[:, catalog.get_domain_index(search.untried)]
    if search.tried:
        is_match &= histories.tried[:, catalog.get_domain_index(search.tried)]
    if search.item_text:
        is_match &= _find_users_with(histories, _match_items(snapshot, search.item_text)[items])
    if search.active_within_days and end_day and histories.last_time is not None:
        is_recent = histories.last_time >= (end_day - search.active_within_days) * DAY
        if search.tried:
            is_recent &= (catalog.item_domains == catalog.get_domain_index(search.tried))[items]
        is_match &= _find_users_with(histories, is_recent)
    return is_match


def _find_users_with(histories: InteractionMatrix, is_selected: np.ndarray) -> np.ndarray:
    """Return a mask of the users who have any of the selected interactions."""
    return np.diff(np.flatnonzero(is_selected).searchsorted(histories.matrix.indptr)) > 0


def _match_items(snapshot: ServingSnapshot, text: str) -> np.ndarray:
    search_text = pl.concat_str(pl.all(), separator=" ", ignore_nulls=True).str.to_lowercase()
    texts, is_match = snapshot.items.select(search_text).to_series(), np.ones(len(snapshot.items), bool)
    for word in text.lower().split()[:_MAX_SEARCH_WORDS]:
        is_match &= texts.str.contains(word, literal=True).to_numpy()
    return is_match


def search_items(snapshot: ServingSnapshot, search: TextSearch) -> ItemPage:
    indices = np.flatnonzero(_match_items(snapshot, search.text))
    page = indices[np.argsort(-snapshot.state.popularity[indices], kind="stable")[search.rows]]
    items = [ItemSummary(**row) for row in snapshot.items[page].to_dicts()]
    return ItemPage(model=snapshot.name, count=len(indices), items=items)


def get_history(snapshot: ServingSnapshot, query: HistoryQuery) -> HistoryPage:
    selection = build_selection(snapshot.state, [query])
    histories = selection.build_batch(snapshot.state, 0, 1).histories
    items = _summarize_history(snapshot, histories, 0, query.rows)
    return HistoryPage(model=snapshot.name, count=histories.sizes[0], items=items, is_known=selection.rows[0] >= 0)


def _summarize_history(
    snapshot: ServingSnapshot, histories: InteractionMatrix, row: int, page: slice
) -> list[ItemSummary]:
    interactions = slice(*histories.matrix.indptr[row : row + 2])
    indices = histories.matrix.indices[interactions]
    times = np.full(len(indices), UNDATED_DAY * DAY)
    if histories.last_time is not None and snapshot.state.metadata.end_day is not None:
        times = histories.last_time[interactions]
    order = np.argsort(-times, kind="stable")[page]
    return [
        ItemSummary(**snapshot.items.row(index, named=True), date=format_day(day) if day > UNDATED_DAY else None)
        for index, day in zip(indices[order].tolist(), (times[order] // DAY).tolist(), strict=True)
    ]


def search_paths(snapshot: ServingSnapshot, search: PathSearch) -> PathPage:
    paths, catalog = snapshot.state.paths, snapshot.state.catalog
    if paths is None:
        return PathPage(model=snapshot.name, count=0, paths=[])
    for column, names in (("source", search.sources), ("target", search.targets)):
        if names is not None:
            spellings = [catalog.domains[catalog.get_domain_index(name)] for name in names]
            paths = paths.filter(pl.col(column).is_in(spellings))
    return PathPage(model=snapshot.name, count=len(paths), paths=paths[search.rows].to_dicts())

"""An interaction log: user and item ids, and the matrix that they index."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from driprec.data.activity import DAY, DomainActivity, TriedRule
from driprec.data.matrix import InteractionMatrix
from driprec.errors import DataError, InsufficientDataError, build_unknown_name_error
from driprec.utils.text import normalize_name, normalize_names

_MAX_SCALAR_LOOKUPS = 32
"""Up to this many lookups, a Python loop is faster than the fixed cost of Polars expressions."""
_FLOAT_ID = r"^(-?[0-9]+)\.0$"


def find_ids(sorted_ids: pl.Series, query_ids: pl.Series) -> np.ndarray:
    """Return the index in `sorted_ids` of each of `query_ids`, or −1."""
    if len(query_ids) <= _MAX_SCALAR_LOOKUPS or sorted_ids.is_empty():
        return np.array([_find_id(sorted_ids, query, 0, len(sorted_ids)) for query in query_ids.to_list()], np.int64)
    indices = np.minimum(sorted_ids.search_sorted(query_ids).to_numpy(), len(sorted_ids) - 1).astype(np.int64)
    return np.where(sorted_ids.gather(indices).eq_missing(query_ids).to_numpy(), indices, -1)


def _find_id(sorted_ids: pl.Series, query_id: str | None, start: int, stop: int) -> int:
    if query_id is None:
        return -1
    index = bisect_left(sorted_ids, query_id, start, stop)
    return index if index < stop and sorted_ids[index] == query_id else -1


def check_id_spellings(query_ids: pl.Series, sorted_ids: pl.Series, role: str) -> None:
    """Raise if an id is absent from `sorted_ids` only because it is written as 7.0 for 7, or the reverse."""
    if len(query_ids) > _MAX_SCALAR_LOOKUPS and not sorted_ids.str.ends_with(".0").any():
        query_ids = query_ids.filter(query_ids.str.ends_with(".0"))
    alternatives = pl.Series([f"{name}.0".removesuffix(".0.0") for name in query_ids.to_list()], dtype=pl.String)
    is_respelled = (find_ids(sorted_ids, alternatives) >= 0) & (find_ids(sorted_ids, query_ids) < 0)
    for index in np.flatnonzero(is_respelled).tolist():
        integer, decimal = sorted((query_ids[index], alternatives[index]))
        if re.fullmatch(_FLOAT_ID, decimal):
            raise DataError(
                f"The {role} ids {integer!r} and {decimal!r} are ambiguous: they may be one id that an export "
                "converted to a floating-point number. Export the ids as text, in one form."
            )


@dataclass(frozen=True)
class Catalog:
    """The (domain, item) of each matrix column. Domains are sorted by normalised name, and items by id within each."""

    domains: tuple[str, ...]
    """Names as the user spells them. Lookups ignore case and Unicode form."""
    items: pl.Series
    offsets: np.ndarray

    @cached_property
    def item_domains(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.domains), dtype=np.int32), np.diff(self.offsets))

    @cached_property
    def domain_names(self) -> pl.Series:
        return pl.Series("domain", self.domains, pl.String)

    @cached_property
    def item_domain_names(self) -> pl.Series:
        return self.domain_names.gather(self.item_domains)

    @cached_property
    def _domain_indices(self) -> dict[str, int]:
        return {normalize_name(name): index for index, name in enumerate(self.domains)}

    def to_frame(self) -> pl.DataFrame:
        return pl.DataFrame({"domain": self.item_domain_names, "item": self.items})

    def get_domain_index(self, name: str) -> int:
        if (index := self._domain_indices.get(normalize_name(str(name)))) is None:
            raise build_unknown_name_error("domain", str(name), self.domains)
        return index

    def find_domains(self, names: pl.Series | Sequence[str]) -> np.ndarray:
        """Return the index of each domain in `names`, or −1."""
        if isinstance(names, pl.Series) and len(names) > 500:
            distinct = names.unique().drop_nulls().to_list()
            indices = self.find_domains(distinct).tolist()
            return names.replace_strict(distinct, indices, default=-1, return_dtype=pl.Int64).to_numpy(writable=True)
        keys = (normalize_name(name or "") for name in (names.to_list() if isinstance(names, pl.Series) else names))
        return np.array([self._domain_indices.get(key, -1) for key in keys], np.int64)

    def find_items(self, table: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the domain index and the item index of each (domain, item) row, −1 where unknown."""
        domains, items = self.find_domains(table["domain"]), table["item"]
        indices = np.full(len(table), -1)
        if len(table) <= _MAX_SCALAR_LOOKUPS * 8:
            for row, (domain, item) in enumerate(zip(domains.tolist(), items.to_list(), strict=True)):
                if domain >= 0:
                    indices[row] = _find_id(self.items, item, *self.offsets[domain : domain + 2].tolist())
            return domains, indices
        for domain in np.unique(domains[domains >= 0]):
            rows = np.flatnonzero(domains == domain)
            start, stop = self.offsets[domain : domain + 2].tolist()
            found = find_ids(self.items[start:stop], items.gather(rows))
            indices[rows] = np.where(found >= 0, found + start, -1)
        return domains, indices


def select_spellings(spellings: pl.DataFrame) -> dict[str, str]:
    """Map each normalised domain name, in sorted order, to its commonest spelling in a table like `Log.spellings`."""
    totals = spellings.group_by("name").agg(pl.sum("row_count")).sort("row_count", "name", descending=[False, True])
    return dict(sorted({normalize_name(name): name for name in totals["name"]}.items()))


@dataclass(frozen=True)
class Log:
    """The result of `read_interactions`."""

    users: pl.Series
    """Sorted ids, in the order of the matrix rows."""
    catalog: Catalog
    histories: InteractionMatrix
    files: tuple[Path, ...] = ()
    """The source files, which no output may replace."""
    rule: TriedRule = field(default_factory=TriedRule)
    activity: DomainActivity | None = None
    """Present if the log has timestamps."""
    min_rating: float | None = None
    filtered_by_count: bool = False
    ignores_time: bool = False
    spellings: pl.DataFrame | None = None
    """The `row_count` of each domain `name`, as written, on each `day`."""

    @property
    def as_of(self) -> int | None:
        """The last day that the log covers, or None if it has no timestamps."""
        return self.activity.end - 1 if self.activity else None

    def require_activity(self, purpose: str) -> DomainActivity:
        if self.activity is None:
            message = f"{purpose} needs times, and the log has none. Name their column with `timestamp_column`."
            raise InsufficientDataError(message, "timestamp_column")
        return self.activity

    def without_users(self, users: pl.Series) -> Log:
        return self.compact_users(~self.users.is_in(users.implode()).to_numpy())

    def truncate_at(self, day: int) -> Log:
        """Return the log at the start of `day`, with no information from later rows."""
        activity = self.require_activity("Splitting by date").truncate_at(day)
        histories = self.histories.truncate_at(day * DAY, activity.find_tried(day, self.rule.lapse_days))
        catalog, spellings = self.catalog, self.spellings
        if spellings is not None:
            spellings = spellings.filter(pl.col("day") < day)
            names = select_spellings(spellings)
            catalog = replace(catalog, domains=tuple(names.get(normalize_name(name), name) for name in catalog.domains))
        past = replace(self, catalog=catalog, histories=histories, activity=activity, spellings=spellings)
        return past.compact_users(np.any(histories.seen | activity.find_tried(day), axis=1))

    def compact_users(self, is_kept: np.ndarray) -> Log:
        """Keep the users in the mask `is_kept`, and only the items and domains in their histories."""
        rows = np.flatnonzero(is_kept)
        histories = self.histories.select_users(rows)
        items = np.flatnonzero(histories.count_item_users())
        bounds = np.searchsorted(items, histories.offsets)
        domains = np.flatnonzero(np.diff(bounds))
        names = tuple(self.catalog.domains[domain] for domain in domains)
        catalog = Catalog(names, self.catalog.items.gather(items), np.unique(bounds))
        log = replace(self, users=self.users.gather(rows))
        return log._reindex_items(catalog, histories, np.searchsorted(items, np.arange(histories.n_items)), rows)

    def with_items(self, items: pl.DataFrame) -> Log:
        """Add the (domain, item) rows of `items` to the catalogue. They may belong to new domains."""
        old = self.catalog.to_frame()
        names = select_spellings(items.select(name="domain", row_count=1))
        names |= {normalize_name(name): name for name in self.catalog.domains}
        table = pl.concat([old, items.select("domain", "item")])
        table = table.with_columns(normalize_names(table["domain"])).unique().sort("domain", "item")
        sizes = table.group_by("domain", maintain_order=True).len()
        catalog = Catalog(tuple(names[key] for key in sizes["domain"]), table["item"], np.cumsum([0, *sizes["len"]]))
        return self._reindex_items(catalog, self.histories, catalog.find_items(old)[1], np.arange(len(self.users)))

    def _reindex_items(
        self, catalog: Catalog, histories: InteractionMatrix, new_indices: np.ndarray, rows: np.ndarray
    ) -> Log:
        """Move `histories`, which holds this log's `rows`, to `catalog`. Old item i becomes `new_indices[i]`."""
        domains = self.catalog.find_domains(catalog.domains)
        histories = histories.reindex_items(new_indices, catalog.offsets, histories.tried[:, domains] & (domains >= 0))
        activity = self.activity and self.activity.reindex_axes(rows, domains)
        return replace(self, catalog=catalog, histories=histories, activity=activity)

    def __repr__(self) -> str:
        histories = self.histories
        return (
            f"Log({histories.n_users:,} users, {histories.n_items:,} items, "
            f"{histories.matrix.nnz:,} interactions, domains={list(self.catalog.domains)})"
        )

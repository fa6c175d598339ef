"""Parses the list length, domains, quotas, weights, and allow and deny lists into a `Request`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from driprec.api.exclusions import check_deny_list, split_sources
from driprec.api.selection import find_items, is_record_list, read_item_rows
from driprec.data.dataset import Catalog, find_ids
from driprec.data.matrix import build_binary_csr, concatenate_ranges
from driprec.errors import DataError, ParameterError, log_warning, validate_integer
from driprec.io.options import ReadOptions
from driprec.runtime.request import Request
from driprec.runtime.rules import Rules
from driprec.runtime.selection import UserSelection
from driprec.runtime.state import ModelState

MAX_K = 10_000
type Quota = int | Mapping[str, int] | None
"""One count for every domain, or counts by domain. The key "*" stands for all other domains."""


@dataclass(frozen=True)
class UserDenials:
    """The items denied to single users: `items[indptr[i] : indptr[i + 1]]` to the user `sorted_ids[i]`."""

    sorted_ids: pl.Series
    indptr: np.ndarray
    items: np.ndarray


@dataclass(frozen=True)
class ItemFilters:
    """An allow list and a deny list, as item indices."""

    allowed: np.ndarray | None = None
    """Boolean mask of the items that any user may get."""
    denials: UserDenials | None = None

    def build_exclusions(self, ids: pl.Series, item_count: int) -> csr_array | None:
        """Return the `ids` × items matrix of per-user denials, or None if it is empty."""
        if self.denials is None or (indices := find_ids(self.denials.sorted_ids, ids)).max(initial=-1) < 0:
            return None
        starts = self.denials.indptr[indices]
        lengths = (self.denials.indptr[indices + 1] - starts) * (indices >= 0)
        items = self.denials.items[concatenate_ranges(starts, lengths)]
        return build_binary_csr(items, np.append(0, lengths.cumsum()), item_count)


def build_request(
    catalog: Catalog,
    selection: UserSelection,
    filters: ItemFilters,
    k: int,
    domains: str | Iterable[str] | None = None,
    max_per_domain: Quota = None,
    min_per_domain: Quota = None,
    weights: Mapping[str, float] | None = None,
    explain: bool = False,
) -> Request:
    k = validate_integer("k", k, 1, MAX_K)
    domain_mask = np.full(len(catalog.domains), domains is None)
    if domains is not None:
        for name in [str(domains)] if isinstance(domains, str) or not isinstance(domains, Iterable) else domains:
            domain_mask[catalog.get_domain_index(name)] = True

    at_most = _parse_quotas(catalog, "max_per_domain", max_per_domain, k)
    at_least = _parse_quotas(catalog, "min_per_domain", min_per_domain, 0)
    if at_least is not None and (total := at_least[domain_mask].sum()) > k:
        raise ParameterError(
            f"`min_per_domain` sums to {total}, which exceeds `k`={k}. Decrease `min_per_domain` or increase `k`.",
            "min_per_domain",
            min_per_domain,
        )
    if at_least is not None and at_most is not None and (at_least > at_most).any():
        domain = catalog.domains[(at_least > at_most).argmax()]
        raise ParameterError(
            f"`min_per_domain` exceeds `max_per_domain` for {domain!r}.", "min_per_domain", min_per_domain
        )

    excluded = filters.build_exclusions(selection.ids, int(catalog.offsets[-1]))
    rules = Rules(filters.allowed, excluded, at_most, at_least, _parse_weights(catalog, weights))
    return Request(selection, k, domain_mask, rules, explain)


def parse_item_filters(
    state: ModelState, selection: UserSelection, allow: Any, deny: Any, options: ReadOptions
) -> ItemFilters:
    if allow is None and deny is None:
        return ItemFilters()
    deny_tables = []
    for source in () if deny is None else split_sources(deny):
        deny_tables.append(read_deny_list(source, options))
        # A list of dicts belongs to one call, and may name only items that are newer than the model.
        check_deny_list(state, deny_tables[-1], selection.ids, items_may_be_absent=is_record_list(source))
    allow_table = None if allow is None else read_allow_list(allow, options)
    return build_item_filters(
        state.catalog, allow_table, pl.concat(deny_tables, how="diagonal") if deny_tables else None
    )


def read_allow_list(source: Any, options: ReadOptions, allow_empty: bool = True) -> pl.DataFrame:
    return read_item_rows(source, ["user"], options, allow_empty=allow_empty)


def read_deny_list(source: Any, options: ReadOptions) -> pl.DataFrame:
    return read_item_rows(source, ["user"], options, skip_incomplete=False)


def build_item_filters(catalog: Catalog, allow: pl.DataFrame | None, deny: pl.DataFrame | None) -> ItemFilters:
    """Translate the lists into indices. A deny row with no user applies to every user."""
    allowed, denials = None, None
    if allow is not None:
        if "user" in allow and allow["user"].count():
            raise DataError("`allow` has a user column, but it applies to everyone. Remove the column.", "allow")
        allowed = np.zeros(len(catalog.items), bool)
        items = _find_listed_items(catalog, allow, "allow")
        allowed[items[items >= 0]] = True
    if deny is not None:
        items = _find_listed_items(catalog, deny, "deny")
        has_user = deny["user"].is_not_null().to_numpy() if "user" in deny else np.zeros(len(deny), bool)
        if (global_items := items[(items >= 0) & ~has_user]).size:
            allowed = np.ones(len(catalog.items), bool) if allowed is None else allowed
            allowed[global_items] = False
        if (is_denial := has_user & (items >= 0)).any():
            pairs = deny.select("user", item=items).filter(is_denial).unique().sort("user", "item")
            indptr = np.append(pairs["user"].arg_unique().to_numpy().astype(np.int64), len(pairs))
            denials = UserDenials(pairs["user"].gather(indptr[:-1]), indptr, pairs["item"].to_numpy())
    return ItemFilters(allowed, denials)


def _find_listed_items(catalog: Catalog, table: pl.DataFrame, parameter: str) -> np.ndarray:
    """Return the item index of each row of the allow or deny list, or −1."""
    items = find_items(catalog, table)[1]
    if unknown_count := np.count_nonzero(items < 0):
        index = int(items.argmin())
        log_warning(
            f"{unknown_count:,} row(s) of the {parameter} list are not in the model, such as "
            f"{table['item'][index]!r} in {table['domain'][index]!r}."
        )
    return items


def _parse_quotas(catalog: Catalog, parameter: str, quota: Quota, default: int) -> np.ndarray | None:
    if quota is None:
        return None
    counts = dict(quota) if isinstance(quota, Mapping) else {"*": quota}
    quotas = np.full(len(catalog.domains), validate_integer(parameter, counts.pop("*", default), 0, MAX_K))
    for name, count in counts.items():
        quotas[catalog.get_domain_index(name)] = validate_integer(parameter, count, 0, MAX_K)
    return quotas


def _parse_weights(catalog: Catalog, weights: Mapping[str, float] | None) -> np.ndarray | None:
    if not weights:
        return None
    factors = np.ones(len(catalog.domains))
    for name, weight in weights.items():
        if not (isinstance(weight, Real) and 0 < float(weight) < math.inf):
            raise ParameterError(
                f"`weights` must be finite and above 0, got {weight!r} for {name!r}. To omit a domain, use `domains`.",
                "weights",
                weight,
            )
        factors[catalog.get_domain_index(name)] = weight
    return factors

"""Checks that an opt-out, deny or deletion list names the ids that it is meant to, or else raises."""

import os
from typing import Any

import numpy as np
import polars as pl

from driprec.data.dataset import Catalog
from driprec.errors import DataError, log_warning
from driprec.runtime.hashed_ids import HashedIds
from driprec.runtime.state import ModelState

_GROUPED_NUMBER = r"^\d{1,3}(?:[,.\s]\d{3})+$"


def split_sources(source: Any) -> list[Any]:
    """Return the files of a list of paths separately, so that one valid file does not hide an invalid one."""
    is_paths = isinstance(source, list) and source and all(isinstance(entry, os.PathLike) for entry in source)
    return source if is_paths else [source]


def check_user_list(state: ModelState, ids: pl.Series, selected_ids: pl.Series | None, parameter: str) -> None:
    """A model that stores no users cannot tell an absent user from a wrong id, so it compares only their forms."""
    known_ids = _join_known_users(state, selected_ids)
    is_matched = match_users(ids, known_ids, state.metadata.removed_users, parameter)
    require_match(ids, is_matched, known_ids, parameter, may_be_absent=state.users.is_empty())
    if not is_matched.all():
        log_warning(f"{np.count_nonzero(~is_matched):,} of the {len(ids):,} id(s) in `{parameter}` match no user.")


def check_deny_list(
    state: ModelState,
    deny: pl.DataFrame,
    selected_ids: pl.Series | None = None,
    *,
    items_may_be_absent: bool = False,
    users_may_be_absent: bool = False,
) -> None:
    """Raise if an id is misspelt, or if no row of `deny` takes effect."""
    items = find_denied_items(state.catalog, deny)
    require_match(deny["item"], items >= 0, state.catalog.items, "deny", items_may_be_absent)
    if "user" not in deny or (ids := deny["user"].filter(items >= 0).drop_nulls()).is_empty():
        return
    known_ids = _join_known_users(state, selected_ids)
    is_matched = match_users(ids, known_ids, state.metadata.removed_users, "deny")
    if len(ids) == np.count_nonzero(items >= 0):  # no row applies to every user
        require_match(ids, is_matched, known_ids, "deny", users_may_be_absent or state.users.is_empty())
    if not is_matched.all():
        log_warning(f"{np.count_nonzero(~is_matched):,} row(s) of the deny list match no user.")


def find_denied_items(catalog: Catalog, deny: pl.DataFrame) -> np.ndarray:
    """Return each row's item index, or −1. Raise if a domain is unknown or an item id is misspelt."""
    domains, items = catalog.find_items(deny)
    if (domains < 0).any():
        catalog.get_domain_index(deny["domain"][int(domains.argmin())])
    for domain in np.unique(domains[items < 0]):
        in_domain, (start, stop) = domains == domain, catalog.offsets[domain : domain + 2].tolist()
        _check_spellings(deny["item"].filter(in_domain), items[in_domain] >= 0, catalog.items[start:stop], "deny")
    return items


def _join_known_users(state: ModelState, selected_ids: pl.Series | None) -> pl.Series:
    return state.users if selected_ids is None else pl.concat([state.users, selected_ids])


def match_users(ids: pl.Series, known_ids: pl.Series, removed_users: HashedIds, parameter: str) -> np.ndarray:
    """Return a mask of the `ids` that are in `known_ids` or `removed_users`. Raise if another one is misspelt."""
    is_matched = ids.is_in(known_ids.filter(known_ids.is_in(ids.implode())).implode()).to_numpy(writable=True)
    is_matched[~is_matched] = removed_users.match_ids(ids.filter(~is_matched))
    _check_spellings(ids, is_matched, known_ids, parameter)
    return is_matched


def _check_spellings(ids: pl.Series, is_matched: np.ndarray, known_ids: pl.Series, parameter: str) -> None:
    """Raise if an unmatched id equals an unlisted known id, except for its case, Unicode form or number format."""
    if is_matched.all():
        return
    key = pl.col("id").str.normalize("NFKC").str.to_lowercase().str.strip_suffix(".0").str.strip_chars_start("0")
    ungrouped_key = pl.when(key.str.contains(_GROUPED_NUMBER)).then(key.str.replace_all(r"\D", ""))
    visible_key = key.str.replace_all(r"\p{Cf}", "")  # without byte-order marks and zero-width spaces
    listed = ids.to_frame("id").with_columns(key=pl.concat_list(key, ungrouped_key, visible_key))
    known = known_ids.to_frame("id").with_columns(key=key).join(listed, "id", "anti")
    pairs = listed.filter(~is_matched).explode("key").join(known, "key", maintain_order="left")
    if len(pairs):
        listed_id, _, known_id = pairs.row(0)
        raise DataError(
            f"`{parameter}` has the unknown id {listed_id!r}, which looks like {known_id!r} altered by an export. "
            "Export the ids as text, or list both if they are distinct.",
            parameter,
            listed_id,
        )


def require_match(
    ids: pl.Series, is_matched: np.ndarray, known_ids: pl.Series, parameter: str, may_be_absent: bool
) -> None:
    """Raise if no id is matched, unless `may_be_absent` and some id has the form of `known_ids`."""
    if is_matched.any() or ids.is_empty() or known_ids.is_empty() or (may_be_absent and _has_same_form(ids, known_ids)):
        return
    raise DataError(
        f"No id in `{parameter}` matches: it has {ids[0]!r}, and the known ids include {known_ids[0]!r}. "
        "Check its column and the form of its ids.",
        parameter,
        ids[0],
    )


def _has_same_form(ids: pl.Series, known_ids: pl.Series) -> bool:
    """A form is the set of character classes in an id. If all known ids share a prefix, it is part of the form."""
    classes = [pl.first().str.contains(pattern).alias(pattern) for pattern in (r"\d", "[a-z]", "[A-Z]", r"\W")]
    prefixes = known_ids.str.extract(r"^(\D*)\d").unique()
    if len(prefixes) == 1 and prefixes[0] is not None:
        ids = ids.filter(ids.str.starts_with(prefixes[0]))
    listed_forms, known_forms = (set(side.to_frame().select(classes).unique().rows()) for side in (ids, known_ids))
    return bool(listed_forms & known_forms)

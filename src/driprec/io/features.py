"""Reads item text, item vectors and user attributes."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from driprec.data.dataset import Log, check_id_spellings, find_ids
from driprec.data.features import FeatureTables
from driprec.errors import DataError, ParameterError, build_unknown_name_error, import_extra, log_warning
from driprec.io.options import ReadOptions
from driprec.io.reader import read_table
from driprec.io.vectors import read_vectors
from driprec.utils.progress import track_progress
from driprec.utils.text import escape_controls, normalize_name, normalize_names

MAX_TEXT_LENGTH = 2000
_ENCODED_BATCH_SIZE = 2048


def read_features(
    log: Log,
    options: ReadOptions,
    items: Any = None,
    text_column: str | Iterable[str] | None = None,
    text_encoder: str | os.PathLike[str] | None = None,
    vectors: Any = None,
    user_features: Any = None,
    device: str = "cpu",
) -> FeatureTables:
    """The arguments are those of `driprec.fit`. `log` is used only to check ids and domain names."""
    requested_columns = [text_column] if isinstance(text_column, str) else list(text_column or ())
    table, text_columns = _read_items(items, requested_columns, options)
    supplied = {} if vectors is None else read_vectors(vectors, options)
    known_names = set(map(normalize_name, [*log.catalog.domains, *table["domain"].unique()]))
    for name in supplied:
        if normalize_name(name) not in known_names:
            raise build_unknown_name_error("domain", name, log.catalog.domains, "vectors")
    domains = log.catalog.find_domains(table["domain"])
    for domain in np.unique(domains[domains >= 0]).tolist():
        _check_item_ids(table["item"].filter(domains == domain), log, domain)
    users = None if user_features is None else read_user_features(user_features, log.users, options)
    text_vectors = None if text_encoder is None else _encode_sentences(table["text"], os.fspath(text_encoder), device)
    return FeatureTables(table, text_vectors, supplied, users, text_columns)


def read_user_features(source: Any, users: pl.Series, options: ReadOptions) -> pl.DataFrame:
    """Return one row for each user, sorted by id, with all of the table's columns. Some must match `users`."""
    table = read_table(source, ["user"], [], options, other_columns=True).unique().sort("user")
    if table.width == 1:
        raise DataError("`user_features` has no column other than the user id.", "user_features")
    for user in table["user"].filter(table["user"].is_duplicated()):
        raise DataError(f"`user_features` has conflicting rows for user {user!r}.", "user_features", user)
    is_missing = find_ids(table["user"], users) < 0
    check_id_spellings(users.filter(is_missing), table["user"], "user")
    if len(users) and is_missing.all():
        raise DataError(f"`user_features` has none of the users, such as {users[0]!r}. Check its ids.", "user_features")
    if is_missing.any():
        log_warning(f"`user_features` has no row for {users.filter(is_missing).n_unique():,} user(s).")
    return table


def _read_items(source: Any, text_columns: list[str], options: ReadOptions) -> tuple[pl.DataFrame, list[str]]:
    """Return `FeatureTables.items` and its text columns. An item's rows are merged over files."""
    names = list(dict.fromkeys(["title", *text_columns]))
    table = read_table([] if source is None else source, ["domain", "item"], names, options, allow_empty=True)
    for name in text_columns:
        if name not in table:
            raise DataError(f"`text_column` is {name!r}, and no table in `items` has that column.", "text_column", name)
    names = [name for name in names if name in table]
    keys = pl.DataFrame([normalize_names(table["domain"]), table["item"]])
    if keys.is_duplicated().any():
        groups = keys.to_struct().rank("dense")
        for name in names:
            conflicts = table.filter(pl.col(name).drop_nulls().n_unique().over(pl.lit(groups)) > 1)
            for domain, item in conflicts.select("domain", "item").head(1).rows():
                message = f"`items` has conflicting rows for item {item!r} in {domain!r}: their {name} differs."
                raise DataError(f"{message} Keep one.", "items", item)
        table = table.with_columns(pl.col(names).max().over(pl.lit(groups))).filter(groups.is_first_distinct())
    text = pl.concat_str(pl.lit(None, pl.String), *map(table.get_column, names), separator=". ", ignore_nulls=True)
    text = text.str.head(MAX_TEXT_LENGTH).replace("", None)
    return table.select("domain", "item", *({"title"} & {*names}), text=text), names


def _check_item_ids(ids: pl.Series, log: Log, domain: int) -> None:
    """Items with no rows join the catalogue, so ids of another form than the log's would duplicate every item."""
    logged_ids = log.catalog.items[log.histories.get_domain_slice(domain)]
    is_unknown = find_ids(logged_ids, ids) < 0
    check_id_spellings(ids.filter(is_unknown), logged_ids, "item")
    if is_unknown.all():
        log_warning(
            f"No item of `items` in {log.catalog.domains[domain]} is in the log: it has {ids[0]!r}, and the log has "
            f"{logged_ids[0]!r}. If they are not all new, check the ids."
        )


def _encode_sentences(texts: pl.Series, name: str, device: str) -> np.ndarray:
    """Return a unit vector for each of `texts`, or zeros where it is null. No code of the model is run."""
    distinct = texts.drop_nulls().unique().sort()
    if distinct.is_empty():
        raise ParameterError("`text_encoder` needs text: give `items` with titles or `text_column`.", "text_encoder")
    library = import_extra("sentence_transformers", "text")
    try:
        encoder = library.SentenceTransformer(name, device=device, trust_remote_code=False)
        batches = [
            encoder.encode(distinct.slice(start, _ENCODED_BATCH_SIZE).to_list(), normalize_embeddings=True)
            for start in track_progress(range(0, len(distinct), _ENCODED_BATCH_SIZE), "Encoding text")
        ]
    except Exception as error:  # the library and the hub client raise many unrelated types
        message = f"Cannot load or run `text_encoder` {name!r}: {escape_controls(str(error)[:300])}"
        raise ParameterError(message, "text_encoder", name) from error
    vectors = np.vstack([*batches, np.zeros_like(batches[0][0])], dtype=np.float32)
    return vectors[find_ids(distinct, texts.fill_null(""))]

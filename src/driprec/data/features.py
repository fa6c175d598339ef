"""Item text, item vectors and user attributes, aligned with a log's indices."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from driprec.data.dataset import Log, find_ids
from driprec.data.summary import find_new_domains
from driprec.errors import DataError, log_warning

_NUMBER_BINS, _MAX_DISCRETE_NUMBERS, _MIN_CATEGORY_USERS = 10, 100, 10


@dataclass(frozen=True)
class ItemFeatures:
    """Each array is in catalogue order."""

    titles: pl.Series | None = None
    texts: pl.Series | None = None
    """The title and the other text columns, joined. Null for an item with no text."""
    text_vectors: np.ndarray | None = None
    """A sentence encoder's output. Zero for an item with no text."""
    vectors: Mapping[int, np.ndarray] = field(default_factory=dict)
    """Supplied embeddings by domain index. Zero for an item with no vector."""
    tie_breaks: np.ndarray | float = 0
    """Fractions added to item counts, which order a new domain's items as in the item table."""

    def drop_text(self) -> ItemFeatures:
        return replace(self, texts=None, text_vectors=None)


@dataclass(frozen=True)
class FeatureTables:
    """Parsed inputs, keyed by id. `driprec.io.features.read_features` creates them."""

    items: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema={"domain": str, "item": str, "text": str}))
    """Columns: domain, item, text, and title if the source has it. One row for each item, in the source's order."""
    text_vectors: np.ndarray | None = None
    """One row for each row of `items`."""
    vectors: Mapping[str, tuple[pl.Series, np.ndarray]] = field(default_factory=dict)
    users: pl.DataFrame | None = None
    """Sorted by its first column, the user id. The other columns are attributes."""
    text_columns: list[str] = field(default_factory=list)

    def compute_fingerprint(self) -> str:
        """Return a hash of the contents, or an empty string if there are none."""
        frames = [self.items, self.users, *(ids.to_frame(name) for name, (ids, _) in self.vectors.items())]
        arrays = [frame.hash_rows().to_numpy() for frame in frames if frame is not None and len(frame)]
        arrays += [matrix for _, matrix in self.vectors.values()]
        arrays += [] if self.text_vectors is None else [self.text_vectors]
        return "".join(hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:16] for array in arrays)

    def add_users(self, log: Log) -> Log:
        """Add the users who have attributes and no rows, with empty histories."""
        if self.users is None:
            return log
        users = pl.concat([log.users, self.users["user"].alias(log.users.name)]).unique().sort()
        rows = find_ids(log.users, users)
        activity = log.activity and log.activity.reindex_axes(rows, np.arange(log.histories.n_domains))
        return replace(log, users=users, histories=log.histories.select_users(rows), activity=activity)

    def align_with(self, log: Log) -> tuple[Log, ItemFeatures]:
        """Return `log` with its users' attributes and the items that have no rows, and the features of its items."""
        log = self._add_items(log)
        if self.users is not None:
            table = log.users.to_frame("user").join(self.users, "user", "left", maintain_order="left").drop("user")
            log = replace(log, histories=replace(log.histories, attributes=encode_attributes(table)))
        catalog, row_items = log.catalog, log.catalog.find_items(self.items)[1]
        if unknown_count := np.count_nonzero(row_items < 0):
            cause = "`min_item_rows` or `min_user_rows` may have dropped" if log.filtered_by_count else "have no text"
            log_warning(f"Ignored {unknown_count:,} row(s) of `items`: items with no interactions that {cause}.")
        rows, listed_items = np.full(len(catalog.items), -1), row_items[row_items >= 0]
        rows[listed_items] = np.flatnonzero(row_items >= 0)
        table = self.items.drop("domain", "item").select(pl.all().gather(pl.Series(rows).replace(-1, None)))
        tie_breaks = np.zeros(len(rows))
        for domain in np.flatnonzero(find_new_domains(log.histories)):
            items = listed_items[catalog.item_domains[listed_items] == domain]
            tie_breaks[items] = 0.5 / np.arange(1, len(items) + 1) ** 0.5
        return log, ItemFeatures(
            table.get_column("title", default=None),
            table["text"] if table["text"].count() else None,
            None if self.text_vectors is None else self.text_vectors[rows] * (rows >= 0)[:, None],
            dict(_align_vectors(log, name, ids, matrix) for name, (ids, matrix) in self.vectors.items()),
            tie_breaks,
        )

    def _add_items(self, log: Log) -> Log:
        """Add all listed items of a new domain, and elsewhere those with text or a vector."""
        domains, items = log.catalog.find_items(self.items)
        is_added = np.append(find_new_domains(log.histories), True)[domains]  # index −1 is a domain that the log lacks
        if not log.filtered_by_count:  # the rare items that a filter dropped must not return as new ones
            is_added |= self.items["text"].is_not_null().to_numpy()
        additions = [self.items.filter(is_added & (items < 0)).select("domain", "item")]
        additions += [pl.DataFrame({"domain": name, "item": ids}) for name, (ids, _) in self.vectors.items()]
        return log.with_items(pl.concat(additions)) if any(len(part) for part in additions) else log


NO_FEATURES = FeatureTables()


def _align_vectors(log: Log, name: str, ids: pl.Series, vectors: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the domain's index, and its vectors in catalogue order with zeros for the missing ones."""
    domain = log.catalog.get_domain_index(name)
    span = log.histories.get_domain_slice(domain)
    aligned = np.zeros((span.stop - span.start, vectors.shape[1]), np.float32)
    aligned[log.catalog.find_items(pl.DataFrame({"domain": name, "item": ids}))[1] - span.start] = vectors
    counts = log.histories.count_item_users()[span]
    if counts.any() and not aligned[counts > 0].any():
        raise DataError(
            f"No item of the log in {name!r} has a vector. Check that both use the same item ids.", "vectors"
        )
    if missing_count := len(aligned) - len(ids):
        log_warning(f"{missing_count:,} item(s) in {name} have no vector, and are ranked without one.")
    return domain, aligned


def encode_attributes(table: pl.DataFrame) -> np.ndarray:
    """Return users × columns of level indices. Columns share no index, and 0 is reserved for an unknown user.

    A level is a category, or a decile of a column with many distinct numbers. A missing value is a level, and so are
    all rare categories together.
    """
    levels, level_count = np.empty(table.shape, np.int32), 1
    for index, column in enumerate(table):
        if column.dtype.is_numeric() and column.n_unique() > min(_MAX_DISCRETE_NUMBERS, len(column) // 100):
            codes = (column.rank("average") * _NUMBER_BINS / (column.count() + 1)).floor() + 2
        else:
            is_frequent = column.rank("max") - column.rank("min") + 1 >= _MIN_CATEGORY_USERS
            codes = column.rank("dense") * is_frequent + 1
        ranks = codes.fill_null(0).rank("dense").to_numpy()
        levels[:, index] = level_count + ranks - 1
        level_count += int(ranks.max(initial=0))
    return levels

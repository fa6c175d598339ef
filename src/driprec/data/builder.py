"""Deduplicates rows into interactions and daily activity as they arrive, so that repeats use no memory."""

import numpy as np
import polars as pl

from driprec.data.activity import DAY, UNDATED_DAY, DomainActivity, find_as_of_day
from driprec.data.dataset import Catalog, Log, check_id_spellings, select_spellings
from driprec.data.id_encoder import IdEncoder
from driprec.data.matrix import InteractionMatrix, build_binary_csr
from driprec.errors import DataError, LimitError
from driprec.utils.memory import require_memory
from driprec.utils.text import normalize_name

MAX_DOMAINS = 500
MAX_IDS = 100_000_000
_MAX_SPARSE_DOMAINS = 20
"""Above this count, domains with about one item or user each indicate a column of ids."""
_DOMAIN_HINT = "It looks like a column of ids. Choose another with `domain_column`, or give each domain as NAME=PATH."

# A key packs the codes of a user, a domain and an item (or a day) into one integer, so one sort finds duplicates.
_USER_SHIFT, _DOMAIN_SHIFT = 36, 27
_ITEM_MASK = (1 << _DOMAIN_SHIFT) - 1
_COLUMN_MASK = (1 << _USER_SHIFT) - 1
_UNDATED_TIME = np.int64(UNDATED_DAY * DAY)


class DatasetBuilder:
    def __init__(self, compaction_rows: int) -> None:
        """Duplicates are merged whenever at least `compaction_rows` new rows are buffered."""
        self._compaction_rows = self._next_compaction = compaction_rows
        self._users, self._items, self._spellings = IdEncoder(), IdEncoder(), IdEncoder()
        self._domain_codes: dict[str, int] = {}
        self._spelling_domains: list[int] = []
        self._spelling_counts: list[tuple[np.ndarray, np.ndarray]] = []
        self._activity_keys: list[np.ndarray] = []
        self._keys: list[np.ndarray] = []
        self._times: list[tuple[np.ndarray, np.ndarray]] = []
        self._is_dated = False
        self._buffered_count = 0

    def add_rows(self, rows: pl.DataFrame, is_history: np.ndarray, marks_tried: np.ndarray) -> None:
        """Add the rows in the mask `is_history` as interactions, and those in `marks_tried` as activity."""
        users, items = self._users.encode(rows["user"]), self._items.encode(rows["item"])
        if max(self._users.count, self._items.count) > MAX_IDS:
            raise LimitError(f"The log has more than the limit of {MAX_IDS:,} users or items. Use a part of it.")
        spellings = self._encode_spellings(rows["domain"])
        prefixes = _pack_keys(users, np.take(self._spelling_domains, spellings), 0)
        seconds = np.broadcast_to(_UNDATED_TIME, len(rows))
        day_codes: np.ndarray | int = 0
        if "timestamp" in rows and rows["timestamp"].count():
            self._is_dated, seconds = True, rows["timestamp"].fill_null(UNDATED_DAY * DAY).to_numpy()
            day_codes = seconds // DAY - UNDATED_DAY
        self._spelling_counts.append(np.unique(_pack_keys(spellings, 0, day_codes), return_counts=True))
        self._activity_keys.append((prefixes | day_codes)[marks_tried])
        selection = slice(None) if is_history.all() else is_history
        self._keys.append((prefixes | items)[selection])
        self._times.append((seconds[selection],) * 2)
        self._buffered_count += len(rows)
        if self._buffered_count > self._next_compaction:
            self._merge_duplicates()
            self._buffered_count, self._next_compaction = 0, max(self._compaction_rows, len(self._keys[0]) // 2)

    def _encode_spellings(self, names: pl.Series) -> np.ndarray:
        codes = self._spellings.encode(names)
        for name in self._spellings.get_ids(len(self._spelling_domains)):
            self._spelling_domains.append(self._domain_codes.setdefault(normalize_name(name), len(self._domain_codes)))
            if len(self._domain_codes) > MAX_DOMAINS:
                examples = ", ".join(map(repr, names.unique(maintain_order=True).head(3)))
                raise LimitError(f"The domain column has over {MAX_DOMAINS} values, such as {examples}. {_DOMAIN_HINT}")
        return codes

    def _merge_duplicates(self) -> None:
        _require_memory(sum(map(len, self._keys)), 32 if self._is_dated else 9, "rows")
        _merge_blocks(self._activity_keys)
        order = np.argsort(np.concatenate(self._keys)) if self._is_dated else None
        is_first = _merge_blocks(self._keys)
        if order is None:
            self._times = [(np.broadcast_to(_UNDATED_TIME, len(self._keys[0])),) * 2]
        else:
            first_times = last_times = np.concatenate([first for first, _ in self._times]).take(order)
            if any(first is not last for first, last in self._times):  # only after an earlier merge
                last_times = np.concatenate([last for _, last in self._times]).take(order)
            del order, self._times[:]
            starts = np.flatnonzero(is_first)
            self._times = [(np.minimum.reduceat(first_times, starts), np.maximum.reduceat(last_times, starts))]

    def build_log(self) -> Log:
        """Return the log. Its as-of date ignores outliers, whose timestamps are not yet clipped."""
        (users, user_indices), (items, item_indices) = self._users.sort_ids(), self._items.sort_ids()
        spellings = self._build_spellings()
        names = select_spellings(spellings)
        domain_indices = np.argsort([self._domain_codes[key] for key in names])
        shape = (len(users), len(names))
        _require_memory(shape[0] * shape[1], 1, "pairs of a user and a domain")
        # Codes follow the order of arrival. Renumbered by sorted id, the keys sort into the order of the matrix.
        for blocks in (self._activity_keys, self._keys):
            for keys in blocks:
                user_codes, domain_codes, codes = _unpack_keys(keys)
                indices = item_indices.take(codes) if blocks is self._keys else codes
                keys[:] = _pack_keys(user_indices.take(user_codes), domain_indices.take(domain_codes), indices)
        self._merge_duplicates()

        daily_counts = spellings.select("day", "row_count", pl.col("name").rank("dense"))
        end = find_as_of_day(*(column.to_numpy() for column in daily_counts)) + 1
        activity_users, domains, day_codes = _unpack_keys(self._activity_keys.pop())
        activity = DomainActivity(activity_users, domains, day_codes + UNDATED_DAY, shape, end)
        keys = self._keys.pop()
        index_type = np.int32 if len(keys) < 2**31 else np.int64
        indptr = np.searchsorted(keys, np.arange(len(users) + 1) << _USER_SHIFT).astype(index_type)
        keys &= _COLUMN_MASK
        columns, indices = _index_columns(keys, len(items), len(names))
        offsets = np.searchsorted(columns, np.arange(len(names) + 1) << _DOMAIN_SHIFT)
        matrix = build_binary_csr(indices.astype(index_type, copy=False), indptr, len(columns))
        first_time, last_time = self._times.pop() if self._is_dated else (None, None)
        log = Log(
            users.alias("user"),
            Catalog(tuple(names.values()), items.gather(columns & _ITEM_MASK).alias("item"), offsets),
            InteractionMatrix(matrix, offsets, activity.find_tried(np.inf), first_time, last_time),
            activity=activity if self._is_dated else None,
            spellings=spellings,
        )
        _check_ids(log, len(items))
        return log

    def _build_spellings(self) -> pl.DataFrame:
        keys, counts = map(np.concatenate, zip(*self._spelling_counts, strict=True))
        codes, _, day_codes = _unpack_keys(keys)
        columns = {"name": self._spellings.get_ids().gather(codes), "day": day_codes + UNDATED_DAY, "row_count": counts}
        return pl.DataFrame(columns).group_by("name", "day").sum().sort("name", "day")


def _merge_blocks(blocks: list[np.ndarray]) -> np.ndarray:
    """Replace `blocks` by one sorted block of distinct keys. Return the mask of those among all the sorted keys."""
    keys = np.concatenate(blocks)
    blocks.clear()
    keys.sort()
    is_first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    blocks.append(keys[is_first])
    return is_first


def _check_ids(log: Log, item_id_count: int) -> None:
    domains, histories = log.catalog.domains, log.histories
    if len(domains) > _MAX_SPARSE_DOMAINS:
        for noun, count in (
            ("item", max(item_id_count, histories.n_items)),
            ("user", (histories.tried | histories.seen).sum()),
        ):
            if count < 2 * len(domains):
                message = (
                    f"The domain column has {len(domains)} values, such as {domains[0]!r}, with about one {noun} each."
                )
                raise DataError(f"{message} {_DOMAIN_HINT}", "domain_column")
    items = (log.catalog.items[histories.get_domain_slice(domain)] for domain in range(len(domains)))
    for role, ids in (("user", log.users), *(("item", ids) for ids in items)):
        if (is_decimal := ids.str.ends_with(".0")).any():
            check_id_spellings(ids.filter(is_decimal), ids.filter(~is_decimal), role)


def _require_memory(count: int, bytes_each: int, noun: str) -> None:
    hint = "Give fewer rows, omit timestamps with `ignore_time`, or use a machine with more memory."
    require_memory(count * bytes_each, f"Holding the log's {count:,} {noun}", hint)


def _pack_keys(users: np.ndarray, domains: np.ndarray | int, items: np.ndarray | int) -> np.ndarray:
    return users.astype(np.int64) << _USER_SHIFT | np.asarray(domains, np.int64) << _DOMAIN_SHIFT | items


def _unpack_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    domains = (keys >> _DOMAIN_SHIFT).astype(np.int32) & _COLUMN_MASK >> _DOMAIN_SHIFT
    return (keys >> _USER_SHIFT).astype(np.int32), domains, keys.astype(np.int32) & _ITEM_MASK


def _index_columns(keys: np.ndarray, n_items: int, n_domains: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct (domain, item) `keys`, and each key's index among them."""
    if n_items * n_domains > 4 * len(keys):
        return np.unique(keys, return_inverse=True)
    # A small dense table of all domains and items is faster than a sort.
    flat_indices = (keys >> _DOMAIN_SHIFT) * n_items + (keys & _ITEM_MASK)
    is_used = np.zeros(n_domains * n_items, bool)
    is_used[flat_indices] = True
    domains, items = np.divmod(np.flatnonzero(is_used), n_items)
    return domains << _DOMAIN_SHIFT | items, (np.cumsum(is_used, dtype=np.int32) - 1)[flat_indices]

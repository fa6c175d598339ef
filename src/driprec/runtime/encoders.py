"""Domain encoders, which turn a user's history in one domain into a token.

Tokens have one row per (user, domain) pair with a history, in the row-major order of `InteractionMatrix.seen`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from driprec.data.activity import DAY
from driprec.data.matrix import InteractionMatrix
from driprec.runtime.jit import Float32Matrix, Float32Vector, Int32Vector, Int64Vector, Output, compile_kernel

MAX_BATCH_PAIRS = 65_536
BPR_L2 = 0.01
_MIN_RECENCY_WEIGHT = 0.1
_TOKEN_NORM = 3
_FOLD_IN_STEPS, _FOLD_IN_NEGATIVES, _FOLD_IN_INTERACTIONS = 30, 128, 50_000


def iter_user_batches(histories: InteractionMatrix, rows: np.ndarray) -> Iterator[tuple[InteractionMatrix, np.ndarray]]:
    """Yield batches of `rows` that are small enough to hold as users × domains × width."""
    for batch_rows in np.array_split(rows, len(rows) * histories.n_domains // MAX_BATCH_PAIRS + 1):
        yield histories.select_users(batch_rows), batch_rows


def scatter_pairs(values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Return users × domains × width, with zeros where `seen` is false."""
    dense = np.zeros((*seen.shape, values.shape[1]), values.dtype)
    dense[seen] = values
    return dense


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(compute_row_norms(vectors), 1e-20)


def compute_row_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(vectors, vectors))[..., None]


@compile_kernel
def sum_segments(
    vectors: Float32Matrix, items: Int32Vector, weights: Float32Vector, lengths: Int32Vector
) -> np.ndarray:
    """Sum `weights * vectors[items]` over consecutive segments of the given `lengths`."""
    sums = np.zeros((len(lengths), vectors.shape[1]), np.float32)
    start = 0
    for segment, length in enumerate(lengths):
        for index in range(start, start + length):
            item, weight = items[index], weights[index]
            for column in range(vectors.shape[1]):
                sums[segment, column] += weight * vectors[item, column]
        start += length
    return sums


@compile_kernel
def _compute_recency_weights(
    times: Int64Vector, lengths: Int32Vector, half_life: float, out: Output[Float32Vector]
) -> None:
    """Ages count from the latest of `times` in each segment, and each segment's weights average 1."""
    start = 0
    for length in lengths:
        segment, latest_time, total = range(start, start + length), times[start], 0.0
        for index in segment:
            latest_time = max(latest_time, times[index])
        for index in segment:
            out[index] = 2 ** ((times[index] - latest_time) / half_life) + _MIN_RECENCY_WEIGHT
            total += out[index]
        for index in segment:
            out[index] *= length / total
        start += length


class HistoryPooling:
    """Recency-weighted sums of item vectors over a batch of histories. Weights average 1 within each pair."""

    def __init__(self, histories: InteractionMatrix, half_life_days: float) -> None:
        self.histories, self.items = histories, histories.matrix.indices
        self.lengths = histories.counts[histories.seen]
        self.weights = np.ones(len(self.items), np.float32)
        if half_life_days and histories.last_time is not None:
            _compute_recency_weights(histories.last_time, self.lengths, half_life_days * DAY, self.weights)

    def sum_by_pair(self, item_vectors: np.ndarray) -> np.ndarray:
        return sum_segments(item_vectors, self.items, self.weights, self.lengths)

    def sum_by_user(self, item_vectors: np.ndarray) -> np.ndarray:
        return sum_segments(item_vectors, self.items, self.weights, self.histories.sizes)

    def sum_leave_one_out(self, item_vectors: np.ndarray) -> np.ndarray:
        """For each interaction, the sum of its pair without it."""
        lengths, weights = self.lengths.repeat(self.lengths)[:, None].astype(np.float32), self.weights[:, None]
        remainder = self.sum_by_pair(item_vectors).repeat(self.lengths, 0) - weights * item_vectors[self.items]
        return remainder * ((lengths - 1) / np.maximum(lengths - weights, 1e-3))


@dataclass(frozen=True)
class PooledEncoder:
    """Pools the vectors of a history's items, so a new user needs no training."""

    item_vectors: np.ndarray
    """An item's direction in its domain, followed by its standardized log popularity."""
    half_life_days: float = 0
    """Zero weights all items of a history equally."""

    @property
    def token_width(self) -> int:
        return self.item_vectors.shape[1] + 4

    def compute_tokens(self, histories: InteractionMatrix, rows: np.ndarray) -> np.ndarray:
        pooling = HistoryPooling(histories, self.half_life_days)
        return _build_tokens(pooling.sum_by_pair(self.item_vectors), pooling.lengths)

    def compute_leave_one_out_tokens(self, histories: InteractionMatrix) -> np.ndarray:
        """For each interaction, the token of its pair without it."""
        pooling = HistoryPooling(histories, self.half_life_days)
        return _build_tokens(pooling.sum_leave_one_out(self.item_vectors), pooling.lengths.repeat(pooling.lengths) - 1)

    def build_in_domain_queries(self, tokens: np.ndarray) -> np.ndarray:
        queries = 0.7 * tokens[:, : self.item_vectors.shape[1]]
        queries[:, -1] = 0
        return queries

    def select_users(self, rows: np.ndarray) -> PooledEncoder:
        return self

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"item_vectors": self.item_vectors, "half_life_days": np.array(self.half_life_days, np.float32)}


@compile_kernel
def _build_tokens(sums: Float32Matrix, lengths: Int32Vector) -> np.ndarray:
    """A token is a history's direction, then its mean popularity, two size features and two coherence features."""
    width = sums.shape[1] - 1
    tokens = np.empty((len(sums), width + 5), np.float32)
    for pair in range(len(sums)):
        size, squared_norm = max(lengths[pair], 1), 0.0
        for column in range(width):
            squared_norm += sums[pair, column] ** 2
        norm = max(squared_norm**0.5, 0.1)
        for column in range(width):
            tokens[pair, column] = sums[pair, column] * (_TOKEN_NORM / norm)
        tokens[pair, width] = sums[pair, width] / size
        tokens[pair, width + 1] = np.log1p(size)
        tokens[pair, width + 2] = 4 / size**0.5 - 1.5
        tokens[pair, width + 3] = norm / size
        tokens[pair, width + 4] = np.log(norm / size**0.5)
    return tokens


@dataclass(frozen=True)
class BprEncoder:
    """One BPR model per domain. A token is the user's vector, folded in if training did not see the history."""

    item_vectors: np.ndarray
    pair_keys: np.ndarray
    """Sorted row × n_domains + domain of each user vector."""
    user_vectors: np.ndarray
    user_norms: np.ndarray
    """The mean norm of each domain's user vectors."""
    half_life_days = 0

    @property
    def token_width(self) -> int:
        return self.item_vectors.shape[1]

    def compute_tokens(self, histories: InteractionMatrix, rows: np.ndarray) -> np.ndarray:
        users, domains = np.nonzero(histories.seen)
        keys = rows[users] * histories.n_domains + domains
        indices = self.pair_keys.searchsorted(keys)
        is_stored = indices < len(self.pair_keys)
        is_stored[is_stored] = self.pair_keys[indices[is_stored]] == keys[is_stored]
        tokens = np.empty((len(keys), self.token_width), np.float32)
        tokens[is_stored] = self.user_vectors[indices[is_stored]]
        for domain in np.unique(domains[~is_stored]):
            pairs = ~is_stored & (domains == domain)
            tokens[pairs] = self._fold_in(histories.select_users(users[pairs]), domain)
        return tokens

    def compute_leave_one_out_tokens(self, histories: InteractionMatrix) -> np.ndarray:
        users, domains, items = histories.get_user_indices(), histories.get_domain_indices(), histories.matrix.indices
        tokens = np.zeros((len(users), self.token_width), np.float32)
        for batch in np.array_split(np.arange(len(users)), histories.sizes[users].sum() // _FOLD_IN_INTERACTIONS + 1):
            copies = histories.select_users(users[batch])
            omitted = batch[copies.get_user_indices()]
            is_kept = (copies.get_domain_indices() == domains[omitted]) & (copies.matrix.indices != items[omitted])
            copies = copies.filter_interactions(is_kept, copies.tried)
            tokens[batch[copies.sizes > 0]] = self.compute_tokens(copies, np.full(len(batch), -1))
        return tokens

    def build_in_domain_queries(self, tokens: np.ndarray) -> np.ndarray:
        return 0.5 * tokens

    def select_users(self, rows: np.ndarray) -> BprEncoder:
        """Keep only the vectors of the sorted `rows`, and renumber them."""
        users, domains = np.divmod(self.pair_keys, len(self.user_norms))
        is_kept = np.isin(users, rows)
        keys = rows.searchsorted(users[is_kept]) * len(self.user_norms) + domains[is_kept]
        return replace(self, pair_keys=keys, user_vectors=self.user_vectors[is_kept])

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {
            "item_vectors": self.item_vectors,
            "pair_keys": self.pair_keys,
            "user_vectors": self.user_vectors,
            "user_norms": self.user_norms,
        }

    def _fold_in(self, histories: InteractionMatrix, domain: int) -> np.ndarray:
        """Descend the BPR loss with frozen items. Negatives are fixed, so equal histories give equal vectors."""
        item_vectors = self.item_vectors[histories.get_domain_slice(domain)]
        matrix = histories.matrix[:, histories.get_domain_slice(domain)]
        counts = np.diff(matrix.indptr)
        positives = item_vectors[matrix.indices]
        negatives = item_vectors[:: max(1, len(item_vectors) // _FOLD_IN_NEGATIVES)]
        step_size = 1 / (np.vecdot(item_vectors, item_vectors).mean() + BPR_L2)
        vectors = np.zeros((histories.n_users, self.token_width), np.float32)
        for _ in range(_FOLD_IN_STEPS):
            margins = (vectors @ negatives.T).repeat(counts, 0) - np.vecdot(vectors.repeat(counts, 0), positives)[
                :, None
            ]
            errors = np.tanh(margins / 2) / 2 + 0.5  # the logistic function
            updates = errors.mean(1, keepdims=True) * positives - errors @ negatives / len(negatives)
            mean_updates = sum_segments(updates, np.arange(len(updates)), (1 / counts).repeat(counts), counts)
            vectors += step_size * (mean_updates - 2 * BPR_L2 * vectors)
        # Trained vectors stop short of their optimum, and the network expects their norm.
        return normalize_rows(vectors) * self.user_norms[domain]


type Encoder = PooledEncoder | BprEncoder


def load_encoder(arrays: Mapping[str, np.ndarray]) -> Encoder:
    if "user_vectors" in arrays:
        return BprEncoder(arrays["item_vectors"], arrays["pair_keys"], arrays["user_vectors"], arrays["user_norms"])
    return PooledEncoder(arrays["item_vectors"], float(arrays["half_life_days"]))

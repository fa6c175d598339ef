"""The scorer of a trained DRIP model (Algorithm 2 of the paper)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from driprec.data.matrix import InteractionMatrix
from driprec.runtime.attributes import sum_attribute_logits
from driprec.runtime.backend import NUMPY, Backend, Weights
from driprec.runtime.encoders import Encoder, HistoryPooling, load_encoder, normalize_rows, scatter_pairs
from driprec.runtime.index import ItemIndex
from driprec.runtime.neighbors import ItemNeighbors
from driprec.runtime.network import Architecture, run_network
from driprec.runtime.scorer import Encoding, Merge, VectorScorer

_TARGET_COST, _TARGET_OVERHEAD = 1.25, 128  # of computing selected pairs, in units of one pair of a dense pass
_OPTIONAL_KEYS = {
    "linear_vectors": "linear.item_vectors",
    "query_projection": "ranking.query_projection",
    "content_items": "content.items",
    "content_audiences": "content.audiences",
    "attribute_logits": "attributes.preference_logits",
}


def add_key_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"{prefix}.{key}": array for key, array in arrays.items()}


def select_key_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {key.removeprefix(f"{prefix}."): array for key, array in arrays.items() if key.startswith(f"{prefix}.")}


@dataclass(eq=False)
class DripScorer(VectorScorer):
    """Never modified. A stage after training returns a copy made with `dataclasses.replace`."""

    encoder: Encoder
    architecture: Architecture
    networks: tuple[Mapping[str, np.ndarray], ...]
    """An ensemble whose outputs are averaged. It shares the item vectors, so retrieval costs no more."""
    item_vectors: np.ndarray
    """The vectors that are ranked. The last column is the item bias."""
    offsets: np.ndarray
    new_domains: np.ndarray
    """Mask of the domains that were left out of training. Interactions in them are ignored."""
    linear_vectors: np.ndarray | None = None
    """Item vectors in one space of all domains. A history's direction in it is appended to the network's queries."""
    query_projection: np.ndarray | None = None
    """Domains × joined width × ranked width."""
    browsing_offset: float = 0
    """Added to the logit of an untried domain in which the user has interactions."""
    backend: Backend = NUMPY
    index: ItemIndex | None = None
    """Built from `item_vectors` by the last stage. If None, ranking is exact."""
    merge: Merge = "probability"
    content_items: np.ndarray | None = None
    """Mask of the items that are ranked mainly by their text or supplied vector."""
    content_audiences: np.ndarray | None = None
    """Domains × (content width + 1): an affine map from a history's direction in the content space to its affinity.

    That space is the last columns of `linear_vectors`, and is normalized separately.
    """
    attribute_logits: np.ndarray | None = None
    """Attribute levels × domains."""
    neighbors: ItemNeighbors | None = None

    @cached_property
    def content_domains(self) -> np.ndarray:
        """Mask of the new domains that are ranked by content, not by a fallback."""
        if self.content_items is None:
            return np.zeros_like(self.new_domains)
        return self.new_domains & np.logical_or.reduceat(self.content_items, self.offsets[:-1])

    @cached_property
    def boosted_domains(self) -> np.ndarray:
        """Mask of the domains that have an item with a word match."""
        items = self.neighbors.weights.indices if self.neighbors else np.zeros(0, np.int32)
        return np.add.reduceat(np.bincount(items, minlength=self.offsets[-1]), self.offsets[:-1]) > 0

    @cached_property
    def _projection(self) -> np.ndarray:
        """`query_projection` or the identity, with a column of zeros for the bias."""
        if self.query_projection is not None:
            return np.pad(self.query_projection, [(0, 0), (0, 0), (0, 1)])
        width = self.item_vectors.shape[1]
        return np.tile(np.eye(width - 1, width, dtype=np.float32), (len(self.new_domains), 1, 1))

    @cached_property
    def _device_networks(self) -> list[Weights]:
        """Each item head is composed with the projection, and appends the 1 that multiplies the item bias."""
        networks = [dict(weights) for weights in self.networks]
        for weights in networks:
            for key in ("item_head.weight", "item_head.bias"):
                weights[key] = weights[key] @ self._projection[:, : weights[key].shape[2]]
            weights["item_head.bias"][..., -1] = 1
        return [{key: self.backend.from_numpy(array) for key, array in weights.items()} for weights in networks]

    def encode(self, histories: InteractionMatrix, rows: np.ndarray) -> Encoding:
        return self.encode_targets(histories, rows, None)

    def encode_targets(self, histories: InteractionMatrix, rows: np.ndarray, targets: np.ndarray | None) -> Encoding:
        histories = histories.drop_domains(self.new_domains)
        linear_sums = None
        if self.linear_vectors is not None:
            linear_sums = HistoryPooling(histories, self.encoder.half_life_days).sum_by_user(self.linear_vectors)
        tokens = self.encoder.compute_tokens(histories, rows)
        encoding = self.encode_tokens(tokens, linear_sums, histories.seen, histories.tried, targets)
        if self.attribute_logits is not None:
            domain_logits = encoding.domain_weights + sum_attribute_logits(self.attribute_logits, histories)
            encoding = Encoding(encoding.queries, domain_logits)
        if self.neighbors and (targets is None or (targets & self.boosted_domains).any()):
            encoding = replace(encoding, boosts=self.neighbors.compute_boosts(histories))
        return encoding

    def compute_affinities(self, histories: InteractionMatrix) -> np.ndarray:
        """Return users × domains: the logit that content adds to a user's adoption of a young domain."""
        if self.content_audiences is None or self.linear_vectors is None or not self.content_audiences.any():
            return np.zeros(histories.tried.shape, np.float32)
        sums = HistoryPooling(histories, self.encoder.half_life_days).sum_by_user(self.linear_vectors)
        weights, biases = self.content_audiences[:, :-1], self.content_audiences[:, -1]
        return normalize_rows(sums[:, -weights.shape[1] :]) @ weights.T + biases

    def _normalize_linear_sums(self, sums: np.ndarray) -> np.ndarray:
        if self.content_audiences is None:
            return normalize_rows(sums)
        return np.hstack([normalize_rows(part) for part in np.hsplit(sums, [1 - self.content_audiences.shape[1]])])

    def encode_tokens(
        self,
        tokens: np.ndarray,
        linear_sums: np.ndarray | None,
        seen: np.ndarray,
        tried: np.ndarray,
        targets: np.ndarray | None,
    ) -> Encoding:
        domain_logits, queries = self._run_ensemble(tokens, seen, targets)
        if np.count_nonzero(browsed := seen > tried):
            self._predict_browsed_domains(tokens, seen, browsed, domain_logits, queries)
        if linear_sums is not None:
            linear_projection = self._projection[:, -linear_sums.shape[1] :]
            queries += (self._normalize_linear_sums(linear_sums) @ linear_projection).swapaxes(0, 1)
        return Encoding(queries, domain_logits)

    def _run_ensemble(
        self, tokens: np.ndarray, visible: np.ndarray, targets: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return domain logits and users × domains × width queries, which may be zero outside `targets`."""
        if targets is not None and _TARGET_COST * int(np.count_nonzero(targets)) + _TARGET_OVERHEAD > targets.size:
            targets = None
        backend, inputs = self.backend, self.backend.from_numpy(tokens)
        outputs = [
            run_network(backend, weights, self.architecture, inputs, visible, targets)
            for weights in self._device_networks
        ]
        means = outputs[0] if len(outputs) == 1 else [sum(parts) / len(parts) for parts in zip(*outputs, strict=True)]
        domain_logits, queries = map(backend.to_numpy, means)
        return domain_logits, queries if targets is None else scatter_pairs(queries, targets.T).swapaxes(0, 1)

    def _predict_browsed_domains(
        self, tokens: np.ndarray, seen: np.ndarray, browsed: np.ndarray, domain_logits: np.ndarray, queries: np.ndarray
    ) -> None:
        """Overwrite the outputs for domains that have interactions but count as untried, after views or a lapse.

        The network predicts only masked domains, so it runs again with each such domain masked.
        """
        token_indices, (users, domains) = seen.cumsum().reshape(seen.shape) - 1, np.nonzero(browsed)
        for start in range(0, len(users), len(seen)):
            pairs = users[start : start + len(seen)], domains[start : start + len(seen)]
            targets = pairs[1][:, None] == np.arange(seen.shape[1])
            visible = seen[pairs[0]] & ~targets
            masked_logits, masked_queries = self._run_ensemble(
                tokens[token_indices[pairs[0]][visible]], visible, targets
            )
            domain_logits[pairs] = masked_logits[targets] + self.browsing_offset
            masked_queries[~visible.any(axis=1), :, :-1] = 0
            in_domain_queries = self.encoder.build_in_domain_queries(tokens[token_indices[pairs]])
            projections = self._projection[pairs[1], : in_domain_queries.shape[1]]
            queries[pairs] = masked_queries[targets] + np.vecmat(in_domain_queries, projections)

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = add_key_prefix("encoder", self.encoder.to_arrays())
        for index, weights in enumerate(self.networks):
            arrays |= add_key_prefix(f"networks.{index}", weights)
        arrays |= add_key_prefix("index", self.index.to_arrays() if self.index else {})
        arrays |= add_key_prefix("neighbors", self.neighbors.to_arrays() if self.neighbors else {})
        arrays["ranking.item_vectors"] = self.item_vectors
        arrays["ranking.browsing_offset"] = np.array(self.browsing_offset, np.float32)
        return arrays | {
            key: array for name, key in _OPTIONAL_KEYS.items() if (array := getattr(self, name)) is not None
        }

    @staticmethod
    def from_arrays(
        arrays: Mapping[str, np.ndarray], architecture: Architecture, new_domains: np.ndarray, backend: Backend
    ) -> DripScorer:
        n_networks = len({key.split(".")[0] for key in select_key_prefix("networks", arrays)})
        item_vectors, offsets = arrays["ranking.item_vectors"], arrays["catalog.offsets"]
        index_arrays, neighbor_arrays = select_key_prefix("index", arrays), select_key_prefix("neighbors", arrays)
        optional_arrays: dict[str, Any] = {name: arrays.get(key) for name, key in _OPTIONAL_KEYS.items()}
        return DripScorer(
            load_encoder(select_key_prefix("encoder", arrays)),
            architecture,
            tuple(select_key_prefix(f"networks.{index}", arrays) for index in range(n_networks)),
            item_vectors,
            offsets,
            new_domains,
            browsing_offset=float(arrays["ranking.browsing_offset"]),
            backend=backend,
            index=ItemIndex.from_arrays(index_arrays, item_vectors, offsets) if index_arrays else None,
            neighbors=ItemNeighbors.from_arrays(neighbor_arrays, len(item_vectors)) if neighbor_arrays else None,
            **optional_arrays,
        )

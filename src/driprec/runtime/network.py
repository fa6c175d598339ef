"""DRIP's forward pass (Eqs. 3 to 8 and 11 of the paper), as functions of a weight mapping on any backend.

A pair is a (user, domain) combination. Masks and indices stay in NumPy on the host, so a GPU never synchronizes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from driprec.runtime.backend import Array, Backend, Weights

_MAX_TILE_SIZE = 64


@dataclass(frozen=True)
class Architecture:
    """What the shapes of the weights do not determine."""

    mixer: Literal["pooled", "transformer"]
    layers: int
    heads: int
    norm_first: bool
    dropout: float = 0
    token_dropout: float = 0


@dataclass(frozen=True)
class DomainTiles:
    """Rows grouped into equal tiles of one domain each, so that one batched product serves all domains."""

    domains: np.ndarray
    """The domain of each tile."""
    rows: np.ndarray
    """Tiles × tile size. Padding repeats row 0."""
    positions: np.ndarray
    """Each row's index in the flattened tiles."""

    @staticmethod
    def from_domains(row_domains: np.ndarray) -> DomainTiles:
        counts = np.bincount(row_domains, minlength=1)
        tile_size = int(np.clip(len(row_domains) // (2 * max(1, int(np.count_nonzero(counts)))), 1, _MAX_TILE_SIZE))
        tile_counts = -(-counts // tile_size)
        padding = tile_counts * tile_size - counts
        positions = np.empty(len(row_domains), np.int64)
        positions[row_domains.argsort(stable=True)] = np.arange(len(positions)) + (padding.cumsum() - padding).repeat(
            counts
        )
        rows = np.zeros(tile_counts.sum() * tile_size, np.int64)
        rows[positions] = np.arange(len(positions))
        return DomainTiles(np.arange(len(counts)).repeat(tile_counts), rows.reshape(-1, tile_size), positions)

    def gather_tiles(self, backend: Backend, inputs: Array) -> Array:
        return backend.take_rows(inputs, self.rows.ravel()).reshape(*self.rows.shape, inputs.shape[1])

    def gather_rows(self, backend: Backend, tiles: Array) -> Array:
        return backend.take_rows(tiles.reshape(-1, tiles.shape[2]), self.positions)


def get_layer(weights: Weights, name: str) -> tuple[Array, Array]:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def apply_domain_linear(backend: Backend, layer: tuple[Array, Array], inputs: Array, domains: np.ndarray) -> Array:
    """Apply to each row of `inputs` the affine layer of its domain."""
    if len(domains) <= 2 * len(layer[0]):  # tiles of one row
        return backend.apply_linear(inputs[:, None], *(backend.take_rows(part, domains) for part in layer))[:, 0]
    tiles = DomainTiles.from_domains(domains)
    parts = (backend.take_rows(part, tiles.domains) for part in layer)
    return tiles.gather_rows(backend, backend.apply_linear(tiles.gather_tiles(backend, inputs), *parts))


def run_network(
    backend: Backend,
    weights: Weights,
    architecture: Architecture,
    tokens: Array,
    visible: np.ndarray,
    targets: np.ndarray | None = None,
) -> tuple[Array, Array]:
    """Return domain logits (users × domains) and queries.

    `tokens` has one row per true element of `visible` (users × domains), in row-major order. The queries are
    users × domains × width or, with a `targets` mask, one row per target pair, ordered by domain and then by user.
    """
    n_users, n_domains = visible.shape
    output_indices = None if targets is None else np.r_[np.arange(n_users), np.flatnonzero(targets.T) + n_users]
    tokens = backend.apply_dropout(tokens, architecture.token_dropout)
    run_mixer = run_pooled_mixer if architecture.mixer == "pooled" else run_transformer
    hidden_states = run_mixer(backend, weights, architecture, tokens, visible, output_indices)
    domain_logits = backend.apply_linear(hidden_states[:n_users], *get_layer(weights, "domain_head"))
    item_head, hidden_states = get_layer(weights, "item_head"), hidden_states[n_users:]
    if targets is not None:
        return domain_logits, apply_domain_linear(backend, item_head, hidden_states, np.nonzero(targets.T)[0])
    queries = backend.apply_linear(hidden_states.reshape(n_domains, n_users, hidden_states.shape[1]), *item_head)
    return domain_logits, queries.swapaxes(0, 1)


def run_pooled_mixer(
    backend: Backend,
    weights: Weights,
    architecture: Architecture,
    tokens: Array,
    visible: np.ndarray,
    output_indices: np.ndarray | None,
) -> Array:
    """Sum the projected visible tokens with a learned weight per (source domain, output), then apply the MLPs.

    Outputs are indexed as position × users + user, where position 0 is the summary and 1 + d is domain d.
    """
    (n_users, n_domains), (users, domains) = visible.shape, visible.nonzero()
    projected = apply_domain_linear(backend, get_layer(weights, "token_projection"), tokens, domains)
    projected = projected / backend.from_numpy(np.sqrt(np.bincount(users).take(users).astype(np.float32))[:, None])
    width = projected.shape[1]
    inputs = backend.scatter_rows(projected, domains * n_users + users, visible.size)
    pooled = (weights["mixing"].T @ inputs.reshape(n_domains, n_users * width)).reshape(n_domains + 1, n_users, width)
    if output_indices is None:
        states = (pooled + weights["output_embedding"][:, None]).reshape(-1, width)
    else:
        states = backend.take_rows(pooled.reshape(-1, width), output_indices)
        states = states + backend.take_rows(weights["output_embedding"], output_indices // max(1, n_users))
    for index in range(architecture.layers):
        states = apply_feed_forward(backend, weights, architecture, f"layers.{index}", states, backend.apply_relu)
    return states


def apply_feed_forward(
    backend: Backend,
    weights: Weights,
    architecture: Architecture,
    layer: str,
    states: Array,
    activate: Callable[[Array], Array],
) -> Array:
    """Apply a residual MLP, with layer normalization before it or after the sum."""
    norm = get_layer(weights, f"{layer}.feed_forward_norm")
    inputs = backend.apply_layer_norm(states, *norm) if architecture.norm_first else states
    hidden = activate(backend.apply_linear(inputs, *get_layer(weights, f"{layer}.feed_forward_input")))
    update = backend.apply_linear(hidden, *get_layer(weights, f"{layer}.feed_forward_output"))
    states = states + backend.apply_dropout(update, architecture.dropout)
    return states if architecture.norm_first else backend.apply_layer_norm(states, *norm)


def embed_tokens(backend: Backend, weights: Weights, tokens: Array, visible: np.ndarray) -> Array:
    """Eqs. 3, 4 and 9: [S], then each domain's projected token or [M]. Returns (positions × users) × width."""
    n_users, n_domains = visible.shape
    table = backend.concatenate_rows([weights["mask_token"][None], tokens])
    table_rows = visible.cumsum().reshape(visible.shape) * visible
    inputs = backend.take_rows(table, table_rows.T.ravel()).reshape(n_domains, n_users, table.shape[1])
    projected = backend.apply_linear(inputs, *get_layer(weights, "token_projection"))
    summaries = backend.take_rows(weights["summary_token"][None], np.zeros(n_users, np.int64))
    return backend.concatenate_rows([summaries, projected.reshape(-1, projected.shape[2])])


def apply_self_attention(backend: Backend, qkv_weight: Array, inputs: Array, n_positions: int, n_heads: int) -> Array:
    """Eq. 11, without the output projection."""
    parts = (inputs @ qkv_weight).reshape(n_positions, -1, 3, n_heads, inputs.shape[1] // n_heads)
    # Positions × users × heads to users × heads × positions, and back.
    queries, keys, values = (parts[:, :, index].swapaxes(0, 1).swapaxes(1, 2) for index in range(3))
    return backend.apply_attention(queries, keys, values).swapaxes(1, 2).swapaxes(0, 1).reshape(inputs.shape)


def run_transformer(
    backend: Backend,
    weights: Weights,
    architecture: Architecture,
    tokens: Array,
    visible: np.ndarray,
    output_indices: np.ndarray | None,
) -> Array:
    """Eq. 5: transformer layers without positional encodings. The last layer computes only `output_indices`."""
    states, norm_first = embed_tokens(backend, weights, tokens, visible), architecture.norm_first
    for index in range(architecture.layers):
        layer = f"layers.{index}"
        norm, qkv_weight = get_layer(weights, f"{layer}.attention_norm"), weights[f"{layer}.attention_qkv.weight"]
        inputs = backend.apply_layer_norm(states, *norm) if norm_first else states
        attended = apply_self_attention(backend, qkv_weight, inputs, visible.shape[1] + 1, architecture.heads)
        if output_indices is not None and index == architecture.layers - 1:
            states, attended = (backend.take_rows(part, output_indices) for part in (states, attended))
        update = attended @ weights[f"{layer}.attention_output.weight"]
        states = states + backend.apply_dropout(update, architecture.dropout)
        states = states if norm_first else backend.apply_layer_norm(states, *norm)
        states = apply_feed_forward(backend, weights, architecture, layer, states, backend.apply_gelu)
    return states

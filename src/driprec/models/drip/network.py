"""Initial weights for `driprec.runtime.network`."""

from functools import partial

import numpy as np

from driprec.models.drip.settings import DripSettings
from driprec.runtime.network import Architecture
from driprec.training.backend import initialize_linear


def build_architecture(settings: DripSettings) -> Architecture:
    return Architecture(
        settings.mixer, settings.layers, settings.heads, settings.norm_first, settings.dropout, settings.token_dropout
    )


def initialize_network(
    n_domains: int, token_width: int, query_width: int, settings: DripSettings, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    width, create_linear = settings.width, partial(initialize_linear, rng)
    weights = create_linear("token_projection", n_domains, token_width, width) | create_linear(
        "domain_head", width, n_domains
    )
    # With zero queries, training starts from the ranking by item bias.
    weights |= create_linear("item_head", n_domains, width, query_width, scale=0 if settings.popularity_start else 1)
    layers = [f"layers.{index}" for index in range(settings.layers)]
    norms = [f"{layer}.feed_forward_norm" for layer in layers]
    for layer in layers:
        weights |= create_linear(f"{layer}.feed_forward_input", width, settings.feed_forward)
        weights |= create_linear(f"{layer}.feed_forward_output", settings.feed_forward, width)
    if settings.mixer == "pooled":
        weights["mixing"] = np.ones((n_domains, n_domains + 1), np.float32)
        weights["output_embedding"] = rng.standard_normal((n_domains + 1, width), np.float32) * 0.3
    else:
        weights["mask_token"] = rng.standard_normal(token_width, np.float32) * 0.5
        weights["summary_token"] = rng.standard_normal(width, np.float32) * 0.3
        norms += [f"{layer}.attention_norm" for layer in layers]
        for layer in layers:
            weights |= create_linear(f"{layer}.attention_qkv", width, 3 * width, has_bias=False)
            weights |= create_linear(f"{layer}.attention_output", width, width, has_bias=False)
    for norm in norms:
        weights |= {f"{norm}.weight": np.ones(width, np.float32), f"{norm}.bias": np.zeros(width, np.float32)}
    return weights

"""Conversion of earlier model file formats to the current one."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_VERSION_1_KEYS = {
    "^users$": "histories.users",
    "^(items|titles|offsets|popularity)$": r"catalog.\1",
    "^encoder.items$": "encoder.item_vectors",
    "^encoder.half_life$": "encoder.half_life_days",
    "^encoder.cells$": "encoder.pair_keys",
    "^encoder.users$": "encoder.user_vectors",
    "^encoder.lengths$": "encoder.user_norms",
    "^predictor.item_vectors$": "ranking.item_vectors",
    "^predictor.browsing$": "ranking.browsing_offset",
    "^predictor.networks": "networks",
    "^readout.linear.items$": "linear.item_vectors",
    "^readout.projection$": "ranking.query_projection",
    "projectors": "token_projection",
    "item_heads": "item_head",
    "query_key_value": "attention_qkv",
    "join": "attention_output",
    "widen": "feed_forward_input",
    "narrow": "feed_forward_output",
    "^adoption.activity.0": "adoption.activity_input",
    "^adoption.activity.2": "adoption.activity_output",
    "^adoption.targets$": "adoption.domain_embedding",
    "^adoption.common$": "adoption.shared_output",
    "^adoption.own$": "adoption.domain_output",
    "^adoption.bias$": "adoption.domain_bias",
}


def migrate_version_1(
    card: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Version 1 used PyTorch's attribute names and weight layout, and always a transformer."""
    migrated = {}
    for key, array in arrays.items():
        for pattern, replacement in _VERSION_1_KEYS.items():
            key = re.sub(pattern, replacement, key)
        migrated[key] = array.T.copy() if key.endswith(".weight") and array.ndim == 2 else array
    for key in ("adoption.domain_embedding", "adoption.domain_output"):
        migrated[key] = migrated[key][:, 0]
    migrated.pop("readout.linear.half_life", None)  # equal to the encoder's
    architecture = {"mixer": "transformer"} | {
        name: card["settings"][name] for name in ("layers", "heads", "norm_first")
    }
    return {"metadata": card, "architecture": architecture}, migrated

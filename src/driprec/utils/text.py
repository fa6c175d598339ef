"""Name normalisation and escaping of control characters."""

import re
import unicodedata
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

# C0 and C1 controls, line separators, bidirectional overrides, and surrogates from undecodable bytes.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def normalize_name(name: str) -> str:
    """Return the key by which domain and event names are matched: stripped, NFKC-normalised and lowercase."""
    return unicodedata.normalize("NFKC", name.strip()).lower()


def normalize_names(names: pl.Series) -> pl.Series:
    """Apply `normalize_name` to a string series with few distinct values. Nulls are kept."""
    changed = {name: key for name in names.unique().drop_nulls() if (key := normalize_name(name)) != name}
    return names.replace(changed) if changed else names


def escape_controls(text: str) -> str:
    """Replace control characters, including line breaks, with escape sequences that a terminal does not interpret."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)

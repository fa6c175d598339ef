"""The default text encoder: TF-IDF of words, and of character pairs in scripts that are written without spaces."""

import numpy as np
import polars as pl
from scipy.sparse import csr_array

_UNSPACED = r"\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_TERM_PATTERN = rf"[\w&&[{_UNSPACED}]]|[\w--[{_UNSPACED}]]{{2,}}|\b\w\b"
_BATCH_SIZE = 50_000


def encode_words(texts: pl.Series) -> csr_array:
    """Return texts × terms with unit rows. A term of only one text is omitted, because it relates no two texts."""
    batches = [_count_terms(texts.slice(start, _BATCH_SIZE), start) for start in range(0, len(texts), _BATCH_SIZE)]
    terms = pl.concat(batches).filter(pl.col("term").is_duplicated())
    rows, columns = terms["row"].to_numpy(), terms["term"].rank("dense").to_numpy() - 1
    frequencies = np.bincount(columns)
    weights = (1 + np.log((1 + texts.count()) / (1 + frequencies), dtype=np.float32))[columns]
    weights *= 1 + np.log(terms["len"].to_numpy(), dtype=np.float32)
    weights /= np.sqrt(np.bincount(rows, weights**2), dtype=np.float32)[rows]
    return csr_array((weights, (rows.astype(np.int32), columns.astype(np.int32))), (len(texts), len(frequencies)))


def _count_terms(texts: pl.Series, start: int) -> pl.DataFrame:
    """Return the columns row, term and len, which counts the term in that row. Terms are 64-bit hashes."""
    row, term = pl.col("row"), pl.col("term")
    tokens = texts.str.normalize("NFKC").str.to_lowercase().str.extract_all(_TERM_PATTERN).to_frame("term")
    tokens = tokens.with_row_index("row", start).explode("term").drop_nulls()
    is_unspaced = term.str.contains(f"^[{_UNSPACED}]")
    pairs = tokens.with_columns(term=pl.when(is_unspaced).then(term)).select(
        row, pl.when(row == row.shift(-1)).then(term + term.shift(-1))
    )
    return pl.concat([tokens, pairs.drop_nulls()]).group_by(row, term.hash(), maintain_order=True).len()

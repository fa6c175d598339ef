"""Reads user-supplied item vectors."""

from typing import Any

import numpy as np
import polars as pl

from driprec.data.dataset import select_spellings
from driprec.errors import DataError
from driprec.io.options import ReadOptions
from driprec.io.reader import read_table
from driprec.io.sources import expand_sources
from driprec.utils.text import normalize_names

MAX_WIDTH = 4096


def read_vectors(source: Any, options: ReadOptions) -> dict[str, tuple[pl.Series, np.ndarray]]:
    """Map each domain name to its item ids and their vectors. Domains may differ in width."""
    tables = []
    for each in expand_sources(source):
        table = read_table(each, ["domain", "item"], ["vector"], options)
        if not (columns := sorted(table.columns[2:], key=lambda name: (len(name), name))):
            raise DataError(f"{each.label}: it has no vectors. Give a vector column of lists, or columns v0, v1, …")
        tables.append(table.select("domain", "item", vector=pl.concat_list(columns)))
    if not tables:
        return {}
    if (table := pl.concat(tables)).is_empty():
        raise DataError("`vectors` has no row with a domain and an item. Check the export.", "vectors")
    names = select_spellings(table.select(name="domain", row_count=1))
    groups = table.with_columns(normalize_names(table["domain"])).unique(maintain_order=True).partition_by("domain")
    return {(name := names[rows["domain"][0]]): (rows["item"], _build_matrix(name, rows)) for rows in groups}


def _build_matrix(domain: str, rows: pl.DataFrame) -> np.ndarray:
    def reject_rows(is_invalid: pl.Series, problem: str) -> None:
        if is_invalid.any():
            raise DataError(f"Item {rows['item'].filter(is_invalid)[0]!r} in {domain!r} {problem}.", "vectors")

    widths = rows["vector"].list.len().fill_null(0)
    width = widths.mode().sort()[-1]
    reject_rows(rows["item"].is_duplicated(), "has two different vectors. Keep one")
    reject_rows(~widths.is_between(2, MAX_WIDTH), f"needs a vector of 2 to {MAX_WIDTH:,} numbers. Give one")
    reject_rows(widths != width, f"has a vector of another width than the domain's {width}. Give all the same width")
    matrix = rows["vector"].list.to_array(width).to_numpy()
    reject_rows(
        pl.Series(~np.isfinite(matrix).all(axis=1)), "has a vector element that is no finite number. Correct it"
    )
    return matrix

"""Event, rating and minimum-count filters."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from driprec.data.matrix import InteractionMatrix


def classify_rows(
    table: pl.DataFrame, events: Sequence[str], min_rating: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks: the rows that are kept as history, and the rows that make their domain tried.

    A row with no rating is kept. A row with no event makes its domain tried, so that a customer is never invited.
    """
    is_history, marks_tried = np.ones((2, len(table)), bool)
    if min_rating is not None and "rating" in table:
        is_history &= (table["rating"] >= min_rating).fill_null(True).to_numpy()
    if events and "event" in table:
        marks_tried &= table["event"].is_in(events).fill_null(True).to_numpy()
    return is_history, marks_tried


def reduce_to_core(
    histories: InteractionMatrix, select: Callable[[InteractionMatrix], np.ndarray]
) -> InteractionMatrix:
    """Keep the interactions in the mask that `select` returns, repeatedly, until it selects all that remain."""
    while not (is_kept := select(histories)).all():
        histories = histories.filter_interactions(is_kept, histories.tried)
    return histories

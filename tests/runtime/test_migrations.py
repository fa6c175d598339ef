"""Model files written by released versions give the results that those versions gave."""

import json
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import driprec

FIXTURES = sorted(Path(__file__).with_name("formats").glob("*.drip"))
USERS = [*(f"u{number}" for number in range(1, 9)), "stranger"]
HISTORY = pl.DataFrame(
    {
        "user": ["new", "new", "new", "other", "other", "u2"],
        "domain": ["books", "books", "books", "films", "books", "books"],
        "item": ["1", "5", "9", "2", "6", "3"],
    }
)
QUERIES = {
    "lists": lambda model: model.recommend(USERS, k=3),
    "history": lambda model: model.recommend(history=HISTORY, k=3, explain=True),
    "audience": lambda model: model.audience("games", n=12, history=HISTORY, control=0.3, campaign="games"),
    "launch_lists": lambda model: model.recommend(USERS, domains="podcasts"),
    "launch_audience": lambda model: model.audience("podcasts", n=12),
}


@pytest.mark.parametrize("is_resaved", [False, True])
@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_released_model_file_gives_saved_results(path, is_resaved, tmp_path):
    model = driprec.load(path)
    if is_resaved:
        model.save(tmp_path / "model.drip")
        model = driprec.load(tmp_path / "model.drip")
    for name, columns in json.loads(path.with_suffix(".json").read_text()).items():
        actual = QUERIES[name](model).select(list(columns))
        assert_frame_equal(actual, pl.DataFrame(columns, actual.schema), rel_tol=1e-4, abs_tol=1e-5)

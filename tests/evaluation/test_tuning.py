import planted
import polars as pl
import pytest

import driprec
from driprec import DripError
from driprec.models.config import Config, read_config
from driprec.models.registry import get_registry


def test_tuning_writes_settings_that_evaluate_reproduces(tmp_path):
    path, start = tmp_path / "tuned.toml", {"als": {"regularisation": 1.0, "factors": 128}}
    driprec.tune(planted.get_log(), "als", trials=5, config=start, output=path)
    driprec.tune(planted.get_log(), "item-knn", trials=2, output=path)
    records = read_config(path).tuned_on
    assert {name: record["trials"] for name, record in records.items()} == {"als": 5, "item-knn": 2}
    before, after = (
        driprec.evaluate(planted.get_log(), "als", part="validation", config=config) for config in (start, path)
    )
    assert after.get_values("als") == pytest.approx([records["als"]["validation_ndcg"]], abs=1e-5)
    assert after.get_values("als") > before.get_values("als")


def test_tuning_never_uses_test_rows():
    split = driprec.evaluate(planted.get_log(), "popularity").split
    events = planted.get_platform().events.join(split, ["user", "domain"], "left")
    scrambled = events.with_columns(
        item=pl.when(part="test").then(pl.col("item").shuffle(0).over("domain", "part")).otherwise("item")
    )
    first, second = (driprec.tune(table, "item-knn", trials=4) for table in (events, scrambled))
    assert first.tables == second.tables
    assert first.tuned_on["item-knn"]["validation_ndcg"] == second.tuned_on["item-knn"]["validation_ndcg"]


def test_settings_tuned_on_another_split_of_the_same_data_are_refused():
    tuned = driprec.tune(planted.get_log(), "item-knn", trials=1)
    with pytest.raises(DripError, match="another split"):
        driprec.evaluate(planted.get_log(), "item-knn", config=tuned, held_out=0.3)
    with pytest.raises(DripError, match="Tune on the rows before"):
        driprec.evaluate(planted.get_platform().events, "item-knn", config=tuned, split_at="2025-07-01")


def test_a_sweep_tries_each_value_and_draws_them(tmp_path):
    quick = {"drip-paper": {"epochs": 2, "encoder_epochs": 2}}
    tuned = driprec.tune(
        planted.get_log(), "drip-paper", sweep=["heads", "layers"], config=quick, output=tmp_path / "s.toml"
    )
    points = pl.read_csv(tmp_path / "s.sweep.csv")
    assert points.filter(setting="heads")["value"].to_list() == get_registry().build_method("drip-paper").space["heads"]
    assert points["recall@20"].n_unique() > 3
    assert "layers" in (tmp_path / "s.sweep.svg").read_text()
    assert driprec.fit(planted.get_log(), method="drip-paper", config=tuned).info.settings["epochs"] == 2


def test_none_survives_a_config_file(tmp_path):
    """TOML has no null, and omitting the setting would restore a default that is not None."""
    config = Config(
        {"drip-paper": {"epochs": None}, "als": {"regularisation": None, "alpha": 1e-7}}, {"als": {"trials": 1}}
    )
    config.write_toml(tmp_path / "config.toml")
    assert read_config(tmp_path / "config.toml") == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[drip]\nlerning_rate = 0.1", "Did you mean 'learning_rate'"),
        ("[drip-paper]\nheads = 3", "multiple of heads"),
        ("[drip-paper]\nwidth = -1", "width = -1"),
        ("[drp]\nheads = 2", "Did you mean 'drip'"),
        ("heads = 2", "outside a table"),
        ("[drip", "TOML"),
    ],
)
def test_an_invalid_config_is_explained(tmp_path, text, message):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(DripError, match=message):
        driprec.fit(planted.get_log(), config=tmp_path / "config.toml")

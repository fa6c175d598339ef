"""The example of docs/extending.md, installed as a package."""

import re
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import planted
import polars as pl
import pytest

import driprec
from driprec.errors import ParameterError
from driprec.models.config import read_config

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
MODULE, SCRIPT, PROJECT, COMMANDS = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def package_directory(tmp_path, monkeypatch, fresh_registry):
    (tmp_path / "pure_svd.py").write_text(MODULE)
    planted.get_platform().events.write_csv(tmp_path / "events.csv")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    sys.modules.pop("pure_svd", None)


def install_entry_points(directory, extra_lines=()):
    ((group, entries),) = tomllib.loads(PROJECT)["project"]["entry-points"].items()
    (metadata := directory / "pure_svd-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.4\nName: pure-svd\nVersion: 1.0\n")
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), *extra_lines]
    (metadata / "entry_points.txt").write_text("\n".join(lines))


def test_an_installed_method_is_listed_tuned_and_evaluated(package_directory, drip):
    install_entry_points(package_directory)
    results = [drip(*line.split()[1:]) for line in COMMANDS.splitlines()]
    assert [status for status, _, _ in results] == [0, 0, 0]
    assert re.search("pure-svd +A truncated singular", results[0][1])
    assert read_config("tuned.toml").tuned_on["pure-svd"]["trials"] == 4
    scores = dict(
        pl.read_csv("drip-results/results.csv").filter(task="all", metric="ndcg@20")["method", "value"].rows()
    )
    assert scores["pure-svd"] > 0.7 * scores["drip"]


def test_a_broken_entry_point_is_reported_and_the_others_run_in_a_backtest(package_directory, drip):
    install_entry_points(package_directory, ["broken = pure_svd:Missing"])
    status, output, messages = drip("evaluate", "events.csv", "--method", "pure-svd", "--split-at", "2025-07-01")
    assert status == 0
    assert "pure-svd has an NDCG@20" in output
    assert "Cannot load the method 'broken'" in messages


def test_a_method_registered_in_a_script_is_evaluated(package_directory, capsys):
    exec(SCRIPT, {})
    assert re.search("pure-svd has the best .* above popularity .* a clear lead", capsys.readouterr().out)


def test_invalid_registrations_are_refused(fresh_registry):
    class Exportable(driprec.Method):
        capabilities = replace(driprec.Method.capabilities, is_exportable=True)

    for name, method_type, message in [
        ("exportable", Exportable, "only the built-in DRIP methods have a file format"),
        ("als", driprec.Method, "already registered"),
        ("two words", driprec.Method, "letters, digits"),
        ("function", print, "subclass of driprec.Method"),
    ]:
        with pytest.raises(ParameterError, match=message):
            driprec.register_method(name, method_type)

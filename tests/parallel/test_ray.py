import re
import sys
from pathlib import Path

import planted
import polars as pl
import pytest
from polars.testing import assert_frame_equal

K = 2500  # makes batches of a hundred users, so that a small export has many


@pytest.fixture(scope="module")
def files(cluster, timed_model):
    timed_model.save(cluster.home / "model.drip")
    planted.get_platform().events.drop("timestamp").write_csv(cluster.home / "events.csv")
    return cluster.home


def wait_for_first_part(cluster):
    cluster.wait_until(lambda: any(cluster.home.glob(".*.lists.parquet/*/drip-*.parquet")))


def test_an_export_equals_the_local_one_when_a_node_dies_and_is_never_visible_incomplete(cluster, files, timed_model):
    target, expected = files / "lists.parquet", timed_model.recommend(k=K)
    export = cluster.run_drip("recommend", "model.drip", "-k", K, "-o", target, wait=False)
    wait_for_first_part(cluster)
    cluster.kill_process_tree(cluster.worker)
    assert not target.exists()
    _, messages = export.communicate(timeout=240)
    cluster.add_worker()
    assert export.returncode == 0, messages
    assert messages.splitlines()[-2].startswith(f"{timed_model.state.histories.tried.all(axis=1).sum()} user")
    assert_frame_equal(pl.read_parquet(target), expected)
    assert (target / "_SUCCESS").exists()
    assert len(list(target.glob("*.parquet"))) == 50

    killed = cluster.run_drip("recommend", "model.drip", "-k", K, "--domain", "games", "-o", target, wait=False)
    wait_for_first_part(cluster)
    cluster.kill_process_tree(killed.pid)
    assert_frame_equal(pl.read_parquet(target), expected)

    rerun = cluster.run_drip("recommend", "model.drip", "-k", 3, "--explain", "--max-per-domain", 2, "-o", target)
    assert rerun.returncode == 0, rerun.stderr
    assert not rerun.stdout
    assert not list(files.glob(".*.lists.parquet"))
    assert_frame_equal(pl.read_parquet(target), timed_model.recommend(k=3, explain=True, max_per_domain=2))


def test_audiences_plans_fits_evaluations_and_tuning_equal_local_ones(cluster, files):
    process = cluster.run(sys.executable, Path(__file__).with_name("cluster_checks.py"))
    assert process.returncode == 0, process.stderr
    checks = ["audience", "plan", "drip", "drip-paper", "evaluate", "tune", "errors", "retry"]
    assert re.findall(r"^passed: (.*)", process.stdout, re.MULTILINE) == checks

"""Run by test_ray.py inside the cluster's network namespace. Prints the name of each check that passes."""

import os
import signal
from functools import partial
from pathlib import Path

import polars as pl
import pytest
import ray
from polars.testing import assert_frame_equal

import driprec
from driprec.errors import ClusterError, ParameterError, validate_integer
from driprec.parallel.connection import create_executor

ADDRESS = "127.0.0.1:6379"
CONFIG = {"drip-paper": {"epochs": 2, "encoder_epochs": 3}, "als": {"regularisation": 10}}
log = driprec.read_interactions("events.csv")


class ScriptScorer(driprec.VectorScorer):
    def encode(self, histories, rows):
        return driprec.Encoding((histories.matrix @ self.item_vectors)[:, None].repeat(histories.n_domains, 1))


class ScriptMethod(driprec.Method):
    """Defined and registered only in this process."""

    n_users: int = 50

    def fit(self, data, resources, seed):
        vectors = data.interactions.matrix[: self.n_users].T.toarray(order="C")
        return driprec.FitResult(ScriptScorer(vectors, data.interactions.offsets))


def check_equal_results(name, compute_frame):
    local, remote = compute_frame(ray=None), compute_frame(ray=ADDRESS)
    assert len(local)
    assert_frame_equal(local, remote, rel_tol=1e-4)
    print("passed:", name)


def fit_and_recommend(method, ray):
    return driprec.fit(log, method=method, effort="fast", config=CONFIG, ray=ray).recommend(k=3)


def plan_campaign(ray):
    return driprec.load("model.drip").plan_campaign({"games": 300, "books": 200}, ray=ray).table


def evaluate_methods(ray):
    methods = ["drip", "drip-paper", "als", "script"]
    evaluation = driprec.evaluate(log, methods, seeds=2, effort="fast", config=CONFIG, ray=ray)
    assert evaluation.failures == {}
    return evaluation.results.filter(~pl.col("metric").str.ends_with("seconds"))


def tune_method(ray):
    config = driprec.tune(log, "item-knn", trials=7, ray=ray)
    return pl.DataFrame([config.tables["item-knn"] | config.tuned_on["item-knn"]])


def kill_worker_once(marker, job):
    if job == 1 and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return job


driprec.register_method("script", ScriptMethod)
check_equal_results("audience", partial(driprec.load("model.drip").audience, "games", control=0.1))
check_equal_results("plan", plan_campaign)
check_equal_results("drip", partial(fit_and_recommend, "drip"))
check_equal_results("drip-paper", partial(fit_and_recommend, "drip-paper"))
check_equal_results("evaluate", evaluate_methods)
check_equal_results("tune", tune_method)

executor = create_executor(ADDRESS)
assert sum(node["Alive"] for node in ray.nodes()) == 2
assert os.getpid() not in executor.map(lambda _: os.getpid(), [0])
for map_jobs in (executor.map, executor.map_batches):
    with pytest.raises(ParameterError, match="`k` must be an integer from 0 to 1") as raised:
        list(map_jobs(partial(validate_integer, "k", minimum=0, maximum=1), range(5, 6)))
    assert (raised.value.parameter, raised.value.value) == ("k", 5)
    with pytest.raises(ClusterError, match="cluster failed: ZeroDivisionError"):
        list(map_jobs(partial(divmod, 1), range(1)))
outcomes = dict(executor.map_unordered(partial(divmod, 1), [0, 1]))
assert isinstance(outcomes[0], ClusterError)
assert outcomes[1] == (1, 0)
print("passed: errors")

for map_jobs in (executor.map, executor.map_batches):
    marker = Path(map_jobs.__name__).absolute()
    assert list(map_jobs(partial(kill_worker_once, marker), range(3))) == [0, 1, 2]
    assert marker.exists()
print("passed: retry")

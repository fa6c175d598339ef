import socket
import subprocess
import sys

import pytest

from driprec import DripError
from driprec.parallel.connection import create_executor


@pytest.fixture(autouse=True)
def forbid_ray_init(monkeypatch):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was reached"))


def test_ray_is_imported_only_when_it_is_requested(model, tmp_path):
    model.save(tmp_path / "model.drip")
    script = (
        "import sys, driprec, driprec.cli.app; driprec.fit, driprec.evaluate, driprec.tune;"
        "model = driprec.load('model.drip'); model.recommend(); model.audience('games');"
        "assert 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("address", ["local", "", "ray://localhost:10001", "localhost", "auto"])
def test_an_address_that_could_start_a_cluster_is_refused(address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(DripError, match="is not HOST:PORT"):
        create_executor(address)


def test_an_address_with_no_listener_fails_immediately():
    with socket.socket() as closed_port, pytest.raises(DripError, match=r"Cannot join Ray.*refused"):
        closed_port.bind(("127.0.0.1", 0))
        create_executor(f"127.0.0.1:{closed_port.getsockname()[1]}")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["recommend", "model.drip"], "requires -o"),
        (["audience", "model.drip", "--domain", "games", "-o", "."], "also an input"),
        (["evaluate", "events.csv", "--device", "cuda"], "cluster's CPUs"),
    ],
)
def test_invalid_arguments_are_rejected_before_connecting(drip, model, arguments, cause):
    model.save("model.drip")
    status, _, message = drip(*arguments, "--ray", "auto")
    assert status == 2
    assert cause in message

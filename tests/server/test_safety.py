"""Keys, hosts, limits, overload, and what stays out of logs."""

import json
import socket
import subprocess
import sys
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import islice
from pathlib import Path
from threading import Event

import pytest

from driprec.cli.app import main
from driprec.errors import DripError
from driprec.server import schema
from driprec.server.app import HEAVY_CAPACITY, create_app
from driprec.server.reloader import ModelReloader
from driprec.server.settings import ServerSettings
from driprec.server.static import STATIC_FILES

ROW = {"domain": "books", "item": "1"}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.test"])
def test_other_addresses_need_a_key(host, tmp_path):
    with pytest.raises(DripError, match="needs an API key"):
        ServerSettings(tmp_path, host)
    assert "secret" not in repr(ServerSettings(tmp_path, host, key="sixteen-secret-characters"))


@pytest.mark.parametrize(
    ("options", "key", "message"),
    [
        (["--host", "0.0.0.0"], None, "needs an API key"),
        (["--allow-host", "*"], None, "needs an API key"),
        (["--allow-host", "lists.example.com"], None, "--allow-host 'lists.example.com' lets others"),
        (["--allow-host", "https://lists.test"], "sixteen-secret-characters", "no scheme or port"),
        (["--workers", "0"], None, "--workers must be an integer from 1"),
        (["--reports", "missing"], None, "--reports is missing, which is not a directory"),
        (["--reports", ".", "--no-explorer"], None, "--reports has no effect"),
        ([], "", "16 or more"),
        ([], "short", "16 or more"),
    ],
)
def test_unsafe_settings_are_rejected_before_the_model_is_read(options, key, message, monkeypatch, capsys):
    monkeypatch.delenv("DRIP_API_KEY", raising=False)
    if key is not None:
        monkeypatch.setenv("DRIP_API_KEY", key)
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "missing.drip", *options])
    assert message in capsys.readouterr().err


def test_port_in_use_and_corrupt_model_exit_with_status_2(model_file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for path, message in ((model_file, "Cannot listen"), (__file__, f"{__file__} is damaged")):
            arguments = ["serve", path, "--port", str(taken.getsockname()[1])]
            command = [sys.executable, "-m", "driprec", *arguments]
            result = subprocess.run(command, capture_output=True, text=True, timeout=120)
            assert result.returncode == 2
            assert result.stderr.startswith(f"Error: {message}")


def test_key_is_required_except_for_probes_and_static_files(keyed_server):
    key = keyed_server.key
    for path, methods in (keyed_server.fetch_json("/openapi.json")["paths"] | {"/openapi.json": ["get"]}).items():
        for sent in (None, "Bearer wrong", f"Bearer {key}x", f"Basic {key}", "Bearer é"):
            response = keyed_server.send_request(
                path, {"user": "u1"} if "post" in methods else None, Authorization=sent
            )
            assert response.status == (200 if path in ("/health", "/ready") else 401)
    assert keyed_server.send_request("/", Authorization=None).status == 200
    assert keyed_server.fetch_items(user="unknown")


def test_unknown_host_header_returns_400(server, keyed_server):
    assert server.send_request("/v1/model", Host=f"localhost:{server.port}").status == 200
    for host in ("lists.test", "localhost.test", "localhost:80.test", "127a0a0a1"):
        response = server.send_request("/v1/model", Host=host)
        assert (response.status, json.loads(response.text)) == (400, {"detail": "The Host header is not allowed."})
    assert keyed_server.send_request("/v1/model", Host="lists.test").status == 200


def test_cross_origin_requests_are_not_allowed(server):
    response = server.send_request("/v1/recommend", {"user": "u1"}, Origin="http://other.test")
    assert not [name for name in response.headers if name.lower().startswith("access-control")]
    assert response.headers["cache-control"] == "no-store"
    # A browser sends this type to another site without asking first.
    for path, body in (("/v1/recommend", {"user": "u1"}), ("/explorer/plan", {"budgets": {"games": 1}})):
        rejected = server.send_request(path, body, **{"Content-Type": "text/plain"})
        assert (rejected.status, "Content-Type: application/json" in rejected.text) == (422, True)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"user": None}, "give a user, a history, or both"),
        ({"user": 7}, "user: "),
        ({"user": "\ud800"}, "user: "),
        ({"\ud800": 1}, "valid string"),
        ({"k": 0}, "k: "),
        ({"k": schema.MAX_K + 1}, "k: "),
        ({"k": schema.MAX_EXPLAINED_K + 1, "explain": True}, "with explain"),
        ({"history": [ROW] * (schema.MAX_ROWS + 1)}, "at most 1000"),
        ({"history": [ROW | {"timestamp": "0001-01-01"}]}, "is not a date from 1800 to 2199"),
        ({"history": [ROW | {"timestamp": "01/02/2025"}]}, "is not a date from 1800 to 2199"),
        ({"weights": {"games": float("nan")}}, "weights.games"),
        ({"domain": "games"}, "domain: Extra inputs"),
        ({"domains": ["gmes"]}, "Did you mean 'games'?"),
        ({"min_per_domain": 30}, "exceeds `k`=20"),
    ],
)
def test_invalid_request_returns_422_with_the_cause(server, query, message):
    response = server.send_request("/v1/recommend", {"user": "u1"} | query)
    assert response.status == 422
    assert message in json.loads(response.text)["detail"]


def test_sizes_are_limited(server):
    assert server.fetch_items(history=[ROW] * schema.MAX_ROWS)
    for count, status in ((schema.MAX_BATCH, 200), (schema.MAX_BATCH + 1, 422)):
        assert server.send_request("/v1/recommend/batch", {"requests": [{"user": "u1"}] * count}).status == status
    largest = b'{"user": "u1"}'.ljust(schema.MAX_BODY_BYTES)
    assert server.send_request("/v1/recommend", largest).status == 200
    for body in (largest + b" ", iter([largest, b" "])):  # the second is chunked, with no Content-Length
        response = server.send_request("/v1/recommend", body)
        assert (response.status, json.loads(response.text)) == (
            413,
            {"detail": "The body exceeds the limit of 262,144 bytes."},
        )


class BlockingExplainer:
    """Delegates each method to `explainer`, after `release` is set."""

    def __init__(self, explainer):
        self.explainer, self.release = explainer, Event()

    def __getattr__(self, name):
        assert self.release.wait(120)
        return getattr(self.explainer, name)


def create_app_with_explainer(model_file, wrap_explainer):
    settings = ServerSettings(model_file)
    reloader = ModelReloader(settings)
    state = reloader.snapshot.state
    explainer = vars(state)["explainer"] = wrap_explainer(state.explainer)
    return create_app(settings, reloader), explainer


def test_full_heavy_lane_returns_503_and_does_not_block_quick_requests(serve_in_thread, model_file):
    app, explainer = create_app_with_explainer(model_file, BlockingExplainer)
    client, query = serve_in_thread(app), {"history": [ROW], "explain": True}
    with ThreadPoolExecutor(HEAVY_CAPACITY + 3) as pool:
        futures = [pool.submit(client.send_request, "/v1/recommend", query) for _ in range(HEAVY_CAPACITY + 3)]
        completed = as_completed(futures)
        try:
            rejected = [future.result() for future in islice(completed, 3)]
            assert [(response.status, response.headers["retry-after"]) for response in rejected] == [(503, "1")] * 3
            assert client.fetch_items(user="unknown")
        finally:
            explainer.release.set()
        assert [future.result().status for future in completed] == [200] * HEAVY_CAPACITY


def test_internal_error_is_logged_without_its_message(serve_in_thread, model_file, caplog):
    class FailingExplainer:
        def __getattr__(self, name):
            raise KeyError(secret)

    secret = "private-user"
    client = serve_in_thread(create_app_with_explainer(model_file, lambda _: FailingExplainer())[0])
    response = client.send_request("/v1/recommend", {"history": [ROW], "explain": True})
    assert response.status == 500
    assert "A request failed: KeyError" in caplog.text
    assert secret not in caplog.text + response.text
    assert 'drip_request_seconds_count{route="/v1/recommend",status="500"}' in client.send_request("/metrics").text


def test_sigterm_closes_the_port_and_completes_a_request_in_flight(start_server, model_file):
    server = start_server(model_file)

    def stream_body():
        yield b'{"user": '
        server.send_request("/health")  # the server has now read the first chunk
        server.process.terminate()
        with pytest.raises(ConnectionError):
            while True:
                server.send_request("/health")
        yield b'"unknown"}'

    assert server.send_request("/v1/recommend", stream_body()).status == 200
    assert server.process.wait(120) == 0


def test_logs_and_metrics_contain_no_request_data(start_server, model_file):
    server = start_server(model_file)
    deny = [{"domain": "books", "item": "private-item"}]
    server.fetch_items(user="private-user", history=[{"domain": "private-domain", "item": "1"}], deny=deny)
    assert server.send_request("/v1/recommend", {"user": "private-user", "domains": ["private-domain"]}).status == 422
    assert server.send_request("/private-user?user=private-user").status == 404
    plan = {"budgets": {"games": 5}, "exclude_content": b64encode(b"user\nu1\nprivate-user\n").decode()}
    assert server.fetch_json("/explorer/plan", plan)["warnings"]
    assert server.send_request("/explorer/plan", {"budgets": {"private-domain": 5}}).status == 422
    metrics = server.send_request("/metrics").text
    assert 'drip_reloads_total{file="deny",result="refused"} 0.0' in metrics
    assert "private" not in metrics + server.log_file.read_text()
    assert "exclu" not in server.log_file.read_text()


def test_host_check_and_no_explorer_cover_every_console_route(server, serve_model, model_file):
    schema_paths = server.fetch_json("/openapi.json")["paths"]
    routes = {path: "post" in methods for path, methods in schema_paths.items() if path.startswith("/explorer/")}
    assert len(routes) == 9
    disabled = serve_model(model_file, explorer=False)
    for path, is_post in (routes | dict.fromkeys(STATIC_FILES)).items():
        assert server.send_request(path, {} if is_post else None, Host="other.test").status == 400
        assert disabled.send_request(path, {} if is_post else None).status == 404


def test_server_does_not_load_pytorch(server):
    assert server.fetch_items(history=[ROW], explain=True)
    assert server.fetch_json("/v1/preferences", {"history": [ROW]})["basis"] == "history"
    assert server.fetch_json("/explorer/plan", {"budgets": {"games": 5}})["treatment_users"] == 5
    libraries = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in (server.process.pid, *server.list_children()))
    assert "highs" in libraries  # the planning process is among them
    assert "libtorch" not in libraries

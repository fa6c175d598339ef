"""Real servers on loopback, and the models that they serve."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest
import uvicorn
from planted import get_log, get_platform

import driprec
from driprec.server.app import create_app
from driprec.server.reloader import ModelReloader
from driprec.server.settings import ServerSettings

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>Bold</b> &amp; Co"
ESCAPED_USER = '<i>é "x",\n007'


def wait_until(check):
    deadline = time.monotonic() + 120
    while not (result := check()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


class Client:
    def __init__(self, port, key=None):
        self.port, self.key, self.url = port, key, f"http://127.0.0.1:{port}"

    def send_request(self, path, body=None, **headers):
        """A `body` that is not a dict is sent unchanged. A header whose value is None is omitted."""
        defaults = {"Content-Type": "application/json", "Authorization": self.key and f"Bearer {self.key}"}
        headers = {name: value for name, value in (defaults | headers).items() if value is not None}
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, headers)
            response = connection.getresponse()
            return SimpleNamespace(status=response.status, headers=response.headers, text=response.read().decode())

    def fetch_json(self, path, body=None):
        response = self.send_request(path, body)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def fetch_items(self, **query):
        return self.fetch_json("/v1/recommend", query)["items"]


class Server(Client):
    def __init__(self, process, log_file, key):
        self.process, self.log_file = process, log_file
        super().__init__(int(self.wait_for_log(r"Listening on http://127.0.0.1:(\d+)")[1]), key)
        self.wait_for_log("is live")

    def list_children(self):
        tasks = Path(f"/proc/{self.process.pid}/task").iterdir()
        return [int(pid) for task in tasks for pid in (task / "children").read_text().split()]

    def wait_for_log(self, pattern):
        def search_log():
            assert self.process.poll() is None, self.log_file.read_text()
            return re.search(pattern, self.log_file.read_text())

        return wait_until(search_log)


@contextmanager
def run_server(directory, *arguments, key=None):
    environment = {name: value for name, value in os.environ.items() if name != "DRIP_API_KEY"}
    environment |= {"DRIP_API_KEY": key} if key else {}
    command = [sys.executable, "-m", "driprec", "serve", *map(str, arguments), "--port", "0"]
    log_file = directory / "server.log"
    with log_file.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process:
        try:
            yield Server(process, log_file, key)
        finally:
            process.terminate()


def fit_model_file(directory, events, **keywords):
    titles = get_platform().items.with_columns(title=pl.when(item="1").then(pl.lit(MARKUP)).otherwise("title"))
    model = driprec.fit(events, effort="fast", items=titles.drop("cluster"), device="cpu", **keywords)
    model.save(directory / "model.drip")
    return directory / "model.drip"


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    """With titles and times. Only purchases make a domain tried, and they lapse, so times and events matter."""
    events = get_platform().events.with_columns(pl.col("user").replace("u2", ESCAPED_USER), event=pl.lit("buy"))
    return fit_model_file(tmp_path_factory.mktemp("model"), events, tried_on="buy", lapsed_after="800d")


@pytest.fixture(scope="session")
def other_model_file(tmp_path_factory):
    return fit_model_file(tmp_path_factory.mktemp("other"), get_platform().events.drop("timestamp"), seed=1)


@pytest.fixture(scope="session")
def model(model_file):
    return driprec.load(model_file, "cpu")


@pytest.fixture(scope="session")
def books_users(model):
    """Users who have tried books alone."""
    return model.state.users.filter((model.state.histories.tried == [True, False, False]).all(axis=1)).to_list()


@pytest.fixture(scope="session")
def reports_directory(tmp_path_factory):
    """A measurement of a campaign whose name is markup, and an evaluation in a subdirectory."""
    directory, events = tmp_path_factory.mktemp("reports"), get_platform().events
    driprec.evaluate(get_log(), ["als", "popularity"], output=directory / "tests")
    past = events.filter(pl.col("timestamp") < datetime(2025, 1, 1, tzinfo=UTC).timestamp())
    users = past.join(past.filter(domain="games"), "user", "anti").select("user").unique().sort("user")
    group = pl.when(pl.int_range(pl.len()) % 2 == 0).then(pl.lit("treatment")).otherwise(pl.lit("control"))
    campaign = users.with_columns(group=group, campaign=pl.lit(MARKUP))
    measurement = driprec.measure(campaign, events, "games", "2025-01-01")
    (directory / "autumn.html").write_text(measurement.render_html())
    return directory


@pytest.fixture(scope="session")
def server(tmp_path_factory, model_file, reports_directory):
    with run_server(tmp_path_factory.mktemp("server"), model_file, "--reports", reports_directory) as server:
        yield server


@pytest.fixture(scope="session")
def keyed_server(tmp_path_factory, model_file):
    options = ("--allow-host", "lists.test")
    with run_server(tmp_path_factory.mktemp("keyed"), model_file, *options, key="a-key-for-these-tests") as server:
        yield server


@pytest.fixture
def start_server(tmp_path):
    with ExitStack() as stack:
        yield lambda *arguments, **keywords: stack.enter_context(run_server(tmp_path, *arguments, **keywords))


@pytest.fixture
def serve_in_thread():
    """Return a function that serves an ASGI app in this process, and returns its client."""

    def serve(app):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        return Client(listener.getsockname()[1])

    with ExitStack() as stack:
        yield serve


@pytest.fixture
def serve_model(serve_in_thread):
    """Return a function that serves a model file in this process, with the keywords of `ServerSettings`."""

    def serve(path, **keywords):
        settings = ServerSettings(path, **keywords)
        return serve_in_thread(create_app(settings, ModelReloader(settings)))

    return serve


@pytest.fixture(scope="session")
def markup():
    return SimpleNamespace(title=MARKUP, user=ESCAPED_USER)


@pytest.fixture(scope="session")
def assert_equals_export():
    def approximate_float(value):
        return pytest.approx(value, rel=1e-4) if isinstance(value, float) else value

    def compare_items(items, model, query):
        options = {name: value for name, value in query.items() if name != "user"}
        exported = model.recommend([query["user"]] if "user" in query else None, **options).to_dicts()
        assert items == [{name: approximate_float(value) for name, value in row.items()} for row in exported]

    return compare_items

"""Plans over HTTP: the command's file, within limits, in a process that lists do not wait for."""

import io
import json
import os
import shlex
import signal
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import polars as pl
import pytest

from driprec.errors import LimitError
from driprec.server import planner
from driprec.server.console import PLAN_CAPACITY

PLAN = {"budgets": {"games": 20}}


def encode_upload(content):
    return b64encode(content).decode()


def find_planning_process(server):
    assert server.fetch_json("/explorer/plan", PLAN)
    (pid,) = (pid for pid in server.list_children() if "spawn_main" in Path(f"/proc/{pid}/cmdline").read_text())
    return pid


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"values": {"films": 2.5}, "max_messages": 2, "control": 0.3, "explore": 0.1, "base_rate": 0.05},
        {"campaign": "=1+1'; $(echo x) <b>/../é", "min_effect": 0.02},
    ],
)
def test_printed_command_writes_the_same_file(server, drip, books_users, options):
    Path("-opt outs.csv").write_text("\n".join(["client", *books_users[3:]]))
    upload = {"exclude_name": "-opt outs.csv", "exclude_content": encode_upload(Path("-opt outs.csv").read_bytes())}
    form = {"budgets": {"games": 60, "films": 40}, "user_column": "client"} | upload | options
    plan = server.fetch_json("/explorer/plan", form)
    assert drip(*shlex.split(plan["command"])[1:])[0] == 0
    assert Path(plan["file_name"]).read_bytes() == plan["file_content"].encode()
    assert Path(plan["file_name"]).parent == Path()
    table = pl.read_csv(plan["file_name"], infer_schema=False)
    assert not set(table["user"]) & set(books_users[3:])
    assert not table["campaign"].str.starts_with("=").any()
    assert plan["control_users"] == table.filter(group="control")["user"].n_unique()
    assert [row["treatment_users"] for row in plan["domains"]] == [40, 60]


def test_opt_out_list_can_be_a_workbook_larger_than_other_bodies(server, books_users):
    users = [*books_users, *(f"u{number**4}0000" for number in range(30_000))]
    pl.DataFrame({"user": users}).write_excel(workbook := io.BytesIO())
    content = encode_upload(workbook.getvalue())
    assert len(content) > 256 * 1024
    plan = server.fetch_json("/explorer/plan", {"budgets": {"games": 1000}, "exclude_content": content})
    assert not set(pl.read_csv(plan["file_content"].encode())["user"]) & set(books_users)
    assert "match no user" in " ".join(plan["warnings"])


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"budgets": {}}, "budgets: "),
        ({"budgets": {"gmes": 1}}, "Did you mean 'games'"),
        ({"budgets": {"*": planner.MAX_MESSAGES}}, "must name each domain"),
        ({"budgets": {"games": planner.MAX_MESSAGES, "films": 1}}, "no such limit: drip plan "),
        ({"control": 0.9}, "control: "),
        ({"exclude_content": ""}, "opt-outs.csv: it is empty"),
        ({"exclude_content": "not Base64"}, "not valid Base64"),
        ({"exclude_content": encode_upload(b"user\nnobody\n")}, "No id in `exclude` matches"),
        ({"exclude_content": encode_upload(b"u1\nu3\n")}, "opt-outs.csv: "),
    ],
)
def test_invalid_plan_returns_422_with_the_cause(server, form, message):
    response = server.send_request("/explorer/plan", PLAN | form)
    assert response.status == 422
    assert message in json.loads(response.text)["detail"]


def test_oversized_upload_returns_413(server):
    response = server.send_request("/explorer/plan", b"", **{"Content-Length": str(planner.MAX_PLAN_BYTES + 1)})
    assert (response.status, "16,777,216 bytes" in response.text) == (413, True)


def test_stalled_plans_fill_only_their_own_lane(server):
    pid = find_planning_process(server)
    assert os.getpriority(os.PRIO_PROCESS, pid) > os.getpriority(os.PRIO_PROCESS, server.process.pid)
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(PLAN_CAPACITY + 1) as pool:
        completed = as_completed(
            [pool.submit(server.send_request, "/explorer/plan", PLAN) for _ in range(PLAN_CAPACITY + 1)]
        )
        try:
            assert next(completed).result().status == 503
            assert server.fetch_items(user="unknown")
            assert server.fetch_items(user="unknown", explain=True)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert [future.result().status for future in completed] == [200] * PLAN_CAPACITY


def test_plan_past_the_timeout_is_killed_and_the_next_gets_its_own_result(model_file):
    runner = planner.Planner(model_file)
    with model_file.open("rb") as file:
        with pytest.raises(LimitError, match="limit of 0 seconds"):
            runner.run_plan(file, json.dumps(PLAN).encode(), timeout_seconds=0)
        status, body = runner.run_plan(file, b'{"budgets": {"films": 7}}')
    runner.stop_process()
    assert (status, json.loads(body)["treatment_users"]) == (200, 7)


def test_plan_uses_the_live_model_and_its_process_ends_with_the_server(start_server, model, books_users, tmp_path):
    model.save(path := tmp_path / "model.drip")
    server, form = start_server(path), {"budgets": {"games": 1000}}
    pid, row_start = find_planning_process(server), f"\n{books_users[-1]},"
    assert row_start in server.fetch_json("/explorer/plan", form)["file_content"]
    model.forget([books_users[-1]]).save(path)
    server.wait_for_log("Took the new")
    assert row_start not in server.fetch_json("/explorer/plan", form)["file_content"]
    server.process.terminate()
    assert server.process.wait(120) == 0
    assert not Path(f"/proc/{pid}").exists()

"""Replaced files go live, and bad ones do not."""

import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest
from planted import get_platform

import driprec
from driprec.runtime import artifact
from driprec.server.reloader import ModelReloader
from driprec.server.settings import ServerSettings


def get_model_name(path):
    return artifact.read_artifact(path).checksum[:12]


def test_a_swap_under_load_loses_no_request(
    start_server, model_file, other_model_file, books_users, assert_equals_export, tmp_path
):
    path, query = shutil.copy(model_file, tmp_path), {"user": books_users[0], "k": 5}
    server, done = start_server(path), threading.Event()
    old, new = get_model_name(model_file), get_model_name(other_model_file)

    def send_until_done():
        responses = []
        while not done.wait(0.002):
            responses.append(server.fetch_json("/v1/recommend", query))
        return [*responses, server.fetch_json("/v1/recommend", query)]

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(send_until_done) for _ in range(4)]
        try:
            (tmp_path / "model.drip").write_bytes(other_model_file.read_bytes()[:-100])
            server.wait_for_log("Refused the new .*model.drip is damaged")
            assert server.fetch_json("/v1/recommend", query)["model"] == old
            shutil.copyfile(other_model_file, path)  # in place, as cp does
            server.wait_for_log(f"Model {new} is live")
        finally:
            done.set()
    responses = [response for client in clients for response in client.result()]
    for name, file in ((old, model_file), (new, other_model_file)):
        model_lists = [response["items"] for response in responses if response["model"] == name]
        assert_equals_export(model_lists[0], driprec.load(file, "cpu"), query)
        assert len({tuple(row["item"] for row in items) for items in model_lists}) == 1
    assert 'drip_reloads_total{file="model",result="refused"} 1.0' in server.send_request("/metrics").text


def test_allow_and_deny_files_filter_every_list_and_reload(
    start_server, model_file, model, books_users, assert_equals_export, tmp_path
):
    allow, deny, (ann, bob) = tmp_path / "allow.csv", tmp_path / "deny.csv", books_users[:2]
    allow.write_text("domain,item\n" + "".join(f"games,{item}\n" for item in range(1, 7)))
    deny.write_text(f"user,domain,item\n,games,1\n{ann},games,2\n{ann},games,3\n")
    server = start_server(model_file, "--allow", allow, "--deny", deny)
    for user in (ann, bob):
        assert_equals_export(server.fetch_items(user=user), model, {"user": user, "allow": allow, "deny": deny})

    def build_games(*items):
        return [{"domain": "games", "item": item} for item in items]

    queries = [
        {"user": bob},
        {"user": ann, "deny": build_games("4")},
        {"user": ann},
        {"user": bob, "allow": build_games(*"159")},
    ]
    results = server.fetch_json("/v1/recommend/batch", {"requests": queries})["results"]
    assert ["".join(sorted(row["item"] for row in one["items"])) for one in results] == ["23456", "56", "456", "5"]

    deny.write_text("who,what\nprivate-user,1\n")
    server.wait_for_log("Refused the new .*deny.csv")
    allow.write_text("domain,item\ngames,2\nfilms,9\n")
    server.wait_for_log("Took the new .*allow.csv")
    assert [(row["domain"], row["item"]) for row in server.fetch_items(user=ann)] == [("films", "9")]
    assert "private" not in server.log_file.read_text()


def test_workers_all_reload_and_share_their_metrics(start_server, model_file, other_model_file, tmp_path):
    path = shutil.copy(model_file, tmp_path)
    server = start_server(path, "--workers", 2)
    server.wait_for_log("(?s)is live.*is live")
    shutil.copyfile(other_model_file, path)
    server.wait_for_log("(?s)Took.*Took")
    assert server.fetch_json("/v1/model")["model"] == get_model_name(other_model_file)
    assert 'drip_reloads_total{file="model",result="accepted"} 2.0' in server.send_request("/metrics").text
    server.process.terminate()
    assert server.process.wait(120) == 0


def test_restarted_workers_serve_the_last_accepted_files(start_server, model_file, books_users, tmp_path):
    path, deny = Path(shutil.copy(model_file, tmp_path)), tmp_path / "deny.csv"
    deny.write_text("domain,item\ngames,1\n")
    server = start_server(path, "--workers", 2, "--deny", deny)
    server.wait_for_log("(?s)is live.*is live")
    deny.write_text("domain,item\ngames,2\n")
    server.wait_for_log("(?s)Took.*Took")
    path.write_bytes(model_file.read_bytes()[:-100])
    server.wait_for_log("(?s)(Refused.*){2}")
    deny.write_text("")
    server.wait_for_log("(?s)(Refused.*){4}")
    for pid in Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children").read_text().split():
        if "spawn_main" in Path(f"/proc/{pid}/cmdline").read_text():
            os.kill(int(pid), signal.SIGKILL)
    server.wait_for_log("(?s)(is live.*){6}")
    response = server.fetch_json("/v1/recommend", {"user": books_users[0], "domains": ["games"], "k": 1000})
    assert response["model"] == get_model_name(model_file)
    assert {row["item"] for row in response["items"]} & {"1", "2"} == {"1"}


@pytest.fixture
def reloader(model_file, tmp_path):
    (tmp_path / "deny.csv").write_text("domain,item\ngames,1\n")
    shutil.copy(model_file, tmp_path)
    return ModelReloader(ServerSettings(tmp_path / "model.drip", deny=tmp_path / "deny.csv"))


def poll_denied_items(reloader):
    reloader.poll_files()
    reloader.poll_files()
    return reloader.snapshot.items.filter(~reloader.snapshot.filters.allowed).select("domain", "item").rows()


def test_growing_empty_or_missing_file_is_not_loaded(reloader, tmp_path):
    first = reloader.snapshot
    for count in range(2, 5):
        (tmp_path / "deny.csv").write_text("domain,item\n" + "games,2\n" * count)
        reloader.poll_files()
    assert reloader.snapshot is first
    assert poll_denied_items(reloader) == [("games", "2")]
    for text in ("", "\n", "\ufeff", "user,domain,item\nNULL,games,3\n", "domain,item\ngames,3.0\n"):
        (tmp_path / "deny.csv").write_text(text)
        assert poll_denied_items(reloader) == [("games", "2")]
    (tmp_path / "deny.csv").unlink()
    assert poll_denied_items(reloader) == [("games", "2")]


def test_interdependent_model_and_deny_list_are_accepted_together(reloader, tmp_path):
    events = get_platform().events.drop("timestamp").with_columns(pl.col("domain").replace("games", "arcade"))
    driprec.fit(events, effort="fast", device="cpu").save(tmp_path / "model.drip")
    assert poll_denied_items(reloader) == [("games", "1")]
    (tmp_path / "deny.csv").write_text("domain,item\narcade,2\n")
    assert poll_denied_items(reloader) == [("arcade", "2")]


def test_new_model_is_accepted_without_the_only_denied_item(reloader, tmp_path):
    previous_name = reloader.snapshot.name
    events = get_platform().events.drop("timestamp").filter(pl.col("item") != "1")
    driprec.fit(events, effort="fast").save(tmp_path / "model.drip")
    reloader.poll_files()
    reloader.poll_files()
    assert reloader.snapshot.name != previous_name

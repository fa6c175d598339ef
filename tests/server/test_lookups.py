"""The console's searches and overview, against the log and the public API."""

import shutil
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from planted import get_platform

import driprec
from driprec.server.overview import build_overview
from driprec.server.reloader import ModelReloader
from driprec.server.settings import ServerSettings

VERSION_1_FILE = Path(__file__).parents[1] / "runtime" / "formats" / "v1-drip.drip"


def fetch_all_pages(client, path, member, **search):
    entries, count = [], client.fetch_json(path, search)["count"]
    for offset in range(0, count, 100):
        entries += client.fetch_json(path, search | {"offset": offset, "limit": 100})[member]
    assert len(entries) == count
    return entries


def test_users_are_found_by_any_part_of_the_id_with_the_closest_first(server, model):
    users = fetch_all_pages(server, "/explorer/users", "users", text="12")
    assert users == [user for user in model.state.users if "12" in user]
    assert fetch_all_pages(server, "/explorer/users", "users", text="U12")[:3] == ["u12", "u120", "u121"]
    assert len(fetch_all_pages(server, "/explorer/users", "users")) == model.info.users


def test_users_are_found_by_domain_and_item(serve_model, other_model_file):
    events, client = get_platform().events, serve_model(other_model_file)
    title = get_platform().items.filter(domain="books", item="12")["title"].item()
    matches = fetch_all_pages(client, "/explorer/items", "items", text=title)
    assert {"domain": "books", "item": "12", "title": title, "date": None} in matches
    expected = events.join(pl.DataFrame(matches), ["domain", "item"], "semi")
    expected = expected.join(events.filter(domain="games"), "user", "anti")
    page = client.fetch_json(
        "/explorer/users", {"item_text": title, "untried": "Games", "order": "activity", "limit": 100}
    )
    assert sorted(page["users"]) == sorted(set(expected["user"]))
    counts = [len(events.filter(user=user).unique(["domain", "item"])) for user in page["users"]]
    assert [summary["item_count"] for summary in page["summaries"]] == counts == sorted(counts, reverse=True)


def test_history_has_every_item_with_its_latest_date(server):
    events = get_platform().events.with_columns(date=pl.from_epoch("timestamp").dt.to_string("%F"))
    user = server.fetch_json("/explorer/users", {"order": "activity"})["users"][0]
    items = fetch_all_pages(server, "/explorer/history", "items", user=user)
    expected = events.filter(user=user).group_by("domain", "item").agg(pl.max("date"))
    assert sorted((row["domain"], row["item"], row["date"]) for row in items) == sorted(expected.rows())
    assert [row["date"] for row in items] == sorted(expected["date"], reverse=True)


def test_stored_paths_equal_those_of_the_log_and_lead_to_their_users(server, model):
    events = get_platform().events.with_columns(event=pl.lit("buy"))
    expected = driprec.compute_adoption_paths(events, model.info.horizon_days, tried_on="buy", lapsed_after="800d")
    paths = server.fetch_json("/explorer/paths", {})["paths"]
    assert (
        pl.DataFrame(paths)
        .select(columns := ["source", "target", "left_to_invite", "rate"])
        .equals(expected.table.select(columns))
    )
    for path in paths:
        entries = expected.entry_items.filter(source=path["source"], target=path["target"])
        assert [(row["item"], row["users"]) for row in path["entry_items"]] == entries.select("item", "users").rows()
        search = {"tried": path["source"], "untried": path["target"], "active_within_days": path["active_within_days"]}
        assert server.fetch_json("/explorer/users", search)["count"] == path["left_to_invite"]


def test_paths_survive_forgetting_and_contain_no_user_id(model, books_users, tmp_path):
    for reduced in (model.forget(books_users[:5]), model.without_users()):
        reduced.save(tmp_path / "model.drip")
        paths = driprec.load(tmp_path / "model.drip").state.paths
        assert paths.equals(model.state.paths)
        text = paths.write_json()
        assert not [user for user in model.state.users if f'"{user}"' in text]


def test_version_1_model_has_no_paths(serve_model):
    client = serve_model(VERSION_1_FILE)
    assert not client.fetch_json("/explorer/overview")["has_paths"]
    assert client.fetch_json("/explorer/paths", {})["paths"] == []
    assert client.fetch_json("/explorer/users", {})["users"]


def get_notice_titles(snapshot, **changes):
    """Apply `changes` to the metadata of a model that is new and has current data."""
    metadata = snapshot.state.metadata.model_copy(update={"trained_at": "2999-01-01T00:00:00Z", "end_day": 376_000})
    state = replace(snapshot.state, metadata=metadata.model_copy(update=changes))
    return [notice.title for notice in build_overview(replace(snapshot, state=state), ()).notices]


def test_overview_names_each_problem(model_file):
    snapshot = ModelReloader(ServerSettings(model_file)).snapshot
    (books, *others), validation = snapshot.state.metadata.domains, snapshot.state.metadata.validation
    assert get_notice_titles(snapshot) == []
    for changes, text in [
        ({"trained_at": "2020-01-01T00:00:00Z"}, "years old"),
        ({"end_day": 20_000}, "years before the model was trained"),
        ({"domains": [books.model_copy(update={"is_stalled": True}), *others]}, "stops early for books"),
        ({"domains": [books.model_copy(update={"is_new": True}), *others]}, "Little is known about books"),
        ({"validation": None}, "accuracy is unknown"),
        ({"validation": validation.model_copy(update={"gain_error": 1})}, "not clearly better"),
        ({"validation": validation.model_copy(update={"ndcg": 0})}, "are worse"),
        ({"horizon_days": None}, "no forecast"),
        ({"users": 0}, "stores no users"),
    ]:
        (title,) = get_notice_titles(snapshot, **changes)
        assert text in title


@pytest.mark.parametrize("is_repaired", [False, True])
def test_overview_reports_a_refused_file_until_one_is_accepted(model_file, tmp_path, is_repaired):
    path = Path(shutil.copy(model_file, tmp_path))
    reloader = ModelReloader(ServerSettings(path))
    for content in [b"damaged", model_file.read_bytes()][: 1 + is_repaired]:
        path.write_bytes(content)
        reloader.poll_files()
        reloader.poll_files()
    titles = [notice.title for notice in build_overview(reloader.snapshot, reloader.refused_roles).notices]
    assert ("A new model was refused" in titles) != is_repaired

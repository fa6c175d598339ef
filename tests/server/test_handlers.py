"""The server's responses are the export's, whatever else is asked at the same moment."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from driprec.runtime import artifact
from driprec.server.handlers import compute_preferences
from driprec.server.reloader import ModelReloader
from driprec.server.schema import UserQuery
from driprec.server.settings import ServerSettings


def build_rows(domain, *items, **more):
    return [{"domain": domain, "item": str(item), **more} for item in items]


OPTIONS = [
    {},
    {"k": 1000},
    {"domains": [" Games "]},
    {"domains": []},
    {"history": build_rows("films", 3, 7)},
    {"history": build_rows("FILMS", " 3", event="view")},
    {"history": build_rows("films", "unknown") + build_rows("nowhere", 1)},
    {
        "history": build_rows("books", 5, timestamp="2025-06-01T10:00:00+02:00")
        + build_rows("books", 6, timestamp="2023-11-14T22:13:20+00:00")
    },
    {"history": build_rows("films", 3, timestamp="2020-01-01")},
    {"history": build_rows("films", 3, timestamp="2024-06-01")},
    {"history": build_rows("games", 3, timestamp="2026-06-01")},
    {"history": build_rows("books", 6, timestamp=1_700_000_000)},
    {"history": build_rows("films", 3, timestamp=20251230)},
    {"history": build_rows("films", 3, timestamp="20251230")},
    {"history": build_rows("films", 3, timestamp="30 Dec 2025")},
    {"history": build_rows("films", 3, timestamp=1_767_000_000_000)},
    {"allow": build_rows("games", 1, 2, "unknown")},
    {"allow": []},
    {"deny": build_rows("games", *range(30))},
    {"deny": build_rows("films", *range(30))},
    {"max_per_domain": 2},
    {"min_per_domain": {"games": 15}, "weights": {"films": 50.0}},
    {"explain": True, "k": 5},
    {"explain": True, "k": 5, "history": build_rows("books", 9)},
]


@pytest.mark.parametrize("options", OPTIONS, ids=range(len(OPTIONS)))
def test_a_list_equals_the_export(server, model, books_users, assert_equals_export, options):
    query = {"user": books_users[0], **options}
    assert_equals_export(server.fetch_items(**query), model, query)


def test_unknown_anonymous_and_escaped_user_ids(server, model, markup, assert_equals_export):
    queries = [{"user": "unknown"}, {"history": build_rows("books", 1, 5)}, {"user": markup.user}]
    responses = [server.fetch_items(**query) for query in queries]
    assert [(items[0]["user"], items[0]["basis"]) for items in responses] == [
        ("unknown", "fallback"),
        ("", "history"),
        (markup.user, "history"),
    ]
    for items, query in zip(responses, queries, strict=True):
        assert_equals_export(items, model, query)
    assert server.fetch_items(history=[]) == [row | {"user": ""} for row in responses[0]]


def test_requests_that_share_a_call_do_not_affect_each_other(server, model, books_users, assert_equals_export):
    queries = [{"user": user, **options} for options in OPTIONS for user in (books_users[0], "unknown")]
    queries.insert(3, {"user": books_users[0], "deny": build_rows("gmes", 1)})
    results = server.fetch_json("/v1/recommend/batch", {"requests": queries})["results"]
    assert "Did you mean 'games'?" in results.pop(3)["detail"]
    del queries[3]
    for result, query in zip(results, queries, strict=True):
        assert_equals_export(result["items"], model, query)
    calls, requests = re.findall(r'drip_group_size_\w{3,5}{lane="heavy"} (\S+)', server.send_request("/metrics").text)
    assert float(requests) > float(calls)


def test_concurrent_requests_get_their_own_lists(server, model, books_users, assert_equals_export):
    queries = [{"user": user, **options} for user in books_users[:5] for options in OPTIONS]
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(lambda query: server.fetch_items(**query), queries))
    for items, query in zip(responses, queries, strict=True):
        assert_equals_export(items, model, query)


def test_preferences_agree_with_lists_and_audiences(server, model, books_users):
    user = books_users[0]
    response = server.fetch_json("/v1/preferences", {"user": user})
    assert (response["basis"], response["horizon_days"]) == ("history", model.info.horizon_days)
    books, *untried = response["domains"]
    assert list(books.values()) == ["books", True, None, None, None]
    listed = dict(model.recommend([user], k=1000).select("domain", "domain_probability").rows())
    assert {row["domain"]: row["preference"] for row in untried} == pytest.approx(listed, rel=1e-4)
    for row in untried:
        invited = model.audience(row["domain"], users=[user]).select("score", "probability").row(0)
        assert (row["adoption_score"], row["adoption_probability"]) == pytest.approx(invited, rel=1e-4)


def test_unknown_user_has_no_forecast(server):
    response = server.fetch_json("/v1/preferences", {"user": "unknown"})
    assert response["basis"] == "fallback"
    assert sum(row["preference"] for row in response["domains"]) == pytest.approx(1)
    assert {row["adoption_probability"] for row in response["domains"]} == {None}


def test_every_response_names_its_model(server, model, model_file):
    name = artifact.read_artifact(model_file).checksum[:12]
    assert server.fetch_json("/v1/model") == {
        "model": name,
        **model.info.model_dump(mode="json", exclude={"forgotten", "excluded"}),
    }
    assert server.fetch_json("/v1/recommend/batch", {"requests": []}) == {"model": name, "results": []}
    for path in ("/v1/recommend", "/v1/preferences"):
        assert server.fetch_json(path, {"user": "u1"})["model"] == name


def test_stored_attributes_are_the_basis_for_a_user_with_no_history(model_file):
    snapshot = ModelReloader(ServerSettings(model_file)).snapshot
    histories = snapshot.state.histories
    histories = histories.hide_domains(np.ones_like(histories.tried))
    state = replace(
        snapshot.state,
        histories=replace(histories, attributes=np.ones((histories.n_users, 1), np.int32)),
        fallback_attribute_logits=np.array([[0, 0, 0], [0, 0, 5]], np.float32),
    )
    response = compute_preferences(replace(snapshot, state=state), UserQuery(user="u1"))
    assert response.basis == "content"
    assert response.domains[2].preference > 0.9

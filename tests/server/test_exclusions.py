"""An excluded user or a denied item appears in no output of any interface."""

import io
import json
import shutil

import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import driprec
from driprec.server.app import create_app
from driprec.server.reloader import ModelReloader
from driprec.server.settings import ServerSettings

USER_NUMBERS = st.integers(0, 7)
DENIALS = st.lists(
    st.tuples(st.none() | USER_NUMBERS, st.sampled_from(["films", "games"]), st.integers(1, 9).map(str)),
    min_size=1,
    max_size=12,
)
WRITERS = {
    "csv": pl.DataFrame.write_csv,
    "parquet": pl.DataFrame.write_parquet,
    "jsonl": pl.DataFrame.write_ndjson,
    "xlsx": pl.DataFrame.write_excel,
}
FORMATS = st.sampled_from(list(WRITERS))
EXAMPLES = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])


def write_list(table, suffix, user_column):
    WRITERS[suffix](table.rename({"user": user_column}), path := f"list.{suffix}")
    return path


def read_output(result):
    status, output, messages = result
    assert status == 0, messages
    return pl.read_csv(io.StringIO(output), infer_schema=False)


@EXAMPLES
@given(denials=DENIALS, suffix=FORMATS, user_column=st.sampled_from(["user", "Customer ID"]), upper=st.booleans())
def test_denied_item_is_in_no_list(
    drip, serve_in_thread, tmp_path, model, model_file, books_users, denials, suffix, user_column, upper
):
    users = books_users[:8]
    rows = [(None if number is None else users[number], domain, item) for number, domain, item in denials]
    table = pl.DataFrame(rows, dict.fromkeys(["user", "domain", "item"], pl.String), orient="row")
    table = table.with_columns(pl.col("domain").str.to_uppercase()) if upper else table
    path = write_list(table, suffix, user_column)
    expected = {
        (user, domain, item)
        for user, domain, item in model.recommend(users, k=1000).select("user", "domain", "item").rows()
        if (user, domain, item) not in rows and (None, domain, item) not in rows
    }

    def fetch_lists(deny_file, build_query):
        server_settings = ServerSettings(model_file, deny=deny_file)
        client = serve_in_thread(create_app(server_settings, ModelReloader(server_settings)))
        body = {"requests": [{"user": user, "k": 1000, **build_query(user)} for user in users]}
        return pl.DataFrame(
            [row for result in client.fetch_json("/v1/recommend/batch", body)["results"] for row in result["items"]]
        )

    def build_deny_field(user):
        return {"deny": table.filter(pl.col("user").fill_null(user) == user).drop("user").to_dicts()}

    outputs = [
        *(model.recommend(users, k=1000, deny=source) for source in (path, table, table.to_dicts())),
        read_output(drip("recommend", model_file, "-k", 1000, "--deny", path, *(f"--user={user}" for user in users))),
        fetch_lists(tmp_path / path, lambda _: {}),
        fetch_lists(None, build_deny_field),
    ]
    for lists in outputs:
        assert set(lists.select("user", "domain", "item").rows()) == expected


@EXAMPLES
@given(numbers=st.sets(USER_NUMBERS, min_size=1), suffix=FORMATS, user_column=st.sampled_from(["user", "member_id"]))
def test_excluded_or_forgotten_user_is_in_no_output(
    drip, serve_in_thread, tmp_path, model, model_file, books_users, numbers, suffix, user_column
):
    excluded = [books_users[number] for number in numbers]
    path = write_list(pl.DataFrame({"user": excluded}), suffix, user_column)
    history = [{"user": user, "domain": "books", "item": "1"} for user in books_users[:8]]
    shutil.copyfile(model_file, "model.drip")
    assert drip("forget", "model.drip", "--users", path)[0] == 0
    reduced = driprec.load("model.drip")
    outputs = [
        model.audience("games", exclude=excluded, history=history),
        model.audience("games", exclude=path, users=books_users),
        read_output(drip("audience", model_file, "--domain", "games", "--exclude", path, "--control", 0.2)),
        reduced.audience("games", history=history),
        reduced.recommend(history=history, everyone=True, k=1),
        read_output(drip("recommend", "model.drip", "-k", 1)),
    ]
    for output in outputs:
        assert set(books_users) - set(output["user"]) == set(excluded)

    server_settings = ServerSettings(tmp_path / "model.drip")
    client = serve_in_thread(create_app(server_settings, ModelReloader(server_settings)))
    for user in excluded:
        assert user not in client.fetch_json("/explorer/users", {"text": user})["users"]
        assert client.fetch_json("/explorer/history", {"user": user})["count"] == 0
        assert client.fetch_items(user=user)[0]["basis"] == "fallback"
    assert "digests" not in json.dumps(client.fetch_json("/v1/model"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("gmes", "1"), "Did you mean 'games'"),
        (("games", "7.0"), "looks like '7'"),
        (("games", "007"), "looks like '7'"),
    ],
)
def test_misspelt_deny_row_returns_422(server, row, message):
    response = server.send_request("/v1/recommend", {"user": "u1", "deny": [{"domain": row[0], "item": row[1]}]})
    assert response.status == 422
    assert message in response.text

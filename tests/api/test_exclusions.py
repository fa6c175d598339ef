"""Opt-outs, deny lists and deletions either take effect or stop the command with status 2."""

import io
import signal
import subprocess
import sys
from pathlib import Path

import planted
import polars as pl
import pytest

import driprec
from driprec.api.exclusions import match_users
from driprec.errors import DataError
from driprec.runtime.hashed_ids import HashedIds

COMMANDS = {
    "audience": "audience model.drip --domain games --exclude list.csv",
    "forget": "forget model.drip --users list.csv",
    "fit": "fit log.csv --effort fast -o model.drip --exclude list.csv",
    "deny": "recommend model.drip --deny list.csv",
}
FIT = ("fit", "log.csv", "--effort", "fast")


@pytest.fixture(autouse=True)
def files(drip, model):
    planted.get_platform().events.drop("timestamp").write_csv("log.csv")
    model.save("model.drip")


def write_users(path, *ids):
    Path(path).write_text("\n".join(["user", *ids, ""]))
    return path


def read_stored_users(path="model.drip"):
    return set(driprec.load(path).state.users)


def read_output(text):
    return pl.read_csv(io.StringIO(text), infer_schema=False)


@pytest.mark.parametrize(
    "template",
    [
        "user_id,requested_by,scope\n{},customer,all\n{},customer,service\n{},support,all\n",
        "customer;source;note\n{};user;item\n{};member;domain\n{};app;title\n",
    ],
)
def test_values_that_resemble_column_names_do_not_hide_opt_outs(drip, template):
    users = planted.find_users_with("books")[:3]
    Path("list.csv").write_text(template.format(*users))
    invited = set(read_output(drip(*COMMANDS["audience"].split())[1])["user"])
    assert set(driprec.load("model.drip").audience("games")["user"]) - invited == set(users)
    assert "Forgot 3 user(s)" in drip(*COMMANDS["forget"].split())[1]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("content", [b"", b"\n", b"\xef\xbb\xbf", b" \r\n\r\n"])
def test_list_with_no_header_is_refused(drip, command, content):
    Path("list.csv").write_bytes(content)
    status, output, messages = drip(*COMMANDS[command].split())
    assert (status, output) == (2, "")
    assert "list.csv" in messages


@pytest.mark.parametrize("command", ["audience", "forget", "deny"])
def test_list_with_only_a_header_is_empty(drip, command):
    Path("list.csv").write_text("user,domain,item\n")
    assert drip(*COMMANDS[command].split())[0] == 0


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("user", ["NULL", r"\N", "7", "x7", "ann@example.com"])
def test_list_that_matches_no_user_is_refused_with_an_id_of_each_side(drip, command, user):
    Path("list.csv").write_text(f"user,domain,item\n{user},games,1\n")
    status, output, messages = drip(*COMMANDS[command].split())
    assert (status, output) == (2, "")
    assert f"it has {user!r}, and the known ids include 'u1'" in messages


@pytest.mark.parametrize("command", ["audience", "deny"])
def test_valid_file_does_not_hide_a_file_that_matches_nothing(drip, command):
    Path("list.csv").write_text("user,domain,item\nu1,games,1\n")
    Path("other.csv").write_text("user,domain,item\nu99999,games,1\n")
    arguments = COMMANDS[command].split()
    assert drip(*arguments, arguments[-2], "other.csv")[0] == 2


@pytest.mark.parametrize("command", COMMANDS)
def test_one_altered_id_among_valid_ones_is_refused(drip, command):
    Path("list.csv").write_text("user,domain,item\nu1,games,1\nU2,games,1\n")
    status, _, messages = drip(*COMMANDS[command].split())
    assert status == 2
    assert "'U2', which looks like 'u2'" in messages


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("games,1\ngames,2.0", "'2.0', which looks like '2'"),
        ("games,1\ngames,003", "'003', which looks like '3'"),
        ("games,99999", "it has '99999', and the known ids include '1'"),
        ("games,1\n,2", "empty"),
    ],
)
def test_deny_row_that_would_miss_its_item_is_refused(drip, rows, message):
    Path("list.csv").write_text(f"domain,item\n{rows}\n")
    status, _, messages = drip(*COMMANDS["deny"].split())
    assert status == 2
    assert message in messages


@pytest.mark.parametrize("spelling", ["1,002", "1.002", "1\xa0002", "01002", "1002.0", "\ufeff1002", "\uff11002"])
def test_id_that_an_export_reformatted_is_refused(spelling):
    with pytest.raises(DataError, match="looks like '1002'"):
        match_users(pl.Series(["7", spelling]), pl.Series(["1002", "7"]), HashedIds(), "exclude")


def test_deny_list_of_one_call_may_name_only_a_new_item(model):
    assert model.recommend(["u1"], deny=[{"domain": "games", "item": "99999"}]).equals(model.recommend(["u1"]))
    with pytest.raises(DataError, match="No id in `deny` matches"):
        model.recommend(["u1"], deny=[{"user": "NULL", "domain": "games", "item": "1"}])


def test_unmatched_rows_are_counted(drip):
    Path("list.csv").write_text("user,domain,item\nu1,games,1\nNULL,games,2\nNULL,games,3\n")
    assert "2 row(s) of the deny list match no user" in drip(*COMMANDS["deny"].split())[2]
    assert "1 of the 2 id(s) in --exclude match no user" in drip(*COMMANDS["audience"].split())[2]


@pytest.mark.parametrize("directory", ["client=acme", "service=recs/user=u5"])
def test_ancestor_directory_is_not_a_column_of_a_deny_list(drip, directory):
    Path(directory).mkdir(parents=True)
    Path(directory, "deny.csv").write_text("domain,item\ngames,1\n")
    lists = read_output(drip("recommend", "model.drip", "-k", 200, "--deny", f"{directory}/deny.csv")[1])
    assert set(lists.filter(item="1")["domain"]) == {"books", "films"}


def test_weekly_job_keeps_excluding_users_absent_from_the_log(drip):
    write_users("list.csv", "u99998", "u99999")
    assert [drip(*COMMANDS[command].split())[0] for command in ("fit", "audience", "forget")] == [0, 0, 0]


def test_forgotten_users_stay_out_of_fits_that_replace_or_compare(drip):
    assert drip("forget", "model.drip", "--users", write_users("list.csv", "u899", "u900"))[0] == 0
    expected = read_stored_users()
    assert drip(*FIT, "-o", "model.drip", "--no-users")[0] == 0
    assert drip(*FIT, "-o", "compared.drip", "--compare", "model.drip", "--allow-drop")[0] == 0
    assert read_stored_users("compared.drip") == expected
    Path("model.drip").write_bytes(Path("model.drip").read_bytes()[:-100])
    assert drip(*FIT, "-o", "model.drip", "--allow-drop")[0] == 0
    assert read_stored_users() == expected
    assert sum(domain.interactions for domain in driprec.load("model.drip").info.domains) == len(
        planted.get_platform().events.filter(pl.col("user").is_in(expected)).unique(["user", "domain", "item"])
    )
    assert b"u899" not in Path("model.drip").read_bytes()
    assert "Forgotten  2 users" in drip("info", "model.drip")[1]


def test_saving_over_a_model_keeps_the_forgotten_users_of_both(model):
    model.forget(["u899"]).save("model.drip")
    model.forget(["u900"]).save("model.drip")
    assert set(model.state.users) - read_stored_users() == {"u899", "u900"}
    refitted = driprec.fit("log.csv", effort="fast", compare=driprec.load("model.drip"))
    assert set(refitted.state.users) == read_stored_users()


def test_readmitted_user_returns_at_the_next_fit(drip):
    drip("forget", "model.drip", "--users", write_users("list.csv", "u899", "u900"))
    assert drip("forget", "model.drip", "--undo", "--users", write_users("list.csv", "u1"))[0] == 2
    assert (
        "Readmitted 1 user(s)" in drip("forget", "model.drip", "--undo", "--users", write_users("list.csv", "u900"))[1]
    )
    assert drip(*FIT, "-o", "model.drip")[0] == 0
    assert read_stored_users() & {"u899", "u900"} == {"u900"}


def test_history_does_not_bring_back_a_forgotten_user(model):
    first, second = planted.find_users_with("books")[:2]
    history = pl.concat([planted.get_user_rows(first), planted.get_user_rows(second)])
    reduced = model.without_users().forget([first])
    assert set(reduced.recommend(history=history)["user"]) == {second}
    assert reduced.audience("games", history=history)["user"].to_list() == [second]
    assert reduced.audience("games", history=history, users=[first, second])["user"].to_list() == [second]


def test_history_does_not_invite_a_user_whom_the_fit_excluded():
    user = planted.find_users_with("books")[0]
    model, history = driprec.fit("log.csv", effort="fast", exclude=[user]), planted.get_user_rows(user)
    assert user not in model.audience("games", history=history)["user"]
    assert user not in model.audience("games", history=history, users=[user, "u1"])["user"]
    assert user not in model.recommend(history=history, everyone=True, k=1)["user"]
    assert user in model.recommend(history=history, k=1)["user"]


def test_forget_removes_the_copy_of_a_killed_save(drip):
    script = (
        "import driprec, os, signal; os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL);"
        "driprec.load('model.drip').save('model.drip')"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    Path("log.csv").unlink()
    assert drip("forget", "model.drip", "--users", write_users("list.csv", "u899"))[0] == 0
    assert [path.name for path in Path().rglob("*") if path.is_file() and b"u899" in path.read_bytes()] == ["list.csv"]

import io
import shutil
import subprocess
import sys
from pathlib import Path

import planted
import polars as pl
import pytest

import driprec
from driprec.cli.output import export_rows, format_table


@pytest.fixture(autouse=True)
def files(drip, model):
    planted.get_platform().events.drop("timestamp").write_csv("log.csv")
    model.save("model.drip")


def test_help_does_not_import_numeric_libraries():
    script = "import sys, driprec.cli.app; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "polars", "numpy", "pydantic"} & set(loaded)


def test_inspect_counts_domains_and_their_overlap(drip):
    Path("small.csv").write_text("user,item,domain,event\na,1,x,buy\na,2,x,buy\na,1,y,view\nb,1,x,buy\n")
    status, output, _ = drip("inspect", "small.csv", "--tried-on", "buy")
    rows = [line.split() for line in output.splitlines()]
    assert status == 0
    assert ["x", "2", "2", "3", "75.000%", "1", "0"] in rows
    assert ["y", "1", "1", "1", "100.000%", "1", "2"] in rows
    assert ["x", "2", "1"] in rows
    assert "Too little overlap" in output


def test_fit_and_recommend_give_what_python_gives(drip, model):
    status, output, _ = drip("fit", "log.csv", "-o", "new.drip")
    assert status == 0
    assert "for popularity" in output
    status, output, messages = drip("recommend", "new.drip")
    assert pl.read_csv(io.StringIO(output), infer_schema=False)["item"].equals(model.recommend()["item"])
    assert "have tried every domain" in messages
    assert "\x1b" not in messages
    assert "log.csv" in drip("info", "new.drip")[1]


def test_options_reach_the_lists(drip, model):
    first, second = planted.find_users_with("books")[:2]
    Path("users.csv").write_text(f"Customer ID\n{second}\n")
    Path("deny.csv").write_text(f"user,domain,item\n,games,1\n{first},films,2\n")
    options = (
        "-k 6 --deny deny.csv --max-per-domain 4 --min-per-domain films=3 --weight games=9 --explain -o out.parquet"
    )
    assert drip("recommend", "model.drip", "--user", first, "--users", "users.csv", *options.split())[0] == 0
    rules = {"deny": "deny.csv", "max_per_domain": 4, "min_per_domain": {"films": 3}, "weights": {"games": 9}}
    assert pl.read_parquet("out.parquet").equals(model.recommend([first, second], k=6, explain=True, **rules))


@pytest.mark.parametrize("text", ["", "user\n"])
def test_empty_users_file_selects_no_user(drip, text):
    Path("users.csv").write_text(text)
    status, output, _ = drip("recommend", "model.drip", "--users", "users.csv")
    assert status == 0
    assert len(output.splitlines()) == 1


def test_a_terminal_gets_a_table_in_which_control_codes_and_markup_are_text(drip, monkeypatch):
    titles = planted.get_platform().items.with_columns(title=pl.lit("\x1b[2J[bold]x[/bold]"))
    driprec.fit(planted.get_log(), items=titles, effort="fast").save("model.drip")
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda stream: stream is sys.stdout, raising=False)
    _, output, messages = drip("recommend", "model.drip")
    assert r"\x1b[2J[bold]x[/bold]" in output
    assert "\x1b" not in output
    assert "first 200 rows" in messages


@pytest.mark.parametrize(
    ("text", "command", "message"),
    [
        ("", "fit missing.csv -o m", "missing.csv does not exist"),
        ("", "fit bad -o m", "empty"),
        ("user,item\na,1\n", "fit bad -o m", "no domain column"),
        ("user,item,domain\na,1,x\nb,1,x\n", "fit bad -o m", "only one domain"),
        ("user,item,domain\na,1,x\nb,1,y\n", "fit bad -o m", "overlap is 0"),
        ("user,item,domain\na,1,x\nb,1,y\n", "inspect bad", "--user-column"),
        ("user,item,domain\na,1,x\na,1,y\n", "evaluate bad", "too few"),
        ("", "fit log.csv -o m --min-item-rows 9999", "empties the domain 'books'"),
        ("", "fit log.csv -o m --effort high", "fast, default, best"),
        ("", "fit log.csv -o m --method als", "drip, drip-paper"),
        ("[drip]\nspeed = 1", "fit log.csv -o m --config bad", "Unknown setting 'speed'"),
        ("", "fit log.csv -o ./log.csv", "also an input"),
        ("", "fit log.csv -o nowhere/m", "does not exist"),
        ("notes", "fit log.csv -o bad", "not a driprec model"),
        ("nonsense", "recommend bad", "damaged"),
        ("nonsense", "info bad", "damaged"),
        ("", "recommend model.drip --domain toys", "books, films, games"),
        ("", "recommend model.drip --users - --history -", "only once"),
        ("", "recommend model.drip -o lists.txt", ".csv"),
        ("", "recommend model.drip --history log.csv -o log.csv", "also an input"),
        ("", "recommend model.drip --max-per-domain many", "--max-per-domain must be a number"),
        ("", "recommend model.drip --weight games=0", "--weight must be finite and above 0"),
        ("", "recommend model.drip -k 2 --min-per-domain 1", "exceeds -k=2. Decrease --min-per-domain or"),
        ("", "recommend model.drip --weight games=2 --weight Games=3", "--weight is given twice for Games"),
        ("", "audience model.drip --domain games --domain films", "--domain takes one value, but is given 2 times"),
        ("", "recommend model.drip -o a.csv --output=b.csv", "-o takes one value"),
        ("", "fit log.csv -o m --seed 1 --seed 2", "--seed takes one value"),
        ("", "serve missing.drip --explorer --no-explorer", "--explorer takes one value"),
        ("", "audience model.drip --domain games --control 10", "share"),
        ("", "audience model.drip --domain games --exclude missing", "does not exist"),
    ],
)
def test_invalid_command_exits_2_with_its_cause_and_changes_no_file(drip, text, command, message):
    Path("bad").write_text(text)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, messages = drip(*command.split())
    assert status == 2
    assert message in messages
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_interrupted_export_keeps_the_previous_file():
    def generate_frames():
        yield pl.DataFrame({"user": ["u1"]})
        raise KeyboardInterrupt

    Path("lists.csv").write_text("previous")
    with pytest.raises(KeyboardInterrupt):
        export_rows(generate_frames(), Path("lists.csv"))
    assert Path("lists.csv").read_text() == "previous"
    assert len(list(Path().iterdir())) == 3


def test_format_table_aligns_wide_characters_and_never_wraps():
    text = format_table(["id", "count", "title"], [("本", 1234, "a " * 200 + ":smile:"), ("[b]x", None, "")])
    assert text.splitlines() == [
        "id    count  title",
        "----  -----  " + "-" * 407,
        "本    1,234  " + "a " * 200 + ":smile:",
        "[b]x",
    ]


@pytest.mark.parametrize("fault", ["half of a domain", "a whole domain", "scrambled items"])
def test_a_sharp_drop_is_refused_and_leaves_the_old_model(drip, fault):
    events, old = planted.get_platform().events.drop("timestamp"), Path("model.drip").read_bytes()
    is_games = pl.col("domain") == "games"
    broken, named = {
        "half of a domain": (
            events.filter(~is_games | (pl.int_range(pl.len()) < pl.len() // 2)),
            "users in games fell",
        ),
        "a whole domain": (events.filter(~is_games), "in games fell from"),
        "scrambled items": (events.with_columns(pl.col("item").shuffle(0)), "validation NDCG@20 fell"),
    }[fault]
    broken.write_csv("broken.csv")
    for target in (["-o", "model.drip"], ["-o", "other.drip", "--compare", "model.drip"]):
        status, _, messages = drip("fit", "broken.csv", "--effort", "fast", *target)
        assert status == 2
        assert named in messages
        assert "--allow-drop" in messages
    assert Path("model.drip").read_bytes() == old
    assert not Path("other.drip").exists()
    assert drip("fit", "broken.csv", "--effort", "fast", "-o", "model.drip", "--allow-drop")[0] == 0


def test_a_stale_export_that_would_make_customers_lapse_is_refused(drip):
    events = planted.get_timed_platform().events
    events.write_csv("whole.csv")
    events.filter((pl.col("domain") != "games") | (pl.col("timestamp") < 1_765_600_000)).write_csv("stale.csv")
    options = ("--lapsed-after", "14d", "--effort", "fast", "-o", "lapsing.drip")
    assert drip("fit", "whole.csv", *options)[0] == 0
    status, _, messages = drip("fit", "stale.csv", *options)
    assert status == 2
    assert "count as having tried games fell" in messages


def test_an_ordinary_retraining_passes_and_may_store_no_users(drip):
    assert drip("fit", "log.csv", "-o", "model.drip", "--seed", "5", "--no-users")[0] == 0
    assert driprec.load("model.drip").info.users == 0


def test_forget_rewrites_the_file(drip):
    Path("gone.csv").write_text("user\nu899\nnever there\n")
    status, output, messages = drip("forget", "model.drip", "--users", "gone.csv")
    assert status == 0
    assert "Forgot 1 user" in output
    assert "1 of the 2 id(s) in --users" in messages
    assert b"u899" not in Path("model.drip").read_bytes()


def test_the_demo_never_replaces_files_that_are_not_its_own(drip):
    shutil.copy("log.csv", "events.csv")
    status, _, messages = drip("demo", "-o", ".")
    assert status == 2
    assert "not from a demo" in messages


def test_module_entry_point_equals_drip_command(drip):
    process = subprocess.run([sys.executable, "-m", "driprec", "--help"], capture_output=True, text=True, check=True)
    assert process.stdout.split() == drip("--help")[1].split()


@pytest.mark.parametrize(("encoding", "expected"), [("ascii", r"B\xfccher"), ("cp1252", r"\u97f3\u697d")])
def test_terminal_that_cannot_encode_a_domain_gets_escapes(drip, monkeypatch, encoding, expected):
    Path("small.csv").write_text("user,item,domain\na,1,Bücher\na,1,音楽\n", "utf-8")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), encoding, write_through=True))
        assert drip("inspect", "small.csv")[0] == 0
    assert expected in terminal.buffer.getvalue().decode(encoding)


def test_outputs_keep_the_spelling_of_domains(drip):
    events = planted.get_platform().events.drop("timestamp")
    events.with_columns(pl.col("domain").replace("games", "Toys & Games")).write_csv("log.csv")
    Path("items.csv").write_text("domain,item,title\ntoys & games,1,Dice\nPodCasts,p1,Pilot\n")
    assert drip("fit", "log.csv", "--items", "items.csv", "--effort", "fast", "-o", "new.drip")[0] == 0
    output = drip("recommend", "new.drip", "--user", "unknown", "-k", 999, "--weight", "TOYS & GAMES=2")[1]
    titled = pl.read_csv(io.StringIO(output), infer_schema=False).drop_nulls("title")
    assert set(titled.select("domain", "title").rows()) == {("Toys & Games", "Dice"), ("PodCasts", "Pilot")}

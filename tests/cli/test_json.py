"""Every command's --json output has the fields, types and error codes that docs/scripting.md lists."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import planted
import polars as pl
import pytest

import driprec
from driprec.cli.app import app
from driprec.cli.output import CommandResult, invocation, print_result
from driprec.datasets.amazon import RECIPES
from driprec.errors import DataError

PAGE = (Path(__file__).parents[2] / "docs/scripting.md").read_text().split("\n## ")[1]
CODES = re.findall(r"^\| `(\w+)` \|.*\d \|$", PAGE, re.MULTILINE)
TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
COMMANDS = [command.callback.__name__ for command in app.registered_commands]
MEASURED = "campaign.csv events.csv --since 2025-07-01"
VALID_COMMANDS = [
    "inspect events.csv",
    "fit small.csv --effort fast --items items.csv --text-column cluster --user-features users.csv -o new.drip",
    "info model.drip",
    "forget model.drip --users campaign.csv",
    "recommend model.drip -k 2",
    "recommend model.drip --user u1 --explain -o lists.csv",
    "paths events.csv",
    "paths small.csv -o paths.html",
    "audience model.drip --domain games -n 5 --control 0.5",
    "plan model.drip --budget games=50 --budget books=50 -o plan.csv",
    f"measure {MEASURED} -o measurement.csv",
    f"uplift {MEASURED} -o uplift.json",
    "evaluate events.csv --method popularity --split-at 2025-07-01",
    "evaluate small.csv --method popularity --launch games --launch-users 20 --items items.csv",
    "tune small.csv --method item-knn --trials 1 -o tuned.toml",
    "amazon p2 --from . -o amazon.csv",
    "demo",
]
INVALID_COMMANDS = {
    "inspect missing.csv": "file_error",
    "inspect campaign.csv": "invalid_data",
    "fit small.csv -o new.drip --seed 1 --seed 2": "invalid_parameter",
    "fit small.csv -o new.drip --seed x": "invalid_usage",
    "info events.csv": "invalid_model_file",
    "forget model.drip": "invalid_usage",
    "recommend model.drip --domain toys": "invalid_parameter",
    "recommend model.drip -o campaign.csv": "file_error",
    "paths events.csv --horizon 0d": "invalid_parameter",
    "audience model.drip --domain games --control 2": "invalid_parameter",
    "plan model.drip --budget games=0": "invalid_parameter",
    f"measure {MEASURED} --control 0.1": "check_failed",
    "uplift campaign.csv small.csv --since 2025-07-01 -o uplift.json": "insufficient_data",
    "evaluate events.csv --method unknown": "invalid_parameter",
    "tune small.csv --method unknown -o tuned.toml": "invalid_parameter",
    "amazon p1 --from . -o amazon.csv": "file_error",
    "demo -o .": "file_error",
    "serve missing.drip": "file_error",
    "unknown": "invalid_usage",
    "": "invalid_usage",
}


def read_documented_fields(command):
    """Map each field of `command` to its documented types and meaning."""
    sections = [text for text in PAGE.split("\n### ") if re.match(rf"Every command|.*`{command}`", text)]
    rows = re.findall(rf"^\| (.*) \| ((?:{'|'.join(TYPES)})[a-z, ]*) \| (.*) \|$", "\n".join(sections), re.MULTILINE)
    return {name.strip("`"): (types.split(", "), text) for names, types, text in rows for name in names.split(", ")}


def parse_output(command, output):
    """Return the one object of `output`, after checking it against the docs."""
    assert output.isascii()
    assert output.count("\n") == 1
    fields, documented = json.loads(output, parse_constant=pytest.fail), read_documented_fields(command)
    assert set(fields) <= set(documented)
    if "error" in fields:
        assert fields["error"]["code"] in CODES
    else:
        assert set(fields) >= {name for name, (types, _) in documented.items() if "optional" not in types}
    for name, value in fields.items():
        types, meaning = documented[name]
        assert type(value) is TYPES[types[0]] or (value is None and "null" in types), name
        meaning += documented["total"][1] if "like `total`" in meaning else ""
        for record in (value if isinstance(value, list) else [value])[:3]:
            if isinstance(record, dict) and not re.search("keys depend|for each row", meaning):
                assert set(record) <= set(re.findall(r"`(\w+)`", meaning)), name
    return fields


@pytest.fixture
def run_json(drip, timed_model):
    events = planted.get_timed_platform().events
    events.write_csv("events.csv")
    planted.get_platform().events.drop("timestamp").write_csv("small.csv")
    planted.get_platform().items.write_csv("items.csv"), planted.get_platform().users.write_csv("users.csv")
    timed_model.save("model.drip")
    # Each user who lacked games on 2025-07-01 is in one of two equal groups.
    past = events.filter(pl.col("timestamp") < 1_751_328_000)
    users = past.join(past.filter(domain="games"), "user", "anti").select(pl.col("user").unique().sort())
    groups = pl.Series(["treatment", "control"] * len(users))[: len(users)]
    users.with_columns(group=groups, domain=pl.lit("games")).write_csv("campaign.csv")

    def run_command(command):
        status, output, errors = drip(*command.split(), "--json")
        assert "\x1b" not in errors
        return status, parse_output(command.partition(" ")[0], output)

    return run_command


def test_cases_and_docs_cover_every_command_and_code():
    assert {command.split()[0] for command in [*VALID_COMMANDS, "serve"]} == set(COMMANDS)
    assert {command.partition(" ")[0] for command in INVALID_COMMANDS} >= set(COMMANDS)
    assert {error.code for error in driprec.DripError.__subclasses__()} <= set(CODES)


@pytest.mark.parametrize("command", VALID_COMMANDS)
def test_valid_command_prints_its_documented_fields(run_json, command):
    if command.startswith("amazon"):
        ratings = "".join(f"u{user},i{item},5,1400000000\n" for user in range(12) for item in range(12))
        for category, *_ in RECIPES["p2"].domains.values():
            Path(f"ratings_{category}.csv").write_text(ratings)
    status, fields = run_json(command)
    assert (status, fields.get("error")) == (0, None)
    assert Path(fields.get("output") or ".").exists()


@pytest.mark.parametrize(("command", "code"), INVALID_COMMANDS.items())
def test_invalid_command_prints_an_error_object(run_json, command, code):
    status, fields = run_json(command)
    assert (status, fields["error"]["code"]) == (2, code)


def test_json_and_text_have_the_same_content(run_json, drip):
    _, fields = run_json("recommend model.drip -k 2")
    _, output, errors = drip("recommend", "model.drip", "-k", 2)
    expected = pl.read_csv(output.encode(), infer_schema=False).select("user", "domain", "item")
    assert pl.DataFrame(fields["rows"]).select(expected.columns).equals(expected)
    assert fields["warnings"] == errors.splitlines()
    for command in ("plan model.drip --budget games=99999", f"measure {MEASURED}"):
        assert run_json(command)[1]["summary"] in drip(*command.split())[2]


def test_error_names_the_flag_and_the_keyword(run_json):
    error = run_json("plan model.drip --budget games=5 --max-messages 0")[1]["error"]
    assert (error["message"].split()[0], error["parameter"]) == ("--max-messages", "max_messages")


def test_inspect_keeps_its_counts_when_the_log_cannot_be_fitted(run_json):
    Path("disjoint.csv").write_text("user,item,domain\na,1,Bücher\nb,1,y\n", "utf-8")
    status, fields = run_json("inspect disjoint.csv")
    assert (status, fields["error"]["code"], fields["overlap"]) == (2, "insufficient_data", [[1, 0], [0, 1]])
    assert fields["domains"][0]["domain"] == "Bücher"


@pytest.mark.parametrize("command", ["--version", "evaluate --list-methods"])
def test_eager_options_print_json(drip, command):
    status, output, _ = drip("--json", *command.split())
    assert status == 0
    assert parse_output(command, output)["warnings"] == []


def test_error_among_the_rows_prints_no_partial_object(capsys, monkeypatch):
    def generate_frames():
        yield pl.DataFrame({"score": [float("nan")]})
        raise DataError("the second batch is invalid")

    monkeypatch.setattr(invocation, "json_stream", sys.stdout)
    with pytest.raises(DataError):
        print_result(CommandResult({"rows": generate_frames()}))
    print_result(CommandResult({"rows": [next(generate_frames()), pl.DataFrame()]}))
    assert json.loads(capsys.readouterr().out)["rows"] == [{"score": None}]


@pytest.mark.parametrize(("failure", "code"), [(KeyboardInterrupt, "interrupted"), (KeyError, "internal_error")])
def test_unexpected_failure_and_stray_prints_leave_one_object(drip, capsys, monkeypatch, failure, code):
    def fail_inspection(data, **reading):
        print("from a library")
        raise failure

    monkeypatch.setattr(driprec, "inspect_log", fail_inspection)
    try:
        output = drip("inspect", "events.csv", "--json")[1]
    except KeyError:
        output = capsys.readouterr().out
    assert parse_output("inspect", output)["error"]["code"] == code


def test_serve_prints_its_url_once(run_json):
    command = [sys.executable, "-m", "driprec", "serve", "model.drip", "--port", "0", "--reports", ".", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        select.select([process.stdout], [], [], 120)
        process.send_signal(signal.SIGTERM)
        output = process.stdout.read()
    assert re.fullmatch(r"http://127\.0\.0\.1:[1-9]\d*", parse_output("serve", output)["url"])


def test_terminal_gets_progress_and_standard_output_only_the_object(run_json):
    controller, terminal = pty.openpty()
    command = [sys.executable, "-m", "driprec", "uplift", *MEASURED.split(), "-o", "uplift.json", "--json"]
    screen, environment = b"", os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, text=True, env=environment) as process:
        os.close(terminal)
        with os.fdopen(controller, "rb", buffering=0) as reader, suppress(OSError):  # Linux raises EIO at the end
            while chunk := reader.read(4096):
                screen += chunk
        assert "error" not in parse_output("uplift", process.stdout.read())
    assert b"drip uplift" in screen
    assert b"Learning uplift" in screen

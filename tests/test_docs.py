"""The examples in the README and the guides run on the demo's data, and print what the pages show.

A page may show an excerpt of a command's output, and values that depend on training may differ.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("guide", "data", "campaigns", "operations", "launch", "scripting")),
]
NUMBER = r"\b[\da-f]{12}\b|[-+−]?\d(?:[\d,]*\d)?(?:\.\d+)?(?:e[-+]\d+)?%?[*†]*"
# These commands use no model, so their numbers must be equal too.
EXACT_COMMANDS = ("drip inspect", "drip paths", "python")


def normalize_line(line, is_exact):
    return " ".join(re.sub(r"-{2,}", "--", line if is_exact else re.sub(NUMBER, "#", line)).split())


def count_cells(line):
    return len(re.split(r" {2,}" if "  " in line else ",", line.strip()))


def find_missing_lines(expected_lines, output, is_exact):
    """Return the lines that `output` lacks. Unless `is_exact`, a table or CSV row only needs its number of cells."""
    printed = {normalize_line(line, is_exact) for line in output.splitlines()}
    cell_counts, missing, is_in_table = set(map(count_cells, output.splitlines())), [], False
    for line in expected_lines:
        is_in_table = is_in_table and count_cells(line) > 1 and not line.endswith((".", ":"))
        is_similar_row = is_in_table and not is_exact and count_cells(line) in cell_counts
        if line.strip() not in ("", "...") and normalize_line(line, is_exact) not in printed and not is_similar_row:
            missing.append(line)
        is_in_table = is_in_table or bool(re.fullmatch(r"[- ]{4,}|\w+(,\w+)+", line))  # the end of a header
    return missing


@pytest.mark.parametrize(
    ("line", "is_exact", "is_found"),
    [
        ("Wrote 2,500 rows.", False, True),
        ("Wrote 2,500 rows.", True, False),
        ("Saved 3 rows.", False, False),
        ("name  rank", False, False),
        ("name  score\n----  -----\nals   +1.5%†", False, True),
        ("name  score\n----  -----\nals  1  0.15", False, False),
    ],
)
def test_the_comparison_ignores_only_what_training_changes(line, is_exact, is_found):
    output = "name   score\n----  ------\ndrip  0.2500\nWrote 3 rows."
    assert (not find_missing_lines(line.splitlines(), output, is_exact)) == is_found


def run_command(command, directory):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.run(command, cwd=directory, env=ENVIRONMENT, text=True, check=False, **streams)
    assert process.returncode == 0, f"{command[-1]}\n{process.stdout}"
    return process.stdout


def run_example(command, directory, drip):
    """A command that needs no shell runs in this process, which saves importing PyTorch each time."""
    if not command.startswith("drip ") or re.search(r"[|<>$]", command):
        return run_command(["bash", "-euc", command], directory)
    status, output, messages = drip(*shlex.split(command.replace("\\\n", ""), comments=True)[1:])
    assert not status, f"{command}\n{messages}"
    return output + messages


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    assert "generated" in run_command(["drip", "demo"], directory)
    return directory / "drip-demo"


@pytest.mark.parametrize("page", PAGES)
def test_a_page_prints_what_it_shows(page, demo_directory, tmp_path, drip, monkeypatch):
    directory, mismatches = shutil.copytree(demo_directory, tmp_path / "drip-demo"), []
    blocks = re.findall(r"```(console|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    monkeypatch.chdir(directory)
    for language, block in blocks:
        if language == "python":
            run_command([sys.executable, "-c", block], directory)
            continue
        for command, expected in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
            output = run_example(command, directory, drip)
            if missing := find_missing_lines(expected.splitlines(), output, command.startswith(EXACT_COMMANDS)):
                mismatches.append("\n".join([f"$ {command}", "Only on the page:", *missing, "Printed:", output]))
    assert not mismatches, "\n".join(mismatches)

"""Inference on the CPU never imports PyTorch. tests/server/test_safety.py checks the same of a running server."""

import subprocess
import sys
from pathlib import Path

SCRIPT = """
import os, shutil, sys, tempfile
import driprec
from driprec.cli.app import main

for source in sys.argv[1:]:
    os.chdir(tempfile.mkdtemp(dir="."))
    shutil.copyfile(source, "model.drip")
    driprec.load("model.drip").recommend(history=[{"domain": "books", "item": "1"}], explain=True)
    for command in (
        "recommend model.drip -o lists.parquet",
        "audience model.drip --domain games -n 5 -o audience.csv",
        "plan model.drip --budget games=5 --budget films=5 -o plan.csv",
        "info model.drip",
        "forget model.drip --users audience.csv",
    ):
        try:
            main(command.split())
        except SystemExit as stop:
            assert stop.code == 0, command
assert "torch" not in sys.modules
"""


def test_inference_commands_do_not_import_pytorch(timed_model, tmp_path):
    timed_model.save(tmp_path / "current.drip")
    formats = Path(__file__).parents[1] / "runtime" / "formats"
    command = [
        sys.executable,
        "-c",
        SCRIPT,
        tmp_path / "current.drip",
        formats / "v1-drip.drip",
        formats / "v1-drip-paper.drip",
    ]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

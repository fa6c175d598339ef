"""Generated requests, valid and not, against the published schema."""

import subprocess
import sys


def test_schemathesis_finds_no_server_error(server, tmp_path):
    checks = "not_a_server_error,response_schema_conformance,status_code_conformance"
    options = ["--seed", "0", "--max-examples", "25", "--phases", "coverage,fuzzing", "--checks", checks]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Tested: 16" in result.stdout

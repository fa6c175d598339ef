import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture(scope="session")
def postgres():
    """Start a PostgreSQL server on the loopback interface, and yield its URL."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not found:
        pytest.skip("PostgreSQL is not installed")
    binaries = found[-1].parent
    # PostgreSQL does not run as root.
    owner = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
    account = {"user": owner.pw_uid, "group": owner.pw_gid, "extra_groups": []} if owner else {}
    directory = Path(tempfile.mkdtemp())
    if owner:
        os.chown(directory, owner.pw_uid, owner.pw_gid)
    (directory / "password").write_text("s3cret@word")
    (directory / "password").chmod(0o644)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def run_program(program, *arguments):
        subprocess.run([binaries / program, "-D", "data", *arguments], cwd=directory, check=True, **account)

    try:
        run_program(
            "initdb", "-U", "ann", "--pwfile=password", "--auth=scram-sha-256", "--no-sync", "--no-locale", "-E", "UTF8"
        )
        settings = f"-p {port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' -c fsync=off"
        run_program("pg_ctl", "-l", "log", "-o", settings, "-w", "start")
        yield f"postgresql://ann:s3cret%40word@127.0.0.1:{port}/postgres"
        run_program("pg_ctl", "-m", "immediate", "stop")
    finally:
        shutil.rmtree(directory)

import subprocess
import sys

import pytest

from driprec.io.files import write_atomically, write_text

KILLED_WRITER = """
import os, pathlib, signal
from driprec.io.files import write_atomically
with write_atomically(pathlib.Path("model.drip")) as path:
    path.write_text("complete copy")
    path.with_name(".tmp123").write_text("a library's own temporary file")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_next_write_removes_the_copies_of_killed_writers(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_WRITER], cwd=tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*.drip") if path.is_file()] == ["complete copy"]
    (tmp_path / ".0123abcd.model.drip").write_text("copy left by version 0.1")
    (tmp_path / ".backup.model.drip").write_text("the user's own file")
    write_text(tmp_path / "model.drip", "new")
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".backup.model.drip", "model.drip"]


def test_concurrent_writer_keeps_its_copy(tmp_path):
    with write_atomically(target := tmp_path / "model.drip") as path:
        path.write_text("outer")
        write_text(target, "inner")
    assert target.read_text() == "outer"


@pytest.mark.parametrize(("private", "expected_mode"), [(False, 0o640), (True, 0o600)])
def test_replacement_keeps_symbolic_link_and_mode(tmp_path, write_file, private, expected_mode):
    (target := write_file("old")).chmod(0o640)
    (link := tmp_path / "link").symlink_to(target)
    with write_atomically(link, private) as path:
        path.write_text("new")
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", expected_mode)

"""Atomic file output."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from driprec.errors import FileError

_LOCK_NAME = ".lock"


@contextmanager
def write_atomically(target: Path, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `target` if the block succeeds. A `private` file has mode 600."""
    check_output(target)
    resolved = target.resolve()  # a symbolic link keeps pointing at the new file
    with translate_write_errors(target), create_staging_directory(resolved) as directory:
        temporary_path = directory / f"new{resolved.suffix}"
        temporary_path.touch(0o600 if private else 0o666)
        mode = (resolved if resolved.exists() and not private else temporary_path).stat().st_mode
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.chmod(mode)
        temporary_path.replace(resolved)


@contextmanager
def create_staging_directory(target: Path) -> Iterator[Path]:
    """Yield a private directory beside `target`, locked while this process uses it, and remove it afterwards."""
    from filelock import FileLock

    remove_stale_copies(target)
    directory = target.with_name(f".{secrets.token_hex(4)}.{target.name[:100]}")
    directory.mkdir(0o700)
    try:
        with FileLock(directory / _LOCK_NAME):
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def remove_stale_copies(target: Path) -> None:
    """Remove the temporary copies of `target` that killed processes left. The kernel has released their locks."""
    from filelock import FileLock, Timeout

    resolved = target.resolve()
    for path in resolved.parent.glob(f".{'[0-9a-f]' * 8}.{glob.escape(resolved.name[:100])}"):
        # A lock that is held belongs to a running writer, and an inaccessible copy to another user.
        with suppress(Timeout, FileNotFoundError, PermissionError):
            if path.is_symlink() or not path.is_dir():
                path.unlink()
            else:
                with FileLock(path / _LOCK_NAME, blocking=False):
                    shutil.rmtree(path, ignore_errors=True)


@contextmanager
def translate_write_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(
            f"Cannot write {target}: {error.strerror or error}. Check the disk space and the directory's permissions."
        ) from error


def check_output(target: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise if `target` cannot be written, or is one of `inputs`."""
    if target.exists() and not target.is_file():
        raise FileError(f"{target} is not a regular file. Give a file name as the output.")
    if not target.parent.is_dir():
        raise FileError(f"The directory {target.parent} does not exist. Create it, or choose another output.")
    if is_same_file_as_any(target, inputs):
        raise FileError(f"{target} is also an input, and writing would destroy it. Choose another output.")


def is_same_file_as_any(target: Path, files: Iterable[Path]) -> bool:
    return target.exists() and any(file.exists() and target.samefile(file) for file in files)


def write_text(target: Path, text: str) -> None:
    with write_atomically(target) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def get_descriptor_path(file: IO[bytes]) -> Path:
    """Return a path that opens `file`, even if it has no directory entry."""
    return Path(f"/dev/fd/{file.fileno()}")


def make_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"Cannot create the directory {directory}: {error.strerror}. Choose another output.") from error

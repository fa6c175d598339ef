"""Writes a table atomically as a directory of Parquet files."""

import re
import secrets
from collections.abc import Iterable
from pathlib import Path

import polars as pl

from driprec.errors import FileError
from driprec.io.files import check_output, create_staging_directory, translate_write_errors, write_text
from driprec.io.writer import write_table

SUCCESS_MARKER = "_SUCCESS"
"""Spark and similar systems wait for this file. It is empty, because Polars reads every non-empty file."""
PART_ROWS = 1_000_000
_EXPORTED_FILE = re.compile(rf"drip-\d{{6,}}\.parquet|{SUCCESS_MARKER}")


def check_output_directory(target: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise unless `target` is absent, a file or an earlier export."""
    if not target.is_dir():
        check_output(target, inputs)
    elif any(target.resolve() in file.resolve().parents for file in inputs):
        raise FileError(f"{target} is also an input, and writing would destroy it. Choose another output.")
    elif target.resolve() == Path.cwd() or target.resolve().is_mount():
        raise FileError(f"{target} is the current directory or a mount point. Give a directory inside it.")
    elif others := [path.name for path in target.iterdir() if not _EXPORTED_FILE.fullmatch(path.name)]:
        raise FileError(f"{target} contains {others[0]!r}, which is not from an export. Choose another output.")


def write_parts(frames: Iterable[pl.DataFrame], target: Path, part_rows: int = PART_ROWS) -> None:
    resolved, size = target.resolve(), part_rows
    parts = (frame[start : start + size] for frame in frames for start in range(0, len(frame) or 1, size))
    with translate_write_errors(target), create_staging_directory(resolved) as directory:
        (export := directory / "new").mkdir()
        for number, part in enumerate(parts):
            write_table(part, export / f"drip-{number:06}.parquet")
        write_text(export / SUCCESS_MARKER, "")
        try:
            check_output_directory(target)  # it may have changed during a long export
            with translate_write_errors(target):
                _replace_directory(export, resolved, directory / "old")
        except FileError as error:
            kept = export.rename(resolved.with_name(f"{resolved.name}.{secrets.token_hex(4)}"))
            raise FileError(f"{error} The complete export is in {kept}.") from None


def _replace_directory(source: Path, target: Path, backup: Path) -> None:
    """A non-empty directory cannot be replaced by one rename, so `target` is briefly absent."""
    try:
        if target.is_dir():
            source.chmod(target.stat().st_mode)
        if target.exists():
            target.rename(backup)
        source.rename(target)
    finally:
        if backup.exists() and not target.exists():
            backup.rename(target)

"""Writes a table as CSV, Parquet, JSON lines or Excel, one frame at a time."""

import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from driprec.errors import LimitError, ParameterError, import_extra
from driprec.io.files import write_atomically
from driprec.io.formulas import escape_formulas
from driprec.utils.text import escape_controls

MAX_SHEET_ROWS = 1_048_575
_MAX_CELL_CHARACTERS = 32_767


def check_format(target: Path | None) -> None:
    """Raise if the format of `target` is unknown, or needs an extra that is not installed."""
    if target is None:
        return
    if target.suffix.lower() not in _WRITERS:
        raise ParameterError(
            f"Unknown output format of {escape_controls(str(target))}. Use one of the suffixes {', '.join(_WRITERS)}.",
            "output",
            str(target),
        )
    if target.suffix.lower() == ".xlsx":
        import_extra("xlsxwriter", "excel")


def write_table(frames: pl.DataFrame | Iterable[pl.DataFrame], target: Path | None) -> None:
    """Write in the format of the target's suffix. With no target, write CSV to standard output."""
    check_format(target)
    if isinstance(frames, pl.DataFrame):
        frames = [frames]
    if target is None:
        sys.stdout.flush()
        for text in _format_csv(frames):
            # Bytes where possible, so that the output is UTF-8 whatever the locale.
            if hasattr(sys.stdout, "buffer"):
                sys.stdout.buffer.write(text.encode())
            else:
                sys.stdout.write(text)
        sys.stdout.flush()
        return
    with write_atomically(target) as temporary_path:
        _WRITERS[target.suffix.lower()](frames, temporary_path)


def _format_csv(frames: Iterable[pl.DataFrame]) -> Iterator[str]:
    for index, frame in enumerate(frames):
        if index == 0:
            header = pl.DataFrame({"name": frame.columns}).select(escape_formulas(pl.first(), "name"))
            yield header.transpose().write_csv(include_header=False)
        columns = enumerate(frame.schema.items())
        texts = {name: pl.nth(i) for i, (name, dtype) in columns if dtype in (pl.String, pl.Categorical, pl.Enum)}
        escaped = frame.with_columns(escape_formulas(text.cast(pl.String), name) for name, text in texts.items())
        yield escaped.write_csv(include_header=False)


def _write_csv(frames: Iterable[pl.DataFrame], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(_format_csv(frames))


def _write_json_lines(frames: Iterable[pl.DataFrame], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(frame.write_ndjson() for frame in frames)


def _write_parquet(frames: Iterable[pl.DataFrame], path: Path) -> None:
    # Polars cannot append to a file, and would run the caller's generator in a thread of its own.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as directory:
        parts = []
        for index, frame in enumerate(frames):
            parts.append(Path(directory, f"{index}.parquet"))
            with _translate_polars_errors():
                frame.write_parquet(parts[-1], compression="lz4")
        with _translate_polars_errors():
            pl.scan_parquet(parts, glob=False, hive_partitioning=False).sink_parquet(path)


@contextmanager
def _translate_polars_errors() -> Iterator[None]:
    """Polars reports a full disk as a ComputeError."""
    try:
        yield
    except pl.exceptions.ComputeError as error:
        raise OSError(str(error)) from error


def _write_workbook(frames: Iterable[pl.DataFrame], path: Path) -> None:
    excel = import_extra("xlsxwriter", "excel")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as directory:
        settings = {"constant_memory": True, "tmpdir": directory, "nan_inf_to_errors": True, "use_zip64": True}
        workbook = excel.Workbook(
            path, settings | {"default_date_format": "yyyy-mm-dd hh:mm:ss", "remove_timezone": True}
        )
        sheet = workbook.add_worksheet()
        sheet.add_write_handler(str, _write_text_cell)
        sheet.freeze_panes(1, 0)
        row_count = 0
        with sheet.row_data_fh:  # otherwise it remains open after an exception
            for index, frame in enumerate(frames):
                if row_count + len(frame) > MAX_SHEET_ROWS:
                    raise LimitError(
                        f"A sheet can contain at most {MAX_SHEET_ROWS:,} rows. Write .csv or .parquet instead."
                    )
                if index == 0:
                    sheet.write_row(0, 0, frame.columns)
                for row in frame.iter_rows():
                    row_count += 1
                    sheet.write_row(row_count, 0, row)
            try:
                workbook.close()
            except excel.exceptions.FileCreateError as error:
                raise OSError(str(error)) from error


def _write_text_cell(sheet: Any, row: int, column: int, text: str, *_: object) -> int:
    """Write a text cell, never a formula, a link or a number."""
    if len(text) > _MAX_CELL_CHARACTERS:
        raise LimitError(
            f"A cell can contain at most {_MAX_CELL_CHARACTERS:,} characters. Write .csv or .parquet instead."
        )
    if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would copy this into the file as markup
        return sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:])
    return sheet.write_string(row, column, text)


_WRITERS = {".csv": _write_csv, ".parquet": _write_parquet, ".jsonl": _write_json_lines, ".xlsx": _write_workbook}

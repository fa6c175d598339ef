"""A command's result as text or JSON. Control codes and markup in users' text are printed, never interpreted."""

import json
import logging
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import TYPE_CHECKING, Any, TextIO

from driprec.errors import DripError
from driprec.reporting.result import format_cell
from driprec.utils.progress import get_error_console
from driprec.utils.text import escape_controls

if TYPE_CHECKING:
    import polars as pl

_TERMINAL_ROWS = 200
_MAX_BUFFERED_BYTES = 2**25


@dataclass(frozen=True)
class CommandResult:
    fields: Mapping[str, Any]
    """The JSON object. Its `rows`, if any, are frames."""
    stdout: str | Iterable[pl.DataFrame] = ""
    """Without --json. Frames are printed as a table on a terminal, and as CSV elsewhere."""
    stderr: str = ""
    """Without --json."""
    error: DripError | None = None
    """Gives exit status 2, after the partial result is printed."""


class _Invocation:
    """The state of the running command."""

    def __init__(self) -> None:
        self.clear_state()

    def clear_state(self) -> None:
        self.flags: dict[str, str] = {}
        """The flag of each parameter."""
        self.json_stream: TextIO | None = None
        """Standard output, from --json until the one object is printed."""
        self.warnings: list[str] = []


invocation = _Invocation()


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_stderr(record.getMessage())
        if invocation.json_stream and record.levelno >= logging.WARNING:
            invocation.warnings.append(format_flags(record.getMessage()))


def print_result(result: CommandResult) -> None:
    error = result.error
    if invocation.json_stream and error:
        print_json_error(error.code, str(error), error.parameter, result.fields)
    elif invocation.json_stream:
        _print_json(result.fields)
    else:
        if not isinstance(result.stdout, str):
            _print_frames(result.stdout)
        elif result.stdout:
            print_stdout(result.stdout)
        if result.stderr:
            print_stderr(result.stderr)
    if error:
        print_stderr(f"Error: {error}")
        sys.exit(2)


def print_json_error(code: str, message: str, parameter: str | None = None, fields: Mapping[str, Any] = {}) -> None:
    with suppress(OSError):  # the error may be that standard output is not writable
        _print_json({"error": {"code": code, "message": format_flags(message), "parameter": parameter}, **fields})


def _print_json(fields: Mapping[str, Any]) -> None:
    if (stream := invocation.json_stream) is None:
        return
    fields = {name: format_flags(value) if name == "summary" else value for name, value in fields.items()}
    # Rows are computed as they are read. Buffering keeps an error from truncating the object.
    with SpooledTemporaryFile(_MAX_BUFFERED_BYTES, "w+") as buffer:
        buffer.write("{")
        if "rows" in fields:
            buffer.write('"rows": [')
            for index, frame in enumerate(filter(len, fields.pop("rows"))):
                buffer.write(", " * (index > 0) + _format_json(frame.to_dicts())[1:-1])
            buffer.write("], ")
        buffer.write(_format_json(fields | {"warnings": invocation.warnings})[1:] + "\n")
        buffer.seek(0)
        invocation.json_stream = None
        shutil.copyfileobj(buffer, stream)
    stream.flush()


def _format_json(value: Any) -> str:
    """Return ASCII text, with paths and dates as strings, and null for NaN and infinity."""
    return json.dumps(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None))


def format_flags(message: str) -> str:
    """Rewrite each backticked Python keyword as the running command's flag. A repeatable flag is singular."""

    def get_flag(match: re.Match[str]) -> str:
        return invocation.flags.get(match[1]) or invocation.flags.get(match[1].removesuffix("s"), match[0])

    return re.sub(r"`([a-z_]+)`", get_flag, message)


def print_stdout(text: str = "") -> None:
    print("\n".join(map(escape_controls, text.split("\n"))), flush=True)


def print_stderr(text: str) -> None:
    lines = "\n".join(map(escape_controls, format_flags(text).split("\n")))
    if sys.stderr.isatty():
        get_error_console().print(lines)
    else:
        print(lines, file=sys.stderr)


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]], numbers_as_text: bool = False) -> str:
    """Cells are never wrapped or truncated, so that ids can be copied and a wide table can be piped to a pager."""
    from rich.console import Console
    from rich.rule import Rule
    from rich.table import Table

    values, table = list(rows), Table.grid(padding=(0, 2))
    for index in range(len(header)):
        is_numeric = (numbers_as_text and index > 0) or any(isinstance(row[index], int | float) for row in values)
        table.add_column(justify="right" if is_numeric else "left")
    table.add_row(*map(format_cell, header))
    table.add_row(*[Rule(characters="-")] * len(header))
    for row in values:
        table.add_row(*map(format_cell, row))
    lines = Console(width=10**9, markup=False, emoji=False, highlight=False).render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def export_rows(
    frames: Iterable[pl.DataFrame],
    output: Path | None,
    in_parts: bool = False,
    fields: Mapping[str, Any] = {},
    stderr: str = "",
) -> CommandResult:
    """Write `frames` to `output`, as a directory of parts if `in_parts`. Without `output`, they are the result."""
    if output is None:
        return CommandResult({"rows": frames, **fields}, frames, stderr)
    from driprec.io.partitions import write_parts
    from driprec.io.writer import write_table

    row_count = 0

    def count_rows() -> Iterator[pl.DataFrame]:
        nonlocal row_count
        for frame in frames:
            row_count += len(frame)
            yield frame

    (write_parts if in_parts else write_table)(count_rows(), output)
    stderr = f"Wrote {row_count:,} rows to {output}.\n{stderr}".rstrip()
    return CommandResult({"output": output, "row_count": row_count, **fields}, stderr=stderr)


def _print_frames(frames: Iterable[pl.DataFrame]) -> None:
    from driprec.io.writer import write_table

    if not sys.stdout.isatty():
        write_table(frames, None)
        return
    rows: list[tuple[Any, ...]] = []
    for frame in frames:
        rows += frame[: _TERMINAL_ROWS + 1].rows()
        if len(rows) > _TERMINAL_ROWS:
            break
    print_stdout(format_table(frame.columns, rows[:_TERMINAL_ROWS]))
    if len(rows) > _TERMINAL_ROWS:
        print_stderr(f"These are the first {_TERMINAL_ROWS} rows. For all of them, add -o FILE or a pipe.")

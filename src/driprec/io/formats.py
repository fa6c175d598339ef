"""Detects a file's format and compression from its first bytes, and reads JSON."""

import bz2
import gzip
import io
import json
import lzma
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from compression import zstd
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, TextIO

import polars as pl

from driprec.errors import DataError, FileError, LimitError, ParameterError
from driprec.io.csv import MAX_ROW_CHARACTERS, iter_chunks, iter_lines, read_delimited
from driprec.io.databases import read_sqlite
from driprec.io.excel import read_workbook
from driprec.io.frames import convert_records, read_frame, read_parquet, resolve_keys
from driprec.io.schema import ID_ROLES, Block, TableRequest
from driprec.utils.memory import require_memory
from driprec.utils.text import escape_controls

_CORRUPTION_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)
_DECOMPRESSORS = {b"\x1f\x8b": gzip, rb"BZh\d": bz2, b"\xfd7zXZ": lzma, rb"\x28\xb5\x2f\xfd": zstd}
_HEAD_LINES = 1000
_MEGABYTE = 1_000_000
_MAX_EXPANDED_MEGABYTES = 250
"""The limit on what the first megabyte of a compressed file expands to."""


def read_file(path: Path | None, request: TableRequest) -> Iterator[Block]:
    """Read `path`, or standard input if it is None."""
    try:
        with ExitStack() as stack:
            if path is None or not path.is_file():  # most formats need a seekable file
                copy = stack.enter_context(tempfile.NamedTemporaryFile())
                shutil.copyfileobj(stack.enter_context(path.open("rb")) if path else sys.stdin.buffer, copy)
                copy.flush()
                path = Path(copy.name)
            yield from _open_format(path, request, stack)
    except UnicodeError as error:
        raise DataError(
            f"it is not {request.options.get('encoding') or 'UTF-8'} text. Save it as UTF-8, or give its encoding, "
            "such as cp1252, with `encoding`.",
            "encoding",
        ) from error
    except (PermissionError, FileNotFoundError) as error:
        raise FileError(f"cannot open it: {error.strerror}.") from error
    except (*_CORRUPTION_ERRORS, pl.exceptions.PolarsError) as error:
        cause = escape_controls(str(error).partition("\n")[0][:200])
        raise FileError(f"it is damaged or truncated ({cause}). Copy or export it again.") from error


def _open_format(path: Path, request: TableRequest, stack: ExitStack) -> Iterator[Block]:
    file = stack.enter_context(path.open("rb"))
    signature = file.peek(16)
    if signature.startswith(b"PAR1"):
        return read_parquet(path, request)
    if signature.startswith(b"SQLite format 3\0"):
        return read_sqlite(path, request)
    stream: Any = _open_archive(file, stack) if signature.startswith(b"PK\x03\x04") else file
    if stream is None or signature.startswith(b"\xd0\xcf\x11\xe0"):
        return read_workbook(path, request)
    for magic, module in _DECOMPRESSORS.items():
        if re.match(magic, signature):
            stream = stack.enter_context(module.open(file))
    if stream is not file:
        _check_expansion(stream, file)
    encoding = request.options.get("encoding") or json.detect_encoding(stream.peek(4))
    try:
        text = io.TextIOWrapper(stream, encoding=encoding, newline="")
    except (LookupError, ValueError) as error:
        raise ParameterError(f"unknown `encoding` {encoding!r}. Try cp1252 or utf-16.", "encoding", encoding) from error
    return _read_text(stack.enter_context(text), request)


def _open_archive(file: IO[bytes], stack: ExitStack) -> IO[bytes] | None:
    """Return the only member of a zip archive, or None if the archive is a workbook."""
    try:
        archive = stack.enter_context(zipfile.ZipFile(file))
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if {"[Content_Types].xml", "mimetype"} & set(names):
            return None
        if len(names) != 1:
            raise DataError(f"the archive contains {len(names)} files. Extract it, and give the files to read.")
        return stack.enter_context(archive.open(names[0]))
    except (RuntimeError, ValueError) as error:  # encryption, or an unsupported compression method
        raise FileError("the archive cannot be opened. Extract it, and give the file inside.") from error


def _check_expansion(stream: IO[bytes], compressed: IO[bytes]) -> None:
    """Reject a decompression bomb before parsing it, and rewind `stream`."""
    for _ in range(_MAX_EXPANDED_MEGABYTES + 1):
        if not stream.read(_MEGABYTE) or compressed.tell() > _MEGABYTE:
            stream.seek(0)
            return
    raise LimitError(
        f"its first megabyte expands to more than the limit of {_MAX_EXPANDED_MEGABYTES} MB. "
        "If that is correct, decompress it first."
    )


def _read_text(stream: TextIO, request: TableRequest) -> Iterator[Block]:
    head = [stream.readline(MAX_ROW_CHARACTERS).removeprefix("\ufeff")]
    size, lines = len(head[0]), iter_lines(stream)
    while len(head) < _HEAD_LINES and size < MAX_ROW_CHARACTERS - 1 and (line := next(lines, "")):
        head.append(line)
        size += len(line)
    start = "".join(head)
    if re.match(r"\s*\[\s*[{\]]", start):
        return _read_json_array(start, stream, request)
    if len(head[0]) >= MAX_ROW_CHARACTERS - 1:
        raise LimitError(f"line 1 exceeds the limit of {MAX_ROW_CHARACTERS:,} characters. Check that it is a table.")
    if re.match(r'\s*\{\s*["}]', start):
        return _read_json_lines(head, stream, request)
    return read_delimited(head, stream, request)


def _read_json_array(start: str, stream: TextIO, request: TableRequest) -> Iterator[Block]:
    parts = [start]
    while part := stream.read(_MEGABYTE):
        parts.append(part)
        require_memory(10 * _MEGABYTE * len(parts), "Parsing this JSON array", "Write it as JSON lines.")
    records = _parse_json("".join(parts), 1)
    if not all(isinstance(record, dict) for record in records):
        raise DataError("its array contains values that are not objects. Write each row as one JSON object.")
    return read_frame(records or pl.DataFrame(schema=dict.fromkeys(request.required, pl.String)), request)


def _read_json_lines(head: list[str], stream: TextIO, request: TableRequest) -> Iterator[Block]:
    records = _parse_records(head, 1)
    keys, spec = resolve_keys(list(records.values()), request)
    yield Block(convert_records(list(records.values()), keys), spec, list(records), "line")
    # Polars converts every JSON value to text, so a chunk with an id that is not a string or an integer avoids it.
    id_keys = [pl.escape_regex(json.dumps(key, ensure_ascii=False)) for role, key in keys.items() if role in ID_ROLES]
    irregular_id = rf'(?:{"|".join(id_keys)}|\\u[^"]*")\s*:\s*(?:[\[{{]|-?\d+[.eE]|-?\d{{19}})'
    next_number = len(head) + 1
    for text in iter_chunks(stream, request.block_rows):
        start, next_number = next_number, next_number + text.count("\n") + (not text.endswith("\n"))
        numbers: Sequence[int] = range(start, next_number)
        frame = pl.DataFrame()
        if not pl.Series([text]).str.contains(irregular_id)[0]:
            with suppress(pl.exceptions.PolarsError):
                frame = pl.read_ndjson(text.encode(), schema=dict.fromkeys(keys.values(), pl.String))
                frame = pl.DataFrame({role: frame[key] for role, key in keys.items()})
        if len(frame) != len(numbers):  # Polars does not report which line is blank or invalid
            records = _parse_records(io.StringIO(text, newline=""), start)
            frame, numbers = convert_records(list(records.values()), keys), list(records)
        yield Block(frame, spec, numbers, "line")


def _parse_records(lines: Iterable[str], start: int) -> dict[int, dict[str, Any]]:
    """Map the number of each non-blank line to its object. The first of `lines` has the number `start`."""
    records = {number: _parse_json(line.strip(), number) for number, line in enumerate(lines, start) if line.strip()}
    for number, record in records.items():
        if not isinstance(record, dict):
            raise DataError(f"line {number} is not a JSON object. Correct or remove it.")
    return records


def _parse_json(text: str, line_number: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line_number += getattr(error, "lineno", 1) - 1
        raise DataError(f"line {line_number} is not valid JSON. Write one complete object on each line.") from error

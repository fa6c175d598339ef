"""Delimited text. The header line determines the separator, and the remaining lines are parsed strictly."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import TextIO

import polars as pl

from driprec.errors import DataError, LimitError
from driprec.io.formulas import unescape_formulas
from driprec.io.schema import ID_ROLES, MAX_COLUMNS, MAX_HEADER_ROWS, Block, TableRequest, find_header, read_header

MAX_ROW_CHARACTERS = 10_000_000
_MAX_FIELD_LINES = 500_000
_CHARACTERS_PER_ROW = 16
_SEPARATORS = ",\t;|"
_QUOTED_TEXT = re.compile(r'(?:[^"]++|"")*+')


def iter_lines(stream: TextIO) -> Iterator[str]:
    while line := stream.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise LimitError(f"a line exceeds the limit of {MAX_ROW_CHARACTERS:,} characters. Remove the long field.")
        yield line


def iter_chunks(stream: TextIO, block_rows: int, prefix: str = "") -> Iterator[str]:
    """Yield `prefix` and the rest of `stream` in chunks that end at a line boundary."""
    while text := prefix + stream.read(block_rows * _CHARACTERS_PER_ROW) + next(iter_lines(stream), ""):
        yield text
        prefix = ""


def read_delimited(head: list[str], stream: TextIO, request: TableRequest) -> Iterator[Block]:
    """`head` contains the lines already read from `stream`. A file with no content yields no block."""
    if "\0" in head[0]:
        raise DataError("it is not text in this encoding. Save it as CSV, or give its encoding with `encoding`.")
    grids = {separator: _split_lines(head[:MAX_HEADER_ROWS], separator) for separator in _SEPARATORS}
    separator = max(grids, key=lambda separator: _score_grid(grids[separator], request))
    if not grids[separator]:
        if any(line.strip().strip(_SEPARATORS + '"') for line in chain(head, iter_lines(stream))):
            raise DataError(f"found no header in its first {MAX_HEADER_ROWS} lines. Check that it is a table.")
        return
    parser = _Parser(head, grids[separator], separator, stream, request)
    yield parser.parse_chunk("")
    for text in iter_chunks(stream, request.block_rows, "".join(head[parser.line_number :])):
        yield parser.parse_chunk(text)


def _split_lines(lines: list[str], separator: str) -> dict[int, list[str]]:
    """Map the index of each non-blank, well-formed line to its fields."""
    rows = {index: _split_row(line, iter(()), separator) for index, line in enumerate(lines)}
    return {index: row for index, row in rows.items() if row and "".join(row).strip()}


def _score_grid(rows: dict[int, list[str]], request: TableRequest) -> tuple[int, ...]:
    """Prefer the separator that gives the earliest header; without a header, the one that every row contains."""
    if header := find_header(request, rows):
        return 1, -header[0], len(rows[header[1]])
    widths = [len(row) for row in rows.values()]
    return 0, min(widths, default=0), sum(widths)


def _split_row(line: str, next_lines: Iterator[str], separator: str) -> list[str] | None:
    """Return a row's fields, consuming `next_lines` while a quote is open, or None if the quoting is malformed.

    The csv module is not used because it rejects spaces after a closing quote, and its field size limit is global.
    """
    if '"' not in line:
        return line.rstrip("\r\n").split(separator, MAX_COLUMNS)
    fields: list[str] = []
    start = 0
    while start <= len(line) and len(fields) <= MAX_COLUMNS:
        stop = _find_field_end(line, separator, start)
        field = line[start:stop].rstrip("\r\n")
        if field.lstrip().startswith('"'):
            if not (quoted := _read_quoted(line, line.index('"', start) + 1, next_lines)):
                return None
            value, last_line, position = quoted
            end = _find_field_end(last_line, separator, position)
            if not last_line[position:end].strip():
                field, line, stop = value, last_line, end
            elif separator != "\t" or last_line is not line:  # TSV allows a field such as "Heat" (1995)
                return None
        fields.append(field)
        start = stop + 1
    return fields


def _find_field_end(line: str, separator: str, start: int) -> int:
    return index if (index := line.find(separator, start)) >= 0 else len(line)


def _read_quoted(line: str, start: int, next_lines: Iterator[str]) -> tuple[str, str, int] | None:
    """Return a quoted value, the line in which it ends and the position after its closing quote, if it has one."""
    parts: list[str] = []
    length = 0
    while (
        line
        and length <= MAX_ROW_CHARACTERS
        and len(parts) < _MAX_FIELD_LINES
        and (match := _QUOTED_TEXT.match(line, start))
    ):
        parts.append(match[0])
        if match.end() < len(line):
            return "".join(parts).replace('""', '"'), line, match.end() + 1
        line, start, length = next(next_lines, ""), 0, length + len(line)
    return None


class _Parser:
    def __init__(
        self, head: list[str], rows: dict[int, list[str]], separator: str, stream: TextIO, request: TableRequest
    ) -> None:
        self._separator, self._stream = separator, stream
        self._names, self._spec, self.line_number = read_header(request, rows)
        self._header = head[self.line_number - 1].strip() if self.line_number and len(self._names) > 1 else None
        self._width = max(index for index, name in enumerate(self._names) if name) + 1

    def parse_chunk(self, text: str) -> Block:
        block = self._parse_with_polars(text) or self._parse_lines(text)
        if "'" not in text:
            return block
        columns = (unescape_formulas(pl.nth(i).str.strip_chars(), role) for i, role in enumerate(block.frame.columns))
        return replace(block, frame=block.frame.select(columns))

    def _parse_with_polars(self, text: str) -> Block | None:
        """Return None unless every row is regular, because Polars pads short rows and misreads stray quotes."""
        separator = f"\\x{ord(self._separator):02x}"
        cell = rf'(?:[^"{separator}\r\n\x00]*|"(?:[^"\r\n\x00]|"")*")'
        row = rf"{cell}(?:{separator}{cell}){{{len(self._names) - 1}}}"
        if not text or len(self._names) > 500 or (self._header and self._header in text):
            return None
        if not pl.Series([text]).str.contains(rf"\A(?:{row}\r?\n)*\z")[0]:
            return None
        # A synthetic header comes first, because Polars interprets some initial bytes as a compression signature.
        names = [f"c{index}" for index in range(len(self._names))]
        data = f"{self._separator.join(names)}\n{text}".encode()
        columns = [pl.col(names[index]).alias(role) for role, index in self._spec.positions.items()]
        frame = pl.scan_csv(data, separator=self._separator, infer_schema=False).select(columns).collect()
        if all(frame.null_count().row(0)) and frame.select(pl.all_horizontal(pl.all().is_null()).any()).item():
            return None  # only the other fields distinguish a blank row from a row with empty ids
        is_plain = text.isascii() and not any(mark in text for mark in " \t\v\f+" if mark != self._separator)
        start, self.line_number = self.line_number + 1, self.line_number + len(frame)
        return Block(frame, self._spec, range(start, start + len(frame)), "line", is_plain)

    def _parse_lines(self, text: str) -> Block:
        lines = self._count_lines(io.StringIO(text, newline=""))
        next_lines = chain(lines, self._count_lines(iter_lines(self._stream)))
        rows, numbers = [], []
        for line in lines:
            number = self.line_number
            row = _split_row(line, next_lines, self._separator)
            if row is None:
                raise DataError(
                    f"line {number} has a quote that is not closed where its field ends, within the limit of "
                    f"{MAX_ROW_CHARACTERS:,} characters and {_MAX_FIELD_LINES:,} lines. Correct it."
                )
            if not "".join(row).strip() or line.lstrip("\ufeff").strip() == self._header:
                continue
            if len(row) < self._width or "".join(row[len(self._names) :]).strip():
                raise DataError(
                    f"line {number} has {len(row)} field(s), but there are {self._width} columns: "
                    f"{line.strip()[:100]!r}. Correct or remove it, and quote values that contain {self._separator!r}."
                )
            if self.line_number > number:
                self._check_multiline_ids(row, number)
            rows.append(row)
            numbers.append(number)
        values = {role: [row[index] for row in rows] for role, index in self._spec.positions.items()}
        return Block(pl.DataFrame(values, schema=dict.fromkeys(values, pl.String)), self._spec, numbers, "line")

    def _count_lines(self, lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            self.line_number += 1
            if "\0" in line:
                raise DataError(f"line {self.line_number} has zero bytes, so the file is corrupt. Export it again.")
            yield line

    def _check_multiline_ids(self, row: list[str], number: int) -> None:
        """Two stray quotes in an id column merge rows into one id, which then has a row's worth of separators."""
        for value in (row[index].strip() for role, index in self._spec.positions.items() if role in ID_ROLES):
            if value.count(self._separator) >= self._width - 1 and len(value.splitlines()) > 1:
                raise DataError(
                    f"lines {number} to {self.line_number} form one row, with an id that spans them. Remove the stray "
                    "quotes, or use Parquet or JSON lines for such ids."
                )

"""Reads Excel and OpenDocument workbooks."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from string import ascii_letters, digits
from typing import IO, Any

import polars as pl

from driprec.errors import DataError, FileError, LimitError, ParameterError, import_extra
from driprec.io.schema import ID_ROLES, MAX_HEADER_ROWS, Block, TableRequest, find_header, read_header
from driprec.utils.memory import require_memory

_MAX_EXPANDED_BYTES = 2_000_000_000
_MAX_EXPANSION_RATIO, _SMALL_WORKBOOK_BYTES = 100, 50_000_000
_MAX_EXTENT_RATIO, _SMALL_SHEET_CELLS = 20, 5_000_000
_BYTES_PER_CELL = 64
_FILLED_CELL = r"""<(?:\w+:)?c\s(?:[^>]*\s)?r=["'][A-Za-z]{1,6}\d{1,10}["'](?:[^>]*[^/>])?>"""


def read_workbook(path: Path, request: TableRequest) -> Iterator[Block]:
    """A sheet with no content yields no block."""
    excel = import_extra("fastexcel", "excel")
    try:
        if zipfile.is_zipfile(path):
            _check_size(path)
        workbook = excel.read_excel(path.read_bytes())
        sheets = {name: _load_cells(workbook, name, "string") for name in _select_sheet_names(workbook, request)}
        indices = {name: _find_filled_rows(cells) for name, cells in sheets.items()}
        heads = {name: {i: sheets[name].row(i) for i in indices[name][:MAX_HEADER_ROWS]} for name in sheets}
        names = [name for name in sheets if find_header(request, heads[name])] or list(filter(heads.get, sheets))
        if len(names) > 1:
            raise _build_sheet_error("several sheets could contain the table", names)
        for name in names:
            block = _read_sheet(sheets[name], indices[name], heads[name], request)
            _check_long_ids(workbook, name, block)
            yield block
    except BaseException as error:
        # PanicException, from the compiled reader, cannot be imported.
        is_corrupt = isinstance(error, excel.FastExcelError | RuntimeError) or type(error).__name__ == "PanicException"
        if is_corrupt:
            raise FileError("the workbook is damaged or has a password. Save it again, without one.") from error
        raise


def _check_size(path: Path) -> None:
    """The reader allocates every cell up to a sheet's last one, and aborts the process if that fails."""
    with zipfile.ZipFile(path) as archive:
        limit = min(_MAX_EXPANDED_BYTES, max(_SMALL_WORKBOOK_BYTES, _MAX_EXPANSION_RATIO * path.stat().st_size))
        if (size := sum(member.file_size for member in archive.infolist())) > limit:
            raise LimitError(f"it expands to {size:,} bytes, over the limit of {limit:,}. Save the table as CSV.")
        for member in archive.infolist():
            with archive.open(member) as stream:  # reading every member also verifies its checksum
                row_count, column_count, cell_count = _measure_extent(stream)
            limit = max(_SMALL_SHEET_CELLS, _MAX_EXTENT_RATIO * cell_count)
            if row_count * column_count > limit:
                raise LimitError(
                    f"a sheet with {cell_count:,} filled cell(s) extends to row {row_count:,} and column "
                    f"{column_count:,}, over the limit of {limit:,} cells. Delete the cells outside the table."
                )
            require_memory(row_count * column_count * _BYTES_PER_CELL, "Loading a sheet", "Save the table as CSV.")


def _measure_extent(stream: IO[bytes]) -> tuple[int, int, int]:
    """Return the last row number, the last column number and the count of the filled cells in a sheet's XML."""
    row_count = column_count = cell_count = 0
    remainder = ""
    while chunk := stream.read(1 << 22):
        text, _, remainder = (remainder[-1000:] + chunk.decode("latin-1")).rpartition(">")
        tags = pl.Series([text + ">"]).str.extract_all(_FILLED_CELL)[0]
        references = tags.str.extract(r"""\sr=["'](\w+)""")
        numbers = references.str.strip_chars_start(ascii_letters).cast(pl.Int64)
        row_count, cell_count = max([row_count, *numbers.top_k(1)]), cell_count + len(tags)
        for letters in references.str.strip_chars_end(digits).unique():
            values = (ascii_letters.index(letter) + 1 for letter in reversed(letters.lower()))
            column_count = max(column_count, sum(value * 26**power for power, value in enumerate(values)))
    return row_count, column_count, cell_count


def _select_sheet_names(workbook: Any, request: TableRequest) -> list[str]:
    names, selected = workbook.sheet_names, request.options.get("sheet")
    if not selected or len(names) == 1:  # the option may apply to another workbook of the same command
        return names
    if found := [name for name in names if name.strip().lower() == selected.strip().lower()]:
        return found
    raise _build_sheet_error(f"it has no sheet {selected!r}", names)


def _build_sheet_error(problem: str, names: list[str]) -> ParameterError:
    return ParameterError(f"{problem}. Choose with `sheet` from: {', '.join(map(repr, names))}.", "sheet")


def _load_cells(workbook: Any, name: str, dtype: str) -> pl.DataFrame:
    return workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype).to_polars().fill_null("")


def _find_filled_rows(cells: pl.DataFrame) -> list[int]:
    if not cells.width:
        return []
    return cells.select(pl.any_horizontal(pl.all().str.strip_chars() != "").arg_true()).to_series().to_list()


def _read_sheet(cells: pl.DataFrame, indices: list[int], head: dict[int, Any], request: TableRequest) -> Block:
    names, spec, start = read_header(request, head)
    if len(names) != cells.width:
        raise DataError(f"it has {cells.width} columns, but `columns` names {len(names)}. Name each.", "columns")
    indices = [index for index in indices if index >= start]
    frame = pl.DataFrame({role: cells.to_series(index).gather(indices) for role, index in spec.positions.items()})
    # Date cells are loaded as ISO text. They are converted back, so that `date_format` does not apply to them.
    if "timestamp" in frame and frame["timestamp"].str.contains(r"^(?:\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[.\d]*)?$").all():
        times = frame["timestamp"].str.to_datetime("%Y-%m-%d %H:%M:%S%.f", strict=False)
        if times.null_count() == (frame["timestamp"] == "").sum():
            frame = frame.with_columns(times)
    return Block(frame, spec, [index + 1 for index in indices])


def _check_long_ids(workbook: Any, name: str, block: Block) -> None:
    for role in (role for role in ID_ROLES if role in block.frame):
        if (is_long := block.frame[role].str.contains(r"^-?\d{16,}$")).any():
            # Loaded as text, numeric and text cells look alike. Loaded as booleans, only numeric cells are not null.
            is_numeric = _load_cells(workbook, name, "boolean").to_series(block.spec.positions[role]).is_not_null()
            if (is_long := is_long & is_numeric.gather([number - 1 for number in block.row_numbers])).any():
                raise DataError(
                    f"{block.describe_first(block.frame[role], is_long)} as a number, of which a sheet keeps only "
                    "15 digits. Export the ids again as text."
                )

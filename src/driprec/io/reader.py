"""The reader of every input table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from driprec.errors import DataError, DripError, log_warning
from driprec.io.databases import read_postgres
from driprec.io.formats import read_file
from driprec.io.frames import read_frame
from driprec.io.options import ReadOptions
from driprec.io.schema import BLOCK_ROWS, ID_ROLES, OTHER_PREFIX, Block, TableRequest
from driprec.io.sources import expand_sources
from driprec.io.timestamps import TimestampParser
from driprec.io.values import NUMERIC_TYPES, convert_column, infer_numbers
from driprec.utils.text import escape_controls

_MAX_BUFFERED_ROWS = 5_000_000
"""How many rows are buffered while the order of day and month is ambiguous."""
_DEFAULT_OPTIONS = ReadOptions()


def read_table(
    source: Any,
    required: Sequence[str],
    optional: Sequence[str] = (),
    options: ReadOptions = _DEFAULT_OPTIONS,
    *,
    allow_empty: bool = False,
    skip_incomplete: bool = True,
    other_columns: bool = False,
    block_rows: int = BLOCK_ROWS,
) -> pl.DataFrame:
    """Return one column for each role in `required`, and for each role in `optional` that the table has.

    `allow_empty` accepts a file with no header. Without `skip_incomplete`, a row with an empty required id is an
    error. `other_columns` appends the remaining columns under their own names, as numbers or text.
    """
    requests = [
        TableRequest(each, required, optional, options, other_columns, block_rows) for each in expand_sources(source)
    ]
    frames = [block.frame for request in requests for block in read_blocks(request, allow_empty, skip_incomplete)]
    if not frames:
        types = NUMERIC_TYPES | {"timestamp": pl.Int64}
        return pl.DataFrame(schema={role: types.get(role, pl.String) for role in required})
    table = frames[0] if len(frames) == 1 else pl.concat(frames, how="diagonal")
    columns = {role: table[role] for role in (*required, *optional, *table.columns) if role in table}
    for role in [role for role in columns if role.startswith(OTHER_PREFIX)]:
        columns.setdefault(role.removeprefix(OTHER_PREFIX), infer_numbers(columns.pop(role)))
    return pl.DataFrame(columns)


def list_source_files(*sources: Any) -> list[Path]:
    return [each.data for source in sources for each in expand_sources(source) if isinstance(each.data, Path)]


def read_blocks(request: TableRequest, allow_empty: bool = False, skip_incomplete: bool = True) -> Iterator[Block]:
    """Yield one source's rows with converted values. Errors are prefixed with the source's label."""
    label, id_roles = request.source.label, [role for role in request.required if role in ID_ROLES]
    id_names = " or ".join(id_roles)
    skipped_count, first_skipped, is_empty = 0, "", isinstance(request.source.data, Path | str)
    try:
        for block in _convert_blocks(_read_raw_blocks(request), request):
            is_empty, frame = False, block.frame
            if any(frame[role].has_nulls() for role in id_roles):
                is_incomplete = frame.select(pl.any_horizontal(pl.col(id_roles).is_null())).to_series()
                first_skipped = first_skipped or f"{block.unit} {block.row_numbers[is_incomplete.arg_true()[0]]}"
                if not skip_incomplete:
                    raise DataError(f"{first_skipped} has an empty {id_names}. Complete or remove it.")
                skipped_count, frame = skipped_count + int(is_incomplete.sum()), frame.filter(~is_incomplete)
            yield replace(block, frame=frame)
        if is_empty and not allow_empty:
            raise DataError(f"it is empty. A table with no rows needs its header: {','.join(request.required)}")
    except DripError as error:
        error.args = (f"{label}: {error}",)
        raise
    if skipped_count:
        log_warning(f"{label}: skipped {skipped_count:,} row(s) with an empty {id_names}, first at {first_skipped}.")


def _read_raw_blocks(request: TableRequest) -> Iterator[Block]:
    data = request.source.data
    if isinstance(data, Path):
        yield from read_file(data, request)
    elif isinstance(data, str):
        yield from read_file(None, request) if data == "-" else read_postgres(data, request)
    else:
        try:
            yield from read_frame(data, request)
        except UnicodeError as error:
            raise DataError("it contains text that is not valid Unicode. Decode it with its own encoding.") from error
        except (pl.exceptions.PolarsError, ValueError, TypeError, NotImplementedError) as error:  # includes Arrow's
            raise DataError(f"it cannot be converted ({escape_controls(str(error)[:200])}).") from error


def _convert_blocks(blocks: Iterator[Block], request: TableRequest) -> Iterator[Block]:
    parser = TimestampParser(request.options.get("date_format"))

    def convert_block(block: Block) -> Block:
        columns = (
            parser.parse_block(block) if values.name == "timestamp" else convert_column(values, block)
            for values in block.frame.iter_columns()
        )
        return replace(block, frame=pl.DataFrame(list(columns)))

    buffered: list[Block] = []
    for block in blocks:
        if constants := block.spec.constants:
            values = (pl.lit(value and value.strip(), pl.String).alias(role) for role, value in constants.items())
            block = replace(block, frame=block.frame.with_columns(values))
        parser.detect_form(block)
        buffered.append(block)
        if not parser.is_ambiguous or sum(len(each.frame) for each in buffered) > _MAX_BUFFERED_ROWS:
            yield from map(convert_block, buffered)
            buffered = []
    yield from map(convert_block, buffered)

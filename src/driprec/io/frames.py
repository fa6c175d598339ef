"""Reads columnar and in-memory tables: Parquet, Arrow, Polars, pandas and lists of dicts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from driprec.errors import DataError
from driprec.io.schema import Block, TableRequest, TableSpec, resolve_columns
from driprec.io.values import build_series


def read_frame(table: Any, request: TableRequest) -> Iterator[Block]:
    if isinstance(table, list | tuple):
        if table:
            keys, spec = resolve_keys(table, request)
            yield Block(convert_records(table, keys), spec, range(1, len(table) + 1))
    elif isinstance(table, pl.DataFrame | pl.LazyFrame):
        names = table.collect_schema().names()
        spec = resolve_columns(request, names, [names])
        selected = table.select(pl.nth(index).alias(role) for role, index in spec.positions.items())
        if isinstance(selected, pl.LazyFrame):
            frames: Iterable[pl.DataFrame] = selected.collect_batches(chunk_size=request.block_rows)
        else:
            frames = selected.iter_slices(request.block_rows) if len(selected) else [selected]
        yield from build_blocks((map(_convert_polars, frame.iter_columns()) for frame in frames), spec)
    elif hasattr(table, "iloc") and hasattr(table, "columns"):
        if levels := [name for name in table.index.names if name is not None and name not in table.columns]:
            table = table.reset_index(levels)
        names = [str(name) for name in table.columns]
        spec = resolve_columns(request, names, [names])
        yield from build_blocks([[_convert_pandas(table.iloc[:, index]) for index in spec.positions.values()]], spec)
    elif hasattr(table, "__arrow_c_stream__") and hasattr(table, "schema"):
        import pyarrow as pa

        reader = pa.RecordBatchReader.from_stream(table)
        spec = resolve_columns(request, reader.schema.names, [reader.schema.names])
        batches = ([_convert_arrow(batch.column(index)) for index in spec.positions.values()] for batch in reader)
        yield from build_blocks(batches, spec)
    else:
        raise DataError(f"cannot read a {type(table).__name__}. Give a path, a data frame or a list of dicts.")


def read_parquet(path: Path, request: TableRequest) -> Iterator[Block]:
    """Use Arrow's reader, because Polars' panics on a corrupt file and on a time zone such as +05:30."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as stream, ParquetFile(stream, page_checksum_verification=True, pre_buffer=False) as file:
            names = file.schema_arrow.names
            spec = resolve_columns(request, names, [names])
            selected = [names[index] for index in spec.positions.values()]
            batches = file.iter_batches(request.block_rows, columns=list(dict.fromkeys(selected)))
            yield from build_blocks(([_convert_arrow(batch[name]) for name in selected] for batch in batches), spec)
    except (pa.ArrowException, UnicodeError, KeyError) as error:
        raise OSError(str(error)) from error
    pa.default_memory_pool().release_unused()


def build_blocks(batches: Iterable[Iterable[pl.Series]], spec: TableSpec) -> Iterator[Block]:
    """Each batch has one series for each of `spec.positions`. A table with no batches gives one empty block."""
    start = 1
    for columns in batches:
        frame = pl.DataFrame(dict(zip(spec.positions, columns, strict=True)))
        yield Block(frame, spec, range(start, start + len(frame)))
        start += len(frame)
    if start == 1:
        yield Block(pl.DataFrame(schema=dict.fromkeys(spec.positions, pl.String)), spec, ())


def resolve_keys(records: Sequence[Mapping[Any, Any]], request: TableRequest) -> tuple[dict[str, Any], TableSpec]:
    """Return the record key of each role, and the specification of a table of `records`."""
    keys = list(dict.fromkeys(chain.from_iterable(records)))
    rows = [keys, *([record.get(key) for key in keys] for record in records[:3])]
    spec = resolve_columns(request, [str(key) for key in keys], rows)
    return {role: keys[index] for role, index in spec.positions.items()}, spec


def convert_records(records: Sequence[Mapping[Any, Any]], keys: Mapping[str, Any]) -> pl.DataFrame:
    return pl.DataFrame({role: build_series([record.get(key) for record in records]) for role, key in keys.items()})


def _convert_polars(values: pl.Series) -> pl.Series:
    return build_series(values.to_list()) if values.dtype == pl.Object else values


def _convert_pandas(values: Any) -> pl.Series:
    import pyarrow as pa

    dtype = getattr(values.dtype, "categories", values).dtype
    if dtype.name == "object":  # may mix numbers and text
        return build_series(values.astype(object).where(values.notna(), None).tolist())
    return _convert_arrow(pa.array(values))


def _convert_arrow(values: Any) -> pl.Series:
    import pyarrow as pa

    values.validate(full=True)
    if pa.types.is_dictionary(values.type) and not pa.types.is_string_view(values.type.value_type):
        values = values.cast(values.type.value_type)
    if pa.types.is_timestamp(values.type):
        values = values.cast(pa.timestamp(values.type.unit))  # the stored values are in UTC for every zone
    if isinstance(values.type, pa.BaseExtensionType) or pa.types.is_decimal256(values.type):
        return build_series(values.to_pylist())
    return pl.Series(values)

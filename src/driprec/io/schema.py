"""Header detection and column mapping: from a `TableRequest` and a table's first rows to a `TableSpec`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from driprec.errors import DataError, LimitError, log_warning
from driprec.io.options import ReadOptions
from driprec.io.sources import Source
from driprec.utils.text import escape_controls

BLOCK_ROWS = 500_000
MAX_HEADER_ROWS = 100
MAX_COLUMNS = 10_000
ID_ROLES = ("user", "item", "domain")
VECTOR_PREFIX, OTHER_PREFIX = "vector element ", "other:"
"""Prefixes of the roles given to a vector's numbered columns, and to columns with no requested role."""


def _add_id_suffix(nouns: str) -> list[str]:
    return [noun + suffix for noun in nouns.split() for suffix in ("", "id")]


_ALIASES = {
    "user": [*_add_id_suffix("user customer reviewer member visitor client"), "uid", "custid", "accountid"],
    "item": [
        *_add_id_suffix("item product sku article"),
        "iid",
        "asin",
        "parentasin",
        "movieid",
        "bookid",
        "contentid",
    ],
    "domain": [*_add_id_suffix("domain category service vertical"), "domainname", "categoryname", "productcategory"],
    "timestamp": ["timestamp", "time", "ts", "date", "datetime", "createdat", "unixreviewtime"]
    + [f"event{name}" for name in ("time", "timestamp", "date")],
    "rating": ["rating", "overall", "stars", "starrating"],
    "event": ["event", "eventtype", "eventname", "action"],
    "title": ["title", "name", "itemtitle", "itemname", "producttitle", "productname"],
    "vector": ["vector", "embedding", "factors"],
}
_ROLE_BY_KEY = {name: role for role, names in _ALIASES.items() for name in names}
_VECTOR_COLUMN = re.compile(r"(?:v|vec|vector|e|emb|embedding|d|dim|f|factor|feature|x)?(\d{1,9})")
_IGNORED_CHARACTERS = re.compile(r"^\W*[#\ufeff]|:(?:token|float)(?:_seq)?\s*$|[ \xa0_.-]")


@dataclass(frozen=True)
class TableRequest:
    """The roles to read from one source. A role with no aliases is matched by its own name."""

    source: Source
    required: Sequence[str]
    optional: Sequence[str]
    options: ReadOptions
    other_columns: bool = False
    block_rows: int = BLOCK_ROWS

    @cached_property
    def roles(self) -> list[str]:
        return list(dict.fromkeys([*self.required, *self.optional]))

    @cached_property
    def explicit_names(self) -> dict[str, str]:
        """The column name that an option such as `user_column` gives to each role."""
        return {role: str(name) for role in _ALIASES if (name := self.options.get(f"{role}_column"))}


@dataclass(frozen=True)
class TableSpec:
    """Where one source stores each role."""

    positions: Mapping[str, int]
    constants: Mapping[str, str | None]
    """Roles with one value for the entire source, from NAME=PATH or a partition directory."""
    explicit_roles: frozenset[str]
    """Roles whose column has the name that an option gave."""


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a source, with one column for each role."""

    frame: pl.DataFrame
    spec: TableSpec
    row_numbers: Sequence[int]
    unit: str = "row"
    is_plain: bool = False
    """True if no value contains whitespace or an exponent, so that checks for them can be skipped."""

    def describe_first(self, values: pl.Series, mask: pl.Series) -> str:
        """Return the location and value of the first row in `mask`, for an error message."""
        index = mask.arg_true()[0]
        value = values[index : index + 1].cast(pl.String)[0] or ""
        return f"{self.unit} {self.row_numbers[index]} has the {values.name} {value[:60]!r}"


def _normalize_header(name: str) -> str:
    return _IGNORED_CHARACTERS.sub("", name.strip()[:200].lower())


def find_role(name: str, options: ReadOptions) -> str | None:
    """Return the role of the column `name`, from an option such as `user_column` or from the aliases."""
    key = _normalize_header(name)
    for role in _ALIASES:
        if (explicit_name := options.get(f"{role}_column")) and _normalize_header(str(explicit_name)) == key:
            return role
    return _ROLE_BY_KEY.get(key)


def _find_candidates(request: TableRequest, role: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the `names` that match `role`. An explicit name takes precedence over aliases.

    So does the name "domain" where that role is optional: a table of users may also have a "category" or "service".
    """
    is_named = role not in _ALIASES or (role == "domain" and role not in request.required)
    if name := request.explicit_names.get(role, role if is_named else None):
        exact = [index for index, other in enumerate(names) if other == name]
        key = _normalize_header(name)
        if found := exact or [index for index, other in enumerate(names) if _normalize_header(other) == key]:
            return found
    found = [index for index, name in enumerate(names) if find_role(name, request.options) == role]
    # A column that is requested by its own name, such as the text column "category", is not also a role's alias.
    named_keys = {_normalize_header(other) for other in request.roles if other not in _ALIASES}
    return [index for index in found if _normalize_header(names[index]) not in named_keys] or found


def _is_header(request: TableRequest, row: Sequence[str]) -> bool:
    names = [*row, *request.source.partition, *(["domain"] if request.source.domain else [])]
    return all(_find_candidates(request, role, names) for role in request.required) and any(
        _find_candidates(request, role, row) for role in request.roles
    )


def find_header(request: TableRequest, rows: Mapping[int, Sequence[str]]) -> tuple[int, int] | None:
    """Return the index of the first of the non-blank `rows` that has the required columns, and that of the header.

    They differ if that row is a one-cell title, such as "Customer", above a wider row with the required columns.
    """
    indices = list(rows)
    for index, following in zip(indices, [*indices[1:], None], strict=False):
        if _is_header(request, rows[index]):
            is_title = following is not None and _count_cells(rows[index]) == 1 < _count_cells(rows[following])
            return index, following if following and is_title and _is_header(request, rows[following]) else index
    return None


def read_header(request: TableRequest, rows: Mapping[int, Sequence[str]]) -> tuple[list[str], TableSpec, int]:
    """Return the column names, their roles and the index of the first data row, given the first non-blank `rows`."""
    if any(len(row) > MAX_COLUMNS for row in rows.values()):
        raise LimitError(f"it has more than the limit of {MAX_COLUMNS:,} columns. Export only the required columns.")
    if found := find_header(request, rows):
        index = found[1]
    else:
        # A header that lacks a role is reported as such. Domain aliases are not evidence: they also occur as values.
        roles = {index: {find_role(name, request.options) for name in row} for index, row in rows.items()}
        index = next((index for index in rows if roles[index] & {"user", "item"}), -1)
    names = rows[index] if index >= 0 else (request.options.get("columns") or "").split(",")
    if index < 0 and not any(names):
        required = [role for role in request.required if role != "domain" or not request.source.domain]
        raise DataError(
            f"found no header with {', '.join(required)}. If there is none, name the columns in order with `columns`, "
            f"as in {','.join(required)}. If it has other names, give them with options such as `{required[0]}_column`."
            + _format_preview(rows.values())
        )
    names = [name.strip() for name in names]
    spec = resolve_columns(request, names, [row for other, row in rows.items() if other >= index])
    if (previous := rows.get(index - 1)) and _is_data_row(previous, names, spec):
        raise DataError(
            f"line {index}, above the header, looks like a data row. Move the header to the top, or delete that line."
            + _format_preview([previous, names])
        )
    if skipped_count := sum(other < index for other in rows):
        log_warning(f"{request.source.label}: skipped {skipped_count} line(s) above the header.")
    return names, spec, index + 1


def _count_cells(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _is_data_row(row: Sequence[str], names: Sequence[str], spec: TableSpec) -> bool:
    """A title is one cell or narrower than the header, or has spaces or punctuation in place of an id."""
    indices = [index for role, index in spec.positions.items() if role in ID_ROLES]
    is_wide = len(row) >= len(names) and _count_cells(row) >= min(2, _count_cells(names))
    return is_wide and all(re.fullmatch(r"[^\s#]\S*(?<![:=])", row[index].strip()) for index in indices)


def resolve_columns(request: TableRequest, names: Sequence[str], rows: Iterable[Sequence[object]] = ()) -> TableSpec:
    """Assign a column to each role. `rows` are the table's first rows, which errors show."""
    source, partition = request.source, request.source.partition
    all_names = [*names, *(name for name in partition if name not in names)]
    positions: dict[str, int] = {}
    constants: dict[str, str | None] = {}
    explicit_roles: set[str] = set()
    for role in request.roles:
        found = _find_candidates(request, role, all_names)
        explicit_key = _normalize_header(request.explicit_names.get(role, ""))
        explicit_roles |= {role for index in found if _normalize_header(all_names[index]) == explicit_key}
        if role == "timestamp":  # a partition's date is less precise than a column
            found = [index for index in found if index < len(names)] or found
        option = f", or name it with `{role}_column`" if f"{role}_column" in ReadOptions.__annotations__ else ""
        if role == "domain" and source.domain:
            constants[role] = source.domain
            if role in map(_normalize_header, names):
                log_warning(f"{source.label}: the name {source.domain!r} overrides the domain column.")
        elif len(found) > 1:
            choices = " and ".join(repr(all_names[index]) for index in found[:5])
            raise DataError(f"{choices} could each be the {role} column. Keep one{option}.{_format_preview(rows)}")
        elif found and found[0] < len(names):
            positions[role] = found[0]
        elif found:
            constants[role] = partition[all_names[found[0]]]
        elif role in request.required:
            name = f" called {request.explicit_names[role]!r}" if explicit_key else ""
            hint = " Give a file that contains one domain as NAME=PATH." if role == "domain" else ""
            raise DataError(f"it has no {role} column{name}. Add one{option}.{hint}{_format_preview(rows)}")
    positions |= _assign_remaining_columns(request, names, positions)
    if not positions:
        raise DataError(f"it has no {request.roles[0]} column. Add one.{_format_preview(rows)}")
    return TableSpec(positions, constants, frozenset(explicit_roles))


def _assign_remaining_columns(request: TableRequest, names: Sequence[str], positions: dict[str, int]) -> dict[str, int]:
    remaining = {}
    for index, name in enumerate(names):
        if "vector" in request.roles and "vector" not in positions:
            if match := _VECTOR_COLUMN.fullmatch(_normalize_header(name)):
                remaining[f"{VECTOR_PREFIX}{int(match[1])}"] = index
        elif request.other_columns and name and name not in positions and index not in positions.values():
            remaining[OTHER_PREFIX + name] = index
    return remaining


def _format_preview(rows: Iterable[Sequence[object]]) -> str:
    lines = [" | ".join("" if cell is None else str(cell)[:160] for cell in row[:80])[:160] for row in list(rows)[:4]]
    return "\nIt begins:" + "".join(f"\n  {escape_controls(line)}" for line in lines) if lines else ""

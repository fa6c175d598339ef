"""Expands a table argument into individual files, databases and in-memory tables."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from driprec.errors import FileError, ParameterError
from driprec.utils.text import escape_controls

_URL = re.compile(r"([a-z][a-z0-9]+)(?:\+\w+)?://(.*)", re.IGNORECASE | re.DOTALL)
_NON_DATA_FILE = re.compile(
    r"_SUCCESS|~\$.*|(?:README|LICEN[CS]E)(?:\.txt)?|.*\.(?:md|crc)|Thumbs\.db|desktop\.ini", re.I
)


@dataclass(frozen=True)
class Source:
    label: str
    """The name in messages. It never contains a password."""
    data: Any = field(repr=False)
    """A path, "-" for standard input, a PostgreSQL URL, or an in-memory table."""
    domain: str | None = None
    relative_path: Path | None = None
    """For a file found through a directory or a glob, its path below that directory."""

    @property
    def partition(self) -> dict[str, str | None]:
        """The columns encoded in directory names, as in domain=books/0.parquet."""
        directories = self.relative_path.parent.parts if self.relative_path else ()
        pairs = (directory.split("=", 1) for directory in directories if "=" in directory)
        return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for name, value in pairs}


def expand_sources(source: Any, domain: str | None = None) -> Iterator[Source]:
    if isinstance(source, Source):
        yield source
    elif isinstance(source, str | os.PathLike):
        yield from _expand_name(os.fspath(source), domain)
    elif isinstance(source, Mapping) and {"user", "item"} & set(source):
        raise ParameterError("A dict maps domain names to tables. Give columns as a data frame: polars.DataFrame(...).")
    elif isinstance(source, Mapping):
        for name, inner in source.items():
            if not str(name).strip():
                raise ParameterError("A domain name is empty. Name each domain.")
            yield from expand_sources(inner, str(name).strip())
    elif isinstance(source, list | tuple) and not all(isinstance(row, Mapping) for row in source):
        for inner in source:
            yield from expand_sources(inner, domain)
    else:
        yield Source("the table" if domain is None else f"the table of {domain!r}", source, domain)


def _expand_name(text: str, domain: str | None) -> Iterator[Source]:
    name, _, rest = text.partition("=")
    if text == "-":
        yield Source("standard input", text, domain)
    elif url := _URL.match(text):
        scheme = url[1].lower()
        if scheme == "sqlite":
            yield from _expand_name(url[2].removeprefix("/"), domain)
        elif scheme in ("postgres", "postgresql"):
            yield Source(_redact_credentials(text), f"postgresql://{url[2]}", domain)
        else:
            raise FileError(f"Cannot read {scheme}:// addresses. Give a local file, or a postgresql:// address.")
    elif files := _find_files(text):
        yield from (Source(escape_controls(str(file)), file, domain, files[file]) for file in sorted(files))
    elif rest and domain is None and re.fullmatch(r"[^/\\]+", name.strip()) and "password=" not in name.lower() + "=":
        yield from _expand_name(rest, name.strip())
    else:
        raise FileError(f"{_redact_credentials(text) or repr(text)} does not exist or has no files. Check the path.")


def _find_files(text: str) -> dict[Path, Path | None]:
    """Map each file that `text` names to its `Source.relative_path`."""
    # Unlike pathlib, os.path treats a name that the file system cannot represent as nonexistent.
    pattern = os.path.expanduser(text)  # noqa: PTH111
    root = Path(pattern)
    if os.path.exists(pattern):  # noqa: PTH110
        if not root.is_dir():
            return {root: None}
        matches = [root]
    else:
        root = Path(*takewhile(lambda part: part == glob.escape(part), root.parts))
        matches = [] if "\0" in text else list(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    return {
        file: file.relative_to(root)
        for match in matches
        for file in (match.rglob("*") if match.is_dir() else [match])
        if not (file.is_dir() or _NON_DATA_FILE.fullmatch(file.name))
        and not any(part.startswith((".", "_")) for part in file.relative_to(match).parts)
    }


def _redact_credentials(text: str) -> str:
    text = re.sub(r"(?is)[?&]?\w*password\s*=.*", "", text)
    return escape_controls(re.sub(r"(?s)(:/+)(?:.*@|[^/]*:(?!\d+(?:/|$)).*)", r"\1", text))

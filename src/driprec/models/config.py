"""Config files: one table of settings for each method, and the split that each was tuned on."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from driprec.errors import FileError, ParameterError, build_unknown_name_error, log_warning
from driprec.io.files import write_text
from driprec.models.registry import Registration, get_registry

type ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config | None

_TUNING_TABLE = "tuned_on"
_NONE = "none"
"""The spelling of None in a file, since TOML has no null."""


@dataclass(frozen=True)
class Config:
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Changed settings by method name."""
    tuned_on: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By method name, the fingerprints of the data and the split that `tune` used."""

    def check_split(self, data: str, split: str | None) -> None:
        """Reject settings tuned on another split of the same data, whose validation rows may be test rows here."""
        for name, record in self.tuned_on.items():
            if record.get("data") == data and record.get("split") != split:
                hint = "Use that split, or tune again" if split else "Tune on the rows before `split_at`"
                raise ParameterError(
                    f"The settings of {name} in `config` were tuned on another split of this data, which includes "
                    f"rows that are scored here. {hint}.",
                    "config",
                )
        if names := ", ".join(name for name, record in self.tuned_on.items() if record.get("data") != data):
            log_warning(f"The settings of {names} were tuned on other data, which must not contain the scored rows.")

    def write_toml(self, path: str | os.PathLike[str]) -> None:
        tables: dict[str, Any] = {
            name: {key: _NONE if value is None else value for key, value in table.items()}
            for name, table in self.tables.items()
        }
        write_text(Path(path), tomli_w.dumps(tables | ({_TUNING_TABLE: self.tuned_on} if self.tuned_on else {})))


def read_config(source: ConfigSource) -> Config:
    """Parse a TOML file or a mapping, and validate every method's settings."""
    if source is None or isinstance(source, Config):
        return source or Config()
    try:
        tables = dict(source) if isinstance(source, Mapping) else tomllib.loads(Path(source).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        message = f"Cannot read `config` {source}: {error}. It must be a TOML file in UTF-8."
        raise FileError(message, "config", source) from error
    records, registry = tables.pop(_TUNING_TABLE, {}), get_registry()
    record_items = records.items() if isinstance(records, Mapping) else [(_TUNING_TABLE, None)]
    for name, table in [*tables.items(), *record_items]:
        if not isinstance(table, Mapping):
            message = f"`config` has {name!r} outside a table. Put it under its method, as in [drip]."
            raise ParameterError(message, "config", name)
        if name not in registry:
            raise build_unknown_name_error("method in the config", name, registry, "config")
    tables = {name: {key: _parse_none(name, key, value) for key, value in tables[name].items()} for name in tables}
    for name in tables:
        registry.build_method(name, config=tables)
    return Config(tables, dict(records))


def _parse_none(name: str, setting: str, value: Any) -> Any:
    """Convert "none" to None, unless the setting accepts that string."""
    if not isinstance(value, str) or value != _NONE:
        return value
    try:
        get_registry().build_method(name, config={name: {setting: value}})
    except ParameterError:
        return None
    return value


def describe_method(entry: Registration) -> str:
    """Return the first line of the method's docstring, or an ablation's changes to its base."""
    if entry.base and entry.changes:
        return f"{entry.base} with {', '.join(f'{key}={value}' for key, value in entry.changes.items())}."
    return (entry.method_type.__doc__ or "").strip().partition("\n")[0]

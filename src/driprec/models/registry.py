"""The mapping from method names to methods: built-in ones, entry points, and those registered at run time."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from driprec.errors import ParameterError, build_unknown_name_error, log_warning
from driprec.models.base import Method
from driprec.models.builtin import register_builtin_methods

ENTRY_POINT_GROUP = "driprec.methods"
EFFORTS = ("fast", "default", "best")


@dataclass(frozen=True)
class Registration:
    method_type: type[Method]
    groups: tuple[str, ...] = ()
    """Names that select this method together with others, such as "paper"."""
    base: str | None = None
    """For an ablation, the method whose settings it inherits."""
    changes: Mapping[str, Any] | None = None
    """For an ablation, the settings that it overrides."""
    reference: str | None = None
    """For an ablation, the method that it is compared with."""


class Registry(dict[str, Registration]):
    def register_method(
        self,
        name: str,
        method_type: type[Method],
        *,
        groups: tuple[str, ...] = (),
        base: str | None = None,
        changes: Mapping[str, Any] | None = None,
        reference: str | None = None,
    ) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][\w-]*", name):  # it becomes part of a file name and a TOML key
            raise ParameterError(f"`name` must consist of letters, digits, - and _, got {name!r}.", "name", name)
        if not (isinstance(method_type, type) and issubclass(method_type, Method)):
            message = f"`method_type` must be a subclass of driprec.Method, got {method_type!r}."
            raise ParameterError(message, "method_type", method_type)
        if method_type.capabilities.is_exportable and not method_type.__module__.startswith("driprec."):
            message = "`method_type` declares is_exportable, but only the built-in DRIP methods have a file format."
            raise ParameterError(message, "method_type", method_type)
        # A notebook cell that runs twice registers a new class with the same qualified name.
        if name in self.list_groups() or (name in self and repr(self[name].method_type) != repr(method_type)):
            raise ParameterError(f"The name {name!r} is already registered. Choose another `name`.", "name", name)
        self[name] = Registration(method_type, groups, base, changes, reference or base)

    def list_groups(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name, registration in self.items():
            for group in registration.groups:
                groups.setdefault(group, []).append(name)
        return groups

    def build_method(
        self, name: str, effort: str = "default", config: Mapping[str, Mapping[str, Any]] | None = None
    ) -> Method:
        """Apply `effort`, then the method's table in `config`. An ablation starts from its configured base."""
        if name not in self:
            raise build_unknown_name_error("method", name, self)
        if effort not in EFFORTS:
            raise build_unknown_name_error("effort", effort, EFFORTS)
        entry = self[name]
        settings = entry.method_type.efforts.get(effort, {})
        if entry.base is not None:
            settings = self.build_method(entry.base, effort, config).model_dump()
        return entry.method_type().with_settings({**settings, **(entry.changes or {}), **(config or {}).get(name, {})})


@cache
def get_registry() -> Registry:
    registry = Registry()
    register_builtin_methods(registry.register_method)
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            registry.register_method(entry_point.name, entry_point.load())
        except Exception as error:  # one broken package must not disable the other methods
            log_warning(f"Cannot load the method {entry_point.name!r} from {entry_point.value}: {error!r}")
    return registry


def register_method(name: str, method_type: type[Method]) -> None:
    """Make a subclass of `driprec.Method` available to `evaluate` and `tune` in this process."""
    get_registry().register_method(name, method_type)

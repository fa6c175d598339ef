"""Exceptions, warnings and argument checks.

Messages name a parameter by its Python keyword in backticks, as in `min_per_domain`. Only the command line rewrites
these as flags.
"""

import logging
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from numbers import Integral
from types import ModuleType
from typing import ClassVar

logger = logging.getLogger("driprec")


class DripError(Exception):
    """Base class of errors that the caller can correct. `parameter` and `value` identify the argument at fault."""

    code: ClassVar[str] = "error"

    def __init__(self, message: str, parameter: str | None = None, value: object = None) -> None:
        super().__init__(message)
        self.parameter = parameter
        self.value = value


class ParameterError(DripError):
    """An argument is out of range, unknown, or conflicts with another argument."""

    code = "invalid_parameter"


class DataError(DripError):
    """An input table is malformed, ambiguous, or inconsistent with another input."""

    code = "invalid_data"


class InsufficientDataError(DripError):
    """The input is valid but has too few users, domains or days for the operation."""

    code = "insufficient_data"


class LimitError(DripError):
    """An input exceeds a documented limit or the available memory."""

    code = "limit_exceeded"


class FileError(DripError):
    """A file or database cannot be read, or an output cannot be written safely."""

    code = "file_error"


class ModelFileError(DripError):
    """A model file is corrupt or is not a model file."""

    code = "invalid_model_file"


class FormatVersionError(DripError):
    """A file was written by a newer version of driprec."""

    code = "unsupported_format_version"


class CheckError(DripError):
    """A safety check failed, such as the retraining guard or an experiment's validity check."""

    code = "check_failed"


class TrainingError(DripError):
    """Training diverged or a solver failed."""

    code = "training_failed"


class ClusterError(DripError):
    """A Ray cluster is unreachable, or a task on it failed."""

    code = "cluster_failed"


class DependencyError(DripError):
    """An optional dependency is not installed."""

    code = "missing_dependency"


def log_warning(message: str) -> None:
    logger.warning(message)


def validate_integer(parameter: str, value: object, minimum: int, maximum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise ParameterError(
            f"`{parameter}` must be an integer from {minimum:,} to {maximum:,}, got {value!r}.", parameter, value
        )
    return int(value)


def build_unknown_name_error(
    kind: str, name: str, known_names: Iterable[str], parameter: str | None = None
) -> ParameterError:
    """`kind` is the noun in the message, and also the parameter unless `parameter` is given."""
    choices = list(known_names)
    suggestion = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, choices, n=1))
    message = f"Unknown {kind} {name!r}.{suggestion} Choose from: {', '.join(choices) or '(none)'}."
    return ParameterError(message, parameter or kind, name)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise DependencyError(
            f"{module} is not installed. It is part of the {extra!r} extra: in a clone of driprec, run "
            f"pip install '.[{extra}]'"
        ) from error

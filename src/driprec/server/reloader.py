"""The model and the allow and deny lists in service, and their replacement when a file changes."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from multiprocessing.reduction import DupFd
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any, NamedTuple

import polars as pl

from driprec.api.exclusions import check_deny_list
from driprec.api.request import ItemFilters, build_item_filters, read_allow_list, read_deny_list
from driprec.errors import DripError, FileError
from driprec.io.files import get_descriptor_path
from driprec.runtime import artifact
from driprec.runtime.state import ModelState
from driprec.server.metrics import RELOADS, TRAINED
from driprec.server.settings import ServerSettings
from driprec.utils.text import escape_controls

logger = logging.getLogger("driprec.server")


@dataclass(frozen=True, eq=False)
class ServingSnapshot:
    """A request uses one snapshot from start to finish."""

    name: str
    state: ModelState
    filters: ItemFilters
    model_copy: ModelCopy

    @cached_property
    def items(self) -> pl.DataFrame:
        return self.state.catalog.to_frame().with_columns(title=self.state.titles).cast(pl.String)


class _FileVersion(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


class ModelCopy:
    """A model loaded from a private copy of its file, because truncating a mapped file would kill the process.

    The copy has no directory entry, so it cannot outlive the server. A spawned worker inherits its descriptor.
    """

    def __init__(self, file: IO[bytes], original_path: Path) -> None:
        self.file, self._original_path, path = file, original_path, get_descriptor_path(file)
        try:
            contents = artifact.read_artifact(path)
        except DripError as error:
            file.close()
            raise type(error)(str(error).replace(str(path), str(original_path))) from error
        self.name = contents.checksum[:12]
        self.state = contents.build_state()

    def __reduce__(self) -> tuple[Callable[..., ModelCopy], tuple[Any, Path]]:
        return _inherit_model, (DupFd(self.file.fileno()), self._original_path)

    def __del__(self) -> None:
        self.file.close()


def _inherit_model(descriptor: Any, original_path: Path) -> ModelCopy:
    return ModelCopy(open(descriptor.detach(), "rb"), original_path)  # noqa: PTH123


def _copy_model(path: Path) -> ModelCopy:
    try:
        copy = TemporaryFile()  # noqa: SIM115
        with path.open("rb") as original:
            shutil.copyfileobj(original, copy)
        copy.flush()
    except OSError as error:
        message = f"Cannot copy {path}: {error.strerror or error}. Check the path, and the space in {gettempdir()}."
        raise FileError(message, "model", path) from error
    return ModelCopy(copy, path)


class ModelReloader:
    """Tracks the files of one process by role: "model", "allow" and "deny".

    The supervisor pickles its reloader into each worker that it spawns, so a restarted worker serves the last accepted
    files even if those on disk are invalid.
    """

    def __init__(self, settings: ServerSettings) -> None:
        paths = {"model": settings.model, "allow": settings.allow, "deny": settings.deny}
        self._paths, self._options = {role: path for role, path in paths.items() if path}, settings.reading
        self._polled_versions = {role: _get_version(path) for role, path in self._paths.items()}
        self._read_versions = dict(self._polled_versions)
        self._accepted: dict[str, Any] = {}
        self._pending: dict[str, Any] = {}
        """Valid files that conflict with the accepted ones, such as a deny list that names the next model's domain."""
        self.refused_roles: frozenset[str] = frozenset()
        """The roles whose file on disk was refused, so that an older one is in service."""
        self._publish_snapshot({role: self._read_file(role) for role in self._paths})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "snapshot"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._publish_snapshot({})

    def poll_files(self) -> None:
        """Load each changed file that has the same version as at the previous call."""
        versions = {role: _get_version(path) for role, path in self._paths.items()}
        changed = [
            role for role in versions if versions[role] == self._polled_versions[role] != self._read_versions[role]
        ]
        self._polled_versions = versions
        for role in changed:
            self._read_versions[role] = versions[role]
            self._pending.pop(role, None)
            self._stage_file(role, versions[role])
        if changed and self._pending and not self._accept_files(list(self._pending)):
            for role in list(self._pending):
                if not self._accept_files([role]) and role in changed:
                    self._reject_file(role, "The model and the lists do not match: drip recommend will say why.")

    def _stage_file(self, role: str, version: _FileVersion | None) -> None:
        try:
            contents = self._read_file(role)
            if _get_version(self._paths[role]) == version:
                self._pending[role] = contents
        except Exception as error:
            # A table's error quotes its rows, which may contain user ids.
            self._reject_file(role, str(error) if role == "model" else f"drip recommend --{role} will say why.")

    def _read_file(self, role: str) -> Any:
        if role == "model":
            return _copy_model(self._paths[role])
        if role == "allow":
            return read_allow_list(self._paths[role], self._options, allow_empty=False)
        return read_deny_list(self._paths[role], self._options)

    def _publish_snapshot(self, replacements: dict[str, Any]) -> None:
        files = self._accepted | replacements
        state = files["model"].state
        if "deny" in files and replacements:
            # The users and items of an accepted list may have left the log of a newer model.
            is_accepted = "deny" not in replacements
            check_deny_list(state, files["deny"], items_may_be_absent=is_accepted, users_may_be_absent=is_accepted)
        filters = build_item_filters(state.catalog, files.get("allow"), files.get("deny"))
        self._accepted, self.snapshot = files, ServingSnapshot(files["model"].name, state, filters, files["model"])
        TRAINED.set(datetime.fromisoformat(state.metadata.trained_at).timestamp())

    def _accept_files(self, roles: list[str]) -> bool:
        try:
            self._publish_snapshot({role: self._pending[role] for role in roles})
        except Exception:
            return False
        for role in roles:
            del self._pending[role]
            self.refused_roles -= {role}
            RELOADS[role, "accepted"].inc()
            logger.info(escape_controls(f"Took the new {self._paths[role]}. Model {self.snapshot.name} is live."))
        return True

    def _reject_file(self, role: str, reason: str) -> None:
        self.refused_roles |= {role}
        RELOADS[role, "refused"].inc()
        logger.error(escape_controls(f"Refused the new {self._paths[role]}, and kept the old one. {reason}"))


def _get_version(path: Path) -> _FileVersion | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _FileVersion(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

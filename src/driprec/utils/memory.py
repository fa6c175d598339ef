"""Checks available memory before a large allocation, so that the process fails with an error and is not killed."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from driprec.errors import LimitError

# Mount point, limit file, usage file, and the statistic of reclaimable page cache.
_CGROUP_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def require_memory(n_bytes: int, operation: str, hint: str) -> None:
    """Raise if `n_bytes` are not available. `operation` is the message's subject, and `hint` its last sentence."""
    available = get_available_memory()
    if available is not None and n_bytes > available:
        raise LimitError(
            f"{operation} needs about {n_bytes / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is free. {hint}"
        )


def get_available_memory(root: Path = Path("/")) -> int | None:
    """Return the bytes available within the host's and the cgroups' limits, or None if the system reports neither."""
    return min([*_iter_host_memory(root), *_iter_cgroup_memory(root)], default=None)


def _iter_host_memory(root: Path) -> Iterator[int]:
    if kilobytes := _read_statistics(root / "proc/meminfo").get("MemAvailable:"):
        yield kilobytes * 1024
    else:
        with suppress(AttributeError, ValueError, OSError):
            yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _iter_cgroup_memory(root: Path) -> Iterator[int]:
    for line in _read_lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, cache = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(path.lstrip("/"))
        for directory in (root / mount / level for level in (group, *group.parents)):
            with suppress(OSError, ValueError):  # the cgroup is not mounted, or its limit is "max"
                unused = int((directory / limit).read_text()) - int((directory / usage).read_text())
                yield max(0, unused + _read_statistics(directory / "memory.stat").get(cache, 0))


def _read_statistics(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _read_lines(path))}


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []

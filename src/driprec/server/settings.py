"""Server settings. Unsafe ones are rejected here, before any socket is opened."""

import re
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path

from driprec.errors import FileError, ParameterError, validate_integer
from driprec.io.options import ReadOptions

KEY_VARIABLE = "DRIP_API_KEY"
_KEY_COMMAND = f"export {KEY_VARIABLE}=$(python -c 'import secrets; print(secrets.token_urlsafe())')"


@dataclass(frozen=True)
class ServerSettings:
    model: Path
    host: str = "127.0.0.1"
    port: int = 8000
    workers: int = 1
    allow: Path | None = None
    deny: Path | None = None
    host_names: tuple[str, ...] = ()
    explorer: bool = True
    key: str | None = field(default=None, repr=False)
    reading: ReadOptions = field(default_factory=ReadOptions)
    reports: Path | None = None

    def __post_init__(self) -> None:
        validate_integer("port", self.port, 0, 65_535)
        validate_integer("workers", self.workers, 1, 256)
        if self.reports is not None and not self.explorer:
            raise ParameterError("`reports` has no effect without the console. Remove one of the options.", "reports")
        if self.reports is not None and not self.reports.is_dir():
            raise FileError(f"`reports` is {self.reports}, which is not a directory.", "reports", str(self.reports))
        if self.key is not None and not re.fullmatch(r"[!-~]{16,}", self.key):
            raise ParameterError(f"{KEY_VARIABLE} needs 16 or more ASCII characters and no spaces. Run: {_KEY_COMMAND}")
        if self.key is None and (not _is_loopback(self.host) or self.host_names):
            option = f"`allow_host` {self.host_names[0]!r}" if self.host_names else f"`host` {self.host!r}"
            raise ParameterError(
                f"{option} lets others read users' histories, so it needs an API key. Run: {_KEY_COMMAND}"
            )
        for name in self.host_names:
            if not re.fullmatch(r"\*|(\*\.)?[\w.-]+|\[[\da-fA-F:.]+\]", name):
                raise ParameterError(
                    f"`allow_host` is {name!r}. Pass a name with no scheme or port, such as *.example.com."
                )

    @property
    def url_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host

    @property
    def allowed_hosts(self) -> list[str]:
        return ["localhost", "127.0.0.1", "[::1]", self.url_host, *self.host_names]


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

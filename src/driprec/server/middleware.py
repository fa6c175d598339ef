"""Applies to every request: authentication, host and size checks, security headers, metrics, and opaque 500s."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cache
from hmac import compare_digest
from time import perf_counter

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from driprec.server.metrics import REQUESTS
from driprec.server.planner import MAX_PLAN_BYTES, PLAN_PATH, format_failure
from driprec.server.reloader import logger
from driprec.server.schema import MAX_BODY_BYTES
from driprec.server.settings import ServerSettings
from driprec.server.static import CONTENT_SECURITY_POLICY

_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", CONTENT_SECURITY_POLICY.encode()),
]
_BODY_TOO_LARGE = "The body exceeds the limit of {:,} bytes."
JSON_REQUIRED = "Send JSON, with the header 'Content-Type: application/json'."
INTERNAL_ERROR = "Internal error. See the server's log."
_get_latency_histogram = cache(REQUESTS.labels)


def build_error_response(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    # ASCII, because the detail may quote text that is not valid Unicode.
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")


class GuardMiddleware:
    """Starlette's host and body size middlewares are not used, because their errors are not JSON."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, public_paths: Collection[str]) -> None:
        self._app, self._key, self._public_paths = app, settings.key, public_paths
        hosts = "|".join(re.escape(name).replace(r"\*", ".*") for name in settings.allowed_hosts)
        self._host_pattern = re.compile(rf"(?:{hosts})(?::\d+)?".encode(), re.IGNORECASE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status, body_size = perf_counter(), 0, 0
        max_bytes = MAX_PLAN_BYTES if scope["path"] == PLAN_PATH else MAX_BODY_BYTES

        async def receive_limited() -> Message:
            nonlocal body_size
            message = await receive()
            body_size += len(message.get("body", b""))
            if body_size > max_bytes:
                raise HTTPException(413, _BODY_TOO_LARGE.format(max_bytes))
            return message

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], [*message["headers"], *_HEADERS]
            await send(message)

        try:
            await (self._check_headers(scope, max_bytes) or self._app)(scope, receive_limited, send_with_headers)
        except Exception as error:
            if status:
                raise
            logger.error(format_failure(error))
            await build_error_response(500, INTERNAL_ERROR)(scope, receive, send_with_headers)
        finally:
            _get_latency_histogram(getattr(scope.get("route"), "path", "other"), status).observe(perf_counter() - start)
        return None

    def _check_headers(self, scope: Scope, max_bytes: int) -> Response | None:
        """Return the error response, if any."""
        headers = dict(scope["headers"])
        if self._key is not None and scope["path"] not in self._public_paths:
            scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
            if not (compare_digest(key, self._key.encode()) and scheme.lower() == b"bearer"):
                detail = "Send the API key as 'Authorization: Bearer KEY'."
                return build_error_response(401, detail, {"WWW-Authenticate": "Bearer"})
        if not self._host_pattern.fullmatch(headers.get(b"host", b"")):
            return build_error_response(400, "The Host header is not allowed.")
        if int(headers.get(b"content-length", 0)) > max_bytes:
            return build_error_response(413, _BODY_TOO_LARGE.format(max_bytes))
        return None

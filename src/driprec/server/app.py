"""The API's routes."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from driprec.errors import DripError
from driprec.server import handlers, schema
from driprec.server.batching import MAX_GROUP_SIZE, RequestBatcher
from driprec.server.console import build_console_router
from driprec.server.metrics import render_metrics
from driprec.server.middleware import JSON_REQUIRED, GuardMiddleware, build_error_response
from driprec.server.reloader import ModelReloader, ServingSnapshot, logger
from driprec.server.settings import ServerSettings
from driprec.server.static import STATIC_FILES

QUICK_CAPACITY, HEAVY_CAPACITY = 256, 32
_POLL_SECONDS = 0.5
_ERRORS = {400: "Unreadable body", 401: "No valid key", 413: "Body too large", 422: "Invalid", 503: "Overloaded"}


class _QueryRoute(APIRoute):
    """Passes a valid JSON body straight to the endpoint, which skips FastAPI's costly dependency resolution."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        default_handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            if request.headers.get("content-type") != "application/json":
                return await default_handler(request)
            try:
                query = schema.Query.model_validate_json(await request.body())
            except ValidationError, ClientDisconnect:
                return await default_handler(request)  # which reports the error
            return await self.endpoint(query)

        return handle_request


def create_app(settings: ServerSettings, reloader: ModelReloader) -> FastAPI:
    quick, heavy = RequestBatcher("quick", QUICK_CAPACITY), RequestBatcher("heavy", HEAVY_CAPACITY)

    async def watch_files() -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await asyncio.to_thread(reloader.poll_files)

    @asynccontextmanager
    async def run_watcher(_: FastAPI) -> AsyncIterator[None]:
        watcher = asyncio.create_task(watch_files())
        logger.info(f"Model {reloader.snapshot.name} is live.")
        yield
        watcher.cancel()

    app = FastAPI(
        title="driprec",
        version=version("driprec"),
        lifespan=run_watcher,
        responses={status: {"model": schema.ErrorResponse, "description": text} for status, text in _ERRORS.items()},
        exception_handlers={RequestValidationError: _handle_invalid_request, DripError: _handle_invalid_request},
        docs_url=None,  # these two pages load scripts from other hosts
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # it would record the content of requests
    )
    _add_model_routes(app.router, reloader, quick, heavy)  # an included router would be matched twice
    app.include_router(_build_operations_router(quick))
    if settings.explorer:
        app.include_router(build_console_router(settings, reloader, heavy))
    app.add_middleware(GuardMiddleware, settings=settings, public_paths={"/health", "/ready", *STATIC_FILES})
    if settings.key:
        document = app.openapi()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return app


def _add_model_routes(router: APIRouter, reloader: ModelReloader, quick: RequestBatcher, heavy: RequestBatcher) -> None:
    def rank_query(batcher: RequestBatcher, snapshot: ServingSnapshot, query: schema.Query) -> Awaitable[bytes]:
        return batcher.run_batched((snapshot, query.batch_key), partial(handlers.rank_queries, snapshot), query)

    async def rank_batch_entry(snapshot: ServingSnapshot, query: schema.Query) -> bytes:
        try:
            return b'{"items":%b}' % await rank_query(heavy, snapshot, query)
        except DripError as error:
            return json.dumps({"detail": str(error)}).encode()

    async def recommend(query: schema.Query) -> Response:
        """The k best items from the domains that the user has not tried."""
        snapshot, batcher = reloader.snapshot, heavy if query.is_heavy else quick
        with batcher.admit_request():
            return _build_response(snapshot, b'"items":%b' % await rank_query(batcher, snapshot, query))

    router.add_api_route(
        "/v1/recommend",
        recommend,
        methods=["POST"],
        response_model=schema.ListResponse,
        route_class_override=_QueryRoute,
    )

    @router.post("/v1/recommend/batch", response_model=schema.BatchResponse)
    async def recommend_batch(batch: schema.Queries) -> Response:
        """One result for each request, in order, all from one model."""
        snapshot, results = reloader.snapshot, []
        with heavy.admit_request():
            for start in range(0, len(batch.requests), MAX_GROUP_SIZE):  # other requests run between the groups
                queries = batch.requests[start : start + MAX_GROUP_SIZE]
                results += await asyncio.gather(*(rank_batch_entry(snapshot, query) for query in queries))
        return _build_response(snapshot, b'"results":[%b]' % b",".join(results))

    @router.post("/v1/preferences", name="preferences")
    async def get_preferences(query: schema.UserQuery) -> schema.PreferencesResponse:
        """For each domain, the user's preference and adoption probability."""
        return await heavy.run_single(handlers.compute_preferences, reloader.snapshot, query)

    @router.get("/v1/model", response_model=schema.ModelResponse, name="model")
    async def get_model() -> dict[str, Any]:
        """When and on what data the live model was trained."""
        snapshot = reloader.snapshot
        return {"model": snapshot.name, **snapshot.state.metadata.model_dump()}


def _build_operations_router(quick: RequestBatcher) -> APIRouter:
    router = APIRouter(tags=["operations"])

    @router.get("/health", name="health")
    async def get_health() -> dict[str, str]:
        """The process responds."""
        return {"status": "ok"}

    @router.get("/ready", name="ready")
    async def get_readiness() -> dict[str, str]:
        """A model is live, and the server has capacity for another request."""
        quick.require_capacity()
        return {"status": "ok"}

    @router.get("/metrics", response_class=Response, name="metrics")
    def get_metrics() -> Response:
        """Prometheus metrics."""
        return Response(render_metrics(), media_type=CONTENT_TYPE_LATEST)

    return router


def _build_response(snapshot: ServingSnapshot, json_member: bytes) -> Response:
    return Response(b'{"model":"%b",%b}' % (snapshot.name.encode(), json_member), media_type="application/json")


async def _handle_invalid_request(request: Request, error: Exception) -> Response:
    if not isinstance(error, RequestValidationError):
        return build_error_response(422, str(error))
    if isinstance(error.body, bytes):
        return build_error_response(422, JSON_REQUIRED)
    return build_error_response(422, schema.describe_validation_errors(error.errors(), skipped_levels=1))

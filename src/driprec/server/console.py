"""The routes that only the console uses."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse
from starlette.requests import ClientDisconnect

from driprec.server import lookups, reports
from driprec.server.batching import RequestBatcher
from driprec.server.middleware import INTERNAL_ERROR, JSON_REQUIRED, build_error_response
from driprec.server.overview import Overview, build_overview
from driprec.server.planner import PLAN_PATH, PlanForm, Planner, PlanResponse
from driprec.server.reloader import ModelReloader, logger
from driprec.server.schema import ErrorResponse
from driprec.server.settings import ServerSettings
from driprec.server.static import STATIC_FILES

PLAN_CAPACITY = 4


def build_console_router(settings: ServerSettings, reloader: ModelReloader, heavy: RequestBatcher) -> APIRouter:
    router = APIRouter(tags=["console"])

    @router.get("/explorer/overview")
    async def get_overview() -> Overview:
        """The live model, and what needs attention."""
        return await heavy.run_single(build_overview, reloader.snapshot, reloader.refused_roles)

    @router.post("/explorer/paths")
    async def search_paths(search: lookups.PathSearch) -> lookups.PathPage:
        """The adoption paths that the model stores, largest opportunity first."""
        return await heavy.run_single(lookups.search_paths, reloader.snapshot, search)

    @router.post("/explorer/users")
    async def search_users(search: lookups.UserSearch) -> lookups.UserPage:
        """The stored users who meet every given condition."""
        return await heavy.run_single(lookups.search_users, reloader.snapshot, search)

    @router.post("/explorer/items")
    async def search_items(search: lookups.TextSearch) -> lookups.ItemPage:
        """The items that have every word of the text in their title, id or domain, most popular first."""
        return await heavy.run_single(lookups.search_items, reloader.snapshot, search)

    @router.post("/explorer/history")
    async def get_history(query: lookups.HistoryQuery) -> lookups.HistoryPage:
        """The items that the model knows for the user, latest first."""
        return await heavy.run_single(lookups.get_history, reloader.snapshot, query)

    @router.get("/explorer/reports")
    async def list_reports() -> reports.ReportList:
        """The pages that driprec wrote under the reports directory, newest first."""
        return await heavy.run_single(reports.list_reports, settings.reports)

    @router.post("/explorer/report", responses={404: {"model": ErrorResponse, "description": "No such report"}})
    async def read_report(query: reports.ReportQuery) -> reports.ReportContent:
        """One of the listed reports."""
        if report := await heavy.run_single(reports.read_report, settings.reports, query.name):
            return report
        raise HTTPException(404, "There is no such report. It may have been moved or deleted.")

    for path in STATIC_FILES:
        router.get(path, include_in_schema=False)(_get_static_file)
    router.include_router(_build_plan_router(settings, reloader))
    return router


async def _get_static_file(request: Request) -> FileResponse:
    return FileResponse(STATIC_FILES[request.scope["route"].path])


def _build_plan_router(settings: ServerSettings, reloader: ModelReloader) -> APIRouter:
    planner, lane = Planner(settings.model), RequestBatcher("plan", PLAN_CAPACITY)

    @asynccontextmanager
    async def stop_planner(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(planner.stop_process)

    router = APIRouter(lifespan=stop_planner)

    @router.post("/explorer/planner", status_code=204)
    async def start_planner() -> None:
        """Start the planning process in advance, so that the first plan does not wait for it."""
        await lane.run_single(planner.start_process)

    async def plan_campaign(request: Request) -> Response:
        """The plan that drip plan makes, with its campaign file and command."""
        if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
            raise HTTPException(422, JSON_REQUIRED)
        with lane.admit_request():  # before the body is read, which bounds the memory of uploads
            try:
                body = await request.body()
            except ClientDisconnect:
                raise HTTPException(400, "The body is incomplete.") from None
            model_copy = reloader.snapshot.model_copy
            status, content = await lane.run_admitted(planner.run_plan, model_copy.file, body)
        if status == 500:
            logger.error(content.decode())
            return build_error_response(500, INTERNAL_ERROR)
        return Response(content, status, media_type="application/json")

    # Parsing a large upload here would hold the GIL, so the planning process parses it.
    body = {"required": True, "content": {"application/json": {"schema": PlanForm.model_json_schema()}}}
    router.post(PLAN_PATH, response_model=PlanResponse, openapi_extra={"requestBody": body})(plan_campaign)
    return router

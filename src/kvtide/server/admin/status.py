"""The routes that probes and scrapers use."""

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from kvtide import __version__
from kvtide.server.metrics.collector import CONTENT_TYPE, render
from kvtide.server.service import Service


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.api_route("/ready", methods=["GET", "HEAD"])  # `Readiness` answers while the server starts or drains
    @router.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        service.bridge.check_health()
        return Response()

    @router.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(await render(service), media_type=CONTENT_TYPE)

    return router

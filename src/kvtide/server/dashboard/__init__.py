"""The page at `/`, and the figures that it polls."""

from importlib.resources import files
from pathlib import PurePath

import orjson
from fastapi import APIRouter, HTTPException
from starlette.requests import Request
from starlette.responses import Response

from kvtide.server.dashboard.snapshot import take_snapshot
from kvtide.server.service import Service

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # The browser itself then refuses to fetch from elsewhere, or to run markup that slipped into the page.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    assets = {
        file.name: file for file in (files(__name__) / "static").iterdir() if PurePath(file.name).suffix in _TYPES
    }

    @router.api_route("/dashboard/{name}", methods=["GET", "HEAD"])
    async def asset(name: str) -> Response:
        if name not in assets:
            raise HTTPException(404)
        return Response(assets[name].read_bytes(), headers=_HEADERS, media_type=_TYPES[PurePath(name).suffix])

    @router.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        # Said in the page, so that it need not provoke a 401 to find out.
        needs_key = b"true" if service.settings.num_tenants else b"false"
        html = assets["index.html"].read_bytes().replace(b"NEEDS_KEY", needs_key)
        return Response(html, headers=_HEADERS, media_type=_TYPES[".html"])

    @router.get("/v1/cache/live")
    async def live(http: Request) -> Response:
        snapshot = orjson.dumps(await take_snapshot(service, http))
        return Response(snapshot, headers={"Cache-Control": "no-store"}, media_type="application/json")

    return router

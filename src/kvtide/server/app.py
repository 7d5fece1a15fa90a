"""Puts the routes together."""

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from kvtide.server import dashboard
from kvtide.server.admin import cache as cache_routes
from kvtide.server.admin import status
from kvtide.server.apis import routes as apis
from kvtide.server.http.access import CheckSource
from kvtide.server.http.auth import Authenticate
from kvtide.server.http.errors import EXPECTED, describe, not_served
from kvtide.server.http.prefix import StripPrefix
from kvtide.server.service import Service
from kvtide.settings import ServerSettings

# Each makes a router from the service. A new group of routes is a module with such a function, listed here.
_ROUTES = (apis.routes, status.routes, cache_routes.routes, dashboard.routes)


def create_app(service: Service) -> ASGIApp:
    return guard(create_routes(service), service.settings)


def guard(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    """Plain ASGI middleware only: BaseHTTPMiddleware hides disconnects, and sends each token through a queue."""
    app = Authenticate(app, settings.tenant_names)
    # Outside the keys: a browser's preflight carries none, and it must be able to read a 401.
    if settings.allowed_origins:
        app = CORSMiddleware(
            app, settings.allowed_origins, ["*"], ["*"], settings.allow_credentials, expose_headers=["*"]
        )
    app = CheckSource(app, settings)
    return StripPrefix(app, settings.root_path) if settings.root_path else app


def create_routes(service: Service) -> FastAPI:
    """They expect what `guard` puts in the request's state."""
    app = FastAPI(openapi_url=None)
    if service.settings.disable_fastapi_docs:
        app.add_route("/openapi.json", _not_found, include_in_schema=False)
    for routes in _ROUTES:
        app.include_router(routes(service))
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


async def _not_found(request: Request) -> Response:
    raise HTTPException(404)


async def _answer_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    is_unrouted = isinstance(error, HTTPException) and error.status_code in (404, 405)
    problem = describe(error)
    return (not_served(problem, request.method, path) if is_unrouted else problem).response(path)

"""Puts the routes together."""

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

from kvtide.server import cache_routes, openai, status
from kvtide.server.auth import Authenticate
from kvtide.server.errors import EXPECTED, describe
from kvtide.server.service import Service

# Each makes a router from the service. A new group of routes is a module with such a function, listed here.
_ROUTES = (openai.routes, status.routes, cache_routes.routes)


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for routes in _ROUTES:
        app.include_router(routes(service))
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, _answer_error)
    # Plain ASGI middleware only: BaseHTTPMiddleware hides disconnects, and costs each token a trip through a queue.
    app.add_middleware(Authenticate, keys=service.settings.api_key)
    return app


async def _answer_error(_: Request, error: Exception) -> Response:
    return describe(error).response()

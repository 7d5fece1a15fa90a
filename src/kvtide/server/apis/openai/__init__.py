"""OpenAI's API."""

import time
from datetime import UTC, datetime

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvtide.server.apis.openai import chat, completions
from kvtide.server.http.errors import Problem
from kvtide.server.service import Service


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")
    created = int(time.time())
    card = {
        "object": "model",
        "created": created,
        "owned_by": "kvtide",
        "root": service.settings.model,
        "parent": None,
        "max_model_len": service.context_length,
        "type": "model",  # Anthropic's clients ask here too
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
    }

    def describe(name: str) -> dict[str, object]:
        return {"id": name, **card, "display_name": name}

    @router.post("/completions")
    async def complete(http: Request) -> Response:
        return await service.answer(http, completions.translate)

    @router.post("/chat/completions")
    async def complete_chat(http: Request) -> Response:
        return await service.answer(http, chat.translate)

    @router.post("/embeddings", include_in_schema=False)
    async def embed() -> Response:
        message = "this server generates text and does not embed; point the client's embedding model at another server"
        return Problem(404, message, code="unsupported_endpoint").response()

    @router.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [*map(describe, service.model_names)], "has_more": False})

    @router.get("/models/{name:path}")
    async def describe_model(name: str) -> Response:
        return JSONResponse(describe(service.model_name(name)))

    return router

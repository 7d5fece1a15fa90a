"""OpenAI's API."""

import time

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvtide.server.openai import chat, completions
from kvtide.server.service import Service


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "kvtide",
        "root": service.settings.model,
        "parent": None,
        "max_model_len": service.runtime.engine.config.max_model_len,
    }

    @router.post("/completions")
    async def complete(http: Request) -> Response:
        return await service.answer(http, completions.translate)

    @router.post("/chat/completions")
    async def complete_chat(http: Request) -> Response:
        return await service.answer(http, chat.translate)

    @router.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [{"id": name, **card} for name in service.model_names]})

    return router

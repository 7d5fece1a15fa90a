"""The routes that clients of a model use, and the OpenAPI document of all routes."""

from typing import Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvtide.server.apis import anthropic, openai, responses, tokenize
from kvtide.server.apis.openai import chat, completions
from kvtide.server.reply import Job
from kvtide.server.service import Service


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    for group in (openai, responses, anthropic, tokenize):
        router.include_router(group.routes(service))

    @router.get("/openapi.json", include_in_schema=False)
    async def describe(http: Request) -> Response:
        from kvtide.server.apis.openapi import write_document

        return JSONResponse(write_document(http.app, service))

    return router


def translate_any(service: Service, body: dict[str, Any], tenant: str) -> Job:
    """For the routes that take a body of whichever API. One that both chat APIs could have sent is read as OpenAI's."""
    if body.get("messages") is None:
        translate = completions.translate if body.get("input") is None else responses.translate
        return translate(service, body | {"max_output_tokens": body.get("max_tokens")}, tenant)
    return (anthropic.translate if _is_anthropics(body) else chat.translate)(service, body, tenant)


def _is_anthropics(body: dict[str, Any]) -> bool:
    blocks = [block for message in _objects(body["messages"]) for block in _objects(message.get("content"))]
    return (
        any(body.get(name) is not None for name in ("system", "stop_sequences", "output_format"))
        or any("name" in tool for tool in _objects(body.get("tools")))
        or any(block.get("type") in ("tool_use", "tool_result", "thinking") for block in blocks)
    )


def _objects(given: object) -> list[dict[str, Any]]:
    return [item for item in given if isinstance(item, dict)] if isinstance(given, list) else []

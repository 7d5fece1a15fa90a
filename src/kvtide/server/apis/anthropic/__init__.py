"""Anthropic's Messages API."""

from typing import Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvtide.server.apis.anthropic.fields import CountFields, MessagesFields
from kvtide.server.apis.anthropic.wire import MessagesWire
from kvtide.server.apis.fields import fields_renamed
from kvtide.server.reply import Job
from kvtide.server.service import Service


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1/messages")

    @router.post("")
    async def create_message(http: Request) -> Response:
        return await service.answer(http, translate)

    @router.post("/count_tokens")
    async def count_tokens(http: Request) -> Response:
        return JSONResponse({"input_tokens": await service.read(http, _count)})

    return router


def translate(service: Service, body: dict[str, Any], tenant: str) -> Job:
    service.check_counts(body, "messages", "tools")
    fields = MessagesFields.read(body)
    model = service.model_name(fields.model)
    with fields_renamed(stop="stop_sequences", prompt="messages"):
        options = fields.options(service, tenant, stop=[*fields.stop, *fields.stop_sequences])
        turn = service.intake.turn(fields.chat(service.settings.default_chat_template_kwargs), options, checked=True)
    wire = MessagesWire(turn, model, shows_thoughts=fields.thinking.display != "omitted")
    return Job.of_turn(turn, wire, fields.stream)


def _count(service: Service, body: dict[str, Any], _: str) -> int:
    service.check_counts(body, "messages", "tools")
    fields = CountFields.read(body)
    service.model_name(fields.model)
    return len(service.count(fields.chat(service.settings.default_chat_template_kwargs), "messages"))

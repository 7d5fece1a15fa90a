"""OpenAI's Responses API."""

from typing import Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvtide.server.apis.fields import fields_renamed
from kvtide.server.apis.responses.fields import History, ResponsesFields, as_items
from kvtide.server.apis.responses.state import State, why_missing
from kvtide.server.apis.responses.wire import ResponsesWire
from kvtide.server.apis.unsupported import unsupported
from kvtide.server.http.errors import Problem
from kvtide.server.reply import Job
from kvtide.server.service import Service
from kvtide.support.errors import InvalidRequestError


def routes(service: Service) -> APIRouter:
    router, store = APIRouter(prefix="/v1/responses"), service.responses

    def not_found(response_id: str) -> Response:
        message = f"the response {response_id!r:.100} is not found: {why_missing(store)}"
        return Problem(404, message, code="response_not_found").response()

    @router.post("")
    async def respond(http: Request) -> Response:
        return await service.answer(http, translate)

    @router.post("/input_tokens")
    async def count_input_tokens(http: Request) -> Response:
        return JSONResponse({"object": "response.input_tokens", "input_tokens": await service.read(http, _count)})

    @router.get("/{response_id}")
    async def get_response(http: Request, response_id: str) -> Response:
        if http.query_params.get("stream") == "true":
            raise unsupported("stream")
        stored = store.get(http.state.tenant, response_id)
        return Response(stored.body, media_type="application/json") if stored else not_found(response_id)

    @router.delete("/{response_id}")
    async def delete_response(http: Request, response_id: str) -> Response:
        if not store.delete(http.state.tenant, response_id):
            return not_found(response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    return router


def _read(service: Service, body: dict[str, Any], state: State, items: object) -> ResponsesFields:
    """With the stored history in front of the input."""
    service.check_counts(body, "input", "tools")
    earlier = state.recall(body.get("previous_response_id"))
    if isinstance(items, list):
        state.resolve(items)
        service.check_counts(body | {"input": earlier + items}, "input")
    fields = ResponsesFields.read(body)
    fields.input[:0] = History.read({"input": earlier}).input
    if not fields.input:
        raise InvalidRequestError("input is required, and must not be empty", "input")
    return fields


def _count(service: Service, body: dict[str, Any], tenant: str) -> int:
    fields = _read(service, body, State(service.responses, tenant), as_items(body.get("input")))
    service.model_name(fields.model)
    with fields_renamed(messages="input"):
        return len(service.count(fields.chat(), "input"))


def translate(service: Service, body: dict[str, Any], tenant: str) -> Job:
    state, items = State(service.responses, tenant), as_items(body.get("input"))
    fields = _read(service, body, state, items)
    model = service.model_name(fields.model)
    with fields_renamed(prompt="input", messages="input"):
        max_tokens = 0 if fields.prompt_cache_options.prewarm else None
        turn = service.intake.turn(
            fields.chat(), fields.options(service, tenant, max_tokens=max_tokens), checked=not fields.stream
        )
    if fields.store:
        state.keep_input(items or [])  # by now with notes in the place of pictures
    return Job.of_turn(turn, ResponsesWire(turn, model, fields, body, state), fields.stream)

"""The routes that show, fill and empty the KV cache."""

import asyncio
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import orjson
from fastapi import APIRouter
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from kvtide.engine.request import Delta, Request
from kvtide.kv.tiers.base import TierError
from kvtide.server.admin.explain import explain
from kvtide.server.apis.routes import translate_any
from kvtide.server.bridge import Generation
from kvtide.server.http.access import is_trusted
from kvtide.server.http.errors import Problem
from kvtide.server.metrics.report import report_cache
from kvtide.server.reply import Job
from kvtide.server.service import Service
from kvtide.support.errors import InvalidRequestError

# Whatever a body asks to have generated, warming and explaining need only its prompt.
_PROMPT_ONLY = {"max_tokens": 0} | dict.fromkeys(
    ("max_completion_tokens", "min_tokens", "n", "best_of", "echo", "logprobs", "top_logprobs", "logprob_token_ids")
)


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/cache")
    async def describe() -> Response:
        return JSONResponse(await report_cache(service))

    @router.post("/v1/cache/explain")
    async def explain_prompt(http: HttpRequest) -> Response:
        return JSONResponse(await explain(service.runtime, *await service.read(http, _translate_question)))

    @router.post("/v1/cache/warm")
    async def warm(http: HttpRequest) -> Response:
        return await service.answer(http, _translate_warming)

    @router.post("/reset_prefix_cache")
    async def reset(http: HttpRequest) -> Response:
        tenant, tiers = http.state.tenant, _read_switch(http, "reset_external")
        if tiers and not is_trusted(http, service.settings):
            raise HTTPException(
                403, "without --api-key, only a caller on the server's own machine may delete from tiers"
            )
        call = service.bridge.thread.call(lambda engine: engine.reset_cache(tenant, tiers=tiers))
        num_dropped, erasures = await asyncio.wrap_future(call)
        try:
            erased = await asyncio.gather(*map(asyncio.wrap_future, erasures))
        except TierError as error:
            return Problem(502, f"{error}; the pool is reset, but that tier is not", code="tier_failed").response()
        return JSONResponse({"pool_blocks": num_dropped, "tier_blocks": erased})

    return router


def _read_switch(http: HttpRequest, name: str) -> bool:
    text = http.query_params.get(name, "false").lower()
    if text not in ("true", "1", "false", "0"):
        raise InvalidRequestError(f"{name} must be true or false", name)
    return text in ("true", "1")


def _translate_prompts(service: Service, body: dict[str, Any], tenant: str) -> Sequence[Request]:
    if not service.settings.enable_prefix_caching:
        raise InvalidRequestError("nothing stays cached on this server; start it without --no-enable-prefix-caching")
    return translate_any(service, body | _PROMPT_ONLY, tenant).requests


def _translate_question(service: Service, body: dict[str, Any], tenant: str) -> tuple[Request, Request | None]:
    request, previous = _translate_one_prompt(service, body, tenant), body.get("previous")
    if previous is None:
        return request, None
    if not isinstance(previous, dict):
        raise InvalidRequestError("previous must be the body of an earlier request", "previous")
    try:
        return request, _translate_one_prompt(service, previous, tenant)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"in previous: {error}", "previous", error.code) from error


def _translate_one_prompt(service: Service, body: dict[str, Any], tenant: str) -> Request:
    request, *others = _translate_prompts(service, body, tenant)
    if others:
        raise InvalidRequestError(f"prompt has {1 + len(others):,} entries; ask about one at a time", "prompt")
    engine = service.runtime.engine
    if (schedule := engine.cache.policies.schedule(request.kv_cache)) and len(request.prompt) > schedule.budget:
        raise InvalidRequestError(
            f"this prompt has {len(request.prompt):,} tokens and would be compacted to {schedule.budget:,}; "
            "only prompts that are kept whole can be explained",
            "kv_cache",
        )
    return request


def _translate_warming(service: Service, body: dict[str, Any], tenant: str) -> Job:
    requests = _translate_prompts(service, body, tenant)
    for request in requests:
        service.intake.make_warming(request)
    return Job(requests, _WarmingWire(), streamed=False)


class _WarmingWire:
    """Never streamed, so it has no events."""

    def __init__(self) -> None:
        self.id = f"warm-{secrets.token_hex(16)}"

    def whole(self, deltas: dict[int, Delta], generation: Generation) -> Iterator[bytes]:
        yield orjson.dumps({"prompt_tokens": generation.prompt_tokens, "cached_tokens": generation.cached_tokens})

    def events(self, deltas: dict[int, Delta], generation: Generation) -> Iterator[bytes]:
        return iter(())

    def ping(self) -> bytes:
        return b""

    def closing_events(self, generation: Generation) -> bytes:
        return b""

    def error_events(self, problem: Problem) -> bytes:
        return b""

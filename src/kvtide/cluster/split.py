"""A replica has a long prompt computed by a prefill replica. Whatever goes wrong, it can still compute that itself."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self, cast

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator

from kvtide.engine.request import Request
from kvtide.kv.snapshots.places import Place
from kvtide.kv.table import CacheOptions
from kvtide.sampling_params import SamplingParams
from kvtide.server.bridge import Bridge
from kvtide.server.handover import wait_for_tiers
from kvtide.support.errors import KvtideError

DEPLOYMENT = "prefill"
_ACCEPT_SECONDS = 2  # Ray would hold a call until a replica has started


class Prompt(NamedTuple):
    """All of a request that decides which blocks it looks for, and when it runs."""

    prompt: list[int]
    priority: int
    cache_salt: str
    tenant: str
    kv_cache: CacheOptions
    leaves_text: bool
    places: Sequence[tuple[int, Place]]

    @classmethod
    def of(cls, request: Request) -> Self:
        return cls(*(getattr(request, name) for name in cls._fields))


async def ask(prefills: "DeploymentHandle[Any]", request: Request) -> int | None:
    call = cast("DeploymentResponseGenerator[int | None]", prefills.remote(Prompt.of(request)))
    try:
        with suppress(RayError, RayServeException, TimeoutError):
            async with asyncio.timeout(_ACCEPT_SECONDS):
                await anext(call)
            return await anext(call)
    finally:
        call.cancel()
    return None


async def store(bridge: Bridge, prompt: Prompt) -> int | None:
    """The tokens that were cached already, or None if it failed."""
    request = Request(params=SamplingParams(max_tokens=0), **prompt._asdict())
    with suppress(KvtideError):
        await asyncio.to_thread(bridge.thread.engine.prepare, request)
        with bridge.generate([request], streamed=False) as generation:
            await generation.take()
        await wait_for_tiers(bridge.thread.engine)
        return generation.cached_tokens
    return None

"""A prompt goes from a prefill server to a decode server through the tiers that they share.

Its blocks are found by their keys, so vLLM's `kv_transfer_params` need name none.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence

import orjson

from kvtide.engine.core import Engine
from kvtide.engine.request import Request

# Has another server compute and store the prompt, if it can. Gives the tokens that it found cached.
Prefill = Callable[[Request], Awaitable[int | None]]

_PATIENCE_SECONDS = 30  # beyond it a tier has hung, and the decode server had better compute the prompt


async def wait_for_tiers(engine: Engine) -> bool:
    """Until the shared tiers have all that has been computed. False if they may lack some."""
    assert engine.cache.blocks.tiers
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            return all(await asyncio.gather(*map(asyncio.wrap_future, engine.cache.blocks.tiers.drain())))
    except TimeoutError:
        return False


def with_transfer_params(pieces: Iterator[bytes], is_stored: bool, num_cached: int) -> Iterator[bytes]:
    """`pieces` spell a JSON object."""
    params = {"do_remote_prefill": is_stored, "do_remote_decode": False, "num_cached_tokens": num_cached}
    yield b'{"kv_transfer_params":%b,%b' % (orjson.dumps(params), next(pieces)[1:])
    yield from pieces


async def prefill_elsewhere(engine: Engine, requests: Sequence[Request], least: int, prefill: Prefill) -> None:
    """For each request of which the pool lacks at least so many tokens, unless it could not use the stored ones."""

    async def hand_over(request: Request) -> None:
        if not request.kv_cache.store or request.is_warming or request.params.prompt_logprobs is not None:
            return
        found = engine.cache.blocks.match(engine.prepare(request).table, len(request.prompt))
        repays = not found.is_growing and len(request.prompt) - found.num_tokens >= least
        if repays and (num_cached := await prefill(request)) is not None:
            request.max_cached_tokens = max(num_cached, found.num_tokens)

    await asyncio.gather(*map(hand_over, requests))

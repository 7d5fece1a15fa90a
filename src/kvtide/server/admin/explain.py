"""Where a prompt's blocks lie, and why the others are missing. Nothing is loaded, touched or counted."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.engine.request import Request
from kvtide.kv.keys import encoded_key, root_key
from kvtide.kv.offload.transfers.connector import Connector
from kvtide.kv.table import BlockTable
from kvtide.kv.tiers.base import Key, TierError, tenant_id
from kvtide.runtime import Runtime
from kvtide.runtime.formats import FormatList

POOL, MISSING = "pool", "missing"
_TIER_SECONDS = 5.0
_QUOTED_TOKENS = 12
_REASONS = {
    None: "All that can be cached is. Only full blocks of 32 tokens are kept, and the last token is always computed.",
    "never_seen": "From token {at:,} on, this text has not been sent lately with this API key and cache_salt.",
    "evicted": "The text at token {at:,} was cached and has been evicted or reset. "
    "Raise --kv-cache-memory-bytes, or add a --kv-tier.",
    "changed": "An earlier prompt was like this one, but differed at token {at:,}, and nothing after a change can be "
    "reused. Move what varies to the end of the prompt.",
    "other_format": "The text at token {at:,} is in {stored}. Blocks are found only in the format that they were "
    "stored in: go back to that setting, or let them be computed once more.",
}
_BY_BLOCKS = (
    "The block that begins at token {at:,} is new, or has changed. To find the very token, add the earlier request's "
    "body as `previous`, or send your requests with a cache_salt."
)


async def explain(runtime: Runtime, request: Request, previous: Request | None) -> dict[str, Any]:
    cache, prompt, table = runtime.engine.cache.blocks, request.prompt, runtime.engine.prepare(request).table
    match = cache.match(table, len(prompt) - 1)
    places = [POOL] * len(match.blocks) + [MISSING] * (len(table.keys()) - len(match.blocks))
    connectors = {
        f"tier{level}": connector for level, connector in enumerate(cache.tiers.connectors if cache.tiers else ())
    }
    unreachable = []
    for place, connector in connectors.items():
        if not (table.options.exact and connector.is_lossy) and not await _look_in(connector, place, table, places):
            unreachable.append(place)

    spans = _spans(places, len(prompt))
    tokens = dict.fromkeys((POOL, *connectors, MISSING), 0)
    for span in spans:
        tokens[span["place"]] += span["end"] - span["start"]
    first_gap: int = next(span["start"] for span in spans if span["place"] == MISSING)
    comparison = await asyncio.to_thread(runtime.engine.meter.prompt_history.compare, table, len(prompt))
    comparison = comparison.for_sender(request.cache_salt)
    cause: str | None = comparison.cause(len(prompt), first_gap)
    at = first_gap if cause == "evicted" else max(first_gap, comparison.num_seen)
    if previous and cause in ("never_seen", "changed"):
        pairs = enumerate(zip(prompt, previous.prompt, strict=False))
        change = next((index for index, (ours, theirs) in pairs if ours != theirs), None)
        cause, at = ("never_seen", first_gap) if change is None else ("changed", change)
    reachable = {level: formats for level, formats in runtime.formats.items() if f"tier{level}" not in unreachable}
    if stored := cause and await _find_other_format(reachable, request, first_gap):
        cause, at = "other_format", first_gap
    is_blind = cause == "never_seen" and not (previous or request.cache_salt)
    return {
        "prompt_tokens": len(prompt),
        "cached_tokens": len(prompt) - tokens[MISSING],
        "tokens": tokens,
        "spans": spans,
        "cause": cause,
        "departure": cause and _quote(runtime, prompt, at),
        "explanation": (_BY_BLOCKS if is_blind else _REASONS[cause]).format(at=at, stored=stored),
        "unreachable": unreachable,
    }


async def _find_other_format(tiers: Mapping[int, FormatList], request: Request, at: int) -> str | None:
    """Where and how the block at a token is stored, if in a format that this server does not use."""

    def find() -> str | None:
        for level, formats in tiers.items():
            for other in formats.others():
                root = root_key(other.model, request.tenant, request.cache_salt)
                table = BlockTable(request.prompt[: at + BLOCK_TOKENS], root, tenant_id(request.tenant))
                if formats.tier.contains([Key(table.tenant, encoded_key(table.keys()[-1], other.codec))])[0]:
                    return f"tier{level}, stored with {other.differences(formats.ours)}"
        return None

    with suppress(TimeoutError, TierError):
        return await asyncio.wait_for(asyncio.to_thread(find), _TIER_SECONDS)
    return None


async def _look_in(connector: Connector, place: str, table: BlockTable, places: list[str]) -> bool:
    """Mark the missing blocks that the tier has. False if it gives no answer."""
    wanted = [index for index, found in enumerate(places) if found == MISSING]
    if not wanted:
        return True
    if connector.cost.is_stalled or not connector.reads.allows_calls:
        return False
    keys = table.keys()
    lookup = asyncio.to_thread(
        lambda: connector.tier.contains([connector.key(table.tenant, keys[index]) for index in wanted])
    )
    try:
        answers = await asyncio.wait_for(lookup, _TIER_SECONDS)
    except (TimeoutError, TierError):
        return False
    for index, is_there in zip(wanted, answers, strict=True):
        if is_there:
            places[index] = place
    return True


def _spans(places: Sequence[str], prompt_len: int) -> list[dict[str, Any]]:
    """Runs of tokens in one place. The last is always missing, since a prompt's last token is always computed."""
    spans: list[dict[str, Any]] = []
    end = 0
    for place, blocks in groupby([*places, MISSING]):
        start, end = end, min(end + len(list(blocks)) * BLOCK_TOKENS, prompt_len - (place != MISSING))
        spans.append({"place": place, "start": start, "end": end})
    return spans


def _quote(runtime: Runtime, prompt: Sequence[int], at: int) -> dict[str, Any]:
    """Only ever the caller's own words: those of the earlier prompt may be somebody else's."""
    before, after = prompt[max(0, at - _QUOTED_TOKENS) : at], prompt[at : at + _QUOTED_TOKENS]
    decode = runtime.tokenizer.decode
    return {"token": at, "before": decode(before, False), "after": decode(after, False)}

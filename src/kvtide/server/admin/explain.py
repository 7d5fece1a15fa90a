"""What a prompt would find in the cache, and why it would not find the rest."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.engine.request import Request
from kvtide.kv.keys import encoded_key, root_key
from kvtide.kv.table import BlockTable
from kvtide.kv.tiers.base import Key, TierError, tenant_id
from kvtide.runtime import Runtime
from kvtide.runtime.formats import FormatList
from kvtide.server.admin.locate import MISSING, POOL, TIER_SECONDS, Locator

_QUOTED_TOKENS = 12
_REASONS = {
    None: "All that can be cached is. Only full blocks of 32 tokens are kept, and the last token is always computed.",
    "never_seen": "From token {at:,} on, this text has not been sent lately with this API key and cache_salt.",
    "evicted": "The text at token {at:,} was cached and has been evicted or reset. "
    "Raise --kv-cache-memory-bytes, or add a --kv-tier.",
    "no_snapshot": "The text is known up to token {at:,}, but this model's windows or state can be resumed only from a "
    "snapshot, and there is none after token {found:,}. This request would leave one at the last block of that text.",
    "changed": "An earlier prompt was like this one, but differed at token {at:,}, and nothing after a change can be "
    "reused. Move what varies to the end of the prompt.",
    "other_format": "The text at token {at:,} is in {stored}. Blocks are found only in the format that they were "
    "stored in: go back to that setting, or let them be computed once more.",
}
_SNAPSHOT_EVICTED = (
    "The rows from token {at:,} on are cached, but the snapshot that they need has been evicted or lost. "
    "Raise --kv-cache-memory-bytes, or add a --kv-tier."
)
_ONLY_LOSSY = (
    "The text at token {at:,} has been sent before, but no exact copy is left, and kv_cache.exact refuses those of a "
    "lossy tier. Leave out exact, or add a --kv-tier with codec=raw."
)
_BY_BLOCKS = (
    "The block that begins at token {at:,} is new, or has changed. To find the very token, add the earlier request's "
    "body as `previous`, or send your requests with a cache_salt."
)


async def explain(runtime: Runtime, request: Request, previous: Request | None) -> dict[str, Any]:
    engine, prompt, table = runtime.engine, request.prompt, runtime.engine.prepare(request).table
    locator = Locator(engine.cache, table)
    places, unreachable = await locator.locate(), locator.unreachable
    spans = _spans(places, len(prompt))
    tokens = dict.fromkeys((POOL, *locator.tiers, MISSING), 0)
    for span in spans:
        tokens[span["place"]] += span["end"] - span["start"]
    first_gap: int = next(span["start"] for span in spans if span["place"] == MISSING)
    comparison = await asyncio.to_thread(engine.meter.prompt_history.compare, table, len(prompt))
    comparison, row_tokens = comparison.for_sender(request.cache_salt), locator.num_rows * BLOCK_TOKENS
    comparison = comparison._replace(num_seen=max(comparison.num_seen, row_tokens))  # tiers outlive the history
    resumable = engine.meter.resumable(table, len(prompt))
    cause: str | None = comparison.cause(len(prompt), first_gap, resumable)
    at = first_gap if cause == "evicted" else max(first_gap, comparison.num_seen)
    pairs = enumerate(zip(prompt, previous.prompt if previous else (), strict=False))
    change = next((index for index, (ours, theirs) in pairs if ours != theirs), None)
    if previous and cause in ("never_seen", "changed"):
        cause, at = ("never_seen", first_gap) if change is None else ("changed", change)
    elif cause == "no_snapshot":
        at = max(at, change or 0)
    reachable = {level: formats for level, formats in runtime.formats.items() if f"tier{level}" not in unreachable}
    if stored := cause and row_tokens <= first_gap and await _find_other_format(reachable, request, first_gap):
        cause, at = "other_format", first_gap
    reason = _REASONS[cause]
    if cause == "never_seen" and not (previous or request.cache_salt):
        reason = _BY_BLOCKS
    elif cause == "evicted" and table.options.exact and any(one.is_lossy for one in locator.tiers.values()):
        reason = _ONLY_LOSSY
    elif cause == "evicted" and row_tokens >= (resumable or len(prompt)):
        reason = _SNAPSHOT_EVICTED
    return {
        "prompt_tokens": len(prompt),
        "cached_tokens": len(prompt) - tokens[MISSING],
        **({"row_tokens": row_tokens} if engine.cache.snapshots else {}),
        "tokens": tokens,
        "spans": spans,
        "cause": cause,
        "departure": cause and _quote(runtime, prompt, at),
        "explanation": reason.format(at=at, found=first_gap, stored=stored),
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
        async with asyncio.timeout(TIER_SECONDS):
            return await asyncio.to_thread(find)
    return None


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

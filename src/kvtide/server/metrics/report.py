"""What GET /v1/cache says of the pool and the tiers."""

import asyncio
import time
from contextlib import suppress
from typing import Any, get_args

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.engine.core import Engine
from kvtide.kv.offload.transfers.connector import Connector, Outcome
from kvtide.kv.offload.transfers.writer import Writer
from kvtide.kv.tiers.base import Usage
from kvtide.server.service import Service
from kvtide.telemetry.block_kinds import count_kinds, count_snapshots
from kvtide.telemetry.hit_rate import HitRates

USAGE_SECONDS = 2.0
_TIER_TRAFFIC = (
    *get_args(Outcome),
    *("latency_seconds", "load_seconds_per_block", "read_bytes", "written_bytes", "compression_ratio"),
)


def has_several_tenants(service: Service) -> bool:
    return service.settings.num_tenants > 1


async def report_cache(service: Service, patience: float = USAGE_SECONDS) -> dict[str, Any]:
    tiers = service.runtime.tiers
    usages = await tier_usages(service, patience)
    reports = list(map(_describe_tier, tiers.writers if tiers else (), usages))
    report = {**_describe_pool(service), "tiers": reports}
    if has_several_tenants(service):  # these count every tenant's hits and misses
        del report["warming"], report["advice"], report["pool"]["recomputed"], report["pool"]["wasted_slots"]
        report.pop("snapshots", None)
        for tier in reports:
            for name in _TIER_TRAFFIC:
                del tier[name]
    return report


async def tier_usages(service: Service, patience: float = USAGE_SECONDS) -> list[Usage | None]:
    """None for a tier that is down. One that takes over `patience` seconds gives its last answer, if it has one."""

    async def ask(connector: Connector) -> Usage | None:
        if not connector.is_up:
            return None
        done, began = connector.usage.refresh()
        with suppress(TimeoutError):
            async with asyncio.timeout(began + patience - time.monotonic()):
                await asyncio.wrap_future(done)
        return connector.usage.latest

    tiers = service.runtime.tiers
    for writer in tiers.writers if tiers else ():
        writer.check_health()
    return await asyncio.gather(*map(ask, tiers.connectors if tiers else ()))


def wasted_slots(engine: Engine) -> int:
    """A token that has a slot in each of several groups counts once."""
    running = engine.scheduler.running.copy()
    if engine.cache.snapshots and not engine.cache.snapshots.has_table:
        return sum(-len(sequence.tokens) % BLOCK_TOKENS for sequence in running)
    return sum(sequence.kv.table.wasted_slots for sequence in running)


def compression_ratio(connector: Connector) -> float | None:
    """Bytes in the pool for each byte in the tier, headers included, over all that has moved either way."""
    both = connector.read_traffic, connector.write_traffic
    stored = sum(traffic.num_bytes for traffic in both)
    return sum(traffic.num_blocks for traffic in both) * connector.layout.block_bytes / stored if stored else None


def _describe_pool(service: Service) -> dict[str, Any]:
    engine = service.runtime.engine
    stats, cache = engine.stats, engine.cache.blocks
    kinds = {kind: count._asdict() for kind, count in count_kinds(engine.cache).items()}
    return {
        "block_tokens": BLOCK_TOKENS,
        "block_bytes": engine.cache.layout.block_bytes,
        "pool": {
            "blocks": stats.num_blocks,
            "held": stats.held_blocks,
            "cached": stats.cached_blocks,
            "wasted_slots": wasted_slots(engine),
            "recomputed": cache.thrash.num_recomputed,
            "thrashing": cache.thrash.is_thrashing,
        },
        **({"kinds": kinds, "snapshots": count_snapshots(engine.cache)} if kinds else {}),
        "warming": dict(cache.warmed),
        "compute_seconds_per_block": cache.tiers.compute_per_block.measured if cache.tiers else None,
        "advice": _describe_advice(engine.meter.hit_rates.estimate()),
    }


def _describe_advice(advice: HitRates | None) -> dict[str, Any] | None:
    if advice is None:
        return None
    estimates = {f"hit_rate_at_{factor}x": round(rate, 4) for factor, rate in advice.estimates.items()}
    return {"requests": advice.num_requests, "hit_rate": round(advice.hit_rate, 4), **estimates}


def _describe_tier(writer: Writer, usage: Usage | None) -> dict[str, Any]:
    connector = writer.connector
    return {
        "name": connector.tier.name,
        "codec": connector.codec.name,
        "up": connector.is_up,
        "capacity_bytes": connector.tier.capacity,
        "bytes": usage.num_bytes if usage else None,
        "blocks": usage.num_records if usage else None,
        "queued_writes": writer.num_queued,
        "latency_seconds": connector.cost.latency.measured,
        "load_seconds_per_block": connector.cost.per_block.measured,
        "errors": connector.reads.num_errors + connector.writes.num_errors,
        "read_bytes": connector.read_traffic.num_bytes,
        "written_bytes": connector.write_traffic.num_bytes,
        "compression_ratio": compression_ratio(connector),
        **{str(outcome): count for outcome, count in connector.counts.items()},
    }

"""All that the page shows. It is read beside the engine, and its size does not grow with the pool's."""

import re
import time
from typing import Any, cast, get_args

import numpy as np
from starlette.requests import Request

from kvtide import __version__
from kvtide.server.http.access import is_trusted
from kvtide.server.journal import NUM_RECENT, Filter
from kvtide.server.metrics.report import has_several_tenants, report_cache
from kvtide.server.service import Service
from kvtide.support.errors import InvalidRequestError
from kvtide.telemetry.block_states import State, block_states, count_states

MAX_CELLS = 4096
_PATIENCE_SECONDS = 0.5  # for a tier's size: the rest of the page must not wait for it


async def take_snapshot(service: Service, http: Request) -> dict[str, Any]:
    tenant, is_local, is_hidden = http.state.tenant, http.state.is_local, not is_trusted(http, service.settings)
    count, cause = _read_query(http)
    report = await report_cache(service, _PATIENCE_SECONDS)
    stats, is_private = service.runtime.engine.stats, has_several_tenants(service)
    if is_private:  # which blocks are shared, found again or moving would show what the others send
        held, cached = report["pool"]["held"], report["pool"]["cached"]
        states = np.full(stats.num_blocks, State.free, np.uint8)
        states[: held + cached] = State.cached
        states[:held] = State.live
    else:
        states = block_states(service.runtime.engine.cache.blocks)
    requests = [] if is_hidden else service.journal.recent(tenant, count + 1, cause, is_local)
    stride = -(-len(states) // MAX_CELLS)
    return {
        **report,
        "model": service.model_names[0].encode(errors="replace").decode(),
        "version": __version__,
        "clock": time.monotonic(),
        "several_tenants": is_private,
        "running": stats.running,
        "waiting": stats.waiting,
        "map": {
            "counts": count_states(states),
            "cells": (states[::stride] + ord("0")).tobytes().decode(),
            "blocks_per_cell": stride,
        },
        "trends": service.journal.trends(tenant),
        "requests": requests[:count],
        "more_requests": len(requests) > count,
        "requests_hidden": is_hidden,
        "is_local": is_local,
    }


def _read_query(http: Request) -> tuple[int, Filter | None]:
    count, cause = http.query_params.get("limit", "20"), http.query_params.get("cause") or None
    if not re.fullmatch("[0-9]{1,4}", count) or not 1 <= int(count) <= NUM_RECENT:
        raise InvalidRequestError(f"limit must be a number from 1 to {NUM_RECENT}", "limit")
    if cause and cause not in get_args(Filter):
        raise InvalidRequestError(f"cause must be one of {', '.join(get_args(Filter))}", "cause")
    return int(count), cast(Filter | None, cause)

"""kvtide serve"""

from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from kvtide import __version__
from kvtide.cli.options import takes_settings
from kvtide.settings import Check, ServerSettings
from kvtide.support.sizes import format_size

if TYPE_CHECKING:
    from kvtide.runtime import Runtime


def _checks() -> list[Check]:
    from kvtide.runtime.events import check_events
    from kvtide.runtime.loading import CHECKS
    from kvtide.runtime.roles import check_role
    from kvtide.server.http.tls import tls_context

    return [*CHECKS, check_events, check_role, tls_context]


@partial(takes_settings, checks=_checks)
def serve(settings: ServerSettings) -> None:
    """Serve a model over the OpenAI and Anthropic APIs. The flags of `vllm serve` are taken too."""
    from kvtide.runtime.hub_access import hub_access
    from kvtide.runtime.loading import load_server
    from kvtide.server import run

    # A busy port should not be found out after a long download.
    with (
        run.bind(settings.host, settings.port) as sock,
        run.listening(settings, sock) as starting,
        hub_access(settings.download_dir, settings.hf_token),
    ):
        if settings.replicas or settings.prefill_replicas or settings.ray_address:
            from kvtide.cluster.launch import serve_replicas

            serve_replicas(settings.reported(), sock.getsockname()[1], starting)
            return
        with closing(load_server(settings)) as runtime:
            _print_plan(runtime)
            run.serve(runtime, settings, starting)


def _print_plan(runtime: "Runtime") -> None:
    from rich.console import Console
    from rich.table import Table

    from kvtide.backends.overflow_file import folder_for
    from kvtide.kv.table import CacheOptions
    from kvtide.telemetry.block_kinds import describe_costs, pool_capacity

    plan, settings = runtime.plan, runtime.settings
    context = f"{plan.max_model_len:,} tokens"
    if retention := runtime.engine.cache.policies.schedule(CacheOptions()):
        context = f"{runtime.engine.max_prompt_tokens:,} tokens"
        context += f", of which {retention.policy.name} keeps {retention.budget:,} rows"
    elif (held := runtime.engine.max_prompt_tokens) < plan.max_model_len:
        advice = "raise --kv-overflow-bytes" if settings.kv_overflow else "raise --kv-cache-memory-bytes"
        context += f", of which the pool holds {held:,}; {advice} for more"
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    table.add_row(f"kvtide {__version__}", settings.model)
    table.add_row("Weights", ", ".join(filter(None, (format_size(plan.weight_bytes), settings.quantization))))
    place = "resident only once used" if settings.device in (None, "cpu") else f"on {settings.device}"
    table.add_row("KV pool", f"{format_size(plan.pool_bytes)}, {pool_capacity(runtime.engine.cache)}, {place}")
    for kind, cost in describe_costs(runtime.engine.cache, plan.max_model_len):
        table.add_row(f"  {kind}", cost)
    if num_blocks := runtime.engine.cache.blocks.overflow_blocks:
        size = format_size(num_blocks * plan.pool_bytes // plan.num_blocks)
        is_pinned = settings.backend == "torch" and settings.kv_overflow == "memory"
        place = "host memory" if is_pinned else str(folder_for(settings.kv_overflow or "").absolute())
        table.add_row("Overflow", f"up to {size} in {place}")
    if settings.kv_read_budget:
        sketches = format_size(plan.sketch_bytes)
        table.add_row("Read budget", f"{settings.kv_read_budget:,} rows a head, with up to {sketches} of sketches")
    if tiers := runtime.tiers:
        names = (one.tier.name + f" ({one.tier.codec.name})" * one.is_lossy for one in tiers.connectors)
        table.add_row("Tiers", ", ".join(names))
    if role := getattr(settings, "kv_role", None):
        table.add_row("Role", role)
    if events := runtime.events:
        table.add_row("KV events", f"{'listening on' if events.address.binds else 'sent to'} {events.address.url}")
    table.add_row("Context", context)
    if sampling := runtime.sampling.values:
        table.add_row("Sampling", ", ".join(f"{name} {value}" for name, value in sampling.items()))
    table.add_row("Compute", plan.isa + (f", {plan.threads} thread{'s' * (plan.threads > 1)}" if plan.threads else ""))
    Console(stderr=True, markup=False, emoji=False, highlight=False).print(table)

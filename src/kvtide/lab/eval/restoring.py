"""Takes contexts through a tier's codec: into the tier, out of the pool, and back."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from kvtide.contract.layout import BLOCK_TOKENS, CacheLayout
from kvtide.engine.request import Request
from kvtide.kv.snapshots.layout import SnapshotLayout
from kvtide.kv.table import CacheOptions
from kvtide.lab.eval.passages import Passage
from kvtide.lab.eval.probe import Costs
from kvtide.lab.generation import POLL_SECONDS, run_requests
from kvtide.runtime import Runtime
from kvtide.sampling_params import SamplingParams
from kvtide.support.errors import KvtideError

_FOREVER = 1e6


def raw_bytes(layout: CacheLayout, context: int, num_tokens: int) -> int:
    """What a prompt leaves in a tier without a codec: the first group's rows, and its snapshots."""
    pieces, end = set(), num_tokens // BLOCK_TOKENS
    if snapshots := SnapshotLayout.of(layout, context):
        for boundary in (*range(snapshots.interval, end, snapshots.interval), end):
            pieces |= {(one.part, one.depth) for one in snapshots.pieces(lambda _: b"", boundary) if one.part}
    rows = num_tokens * layout.groups[0].layout.block_bytes // BLOCK_TOKENS
    return rows + sum(2 * math.prod(layout.shape_of(part)) for part, _ in pieces)


def clear(runtime: Runtime) -> None:
    runtime.engine.reset_cache("", tiers=False)
    for connector in runtime.tiers.connectors if runtime.tiers else ():
        connector.tier.clear()


def store(runtime: Runtime, passages: Sequence[Passage], options: CacheOptions) -> None:
    """Leave these contexts in every tier. One prefill serves them all, and the pool may have it already."""
    assert runtime.tiers
    runtime.tiers.compute_per_block.fixed = _FOREVER  # racing the tier by recomputing would hide the codec's loss
    if options.retention or runtime.engine.cache.snapshots:  # a snapshot is stored only as it is taken
        runtime.engine.reset_cache("", tiers=False)
    for passage in passages:
        _read(runtime, passage, replace(options, store=True))
        while any(writer.num_queued for writer in runtime.tiers.writers):
            time.sleep(20 * POLL_SECONDS)


def restore(
    runtime: Runtime, passages: Sequence[Passage], options: CacheOptions, level: int, costs: Costs
) -> list[int]:
    """Bring the contexts into the pool from this tier. Returns the tokens that came back of each.

    The tiers before it are emptied, so go through them in order.
    """
    assert runtime.tiers
    for connector in runtime.tiers.connectors[:level]:
        connector.tier.clear()
    costs.stored_bytes += runtime.tiers.connectors[level].tier.usage().num_bytes
    runtime.engine.reset_cache("", tiers=False)
    restored = []
    for passage in passages:
        start = time.perf_counter()
        num_cached = _read(runtime, passage, options)
        context = len(passage.prompt) - 1
        costs.restore.add(context, time.perf_counter() - start)
        costs.stored_tokens += num_cached
        costs.raw_bytes += raw_bytes(runtime.model_config.cache, runtime.plan.max_model_len, num_cached)
        restored.append(num_cached)
        # Under retention, the tokens since the last compaction may have to be computed again.
        if num_cached < (1 if options.retention else context - context % BLOCK_TOKENS):
            raise KvtideError(f"the tier gave back only {num_cached:,} of a context's {context:,} tokens")
    return restored


def _read(runtime: Runtime, passage: Passage, options: CacheOptions) -> int:
    """Run a prompt to its first token, and return how much of it was cached."""
    request = Request(
        passage.prompt, SamplingParams(max_tokens=1, temperature=0), cache_salt=passage.salt, kv_cache=options
    )
    *_, last = run_requests(runtime.engine, [request])
    return last.cached_tokens

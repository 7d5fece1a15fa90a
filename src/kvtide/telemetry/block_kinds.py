"""What the pool's blocks hold, for a model with windows or recurrent state. Any thread may ask."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.kv.cache import KVCache
from kvtide.kv.pool import BlockKind
from kvtide.support.sizes import format_size

SNAPSHOT_EVENTS = ("taken", "resumed", "loaded", "missed", "absent")


class KindCount(NamedTuple):
    held: int
    cached: int


def count_kinds(cache: KVCache) -> dict[str, KindCount]:
    """In blocks, for each kind that the model has. Empty if it has only full rows."""
    if not (layout := cache.snapshots):
        return {}
    is_held, is_cached = np.array(cache.blocks.references) > 0, np.array(cache.blocks.policy.marks) > 0
    kinds = np.array(cache.blocks.pool.kinds[: len(is_held)])
    held, cached = (np.bincount(kinds[some], minlength=len(BlockKind)) for some in (is_held, is_cached & ~is_held))
    has = layout.has_table, layout.windows, layout.state_parts, layout.state_parts
    return {
        kind.name: KindCount(int(held[kind]), int(cached[kind]))
        for kind, is_used in zip(BlockKind, has, strict=True)
        if is_used
    }


def count_snapshots(cache: KVCache) -> dict[str, int]:
    return {event: int(cache.resumer.counts[event]) for event in SNAPSHOT_EVENTS} if cache.resumer else {}


def pool_capacity(cache: KVCache) -> str:
    """Tokens measure it only if every block holds 32 of them."""
    count = cache.blocks.num_blocks
    return f"{count:,} blocks" if cache.snapshots else f"{count * BLOCK_TOKENS:,} tokens"


def describe_costs(cache: KVCache, context: int) -> Iterator[tuple[str, str]]:
    """What each kind takes of the pool, in words."""
    if not (layout := cache.snapshots):
        return
    size, num_state = cache.layout.block_bytes, len(layout.state_parts)
    if layout.has_table:
        yield "Full rows", f"{format_size(size // BLOCK_TOKENS)} a token"
    if layout.windows:
        yield "Window rows", f"up to {format_size((layout.most_blocks(context) - 2 * num_state) * size)} a sequence"
    if num_state:
        yield "State", f"{format_size(num_state * size)} a sequence"
    if cache.needs_places:
        snapshot = format_size(layout.size(blocks_for(context)) * size)
        yield "Snapshots", f"{'up to ' * bool(layout.windows)}{snapshot} each"

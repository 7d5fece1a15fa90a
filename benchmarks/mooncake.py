"""Token hits of the eviction policy and of LRU, replaying a Mooncake trace through the real cache.

python benchmarks/mooncake.py conversation_trace.jsonl

One hash id of the trace (512 tokens) becomes one block of the cache. No model runs: each request is admitted, computed
and released at the moment of its arrival, on the trace's clock. The trace has no ids for answers, so none is cached.
"""

import argparse
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest.mock import patch

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.kv.blocks import BlockManager
from kvtide.kv.eviction.policy import EvictionPolicy
from kvtide.lab.bench.workloads.traces import HASH_BLOCK_TOKENS, TraceRequest, read_trace
from kvtide.support.errors import KvtideError


class Lru:
    """The baseline: the block that was released longest ago leaves first, tails before their prefixes."""

    def __init__(self, num_blocks: int, clock: Callable[[], float]) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._blocks)

    def touch(self, keys: Sequence[bytes]) -> None:
        """A use counts when it ends."""

    def release(self, keys: Sequence[bytes], blocks: Sequence[int | None], tenant: str) -> None:
        self._blocks.update((block, None) for block in reversed(blocks) if block is not None)

    def remove(self, block: int) -> None:
        del self._blocks[block]

    def forget(self, key: bytes) -> None:
        """It knows no keys."""

    def evict(self, num_blocks: int, tenant: str) -> list[int]:
        return [self._blocks.popitem(last=False)[0] for _ in range(num_blocks)]


def replay(trace: list[TraceRequest], num_blocks: int, policy: type, speed: float) -> tuple[float, float]:
    """The share of prompt tokens that hit, and the processor seconds that the whole cache spent on a block."""
    now = 0.0
    with patch("kvtide.kv.blocks.EvictionPolicy", policy):
        cache = BlockManager(num_blocks, clock=lambda: now)
    token_of: dict[int, int] = {}  # a hash id can be too large for a token
    num_hits, start = 0, time.process_time()
    for request in trace:
        now = request.arrival_s / speed
        tokens: list[int] = []
        for hash_id in request.hash_ids[:num_blocks]:
            tokens += [token_of.setdefault(hash_id, len(token_of))] * BLOCK_TOKENS
        table = cache.open(tokens, tenant="", salt="")
        match = cache.match(table, len(tokens))
        num_hits += min(len(match.blocks) * HASH_BLOCK_TOKENS, request.input_length)
        cache.admit(table, match)
        cache.advance(table, len(tokens))
        cache.release(table)
    return (
        num_hits / sum(request.input_length for request in trace),
        (time.process_time() - start) / sum(len(request.hash_ids) for request in trace),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path, help="a Mooncake trace, in JSON Lines")
    parser.add_argument("--blocks", type=int, nargs="+", default=[2000, 4000, 10_000], help="the pool sizes to try")
    parser.add_argument("--speed", type=float, default=1, help="how many times faster than recorded the clock runs")
    args = parser.parse_args()
    if min(args.blocks) < 1 or not args.speed > 0:
        parser.error("--blocks and --speed must be above 0")
    try:
        trace = read_trace(args.trace)
    except KvtideError as error:
        sys.exit(str(error))
    if not any(request.hash_ids for request in trace):
        sys.exit(f"{args.trace} has no hash_ids, so nothing can hit; give a Mooncake trace")

    print(f"{len(trace):,} requests in {trace[-1].arrival_s / args.speed:,.0f} s")
    print("blocks  LRU hits  kvtide hits    gain  LRU us a block  kvtide us a block")
    for num_blocks in args.blocks:
        lru, lru_seconds = replay(trace, num_blocks, Lru, args.speed)
        ours, seconds = replay(trace, num_blocks, EvictionPolicy, args.speed)
        gain = f"{ours / lru - 1:+.0%}" if lru else "-"
        print(f"{num_blocks:6,}  {lru:8.2%}  {ours:11.2%}  {gain:>6}  {lru_seconds * 1e6:14.1f}  {seconds * 1e6:17.1f}")


if __name__ == "__main__":
    main()

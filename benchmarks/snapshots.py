"""What the cache of a model with windows or state achieves, at that model's sizes. Only its config.json is read.

python -m benchmarks.snapshots MODEL_FOLDER                            the bytes that one long sequence holds
python -m benchmarks.snapshots MODEL_FOLDER conversation_trace.jsonl   and the token hits on a Mooncake trace

Each request goes through the real cache at the moment of its arrival. The trace names only whole runs of 512 tokens, so
each prompt is cut to those, and it shows neither messages nor answers. The baseline keeps a snapshot after every run,
and evicts the least recently used.
"""

import argparse
import sys
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

from kvtide.contract.layout import BLOCK_TOKENS, CacheLayout
from kvtide.engine.config import EngineConfig
from kvtide.kv.blocks import BlockManager
from kvtide.kv.cache import KVCache
from kvtide.kv.groups.base import Allocation
from kvtide.kv.snapshots.layout import SnapshotLayout
from kvtide.lab.bench.workloads.traces import HASH_BLOCK_TOKENS, TraceRequest, read_trace
from kvtide.models.config import ModelConfig
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import format_size

RUN_BLOCKS = HASH_BLOCK_TOKENS // BLOCK_TOKENS


def start(cache: KVCache, tokens: list[int]) -> Allocation:
    allocation = cache.open(cache.blocks.open(tokens, tenant="", salt=""))
    cache.admit(allocation, cache.match(allocation, len(tokens) - 1, None))
    return allocation


def compute(cache: KVCache, allocation: Allocation, step_tokens: int) -> Iterator[None]:
    """Yields in the middle of each step."""
    while (pending := len(allocation.tokens) - allocation.num_computed) and cache.grow(allocation):
        count = cache.reserve(allocation, min(pending, step_tokens))
        yield
        cache.advance(allocation, allocation.num_computed + count, 0, None)


def report_memory(layout: CacheLayout, length: int) -> None:
    cache = KVCache(BlockManager(length * len(layout.groups)), SimpleNamespace(layout=layout), context=2 * length)
    allocation = start(cache, [0] * (length - 1))
    prefill = max(cache.num_held for _ in compute(cache, allocation, EngineConfig.max_num_batched_tokens))
    allocation.tokens.append(0)
    decode = max(cache.num_held for _ in compute(cache, allocation, 1))
    state, rows = (
        sum(layout.state.sizes),
        [(one.layout.block_bytes // BLOCK_TOKENS, one.window) for one in layout.groups],
    )
    needed = state + sum(size * min(window or length, length) for size, window in rows)
    every_row = state + sum(size * length for size, _ in rows)
    print(f"{length:,} tokens need {format_size(needed)}, and {format_size(every_row)} with every row")
    for name, num_blocks in (("decoding", decode), ("at most, in the prompt's steps", prefill)):
        size = num_blocks * layout.block_bytes
        print(f"  {name}: {format_size(size)}, {size / needed - 1:+.1%}; every row takes {every_row / size:.2f}x")


def whole_runs(request: TraceRequest) -> tuple[int, ...]:
    return tuple(request.hash_ids[: request.input_length // HASH_BLOCK_TOKENS])


def replay_baseline(trace: list[TraceRequest], layout: CacheLayout, num_blocks: int) -> int:
    snapshots = SnapshotLayout.of(layout, 2**31)
    room = num_blocks // (RUN_BLOCKS * snapshots.has_table + snapshots.size(RUN_BLOCKS))
    cached: OrderedDict[int, None] = OrderedDict()
    hits = 0
    for runs in map(whole_runs, trace):
        hits += next((at for at, run in enumerate(runs) if run not in cached), len(runs))
        for run in reversed(runs):  # tails leave before their prefixes
            cached[run] = None
            cached.move_to_end(run)
        while len(cached) > room:
            cached.popitem(last=False)
    return hits * HASH_BLOCK_TOKENS


def replay(trace: list[TraceRequest], layout: CacheLayout, num_blocks: int) -> int:
    now, hits = 0.0, 0
    cache = KVCache(BlockManager(num_blocks, clock=lambda: now), SimpleNamespace(layout=layout))
    token_of: dict[int, int] = {}  # a hash id can be too large for a token
    for request in trace:
        now, tokens = request.arrival_s, []
        for run in whole_runs(request):
            tokens += [token_of.setdefault(run, len(token_of))] * HASH_BLOCK_TOKENS
        allocation = start(cache, [*tokens, 0])
        hits += allocation.num_computed
        list(compute(cache, allocation, 2048))
        cache.release(allocation, for_good=True)
    return hits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("trace", type=Path, nargs="?", help="a Mooncake trace, in JSON Lines")
    parser.add_argument("--gib", type=int, nargs="+", default=[16, 64, 256], help="the pool sizes to try")
    parser.add_argument("--tokens", type=int, default=32_768, help="of the long sequence")
    args = parser.parse_args()
    try:
        layout, trace = ModelConfig.read(args.model).cache, read_trace(args.trace) if args.trace else []
    except KvtideError as error:
        sys.exit(str(error))
    if not SnapshotLayout.of(layout, 2**31):
        sys.exit("the model keeps every row and has no state; use benchmarks/mooncake.py")
    report_memory(layout, args.tokens)
    total = sum(request.input_length for request in trace)
    for gib in args.gib if trace else ():
        baseline, ours = (run(trace, layout, gib * 2**30 // layout.block_bytes) for run in (replay_baseline, replay))
        print(
            f"{gib:5} GiB: baseline {baseline / total:.2%}, kvtide {ours / total:.2%}, {ours / max(1, baseline):.2f}x"
        )


if __name__ == "__main__":
    main()

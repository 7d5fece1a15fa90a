"""The advised hit rates at two and four times a pool's size, beside replays at those sizes.

python benchmarks/advice.py [conversation_trace.jsonl]

No model runs: requests go through the real cache on the workload's own clock. One hash id of a Mooncake trace becomes
one block.
"""

import argparse
import heapq
import logging
import random
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.kv.cache import KVCache
from kvtide.lab.bench.traces import read_trace
from kvtide.support.errors import KvtideError
from kvtide.telemetry.hit_rate import FACTORS, HitRateEstimator, HitRates

Arrival = tuple[float, list[int]]  # its time, and a number for the contents of each block


def chats(num_requests: int, seed: int = 0) -> list[Arrival]:
    """Conversations on a few system prompts. They grow by turns, pause for a log-normal time, and end at random."""
    rng, fresh = random.Random(seed), count(100)
    due: list[Arrival] = []
    for start in range(num_requests):
        system = rng.randrange(4)
        heapq.heappush(due, (start * 3.0, [system * 10 + index for index in range(3)]))
    arrivals = []
    while len(arrivals) < num_requests:
        at, history = heapq.heappop(due)
        blocks = history + list(islice(fresh, rng.randint(1, 8)))
        arrivals.append((at, blocks))
        if rng.random() < 0.75 and len(blocks) < 50:
            heapq.heappush(due, (at + rng.lognormvariate(4, 1), blocks))
    return arrivals


def documents(num_requests: int, seed: int = 0) -> list[Arrival]:
    """Questions on 200 documents of Zipf-like popularity."""
    rng = random.Random(seed)
    chosen = rng.choices(range(200), [1 / rank for rank in range(1, 201)], k=num_requests)
    return [(at, [*range(32 * one, 32 * one + 8 + one % 17), 10_000 + at]) for at, one in enumerate(chosen)]


def rounds(num_requests: int) -> list[Arrival]:
    """Sixty agents in strict rotation, on which LRU has no hit until all of them fit."""
    return [(at, [*range(at % 60 * 16, at % 60 * 16 + 16), 10_000 + at]) for at in range(num_requests)]


def mooncake(path: Path) -> list[Arrival]:
    numbers: dict[int, int] = {}  # a hash id can be too large for a token
    return [(one.arrival_s, [numbers.setdefault(id, len(numbers)) for id in one.hash_ids]) for one in read_trace(path)]


def replay(arrivals: Iterable[Arrival], num_blocks: int) -> tuple[HitRateEstimator, list[tuple[int, int]]]:
    """The hit_rates of a pool that has served them, and each request's blocks: those asked for and those found."""
    now = 0.0
    cache = KVCache(num_blocks, clock=lambda: now)
    hit_rates, counts = HitRateEstimator(cache.policy.history, num_blocks), []
    for at, blocks in arrivals:
        now = at
        table = cache.open([number for number in blocks[:num_blocks] for _ in range(BLOCK_TOKENS)], "", "")
        match = cache.match(table, len(table.tokens))
        cache.admit(table, match)
        cache.advance(table, len(table.tokens))
        hit_rates.count(table.keys(), len(blocks) * BLOCK_TOKENS, match.num_tokens, held_blocks=0)
        counts.append((len(blocks), len(match.blocks)))
        cache.release(table)
    return hit_rates, counts


def replayed_rates(arrivals: list[Arrival], num_blocks: int, advice: HitRates) -> Iterator[float]:
    """At each advised size, over the requests that the advice speaks of."""
    for factor in FACTORS:
        asked, found = map(sum, zip(*replay(arrivals, factor * num_blocks)[1][-advice.num_requests :], strict=True))
        yield found / asked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path, nargs="?", help="a Mooncake trace, in JSON Lines")
    trace = parser.parse_args().trace
    logging.disable(logging.WARNING)  # small pools thrash, and say so
    cases = [
        ("chats", chats(6000), (100, 400)),
        ("chats, short", chats(500), (100, 400)),
        ("documents", documents(4000), (100, 500)),
        ("rounds", rounds(3000), (150, 400)),
        ("rounds, short", rounds(250), (200,)),
    ]
    try:
        cases += [("Mooncake", mooncake(trace), (1000, 4000, 16_000))] if trace else []
    except KvtideError as error:
        sys.exit(str(error))
    print("workload        blocks  hit rate  2x advised  replayed  4x advised  replayed  ms to advise")
    for name, arrivals, sizes in cases:
        for num_blocks in sizes:
            hit_rates, _ = replay(arrivals, num_blocks)
            start = time.process_time()
            advice = hit_rates.estimate()
            cost = time.process_time() - start
            pairs = zip(advice.estimates.values(), replayed_rates(arrivals, num_blocks, advice), strict=True)
            figures = "".join(f"{advised:12.1%}{replayed:10.1%}" for advised, replayed in pairs)
            print(f"{name:14}{num_blocks:8,}{advice.hit_rate:10.1%}{figures}{1000 * cost:14.1f}", flush=True)


if __name__ == "__main__":
    main()

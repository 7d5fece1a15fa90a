"""Workloads that go through the real cache on their own clock, with no model."""

import heapq
import random
from collections.abc import Iterable, Iterator
from itertools import count, islice

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.kv.blocks import BlockManager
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


def replay(arrivals: Iterable[Arrival], num_blocks: int) -> tuple[HitRateEstimator, list[tuple[int, int]]]:
    """The estimator of a pool that has served them, and each request's blocks: those asked for and those found."""
    now = 0.0
    cache = BlockManager(num_blocks, clock=lambda: now)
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

"""How many of a fleet's servers should only prefill, calculated: real engines on the simulated machines of latency.py.

python -m benchmarks.fleet AzureLLMInferenceTrace_conv.csv [--replicas 64] [--load 0.7] [--shares 0 0.4 0.5 0.6]

The trace's own arrivals are sped up until the fleet has `--load` of the capacity that it would have with no split.
Each part of a request goes to the server with the fewest requests. No prompt shares a prefix with another.
"""

import argparse
import heapq
import itertools
from collections import Counter, deque
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from benchmarks.latency import MACHINES, Machine, capacity, p99, simulated_engine
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.engine.request import Request
from kvtide.lab.bench.workloads.arrivals import Arrivals, trace_arrivals
from kvtide.sampling_params import SamplingParams

TOKEN_BYTES = {"cpu": 23_040, "gpu": 131_072}
REQUESTS_FOR_EACH = 64  # replica, as far as the trace has them
PEAK_SECONDS = 1


class Server:
    def __init__(self, machine: Machine) -> None:
        self.engine = simulated_engine(machine, "weighed")
        self.handed: deque[Request] = deque()  # whose blocks have come, and wait for room
        self.num_requests, self.is_stepping = 0, False

    def take_handed(self) -> None:
        """Put their prompts in the pool, as a load from the tier would."""
        blocks = self.engine.cache.blocks
        while self.handed and not self.engine.scheduler.shares.num_waiting:
            request = self.handed[0]
            table = blocks.open(request.prompt[: stored_tokens(request)], request.tenant, request.cache_salt)
            if len(table.tokens) // BLOCK_TOKENS >= blocks.num_free:
                return
            blocks.admit(table, blocks.match(table, 0))
            blocks.advance(table, len(table.tokens))
            blocks.release(table)
            self.engine.add(self.handed.popleft())


def stored_tokens(request: Request) -> int:
    return (len(request.prompt) - 1) // BLOCK_TOKENS * BLOCK_TOKENS


class Fleet:
    def __init__(self, machine: Machine, count: int, num_prefills: int, token_seconds: float) -> None:
        """`token_seconds` is how long a token takes to reach the tier, or to come from it."""
        servers = [Server(machine) for _ in range(count)]
        self._prefills, self._decodes, self._token_seconds = (
            servers[:num_prefills],
            servers[num_prefills:],
            token_seconds,
        )
        self._events, self._order, self._now = [], itertools.count(), 0.0
        self._originals: dict[Request, Request] = {}  # by the request that a prefill server has in its place
        self.times: dict[Request, list[float]] = {}  # of its arrival, and of each token
        self.moved: Counter[int] = Counter()  # tokens written to the tier, in each period

    def serve(self, load: Arrivals, rate: float) -> None:
        stretch = load.time_scale_for(rate)
        for number, one in enumerate(load.requests):
            params = SamplingParams(max_tokens=one.output_length, temperature=0)
            request = Request([0] * one.input_length, params, cache_salt=str(number))
            self.times[request] = [one.arrival_s * stretch]
            self._at(one.arrival_s * stretch, self._arrive, request)
        while self._events:
            self._now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)

    def _at(self, time: float, action, *arguments) -> None:
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def _choose(self, servers: list[Server]) -> Server:
        server = min(servers, key=lambda one: one.num_requests)
        server.num_requests += 1
        if not server.is_stepping:
            server.is_stepping = True
            self._at(self._now, self._step, server, [])
        return server

    def _arrive(self, request: Request) -> None:
        if self._prefills:
            request, original = replace(request, params=replace(request.params, max_tokens=1)), request
            self._originals[request] = original
        self._choose(self._prefills or self._decodes).engine.add(request)

    def _hand_over(self, request: Request) -> None:
        self._choose(self._decodes).handed.append(request)

    def _step(self, server: Server, deltas: list) -> None:
        """The last step has just given `deltas`."""
        for delta in deltas:
            server.num_requests -= bool(delta.finish_reason)
            if original := self._originals.pop(delta.request, None):
                self.moved[int(self._now / PEAK_SECONDS)] += (count := stored_tokens(original))
                self._at(self._now + 2 * count * self._token_seconds, self._hand_over, original)
            else:
                self.times[delta.request].append(self._now)
        server.take_handed()
        server.is_stepping, backend = server.engine.has_work, server.engine.backend
        if server.is_stepping:
            backend.now = self._now
            deltas = server.engine.step()
            self._at(backend.now, self._step, server, deltas)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--machine", choices=MACHINES, default="cpu")
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--load", type=float, default=0.7)
    parser.add_argument("--shares", type=float, nargs="+", default=[0, 0.3, 0.4, 0.5, 0.6], help="0 is no split")
    parser.add_argument("--link", type=float, default=10, help="between a server and the tier, in Gbit/s")
    args = parser.parse_args()
    machine, token_bytes = MACHINES[args.machine], TOKEN_BYTES[args.machine]
    load = trace_arrivals(args.trace, REQUESTS_FOR_EACH * args.replicas, 0)
    load = load.scaled(machine.scale).clipped(machine.max_length)
    sample = replace(load, requests=load.requests[:: max(1, len(load.requests) // 400)])
    rate = args.load * args.replicas * capacity(machine, "weighed", sample)
    print(f"Calculated: {len(load.requests):,} requests, {rate:.0f} a second, on {args.replicas} servers")
    for share in args.shares:
        count = round(share * args.replicas)
        fleet = Fleet(machine, args.replicas, count, token_bytes / (args.link * 1e9 / 8))
        fleet.serve(load, rate)
        runs = fleet.times.values()
        gaps = [later - earlier for times in runs for earlier, later in itertools.pairwise(times[1:])]
        traffic = [2 * tokens * token_bytes / PEAK_SECONDS / 1e9 for tokens in fleet.moved.values()] or [0]
        print(
            f"{count} prefill: mean latency {fmean(times[-1] - times[0] for times in runs):.2f} s; "
            f"p99 {p99([times[1] - times[0] for times in runs]):.2f} s to the first token and "
            f"{p99(gaps) * 1e3:.0f} ms between tokens; the tier moves {fmean(traffic):.2f} GB/s, "
            f"and {max(traffic):.2f} at its peak",
            flush=True,
        )


if __name__ == "__main__":
    main()

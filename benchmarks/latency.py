"""Latency under load, calculated: the real engine, policy and cost estimator on a machine that is only a formula.

python benchmarks/latency.py AzureLLMInferenceTrace_conv.csv [--machine cpu|gpu] [--tune]

The requests have the trace's lengths and Poisson arrivals. Static reservation has as many seats as the pool holds whole
contexts, and serves them in order of arrival. The policy's constants were chosen with --tune, on the trace's second
half. Without it the requests come from the first half. The policy is not told how long a reply will be.
"""

import argparse
import math
import random
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np

from kvtide.backends.base import HostPool
from kvtide.contract.layout import BLOCK_TOKENS, BlockLayout, CacheLayout, GroupLayout
from kvtide.contract.step import Step, StepResult
from kvtide.engine.config import EngineConfig
from kvtide.engine.core import Engine
from kvtide.engine.request import Request
from kvtide.engine.scheduling.costs import Work
from kvtide.kv.blocks import BlockManager
from kvtide.kv.cache import KVCache
from kvtide.lab.bench.workloads.arrivals import Arrivals
from kvtide.lab.bench.workloads.traces import TraceRequest, from_zero, read_trace
from kvtide.sampling_params import SamplingParams

NOISE = 0.1  # of a step's time, which the estimator has to see through
END = 1


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Seconds. Reading the weights and computing the rows overlap: wholly if `sharpness` is large, not at all at 1."""

    overhead: float
    weights: float
    row: float
    sharpness: float
    draw: float
    context: float
    pair: float
    scale: float  # of the trace's lengths
    max_length: int
    pool_tokens: int
    step_tokens: int

    def seconds(self, work: Work) -> float:
        matrices = (self.weights**self.sharpness + (self.row * work.rows) ** self.sharpness) ** (1 / self.sharpness)
        return self.overhead + matrices + self.draw * work.draws + self.context * work.context + self.pair * work.pairs


MACHINES = {
    # SmolLM2-135M with 8-bit weights on two Zen 5 cores, in 180 MiB. It gives the `solo`, `prefill`, `crowd` and `deep`
    # of docs/reference/performance.md within a tenth.
    "cpu": Machine(
        overhead=0.6e-3,
        weights=3.4e-3,
        row=0.275e-3,
        sharpness=2,
        draw=0.17e-3,
        context=0.45e-6,
        pair=1.65e-7,
        scale=0.25,
        max_length=2048,
        pool_tokens=8192,
        step_tokens=256,
    ),
    # Llama 3 8B in bfloat16 on an H100, at 80% of its 3.35 TB/s and 55% of its 989 TFLOP/s, with 56 GiB of pool.
    "gpu": Machine(
        overhead=1e-3,
        weights=15e9 / 2.68e12,
        row=14e9 / 544e12,
        sharpness=4,
        draw=1.05e9 / 544e12 + 10e-6,
        context=131_072 / 2.68e12,
        pair=524_288 / 544e12,
        scale=1,
        max_length=16_384,
        pool_tokens=458_752,
        step_tokens=2048,
    ),
}


class SimulatedBackend(HostPool):
    """It only moves the clock. Every token that it draws is 0, so no reply ends before its limit."""

    def __init__(self, machine: Machine) -> None:
        self.layout = CacheLayout((GroupLayout(BlockLayout(1, 1, 2)),))
        self.now = 0.0
        self._machine, self._random = machine, random.Random(0)

    def run(self, step: Step) -> StepResult:
        self.now += self._machine.seconds(Work.of(step)) * self._random.uniform(1 - NOISE, 1 + NOISE)
        count = len(step.draws)
        return StepResult(np.zeros(count, "i"), np.empty(count, "f"), np.empty((0, 0), "i"), np.empty((0, 0), "f"))


def simulated_engine(machine: Machine, server: str) -> Engine:
    config = EngineConfig(
        vocab_size=2,
        max_model_len=machine.max_length,
        eos_token_ids=frozenset({END}),
        max_num_seqs=machine.pool_tokens // machine.max_length if "static" in server else 256,
        max_num_batched_tokens=machine.step_tokens,
        scheduling_policy="weighed" if "weighed" in server else "fcfs",
    )
    backend = SimulatedBackend(machine)
    # The prompts share nothing, but a preempted sequence finds its own blocks again.
    blocks = BlockManager(machine.pool_tokens // BLOCK_TOKENS, clock=lambda: backend.now)
    return Engine(config, backend, KVCache(blocks, backend))


def serve(machine: Machine, server: str, load: Arrivals, rate: float) -> tuple[list[float], float]:
    """Each request's latency, in order of arrival, and when the last ended."""
    engine, stretch = simulated_engine(machine, server), load.time_scale_for(rate)
    backend, due, sent, latencies = engine.backend, deque(load.requests), {}, {}
    while due or engine.has_work:
        if not engine.has_work:
            backend.now = max(backend.now, due[0].arrival_s * stretch)
        while due and due[0].arrival_s * stretch <= backend.now:
            one = due.popleft()
            params = SamplingParams(max_tokens=one.output_length, temperature=0)
            engine.add(request := Request([0] * one.input_length, params, cache_salt=str(len(sent))))
            sent[request] = one.arrival_s * stretch
        for delta in engine.step():
            if delta.finish_reason:
                latencies[delta.request] = backend.now - sent[delta.request]
    return [latencies[request] for request in sent], backend.now


def capacity(machine: Machine, server: str, load: Arrivals) -> float:
    return len(load.requests) / serve(machine, server, load, math.inf)[1]


def p99(values: list[float]) -> float:
    return float(np.percentile(values, 99, method="inverted_cdf"))


def slices(trace: list[TraceRequest], machine: Machine, count: int, size: int, *, tune: bool) -> list[Arrivals]:
    half = trace[len(trace) // 2 :] if tune else trace[: len(trace) // 2]
    if count * size > len(half):
        raise SystemExit(f"half of the trace holds only {len(half):,} requests; lower --requests or --repeats")
    parts = (Arrivals(from_zero(half[at * (len(half) // count) :][:size]), seed=at) for at in range(count))
    return [part.as_poisson().scaled(machine.scale).clipped(machine.max_length) for part in parts]


def print_curve(machine: Machine, loads: list[Arrivals], servers: list[str], shares: list[float]) -> None:
    capacities = [capacity(machine, "static", load) for load in loads]
    print(f"Calculated. Static reservation's capacity is {fmean(capacities):.3g} requests a second.")
    print("Mean and p99 latency in seconds, each the mean over the repeats, and their change from static's:")
    for share in shares:
        cells, base = [], None
        for server in ["static", *servers]:
            runs = [serve(machine, server, load, share * rate)[0] for load, rate in zip(loads, capacities, strict=True)]
            mean, tail = fmean(map(fmean, runs)), fmean(map(p99, runs))
            change = f" ({mean / base[0] - 1:+.0%}, {tail / base[1] - 1:+.0%})" if base else ""
            cells.append(f"{server} {mean:.2f}, {tail:.2f}{change}")
            base = base or (mean, tail)
        print(f"{share:5.0%}", *cells, sep=" | ", flush=True)


def print_longest(machine: Machine, load: Arrivals) -> None:
    """Five prompts of the longest length, one at a time, among short ones at 90% of the capacity for those."""
    short = [replace(one, input_length=machine.max_length // 32, output_length=32) for one in load.requests]
    rate = 0.9 * capacity(machine, "weighed", replace(load, requests=short))
    longest = [replace(one, input_length=machine.max_length - 1, output_length=1) for one in short]
    waits = []
    for at in range(len(short) // 10, len(short) * 6 // 10, len(short) // 10):
        requests = [*short[:at], longest[at], *short[at + 1 :]]
        waits.append(serve(machine, "weighed", replace(load, requests=requests), rate)[0][at])
    alone = serve(machine, "weighed", replace(load, requests=[longest[0], short[-1]]), 1e-3)[0][0]
    print(
        f"The longest prompt takes {alone:.2f} s alone, and at most {max(waits):.2f} s among {rate:.3g} short a second."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--machine", choices=MACHINES, default="cpu")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=4, help="each on other requests, with other gaps")
    parser.add_argument("--load", type=float, nargs="+", default=[0.5, 0.7, 0.9, 1])
    servers = ["fcfs", "weighed", "static-weighed"]
    parser.add_argument("--servers", nargs="+", choices=servers, default=servers[:2])
    args = parser.parse_args()
    machine = MACHINES[args.machine]
    loads = slices(read_trace(args.trace), machine, args.repeats, args.requests, tune=args.tune)
    print_curve(machine, loads, args.servers, args.load)
    print_longest(machine, loads[0])


if __name__ == "__main__":
    main()

"""Send open-loop load: each request leaves on time, however many are still unanswered."""

import asyncio
from dataclasses import dataclass
from time import perf_counter

from kvtide.lab.bench.client import Client, Tokens
from kvtide.lab.bench.replies import Outcome, Reply
from kvtide.lab.bench.results import MEAN_LATENCY, Metric, Objective, Run, summarize
from kvtide.lab.bench.workloads.arrivals import Arrivals
from kvtide.lab.bench.workloads.prompts import Prompts


@dataclass(frozen=True)
class Replay:
    load: Arrivals
    time_scale: float
    objective: Objective
    metric: Metric = MEAN_LATENCY

    @property
    def num_requests(self) -> int:
        return len(self.load.requests)

    async def run(self, name: str, client: Client, prompts: Prompts) -> Run:
        outcomes: list[Outcome] = []
        delays: list[float] = []

        async def arrive(prompt: Tokens, output_tokens: int, due: float) -> None:
            delays.append(perf_counter() - due)
            # Timed from when it was due: a client that falls behind must not flatter the server.
            outcomes.append(await client.complete(prompt, output_tokens, start=due))

        began = perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for request in self.load.requests:
                prompt = prompts.for_request(request, self.load.block_tokens)
                due = began + request.arrival_s * self.time_scale
                # The loop's timers count in milliseconds, and may fire early.
                while (wait := due - perf_counter()) > 0:
                    await asyncio.sleep(max(wait, 0.001))
                tasks.create_task(arrive(prompt, request.output_length, due))
                await asyncio.sleep(0)

        seconds = perf_counter() - began
        run = summarize(name, outcomes, self.metric)
        run.goodput_per_s = sum(isinstance(one, Reply) and self.objective.is_met_by(one) for one in outcomes) / seconds
        run.rate = self.load.rate and self.load.rate / self.time_scale
        run.time_scale, run.max_send_delay_s = self.time_scale, max(delays)
        return run

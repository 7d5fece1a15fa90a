"""Send open-loop load: each request leaves on time, however many are still unanswered."""

import asyncio
from dataclasses import dataclass
from time import perf_counter

from kvtide.lab.bench.job import Send
from kvtide.lab.bench.load import Load
from kvtide.lab.bench.prompts import Prompts, Tokens
from kvtide.lab.bench.replies import Outcome
from kvtide.lab.bench.results import MEAN_LATENCY, Metric, Run, summarize


@dataclass(frozen=True)
class Replay:
    load: Load
    time_scale: float
    metric: Metric = MEAN_LATENCY

    @property
    def num_requests(self) -> int:
        return len(self.load.requests)

    def warm_up_prompt(self, prompts: Prompts) -> Tokens:
        return prompts.fresh(8)

    async def run(self, name: str, send: Send, prompts: Prompts) -> Run:
        load = self.load.stretched(self.time_scale)
        outcomes: list[Outcome] = []
        delays: list[float] = []

        async def arrive(prompt: Tokens, output_tokens: int, due: float) -> None:
            delays.append(perf_counter() - due)
            # Timed from when it was due: a client that falls behind must not flatter the server.
            outcomes.append(await send(prompt, output_tokens, start=due))

        began = perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for request in load.requests:
                prompt = prompts.for_request(request, load.block_tokens)
                due = began + request.arrival_s
                # The loop's timers count in milliseconds, and may fire early.
                while (wait := due - perf_counter()) > 0:
                    await asyncio.sleep(max(wait, 0.001))
                tasks.create_task(arrive(prompt, request.output_length, due))
                await asyncio.sleep(0)

        run = summarize(name, outcomes, self.metric)
        run.rate, run.time_scale, run.max_send_delay_s = load.rate, self.time_scale, max(delays)
        return run

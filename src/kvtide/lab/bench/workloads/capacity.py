"""Find a server's capacity: the requests a second that it finishes when it always has a queue."""

import asyncio
from dataclasses import dataclass

from kvtide.lab.bench.client import Client
from kvtide.lab.bench.replies import Outcome
from kvtide.lab.bench.results import Metric, Run, measure, summarize
from kvtide.lab.bench.workloads.arrivals import Arrivals
from kvtide.lab.bench.workloads.prompts import Prompts

QUEUE_LENGTH = 32

_THROUGHPUT = Metric("requests/s", lambda replies: measure(replies).requests_per_s)


@dataclass(frozen=True)
class Saturation:
    """A request leaves whenever fewer than QUEUE_LENGTH await their first token.

    So the server fills as many seats as it has, however many those are, and its queue is neither empty nor so long that
    it refuses a request or lets one time out. The whole load is timed, since a server may do its short requests first.
    """

    load: Arrivals
    metric: Metric = _THROUGHPUT

    @property
    def num_requests(self) -> int:
        return len(self.load.requests)

    async def run(self, name: str, client: Client, prompts: Prompts) -> Run:
        requests = iter(self.load.requests)
        replies: list[asyncio.Task[Outcome]] = []

        async def keep_one_queued() -> None:
            for request in requests:
                prompt, begun = prompts.for_request(request, self.load.block_tokens), asyncio.Event()
                replies.append(tasks.create_task(client.complete(prompt, request.output_length, begun=begun)))
                await begun.wait()

        async with asyncio.TaskGroup() as tasks:
            for _ in range(QUEUE_LENGTH):
                tasks.create_task(keep_one_queued())
        return summarize(name, [reply.result() for reply in replies], self.metric)

"""What a named workload and open-loop load have in common."""

from collections.abc import Awaitable
from typing import Protocol

from kvtide.lab.bench.prompts import Prompt, Prompts
from kvtide.lab.bench.replies import Outcome
from kvtide.lab.bench.results import Metric, Run


class Send(Protocol):
    def __call__(self, prompt: Prompt, output_tokens: int, start: float | None = None) -> Awaitable[Outcome]: ...


class Job(Protocol):
    @property
    def metric(self) -> Metric: ...

    @property
    def num_requests(self) -> int: ...

    def warm_up_prompt(self, prompts: Prompts) -> Prompt:
        """A short prompt of the kind that the job sends."""

    async def run(self, name: str, send: Send, prompts: Prompts) -> Run: ...

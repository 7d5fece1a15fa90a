"""Run a plan against a server, and put the result where it was asked for."""

import re
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import uvloop
from rich.console import Console

from kvtide.lab.bench.client import Client, Endpoint, connect
from kvtide.lab.bench.job import Job
from kvtide.lab.bench.launch import describe_server, launch_server
from kvtide.lab.bench.plan import Plan
from kvtide.lab.bench.progress import progress_bar
from kvtide.lab.bench.prompts import Prompt, Prompts
from kvtide.lab.bench.replies import Failure, Outcome
from kvtide.lab.bench.results import Result, Run, read_result, summarize
from kvtide.lab.bench.table import print_results
from kvtide.lab.files import check_reports
from kvtide.support.errors import KvtideError

_WARM_UP_TOKENS = 4


@dataclass(frozen=True)
class Outputs:
    json: Path | None
    plot: Path | None

    def check(self, inputs: list[Path]) -> None:
        check_reports(self.json, self.plot, inputs)

    def show(self, results: list[Result]) -> None:
        print_results(results)
        if self.plot:
            from kvtide.lab.bench.plot import save_plot  # matplotlib takes a second to import

            save_plot(results, self.plot)


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    plan: Plan
    endpoint: Endpoint
    serve: str | None
    """The arguments of a `kvtide serve` to start, in place of the endpoint's URL."""
    seed: int
    vocab_size: int
    label: str | None
    outputs: Outputs

    def run(self) -> None:
        """Raises if a request failed, but only once everything that was measured is shown and saved."""
        console = Console(stderr=True)
        results: list[Result] = []
        if self.serve is not None:
            console.print("Starting the server")
        try:
            with nullcontext(self.endpoint.url) if self.serve is None else launch_server(self.serve) as url:
                uvloop.run(self._measure(replace(self.endpoint, url=url), results, console))
        finally:
            if results and results[0].runs:
                self.outputs.show(results)
        if failed := sum(count for run in results[0].runs for count in run.failures.values()):
            raise KvtideError(f"{failed} request{'s' * (failed > 1)} failed; the causes are under the table")

    async def _measure(self, endpoint: Endpoint, results: list[Result], console: Console) -> None:
        async with connect(endpoint) as client:
            result = Result(
                label=self.label or (self.outputs.json.stem if self.outputs.json else client.model),
                started=datetime.now(UTC),
                server=client.api_root if self.serve is None else describe_server(self.serve),
                model=client.model,
                seed=self.seed,
                vocab_size=self.vocab_size,
                scale=self.plan.scale,
                load=self.plan.load,
                runs=[],
            )
            results.append(result)
            for name, job in self.plan.jobs.items():
                prompts = Prompts(self.seed, name, self.vocab_size)
                result.runs.append(await _run_job(name, job, client, prompts, console))
                if self.outputs.json:  # After each run, so that an interrupted sweep keeps what it has.
                    result.save(self.outputs.json)


def compare(paths: list[Path], outputs: Outputs) -> None:
    outputs.show([read_result(path) for path in paths])


async def _run_job(name: str, job: Job, client: Client, prompts: Prompts, console: Console) -> Run:
    warm_up = await client.complete(job.warm_up_prompt(prompts), _WARM_UP_TOKENS)
    if isinstance(warm_up, Failure):
        advice = "; lower --vocab-size" if re.search("vocab|token id", warm_up.cause) else ""
        return summarize(name, [Failure(f"warming up: {warm_up.cause}{advice}")], job.metric)

    with progress_bar(name, job.num_requests, console) as advance:

        async def send(prompt: Prompt, output_tokens: int, start: float | None = None) -> Outcome:
            outcome = await client.complete(prompt, output_tokens, start)
            advance()
            return outcome

        return await job.run(name, send, prompts)

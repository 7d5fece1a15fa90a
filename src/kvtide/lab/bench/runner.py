"""Run a suite against a server, and show what it gave."""

import re
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kvtide.lab.bench.client import Client, open_session
from kvtide.lab.bench.replies import Failure
from kvtide.lab.bench.results import Result, Run, save_json, summarize
from kvtide.lab.bench.table import print_results
from kvtide.lab.bench.workloads.closed_loop import TextWorkload
from kvtide.lab.bench.workloads.prompts import Prompts
from kvtide.lab.bench.workloads.suite import Suite, Workload
from kvtide.support.endpoint import Endpoint


async def run_suite(suite: Suite, endpoint: Endpoint, result: Result, path: Path | None) -> None:
    """Adds each run to `result` and saves that, so that an interrupted sweep keeps what it has."""
    async with open_session(endpoint) as session:

        async def run_each(workloads: dict[str, Workload]) -> None:
            for name, workload in workloads.items():
                client = Client(session, endpoint.root, result.model)
                result.runs.append(await _run(name, workload, client, Prompts(result.seed, name, result.vocab_size)))
                if path:
                    save_json(result, path)

        await run_each(suite.workloads)
        await run_each(suite.at_shares(result.capacity))


def show_results(results: list[Result], plot: Path | None) -> None:
    print_results(results)
    if plot:
        from kvtide.lab.bench.plot import save_plot  # matplotlib takes a second to import

        save_plot(results, plot)


async def _run(name: str, workload: Workload, client: Client, prompts: Prompts) -> Run:
    warm_up = await client.complete("Hello." if isinstance(workload, TextWorkload) else prompts.fresh(8), 4)
    if isinstance(warm_up, Failure):
        advice = "; lower --vocab-size" if re.search("vocab|token id", warm_up.cause) else ""
        return summarize(name, [Failure(f"warming up: {warm_up.cause}{advice}")], workload.metric)
    columns = TextColumn(f"{name:<10}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # Drawn rarely, to leave the CPU to the server.
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=1) as progress:
        task = progress.add_task(name, total=workload.num_requests)
        client.on_reply = lambda: progress.advance(task)
        return await workload.run(name, client, prompts)

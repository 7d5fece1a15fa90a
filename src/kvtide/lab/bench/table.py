"""Show results on a terminal."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from kvtide.lab.bench.results import CAPACITY, Distribution, Result, Run
from kvtide.support.endpoint import printable

_NOTHING = "-"
_LATE_S = 0.1
_MAX_CAUSES = 5
_LONG_DRAIN = 0.5  # of a run
_TOO_LONG = re.compile("context (length|size)")  # as vLLM and llama.cpp put it


def wide_console() -> Console:
    """A terminal that wraps a line does less harm than a table that cuts a number short."""
    return Console(markup=False, emoji=False, highlight=False, width=1000)


def print_results(results: Sequence[Result]) -> None:
    console = wide_console()
    for result in results:
        console.print(printable(f"{result.label}: {result.server}"), style="bold")
        console.print(printable(f"Model {result.model}, seed {result.seed}"))
        for block in (describe_work([result]), "", _throughput(result.runs), "", _times(result.runs), ""):
            console.print(block)
        if warnings := list(_warnings(result.runs)):
            console.print(*warnings, "", sep="\n")
    if len(results) > 1:
        console.print(describe_work(results), end="\n\n")
        console.print(_comparison(results))
        if len({result.capacity for result in results} - {None}) > 1:
            console.print("\nFor the same arrivals on each server, give --load with --load-of and the first result.")


def describe_work(results: Sequence[Result]) -> str:
    scale, load = results[0].scale, results[0].load
    if any((result.scale, result.load) != (scale, load) for result in results):
        return "These results differ in scale or load, so they did not measure the same work"
    if load is None:
        return f"Named workloads, lengths x{scale:g}"
    text = f"{printable(load.source)}, lengths x{scale:g}\n{load.requests:,} requests, mean {load.lengths}"
    text += f", {load.tokens_per_hash_id} tokens a hash id" if load.tokens_per_hash_id else ""
    text += f", {load.clipped:,} cut to {load.max_length:,} tokens" if load.max_length else ""
    objectives = {str(result.objective) for result in results if any(map(_has_goodput, result.runs))}
    if len(objectives) > 1:
        return f"{text}\nThese results differ in --goodput, so their goodputs do not compare"
    return f"{text}\nGoodput counts the replies within {objectives.pop()}" if objectives else text


def number(value: float | None) -> str:
    """Three significant digits, or all that stand before the point."""
    if value is None:
        return _NOTHING
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def make_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(printable, row))
    return table


def _has_goodput(run: Run) -> bool:
    return run.goodput_per_s is not None


def _throughput(runs: Sequence[Run]) -> Table:
    paced, judged = any(run.time_scale for run in runs), any(map(_has_goodput, runs))

    def row(run: Run) -> list[str]:
        measured = [_NOTHING] * 4
        if figures := run.figures:
            speeds = figures.requests_per_s, figures.prompt_tokens_per_s, figures.output_tokens_per_s
            cached = _NOTHING if figures.cached_share is None else f"{figures.cached_share:.1%}"
            measured = [*map(number, speeds), cached]
        measured[1:1] = [number(run.goodput_per_s)] * judged
        pace = [f"x{number(run.time_scale)}" if run.time_scale else _NOTHING] * paced
        return [run.name, *pace, str(run.completed), str(sum(run.failures.values())), *measured, _headline(run)]

    rates = ["Req/s", *["Good\nreq/s"] * judged, "In\ntok/s", "Out\ntok/s"]
    headers = ["Run", *["Time\nscale"] * paced, "Done", "Failed", *rates, "Cached", "Figure"]
    return make_table(headers, map(row, runs))


def _times(runs: Sequence[Run]) -> Table:
    def cells(spread: Distribution | None) -> list[str]:
        return [number(1000 * s) for s in (spread.mean, spread.p50, spread.p99)] if spread else [_NOTHING] * 3

    def row(run: Run) -> list[str]:
        spreads = (run.figures.ttft_s, run.figures.tbt_s, run.figures.latency_s) if run.figures else (None,) * 3
        return [run.name, *(cell for spread in spreads for cell in cells(spread))]

    headers = [header for name in ("TTFT", "TBT", "Latency") for header in (f"{name}\nmean", "p50", "p99")]
    return make_table(["In ms", *headers], map(row, runs))


def _warnings(runs: Sequence[Run]) -> Iterator[str]:
    for run in runs:
        name, counts = printable(run.name), list(run.failures.items())
        for cause, count in counts[:_MAX_CAUSES]:
            yield f"{name}: {count} failed: {printable(cause)}"
        if counts[_MAX_CAUSES:]:
            yield f"{name}: {sum(count for _, count in counts[_MAX_CAUSES:])} more failed; --json keeps every cause"
        if (run.time_scale or run.name == CAPACITY) and any(_TOO_LONG.search(cause) for cause, _ in counts):
            yield f"{name}: to fit the server's context, lower --scale, or cut a trace's requests with --max-length"
        if not counts and run.headline.value is None:
            yield f"{name}: no decoding speed, because a reply came in one piece"
        if run.name == CAPACITY and run.figures and run.figures.latency_s.p99 > _LONG_DRAIN * run.figures.duration_s:
            yield f"{name}: the run was short beside its slowest replies, so this may be too low; raise --limit"
        if run.max_send_delay_s and run.max_send_delay_s > _LATE_S:
            yield f"{name}: the client sent up to {run.max_send_delay_s:.2f} s late, which counts as latency"


def _comparison(results: Sequence[Result]) -> Table:
    """Each result's headlines, with the tail and the goodput of open-loop runs, and their ratio to the first's."""
    runs = [{run.name: run for run in result.runs} for result in results]

    def cell(run: Run | None, base: Run | None, figure: Callable[[Run], float | None]) -> str:
        if run is None:
            return _NOTHING
        if (value := figure(run)) is None:
            return "failed" if run.failures else _NOTHING
        if base is None or run is base or not (base_value := figure(base)):
            return number(value)
        return f"{number(value)} ({value / base_value:.2f}x, {value / base_value - 1:+.0%})"

    rows = []
    for name, one in {run.name: run for result in results for run in result.runs}.items():
        figures: dict[str, Callable[[Run], float | None]] = {one.headline.unit: lambda run: run.headline.value}
        if one.time_scale:
            figures["s p99 latency"] = lambda run: (
                run.figures.latency_s.p99 if run.figures and not run.failures else None
            )
            figures["good requests/s"] = lambda run: run.goodput_per_s
        for unit, figure in figures.items():
            rows.append([name, unit, *(cell(each.get(name), runs[0].get(name), figure) for each in runs)])
    return make_table(["Run", "Figure", *(printable(result.label) for result in results)], rows)


def _headline(run: Run) -> str:
    return _NOTHING if run.headline.value is None else f"{number(run.headline.value)} {run.headline.unit}"

"""kvtide bench"""

import secrets
from contextlib import nullcontext
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from kvtide.cli.lab.options import say
from kvtide.settings import flag
from kvtide.support.errors import KvtideError

_server, _traffic, _prompts, _output = (
    partial(Option, rich_help_panel=topic) for topic in ("Server", "Traces and rates", "Prompts", "Output")
)
_DEFAULT_WORKLOADS = ["solo", "prefill", "crowd", "deep"]

# The flags that each way of running has a use for. Any other is refused, never ignored.
_ANY_RUN = {"url", "serve", "model", "api_key", "timeout", "scale", "seed", "vocab_size", "label", "json", "plot"}
_OPEN_LOOP = _ANY_RUN | {"rate", "limit", "pattern_seed"}
_FLAGS = {
    "--compare": {"compare", "names", "plot"},
    "--trace and --rate": _OPEN_LOOP | {"trace", "max_length"},
    "--trace": _OPEN_LOOP | {"trace", "max_length", "time_scale"},
    "--rate": _OPEN_LOOP | {"input_length", "output_length"},
    "named workloads": _ANY_RUN | {"names"},
}


def bench(
    context: typer.Context,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="WORKLOAD",
            help="solo, prefill, crowd, deep, return, document, shared, edit or prose; by default the first four.",
        ),
    ] = None,
    url: Annotated[str, _server("--url", metavar="URL", help="A running server.")] = "http://127.0.0.1:8000",
    serve: Annotated[
        str | None, _server(metavar="'MODEL FLAGS'", help="Start `kvtide serve` with these arguments, and measure it.")
    ] = None,
    model: Annotated[str | None, _server(metavar="NAME", help="By default, the first that the server lists.")] = None,
    api_key: Annotated[str | None, _server(metavar="KEY", envvar="KVTIDE_API_KEY", help="The server's key.")] = None,
    timeout: Annotated[float, _server(metavar="SECONDS", help="Fail a request after this long a silence.")] = 600,
    trace: Annotated[Path | None, _traffic(metavar="FILE", help="Replay a Mooncake JSONL or Azure CSV trace.")] = None,
    rate: Annotated[
        list[str] | None,
        _traffic(metavar="R,R...", help="Mean arrivals a second, one run for each: the trace's, or else Poisson."),
    ] = None,
    scale: Annotated[float, _prompts(metavar="F", help="Multiply every prompt and output length.")] = 1,
    time_scale: Annotated[float, _traffic(metavar="F", help="Multiply the trace's times; 0.5 is twice as fast.")] = 1,
    limit: Annotated[
        int | None, _traffic(metavar="N", min=1, help="Requests in a run. By default the whole trace, or else 100.")
    ] = None,
    max_length: Annotated[
        int | None, _traffic(metavar="N", min=2, help="Cut the trace's requests to N tokens, output included.")
    ] = None,
    input_length: Annotated[int, _traffic(metavar="N", min=1, help="Of a Poisson request.")] = 256,
    output_length: Annotated[int, _traffic(metavar="N", min=1, help="Of a Poisson request.")] = 64,
    seed: Annotated[
        int | None, _prompts(metavar="N", min=0, help="Repeat an earlier run's prompts. By default they are new.")
    ] = None,
    pattern_seed: Annotated[int, _traffic(metavar="N", help="Picks the Poisson gaps, or the conversations.")] = 0,
    vocab_size: Annotated[int, _prompts(metavar="N", min=2, max=2**31, help="Token ids stay below this.")] = 20_000,
    label: Annotated[str | None, _output(metavar="TEXT", help="Names the result in tables and plots.")] = None,
    json: Annotated[Path | None, _output(metavar="FILE", help="Save the result.")] = None,
    plot: Annotated[Path | None, _output(metavar="FILE", help="Draw the result as .png, .svg or .pdf.")] = None,
    compare: Annotated[
        bool, _output("--compare", help="Take the arguments as saved results, and show them against the first.")
    ] = False,
) -> None:
    """Measure any OpenAI-compatible server."""
    way = "--compare" if compare else " and ".join(["--trace"] * bool(trace) + ["--rate"] * bool(rate))
    _refuse_unused_flags(context, way or "named workloads")
    rates = [_positive("--rate", part) for text in rate or [] for part in text.split(",")]
    for name, value in (("--scale", scale), ("--time-scale", time_scale), ("--timeout", timeout)):
        _positive(name, value)
    if compare and not names:
        raise KvtideError("--compare needs the files that --json saved, as in: kvtide bench --compare a.json b.json")

    import uvloop

    from kvtide.lab.bench.launch import describe_server, launch_server
    from kvtide.lab.bench.results import Result, read_result
    from kvtide.lab.bench.runner import run_suite, show_results
    from kvtide.lab.bench.workloads.arrivals import poisson_arrivals, trace_arrivals
    from kvtide.lab.bench.workloads.suite import named_suite, open_loop_suite
    from kvtide.lab.files import check_reports
    from kvtide.support.endpoint import Endpoint

    inputs = [Path(name) for name in names or []] if compare else [trace] if trace else []
    json, plot = check_reports(json, plot, inputs)
    if compare:
        show_results([read_result(path) for path in inputs], plot)
        return
    if trace or rates:
        arrivals = (
            trace_arrivals(trace, limit, pattern_seed)
            if trace
            else poisson_arrivals(limit or 100, input_length, output_length, pattern_seed)
        )
        suite = open_loop_suite(arrivals, scale=scale, max_length=max_length, rates=rates, time_scale=time_scale)
    else:
        suite = named_suite(names or _DEFAULT_WORKLOADS, scale)
    if serve is not None:
        say("Starting the server")
    with nullcontext(url) if serve is None else launch_server(serve) as address:
        endpoint = Endpoint(address, api_key, timeout)
        model = model or endpoint.first_model()
        result = Result(
            label=label or (json.stem if json else model),
            started=datetime.now(UTC),
            server=endpoint.root if serve is None else describe_server(serve),
            model=model,
            seed=secrets.randbelow(10**9) if seed is None else seed,
            vocab_size=vocab_size,
            scale=scale,
            load=suite.load,
            runs=[],
        )
        try:
            uvloop.run(run_suite(suite, endpoint, result, json))
        finally:  # what was measured before a Ctrl-C is shown too
            if result.runs:
                show_results([result], plot)
    if failed := sum(count for run in result.runs for count in run.failures.values()):
        raise KvtideError(f"{failed} request{'s' * (failed > 1)} failed; the causes are under the table")


def _refuse_unused_flags(context: typer.Context, way: str) -> None:
    sources = {name: context.get_parameter_source(name) for name in context.params}
    given = {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    for name in sorted(given - _FLAGS[way]):
        raise KvtideError(f"{'a workload' if name == 'names' else flag(name)} does not go with {way}; leave it out")
    if {"url", "serve"} <= given:
        raise KvtideError("--serve starts its own server; give either it or --url")


def _positive(name: str, value: str | float) -> float:
    try:
        if 1e-6 <= float(value) <= 1e6:
            return float(value)
    except ValueError:
        pass
    raise KvtideError(f"{name} must be a number between 0.000001 and 1000000, not {value!r}")

"""kvtide bench"""

import secrets
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from kvtide.cli.lab.options import say
from kvtide.settings import flag
from kvtide.support.errors import KvtideError

if TYPE_CHECKING:
    from kvtide.lab.bench.results import LoadSummary

_server, _traffic, _prompts, _output = (
    partial(Option, rich_help_panel=topic) for topic in ("Server", "Traces and rates", "Prompts", "Output")
)
_DEFAULT_WORKLOADS = ["solo", "prefill", "crowd", "deep"]
_MAX_SHARE = 10
_PACES = "--rate", "--load", "--capacity"

# The flags that each way of running has a use for. Any other is refused, never ignored.
_ANY_RUN = {"url", "serve", "model", "api_key", "timeout", "scale", "seed", "vocab_size", "label", "json", "plot"}
_OPEN_LOOP = _ANY_RUN | {"rate", "capacity", "load", "load_of", "goodput", "limit", "pattern_seed"}
_TRACE = _OPEN_LOOP | {"trace", "max_length", "poisson"}
_FLAGS = {
    "--compare": {"compare", "names", "plot"},
    "--trace": _TRACE | {"time_scale"},
    **{f"--trace and {pace}": _TRACE for pace in _PACES},
    **dict.fromkeys(_PACES, _OPEN_LOOP | {"input_length", "output_length"}),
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
    capacity: Annotated[
        bool, _traffic("--capacity", help="Find the requests a second that the server finishes with a queue.")
    ] = False,
    load: Annotated[
        list[str] | None,
        _traffic(
            metavar="F,F...", help="Shares of the capacity, such as 0.7 or 70%, one run for each. Finds it first."
        ),
    ] = None,
    load_of: Annotated[
        str | None, _traffic(metavar="R|FILE", help="Take --load as shares of this capacity, or of a saved result's.")
    ] = None,
    poisson: Annotated[bool, _traffic("--poisson", help="Give the trace's requests exponential gaps.")] = False,
    goodput: Annotated[
        str, _traffic(metavar="NAME:MS,...", help="The most that a good reply takes: any of ttft, tpot and e2el.")
    ] = "ttft:2000,tpot:100",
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
    if load_of is not None and not load:
        raise KvtideError("--load-of needs the shares to run at, as in: --load 0.7,1")
    paces = [name for name, value in zip(_PACES, (rate, load, capacity), strict=True) if value]
    way = "--compare" if compare else " and ".join(["--trace"] * bool(trace) + paces[:1])
    _refuse_unused_flags(context, way or "named workloads")
    rates = [_positive("--rate", part) for text in rate or [] for part in text.split(",")]
    shares = [_share(part, text) for text in load or [] for part in text.split(",")]
    limits = _goodput_limits(goodput)
    for name, value in (("--scale", scale), ("--time-scale", time_scale), ("--timeout", timeout)):
        _positive(name, value)
    if compare and not names:
        raise KvtideError("--compare needs the files that --json saved, as in: kvtide bench --compare a.json b.json")

    import uvloop

    from kvtide.lab.bench.launch import describe_server, launch_server
    from kvtide.lab.bench.results import Objective, Result, read_result
    from kvtide.lab.bench.runner import run_suite, show_results
    from kvtide.lab.bench.workloads.arrivals import poisson_arrivals, trace_arrivals
    from kvtide.lab.bench.workloads.suite import Pace, named_suite, open_loop_suite
    from kvtide.lab.files import check_reports
    from kvtide.support.endpoint import Endpoint

    inputs = [Path(name) for name in names or []] if compare else [trace] if trace else []
    json, plot = check_reports(json, plot, inputs + ([Path(load_of)] if load_of else []))
    if compare:
        show_results([read_result(path) for path in inputs], plot)
        return
    if trace or paces:
        arrivals = (
            trace_arrivals(trace, limit, pattern_seed)
            if trace
            else poisson_arrivals(limit or 100, input_length, output_length, pattern_seed)
        )
        base, found_with = (None, None) if load_of is None else _given_capacity(load_of)
        suite = open_loop_suite(
            arrivals.as_poisson() if poisson else arrivals,
            Pace(rates=rates, shares=shares, capacity=base, finds_capacity=capacity, time_scale=time_scale),
            scale=scale,
            max_length=max_length,
            objective=Objective(**limits),
        )
        if found_with and suite.load and not found_with.resembles(suite.load):
            raise KvtideError(
                f"the capacity in {load_of} is for requests of {found_with.lengths}, but these have "
                f"{suite.load.lengths}; use the same trace, --limit and --scale, or give --load-of {base:.3g}"
            )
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
            objective=suite.objective,
            runs=[],
        )
        try:
            uvloop.run(run_suite(suite, endpoint, result, json))
        finally:  # what was measured before a Ctrl-C is shown too
            if result.runs:
                show_results([result], plot)
    if failed := sum(count for run in result.runs for count in run.failures.values()):
        skipped = "; with no capacity found, --load was not run" if shares and not (load_of or result.capacity) else ""
        raise KvtideError(f"{failed} request{'s' * (failed > 1)} failed; the causes are under the table{skipped}")


def _refuse_unused_flags(context: typer.Context, way: str) -> None:
    sources = {name: context.get_parameter_source(name) for name in context.params}
    given = {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    for name in sorted(given - _FLAGS[way]):
        raise KvtideError(f"{'a workload' if name == 'names' else flag(name)} does not go with {way}; leave it out")
    if {"url", "serve"} <= given:
        raise KvtideError("--serve starts its own server; give either it or --url")


def _share(part: str, given: str) -> float:
    number = part.strip().removesuffix("%")
    with suppress(ValueError):
        share = float(number) / (1 if number == part.strip() else 100)
        if 1e-6 <= share <= _MAX_SHARE:
            return share
    raise KvtideError(f"--load takes shares above 0 and up to {_MAX_SHARE:.0%}, as in 0.7,1 or 70%,100%, not {given!r}")


def _goodput_limits(text: str) -> dict[str, float]:
    limits = {}
    for part in text.lower().replace(",", " ").split() or [""]:
        name, _, limit = part.partition(":")
        if name not in ("ttft", "tpot", "e2el") or name in limits:
            raise KvtideError(
                f"--goodput takes each of ttft, tpot and e2el once, as in ttft:2000,tpot:100, not {text!r}"
            )
        limits[name] = _positive(f"--goodput's {name}, in milliseconds,", limit)
    return limits


def _given_capacity(text: str) -> tuple[float, "LoadSummary | None"]:
    """With the requests that it was measured on, if a file gives it."""
    from kvtide.lab.bench.results import read_result

    with suppress(ValueError):
        return _positive("--load-of", float(text)), None
    result = read_result(Path(text))
    if result.capacity:
        return result.capacity, result.load
    raise KvtideError(f"{text} holds no capacity; save one with --capacity, in a run where no request fails")


def _positive(name: str, value: str | float) -> float:
    try:
        if 1e-6 <= float(value) <= 1e6:
            return float(value)
    except ValueError:
        pass
    raise KvtideError(f"{name} must be a number between 0.000001 and 1000000, not {value!r}")

"""Draw results together: curves over the arrival rate, and bars for each named workload."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from kvtide.lab.bench.results import Result, Run, Stats
from kvtide.lab.bench.table import describe_work, number
from kvtide.support.endpoint import printable
from kvtide.support.errors import KvtideError

_CURVES: dict[str, Callable[[Run, Stats], float | None]] = {
    "Mean latency (s)": lambda _, figures: figures.latency_s.mean,
    "p99 latency (s)": lambda _, figures: figures.latency_s.p99,
    "Goodput (requests/s)": lambda run, _: run.goodput_per_s,
    "Mean time to first token (s)": lambda _, figures: figures.ttft_s.mean,
    "p99 time to first token (s)": lambda _, figures: figures.ttft_s.p99,
    "Mean time between tokens (ms)": lambda _, figures: 1000 * figures.tbt_s.mean if figures.tbt_s else None,
    "Output tokens/s": lambda _, figures: figures.output_tokens_per_s,
}
_COLUMNS = 3
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a label may hold dollar signs
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
}


def save_plot(results: Sequence[Result], path: Path) -> None:
    save_figure(partial(_draw, results), path)


def save_figure(draw: Callable[[], Figure], path: Path) -> None:
    with matplotlib.rc_context(_STYLE):
        try:
            draw().savefig(path, dpi=130)
        except OSError as error:
            raise KvtideError(f"cannot write {path}: {error.strerror}; choose another --plot") from error


def _draw(results: Sequence[Result]) -> Figure:
    runs = [run for result in results for run in result.runs]
    swept = {run.name for run in runs if run.rate}
    panels = [partial(_draw_curves, title=title) for title in _CURVES if swept]
    units = {run.name: run.headline.unit for run in runs if run.name not in swept}
    panels += [partial(_draw_bars, name=name, unit=unit) for name, unit in units.items()]

    rows, columns = math.ceil(len(panels) / _COLUMNS), min(len(panels), _COLUMNS)
    figure = Figure(figsize=(max(8, 3.8 * columns), 2.9 * rows + 1.3), layout="constrained")
    for place, draw in enumerate(panels, 1):
        draw(figure.add_subplot(rows, columns, place), results)

    figure.suptitle(describe_work(results), fontsize="medium")
    keys = [(Line2D([], [], color=f"C{index}", marker="o"), each.label) for index, each in enumerate(results)]
    if any(run.failures and run.rate for run in runs):
        keys.append((Line2D([], [], color="black", marker="x", linestyle=""), "only the requests that did not fail"))
    handles, labels = zip(*keys, strict=True)
    figure.legend(handles, list(map(printable, labels)), loc="outside lower center", ncols=_COLUMNS, frameon=False)
    return figure


def _draw_curves(axes: Axes, results: Sequence[Result], title: str) -> None:
    def value_of(run: Run) -> float:
        value = _CURVES[title](run, run.figures) if run.figures else None
        return math.nan if value is None else value

    for index, result in enumerate(results):
        points = sorted((run.rate, value_of(run), bool(run.failures)) for run in result.runs if run.rate)
        rates = [rate for rate, _, _ in points]
        # A server that sheds load looks fast, so a run with failures stands apart from the line.
        axes.plot(rates, [math.nan if failed else value for _, value, failed in points], "o-", color=f"C{index}")
        axes.plot(rates, [value if failed else math.nan for _, value, failed in points], "x", color=f"C{index}")
    axes.set(title=title, xlabel="Arrivals a second")
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.grid(alpha=0.3)


def _draw_bars(axes: Axes, results: Sequence[Result], name: str, unit: str) -> None:
    for index, result in enumerate(results):
        for run in (run for run in result.runs if run.name == name):
            bar = axes.bar(index, run.headline.value or 0, color=f"C{index}")
            axes.bar_label(bar, ["failed" if run.failures else number(run.headline.value)])
    axes.margins(y=0.12)
    axes.set(title=printable(f"{name} ({unit})"), xticks=[], xlim=(-1, len(results)), ylim=(0, None))

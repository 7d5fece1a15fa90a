"""A progress bar that leaves the CPU to the server: it has no thread, and is drawn only as replies come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_REDRAW_S = 1.0


@contextmanager
def progress_bar(name: str, total: int, console: Console) -> Iterator[Callable[[], None]]:
    """Yield a function to call for each finished request. Off a terminal the bar is drawn once, at the end."""
    columns = TextColumn("{task.description:<10}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    progress = Progress(*columns, console=console, auto_refresh=False)
    task = progress.add_task(name, total=total)
    drawn = monotonic()

    def advance() -> None:
        nonlocal drawn
        progress.advance(task)
        if monotonic() - drawn >= _REDRAW_S:
            progress.refresh()
            drawn = monotonic()

    with progress:
        yield advance

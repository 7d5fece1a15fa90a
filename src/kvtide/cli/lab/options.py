"""What the commands that study a model have in common."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Option

from kvtide.cli.options import Command, takes_settings
from kvtide.settings import Settings

# The settings that describe the model and the machine.
MODEL_SETTINGS = ("revision", "backend", "device", "dtype", "threads", "quantization", "max_num_batched_tokens")

Texts = Annotated[
    list[Path] | None,
    Option("--text", metavar="FILE", help="Text to measure on. Repeats. By default the model writes it."),
]
Seed = Annotated[int, Option(metavar="N", min=0, max=2**31, help="Picks what the model writes, and the planted facts.")]


def takes_only(*names: str) -> Callable[[Command], Command]:
    """As `takes_settings`, with flags for these settings alone: another would be accepted and then ignored."""

    def decorate(command: Command) -> Command:
        run = takes_settings(command)
        unused = Settings.model_fields.keys() - {"model", *names}
        signature = inspect.signature(run)
        kept = [parameter for name, parameter in signature.parameters.items() if name not in unused]
        run.__signature__ = signature.replace(parameters=kept)  # type: ignore[attr-defined]
        return run

    return decorate


def say(line: str) -> None:
    """Progress stays off standard output, which has the result."""
    print(line, file=sys.stderr, flush=True)

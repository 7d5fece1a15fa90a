"""What the commands that study a model have in common."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

# The settings that describe the model and the machine.
MODEL_SETTINGS = ("revision", "backend", "device", "dtype", "threads", "quantization", "max_num_batched_tokens")

Texts = Annotated[
    list[Path] | None,
    Option("--text", metavar="FILE", help="Text to measure on. Repeats. By default the model writes it."),
]
Seed = Annotated[int, Option(metavar="N", min=0, max=2**31, help="Picks what the model writes, and the planted facts.")]


def say(line: str) -> None:
    """Progress stays off standard output, which has the result."""
    print(line, file=sys.stderr, flush=True)

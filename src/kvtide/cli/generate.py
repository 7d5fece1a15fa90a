"""kvtide generate"""

import sys
from typing import Annotated

import typer

from kvtide.cli.options import takes_settings
from kvtide.settings import Settings


@takes_settings
def generate(
    settings: Settings,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue; no chat template is applied.")],
    max_tokens: Annotated[int, typer.Option(metavar="N", help="The most tokens to generate.")] = 128,
    temperature: Annotated[
        float | None,
        typer.Option(metavar="T", help="0 always takes the likeliest token. By default, the model's or 1."),
    ] = None,
) -> None:
    """Complete raw text to standard output."""
    from kvtide.llm import LLM
    from kvtide.sampling_params import SamplingParams

    SamplingParams(max_tokens=max_tokens, temperature=temperature or 0)  # refused before the model loads
    with LLM(settings) as llm:
        params = llm.get_default_sampling_params(max_tokens=max_tokens, temperature=temperature, seed=settings.seed)
        for update in llm.generate_stream(prompt, params):
            # As bytes: the locale's encoding may lack what the model writes.
            sys.stdout.buffer.write(update.outputs[0].text.encode())
            sys.stdout.buffer.flush()
    if sys.stdout.isatty():
        print()

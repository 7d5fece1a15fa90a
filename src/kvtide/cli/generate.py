"""kvtide generate"""

import os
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
    temperature: Annotated[float, typer.Option(metavar="T", help="0 always takes the likeliest token.")] = 1.0,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable.")] = None,
) -> None:
    """Complete raw text to standard output."""
    from kvtide.llm import LLM
    from kvtide.sampling_params import SamplingParams

    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed)
    # The settings are complete: KVTIDE_CONFIG must not fill in what --config left out.
    with LLM(**settings.model_dump(exclude_unset=True), config=os.devnull) as llm:
        for update in llm.generate_stream(prompt, params):
            # As bytes: the locale's encoding may lack what the model writes.
            sys.stdout.buffer.write(update.outputs[0].text.encode())
            sys.stdout.buffer.flush()
    if sys.stdout.isatty():
        print()

"""kvtide train-dms"""

import math
import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from kvtide.cli.lab.options import Seed, say
from kvtide.cli.options import takes_only
from kvtide.lab.dms.recipe import Recipe
from kvtide.settings import Settings
from kvtide.support.errors import KvtideError


@takes_only("revision", "device", "threads")
def train_dms(
    settings: Settings,
    ratio: Annotated[
        float, Option(metavar="R", help="Keep one row in R. The gates also serve from half of R to twice R.")
    ] = Recipe.ratio,
    texts: Annotated[list[Path] | None, Option("--text", metavar="FILE", help="Text to train on. Repeats.")] = None,
    documents: Annotated[
        int, Option(metavar="N", min=0, help="Documents that the model writes to train on; 0 for --text alone.")
    ] = Recipe.documents,
    context: Annotated[int, Option(metavar="N", min=1, help="Tokens in an example.")] = Recipe.context,
    span: Annotated[
        int, Option(metavar="N", min=1, help="The most tokens that one step scores. An example gives several steps.")
    ] = Recipe.span,
    window: Annotated[
        int, Option(metavar="N", min=1, help="The last rows, which are never dropped. 28, 60 or 124 fill whole pages.")
    ] = Recipe.window,
    fit_steps: Annotated[int, Option(metavar="N", min=1, help="Examples for the first fit.")] = Recipe.fit_steps,
    steps: Annotated[int, Option(metavar="N", min=0, help="Steps of distillation after it.")] = Recipe.steps,
    learning_rate: Annotated[float, Option(metavar="F", help="At its peak.")] = Recipe.learning_rate,
    seed: Seed = Recipe.seed,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Where to write the gates. By default, where `serve` finds them.")
    ] = None,
) -> None:
    """Train the gates that --kv-retention dms needs."""
    for flag, value, least in (("--ratio", ratio, 1), ("--learning-rate", learning_rate, 0)):
        if not least < value < math.inf:
            raise KvtideError(f"{flag} must be a number above {least}, not {value:g}")
    try:
        from kvtide.lab.dms.training import Job, train
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise KvtideError("train-dms needs torch; run: pip install 'kvtide[torch]'") from None

    recipe = Recipe(
        ratio=ratio,
        window=window,
        context=context,
        span=span,
        documents=documents,
        fit_steps=fit_steps,
        steps=steps,
        learning_rate=learning_rate,
        seed=seed,
    )
    path = train(Job(settings=settings, recipe=recipe, texts=tuple(texts or ()), output=output), say)
    command = ["kvtide", "eval", settings.model, "--kv", f"dms:{ratio:g}x", *["--kv-gates", str(path)] * bool(output)]
    say(f"Measure the gates with: {shlex.join(command)}")
    print(path)

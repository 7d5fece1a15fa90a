"""kvtide tune"""

import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Option

from kvtide.cli.lab.options import MODEL_SETTINGS, Seed, Texts, say
from kvtide.cli.options import takes_only
from kvtide.settings import Settings
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import parse_count, parse_size


@takes_only(*MODEL_SETTINGS, "kv_gates", "kv_read_budget", "kv_overflow")
def tune(
    settings: Settings,
    memory: Annotated[
        str, Option(metavar="SIZE", help="All that the server may take, weights included, such as 2GiB.")
    ],
    context: Annotated[str, Option(metavar="N", help="Tokens in a prompt and its output together.")] = "4096",
    concurrency: Annotated[int, Option(metavar="N", min=1, help="Sequences of that length at once.")] = 1,
    max_kl: Annotated[float, Option(metavar="F", help="The most KL from the exact cache, in nats a token.")] = 0.01,
    texts: Texts = None,
    passages: Annotated[int | None, Option(metavar="N", min=1, help="Contexts to score. By default 2 to 8.")] = None,
    seed: Seed = 0,
    output: Annotated[Path, Option(metavar="FILE", help="The config to write.")] = Path("kvtide-tuned.yaml"),
) -> None:
    """Pick KV settings for a memory budget and a quality bound, and write a config for `serve`."""
    if not 0 <= max_kl < math.inf:
        raise KvtideError(f"--max-kl must be a number of at least 0, not {max_kl:g}")

    from kvtide.lab.tune import Goal, Tuner, check_config_path

    goal = Goal(
        memory=_parse("--memory", parse_size, memory, least=1),
        context=_parse("--context", parse_count, context, least=64),
        concurrency=concurrency,
        max_kl=max_kl,
    )
    output = check_config_path(output, texts or [])
    config = Tuner(settings, goal).choose(texts or [], passages, seed, say)
    print(config, end="")
    output.write_text(config, encoding="utf-8")
    say(f"Serve it with: kvtide serve --config {shlex.quote(str(output))}")


def _parse(flag: str, parse: Callable[[str], int], text: str, least: int) -> int:
    try:
        value = parse(text)
    except ValueError as error:
        raise KvtideError(f"{flag} {error}, not {text!r}") from None
    if value < least:
        raise KvtideError(f"{flag} must be at least {least}, not {text!r}")
    return value

"""The entry point: lists the commands, and turns expected failures into one line."""

import sys
from typing import Annotated, NoReturn

import typer

from kvtide import __version__
from kvtide.cli.cache import cache
from kvtide.cli.chat import chat
from kvtide.cli.generate import generate
from kvtide.cli.lab.bench import bench
from kvtide.cli.lab.calibrate import calibrate
from kvtide.cli.lab.evaluate import evaluate
from kvtide.cli.lab.train_dms import train_dms
from kvtide.cli.lab.tune import tune
from kvtide.cli.launch_line import ServeCommand
from kvtide.cli.options import TopicalHelp
from kvtide.cli.run_batch import run_batch
from kvtide.cli.serve import serve
from kvtide.support.errors import KvtideError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help: its columns never cut a long flag short
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 120,
        "token_normalize_func": lambda name: name.replace("_", "-"),  # vLLM takes --max_model_len too
    },
)
app.command(cls=ServeCommand)(serve)
app.command(cls=ServeCommand)(run_batch)
for command in (generate, chat, bench, evaluate, tune, calibrate, train_dms):
    app.command("eval" if command is evaluate else None, cls=TopicalHelp)(command)
app.add_typer(cache, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"kvtide {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """An LLM inference server built around its KV cache."""


def main() -> None:
    """Typer itself ends quietly on Ctrl-C (status 130) and on a broken pipe."""
    try:
        app(sys.argv[1:], prog_name="kvtide")
    except KvtideError as error:
        _fail(str(error))
    except OSError as error:  # such as a folder that we may not enter, or a full disk under standard output
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        _fail("out of memory; lower --kv-cache-memory-bytes, or use a smaller model or --quantization")


def _fail(message: str) -> NoReturn:
    # A message may quote a library or a downloaded file: keep their line breaks and escapes off the terminal.
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in " ".join(message.split()))
    print(f"kvtide: {line}", file=sys.stderr)
    sys.exit(1)

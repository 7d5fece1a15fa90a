"""kvtide calibrate"""

from pathlib import Path
from typing import Annotated

from typer import Option

from kvtide.cli.lab.options import say
from kvtide.cli.options import takes_only
from kvtide.settings import Settings
from kvtide.support.sizes import format_size


@takes_only("revision", "backend", "device", "dtype", "threads")
def calibrate(
    settings: Settings,
    texts: Annotated[
        list[Path] | None,
        Option("--text", metavar="FILE", help="Text like your prompts. Repeats. By default the model writes it."),
    ] = None,
    tokens: Annotated[int, Option(metavar="N", max=2**17, help="The most tokens to fit to.")] = 16384,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Write it here, and not where serve finds it by itself.")
    ] = None,
) -> None:
    """Fit the svd codec to a model."""
    from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

    from kvtide.kv.codecs.calibration import KIND
    from kvtide.lab.calibrate.run import Calibrator
    from kvtide.lab.files import check_output, model_files
    from kvtide.support import host
    from kvtide.support.artifacts import default_path

    calibrator = Calibrator(settings, say)
    path = check_output(output or default_path(KIND, calibrator.model), [*(texts or ()), *model_files(settings)])
    if path.exists():
        say(f"This will replace {path}. Blocks that were stored with it will no longer be found.")
    with threadpool_limits(settings.threads or host.usable_threads(), "blas"):
        calibration = calibrator.run(texts or [], tokens, path.parent)
    calibration.write(path, {"name": Path(settings.model).name, "text": "given" if texts else "the model's own"})
    print(f"Wrote {path} ({format_size(path.stat().st_size)}, digest {calibration.digest}).")
    print(f"Use it with a tier such as --kv-tier '~/kv?codec=svd{f'&calibration={path}' if output else ''}'.")

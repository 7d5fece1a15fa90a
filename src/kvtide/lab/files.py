"""The files that the lab's commands read and write, checked before any work is done."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kvtide.support.errors import KvtideError
from kvtide.support.files import expand_home, read_text

if TYPE_CHECKING:
    from kvtide.settings import Settings
    from kvtide.text.tokenizer import Tokenizer

# No tokenizer needs more for one token of real text, and a corpus need not be encoded whole for its beginning.
_MOST_CHARS_PER_TOKEN = 32
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def read_tokens(
    paths: Sequence[Path], tokenizer: "Tokenizer", *, at_least: int, at_most: int | None = None, hint: str = ""
) -> list[int]:
    """The `--text` files end to end, without a BOS token."""
    text = "\n\n".join(read_text(path) for path in paths)
    tokens = tokenizer.encode(text[: at_most and at_most * _MOST_CHARS_PER_TOKEN], add_special_tokens=False)[:at_most]
    if len(tokens) < at_least:
        raise KvtideError(
            f"the text in {', '.join(map(str, paths))} is too short: it has {len(tokens):,} tokens, and "
            f"{at_least:,} are needed; give a longer text or more --text files{hint}"
        )
    return tokens


def model_files(settings: "Settings") -> list[Path]:
    """Which no output may replace."""
    from kvtide.models.checkpoints import hub
    from kvtide.models.checkpoints.checkpoint import Checkpoint

    path = hub.locate(settings.model, settings.revision)
    return [*Checkpoint(path).files, *hub.settings_files(path)]


def check_reports(json: Path | None, plot: Path | None, inputs: Sequence[Path]) -> tuple[Path | None, Path | None]:
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise KvtideError(f"--plot {plot} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    json = json and check_output(json, inputs, "--json")
    return json, plot and check_output(plot, [*inputs, json] if json else inputs, "--plot")


def check_output(path: Path, inputs: Sequence[Path], flag: str = "--output") -> Path:
    """Refuse now what would fail after minutes of work. Returns the path with ~ expanded, its folder made."""
    path = expand_home(path)
    try:
        if any(path.resolve() == expand_home(given).resolve() for given in inputs):
            raise KvtideError(f"{flag} would overwrite {path}, which this command also uses; choose another name")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            return path
    except OSError as error:
        raise KvtideError(f"cannot write {path}: {error.strerror}; choose another {flag}") from error

"""The files that the lab's commands read and write, checked before any work is done."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kvtide.support.errors import KvtideError
from kvtide.support.files import read_text

if TYPE_CHECKING:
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


def check_reports(json: Path | None, plot: Path | None, inputs: Sequence[Path]) -> None:
    """Find a bad path now, not after an hour of measuring."""
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise KvtideError(f"--plot {plot} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    taken = [path.resolve() for path in inputs]
    for flag, path in (("--json", json), ("--plot", plot)):
        if path is None:
            continue
        if path.resolve() in taken:
            raise KvtideError(f"{flag} would overwrite {path}, which this command also uses; choose another name")
        writable = os.access(path, os.W_OK) if os.access(path, os.F_OK) else os.access(path.parent, os.W_OK)
        if not writable or path.is_dir() or not path.parent.is_dir():
            raise KvtideError(f"cannot write {path}; give {flag} a file in a folder that exists and is writable")
        taken.append(path.resolve())


def check_output(path: Path, inputs: Sequence[Path] = ()) -> Path:
    """Refuse now what would fail after minutes of work. Returns the path with ~ expanded, its folder made."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111 - Path's own raises for an unknown user
    try:
        if path.is_dir():
            raise KvtideError(f"{path} is a folder; give --output a file's name")
        if any(path.resolve() == Path(os.path.expanduser(given)).resolve() for given in inputs):  # noqa: PTH111
            raise KvtideError(f"{path} is one of the inputs; give --output another name")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            return path
    except OSError as error:
        raise KvtideError(f"cannot write {path}: {error.strerror}; choose another --output") from error

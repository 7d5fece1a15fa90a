"""Read text files as people save them. A path may begin with ~."""

import json
import os
from pathlib import Path
from typing import Any

import webencodings

from kvtide.support.errors import KvtideError


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte order mark. Every line ends in LF."""
    try:
        text: str = webencodings.decode(_read(path), "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        raise KvtideError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise KvtideError(f"{path} is binary, or UTF-16 without a byte order mark; save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, remedy: str = "repair it or download it again") -> dict[str, Any]:
    try:
        value = json.loads(_read(path))
    except (ValueError, RecursionError) as error:
        raise KvtideError(f"{path} is not valid JSON ({error}); {remedy}") from error
    if not isinstance(value, dict):
        raise KvtideError(f"{path} must hold a JSON object; {remedy}")
    return value


def expand_home(path: Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's own raises for an unknown user


def absolute_path(text: str) -> str:
    """One spelling of a path, whether or not its file exists. Links are not followed, since they may be gone."""
    return os.path.abspath(expand_home(Path(text)))  # noqa: PTH100 - Path.absolute keeps ".."


def _read(path: Path) -> bytes:
    try:
        return expand_home(path).read_bytes()
    except OSError as error:
        raise KvtideError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from error

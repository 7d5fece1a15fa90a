"""Read text files as people save them."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from kvtide.support.errors import KvtideError

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_text(path: Path) -> str:
    """Decode UTF-8, or UTF-16 or UTF-32 with a byte order mark. Every line ends in LF. The path may begin with ~."""
    try:
        data = Path(os.path.expanduser(path)).read_bytes()  # noqa: PTH111 - Path's own raises for an unknown user
    except OSError as error:
        raise KvtideError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from error
    encoding = next((name for marks, name in _ENCODINGS if data.startswith(marks)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise KvtideError(f"{path} is not {encoding.upper()} text (byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise KvtideError(f"{path} is binary, or UTF-16 without a byte order mark; save it as UTF-8 text")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    advice = "repair it or download it again"
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise KvtideError(f"{path} is not valid JSON ({error}); {advice}") from error
    if not isinstance(value, dict):
        raise KvtideError(f"{path} must hold a JSON object; {advice}")
    return value

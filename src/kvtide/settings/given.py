"""A value as the user wrote it, before it is checked."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from kvtide.support.errors import KvtideError

_ON, _OFF = ("true", "yes", "on", "t", "y", "1"), ("false", "no", "off", "f", "n", "0")


class Given(NamedTuple):
    value: object
    origin: str  # where it was written, for errors
    precedence: int = 0  # of that place: the file, then variables, then flags and keywords


def flag(name: str) -> str:
    return name if name.startswith("-") else "--" + name.replace("_", "-")


def read_switch(value: object) -> bool | None:
    """None if it is neither on nor off."""
    text = str(value).lower()
    return text in _ON if text in _ON + _OFF else None


def read_object(value: object) -> dict[str, Any]:
    """A mapping, or one written as JSON."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, Mapping):
        raise ValueError("""must be a JSON object, such as '{"name": "value"}'""")
    return dict(value)


def with_key(whole: object, path: str, value: object, origin: str) -> dict[str, Any]:
    """vLLM's dotted keys: `--flag.a.b 1` sets one value within the flag's JSON, and `--flag.a+ x,y` adds to a list."""
    try:
        table = read_object({} if whole is None else whole)
    except ValueError:
        raise KvtideError(f"{origin} sets a key of something that is no JSON object; keep one of the two") from None
    key, _, rest = path.partition(".")
    if rest:
        return table | {key: with_key(table.get(key), rest, value, origin)}
    if key.endswith("+"):
        earlier = table.get(key[:-1])
        return table | {key[:-1]: [*(earlier if isinstance(earlier, list) else ()), *str(value).split(",")]}
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return table | {key: value}

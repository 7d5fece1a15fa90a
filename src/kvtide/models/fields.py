"""Checked access to the fields of a model's JSON files."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvtide.support.errors import KvtideError


@dataclass(frozen=True)
class Fields:
    """A null field reads as an absent one. A field without a default is required."""

    values: dict[str, Any]
    path: Path

    def with_defaults(self, **defaults: object) -> "Fields":
        """For fields that are left out. An explicit null is not the same: it turns a window off."""
        return Fields(defaults | self.values, self.path)

    def replacing(self, **values: object) -> "Fields":
        return Fields(self.values | values, self.path)

    def within(self, name: str) -> "Fields":
        return Fields(self.table(name), self.path)

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) not in (int, float) or not least <= value < 2**31 or value % 1:
            raise self.invalid(name, f"a whole number of at least {least}")
        return int(value)

    def number(self, name: str, default: float | None = None, above: float = 0) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not above < value <= sys.float_info.max:
            raise self.invalid(name, f"a number above {above}")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise self.invalid(name, "true or false")
        return value

    def table(self, name: str) -> dict[str, Any]:
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise self.invalid(name, "an object")
        return value

    def indices(self, name: str) -> list[int]:
        value = self.get(name, [])
        if not isinstance(value, list) or any(type(index) is not int for index in value):
            raise self.invalid(name, "a list of layers' indices")
        return value

    def of_layer(self, name: str, index: int) -> "Fields":
        """One layer's entry in a list, as a field of that name."""
        entries, count = self.get(name), self.count("num_hidden_layers")
        if not isinstance(entries, list) or len(entries) != count:
            raise self.invalid(name, f"a list with one entry for each of the {count} layers")
        return Fields({name: entries[index]}, self.path)

    def choice(self, name: str, supported: tuple[str, ...], default: str | None = None) -> str:
        value = self.get(name, default)
        if value is None:
            raise self.invalid(name, f"one of {', '.join(supported)}")
        if value not in supported:
            raise self.unsupported(name, f"use a model with one of {', '.join(supported)}")
        return str(value)

    def get(self, name: str, default: object = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def invalid(self, name: str, expected: str) -> KvtideError:
        return KvtideError(f"{self.path}: {name} must be {expected}, but is {self._show(name)}; correct the file")

    def unsupported(self, name: str, advice: str) -> KvtideError:
        return KvtideError(f"{self.path}: {name} {self._show(name)} is not supported; {advice}")

    def _show(self, name: str) -> str:
        if name not in self.values:
            return "missing"
        text = json.dumps(self.values[name])
        return text if len(text) <= 80 else text[:77] + "..."

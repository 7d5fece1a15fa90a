"""What is worked out once for a model and kept: channel statistics, calibrations and gates.

Each is a safetensors file whose header names its kind, its format's version and its model.
"""

import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from xxhash import xxh3_128

from kvtide.support.errors import KvtideError


def home() -> Path:
    if given := os.environ.get("KVTIDE_HOME", "").strip():
        return Path(given).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "kvtide"


def default_path(kind: str, model: str) -> Path:
    """Where `serve` looks for it. `model` is a digest."""
    return home() / kind / f"{model}.safetensors"


@dataclass(frozen=True)
class Artifact:
    kind: str
    version: int
    model: str  # a digest of all that it was fitted to
    tensors: Mapping[str, NDArray[Any]]
    notes: Mapping[str, str] = field(default_factory=dict)  # such as the recipe; no part of the digest

    @cached_property
    def digest(self) -> str:
        state = xxh3_128(json.dumps([self.kind, self.version, self.model]).encode())
        for name, tensor in sorted(self.tensors.items()):
            state.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
            state.update(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)
        return state.hexdigest()

    @classmethod
    def read(cls, path: Path, kind: str, *versions: int) -> Self:
        """Refuses another kind, another version and any damage. The caller compares `model`."""
        try:
            with safe_open(path.expanduser(), "numpy") as file:
                notes = dict(file.metadata() or {})
                if notes.pop("kvtide", None) != kind:
                    raise KvtideError(f"{path} is not a kvtide {kind} file")
                if (found := notes.pop("version", "")) not in map(str, versions):
                    known = " or ".join(map(str, versions))
                    raise KvtideError(f"{path} has version {found!r}, but this kvtide reads {kind} version {known}")
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is no mapping
        except (OSError, SafetensorError, TypeError) as error:
            raise KvtideError(f"cannot read the {kind} file {path}: {error}") from error
        digest, model = notes.pop("digest", None), notes.pop("model", "")
        artifact = cls(kind, int(found), model, tensors, notes)
        if artifact.digest != digest:
            raise KvtideError(f"{path} is damaged: its contents do not match its digest; copy it or make it again")
        return artifact

    def write(self, path: Path) -> None:
        """Whole or not at all, so that neither a crash nor a second process leaves half a file."""
        header = {"kvtide": self.kind, "version": str(self.version), "model": self.model, "digest": self.digest}
        # The library writes an array's memory as it lies.
        tensors = {name: np.asarray(tensor, order="C") for name, tensor in self.tensors.items()}
        data = save(tensors, {**self.notes, **header})
        path = path.expanduser()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as folder:
                draft = Path(folder, path.name)
                draft.write_bytes(data)
                draft.replace(path)
        except OSError as error:
            raise KvtideError(f"cannot write the {self.kind} file {path}: {error.strerror}") from error

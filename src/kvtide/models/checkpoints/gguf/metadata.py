"""Checked access to what a file says of its model."""

import math
from typing import Any

import numpy as np

from kvtide.models.checkpoints import ggml
from kvtide.models.checkpoints.gguf.file import GgufFile, Strings
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.fields import Fields
from kvtide.support.errors import KvtideError

CONVERT_AGAIN = "use another GGUF file of the model, or convert it again with llama.cpp"

_NO_MODELS = {
    "clip": "a vision or audio projector",
    "mmproj": "a vision or audio projector",
    "adapter": "a LoRA adapter, which kvtide does not apply",
    "imatrix": "an importance matrix",
    "controlvector": "a control vector",
}


class Metadata:
    """Keys are given without the architecture's name, with which they begin in the file."""

    def __init__(self, file: GgufFile, architectures: tuple[str, ...]) -> None:
        self.file = file
        plain = {key: _plain(value) for key, value in file.metadata.items() if not key.startswith("tokenizer.")}
        self.fields = Fields(plain, file.path)
        self.architecture = read_architecture(file, architectures)
        # The layers that predict further tokens come last, and are left out.
        self.num_layers = self.count("block_count") - self.count("nextn_predict_layers", 0, least=0)
        if not 0 < self.num_layers <= len(file.tensors):
            raise KvtideError(f"{file.path} lacks the weights of its layers; give the GGUF file of a whole model")

    def get(self, key: str, default: object = None) -> Any:
        return self.fields.get(self._full(key), default)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        return self.fields.count(self._full(key), default, least)

    def number(self, key: str, default: float | None = None) -> float:
        return self.fields.number(self._full(key), default)

    def counts(self, key: str, default: int | None = None) -> list[int]:
        """For each layer. A file gives either that or one for all."""
        value = self.get(key, default)
        values = value[: self.num_layers] if isinstance(value, list) else [value] * self.num_layers
        if len(values) < self.num_layers or not all(isinstance(one, int) and one >= 0 for one in values):
            raise self.fields.invalid(self._full(key), "a whole number, or one for each layer")
        return list(map(int, values))

    def unsupported(self, key: str, advice: str = "use a model without it") -> KvtideError:
        return self.fields.unsupported(self._full(key), advice)

    def layers_with(self, name: str) -> list[bool]:
        """Whether each has this tensor."""
        return [f"blk.{index}.{name}" in self.file.tensors for index in range(self.num_layers)]

    def rows(self, name: str) -> int | None:
        """Of a matrix, or of each expert's, in the first layer that has one of this name."""
        if not any(found := self.layers_with(name)):
            return None
        return (1, *self.file.tensors[f"blk.{found.index(True)}.{name}"].shape)[-2]

    def weight(self, name: str, *shape: int) -> Weight:
        """Converters add and drop axes of one entry, and keep some vectors as matrices."""
        if not (tensor := self.file.tensors.get(name)):
            raise KvtideError(f"{self.file.path} has no tensor {name}; {CONVERT_AGAIN}")
        stored, wanted = ([size for size in sizes if size != 1] for sizes in (tensor.shape, shape))
        if wanted not in (stored, [math.prod(stored)]) or shape[-1] % tensor.type.block:
            raise KvtideError(f"{tensor.path}: {name} has shape {list(tensor.shape)}, not {wanted}; {CONVERT_AGAIN}")
        return ggml.weight(name, tensor.type, shape, tensor.path, tensor.offset)

    def _full(self, key: str) -> str:
        return f"{self.architecture}.{key}"


def read_architecture(file: GgufFile, supported: tuple[str, ...]) -> str:
    general = {key: _plain(file.metadata.get(key)) for key in ("general.type", "general.architecture")}
    for value in general.values():
        if kind := _NO_MODELS.get(str(value)):
            raise KvtideError(f"{file.path} is {kind}; give the GGUF file of the model itself")
    return Fields(general, file.path).choice("general.architecture", supported)


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            return float(str(np.float32(value)))  # the shortest digits, which are those of the config: 1e-05
    if isinstance(value, Strings):
        return f"{len(value)} strings"
    return value.tolist() if isinstance(value, np.ndarray) else value

"""A model's tensors, by the names that transformers gives them, whatever files they are in."""

import math
import threading
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from xxhash import xxh3_128_hexdigest

from kvtide.models.checkpoints import safetensors
from kvtide.models.checkpoints.digest import digest_files
from kvtide.models.checkpoints.gguf import tensors as gguf
from kvtide.models.checkpoints.gguf.file import is_gguf
from kvtide.models.checkpoints.quantized.methods import read_method
from kvtide.models.checkpoints.weight import Tensor, Weight
from kvtide.support.errors import KvtideError


class Checkpoint:
    """Opening one reads only the headers. No file stays open or mapped, so only what the caller keeps is resident."""

    def __init__(self, path: Path, *, widened: bool = False) -> None:
        """`widened` shows quantized matrices as float16, for measurements that integer kernels would add noise to."""
        self.path, self._is_widened = path, widened
        self._method = read_method(path) if path.is_dir() else None
        self._tensors: Mapping[str, Weight | KvtideError]
        self.files, self._tensors = (
            gguf.read_tensors(path) if is_gguf(path) else safetensors.read_tensors(path, self._method)
        )
        self.weights = {
            name: self._shown(weight) for name, weight in self._tensors.items() if isinstance(weight, Weight)
        }
        self.nbytes = sum(weight.nbytes for weight in self.weights.values())
        self.num_values = sum(math.prod(weight.shape) for weight in self.weights.values())
        floats = [weight for weight in self.weights.values() if not weight.is_quantized]
        self.is_quantized = len(floats) < len(self.weights)
        largest = max(floats, key=lambda weight: weight.nbytes, default=None)
        self.dtype = np.dtype(largest.float_type) if largest else None  # of the largest tensor of floats
        self._digest, self._hashing = "", threading.Lock()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def bits(self) -> int | None:
        """Of the narrowest codes, if there are any."""
        schemes = (run.scheme for weight in self.weights.values() for run in weight.runs())
        return min((scheme.bits for scheme in schemes if not isinstance(scheme, str)), default=None)

    def digest(self) -> str:
        """Of every byte of the files, and of what config.json says about reading them."""
        with self._hashing:
            if not self._digest:
                files = digest_files(self.files)
                self._digest = xxh3_128_hexdigest(f"{files} {self._method}".encode()) if self._method else files
            return self._digest

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._find(name, shape).values

    def weight(self, rows: Mapping[str, int], *row_shape: int) -> Weight:
        """One tensor, or several matrices joined, given as name and number of rows."""
        first, *others = (self._find(name, (count, *row_shape)) for name, count in rows.items())
        return self._shown(Weight.join([first, *others]) if others else first).holding()

    def _shown(self, weight: Weight) -> Weight:
        return weight.widened() if self._is_widened else weight

    def _find(self, name: str, shape: tuple[int, ...]) -> Weight:
        weight = self._tensors.get(name)
        advice = "check that the config and the weights are from the same model"
        if weight is None:
            raise KvtideError(f"{self.path} has no weight {name}; {advice}")
        if isinstance(weight, KvtideError):
            raise weight
        if weight.shape != shape:
            raise KvtideError(f"{self.path}: {name} has shape {list(weight.shape)}, not {list(shape)}; {advice}")
        return weight

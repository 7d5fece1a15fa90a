"""From a checkpoint's matrices to the device's."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvtide.backends.torch.weights import quantizer
from kvtide.backends.torch.weights.packed import Matrix, Packed, Run, float_scheme
from kvtide.models.checkpoints.codes import Codes, Scheme
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.operands import Role

_GPU_SLICE_WEIGHTS = 2**22  # fewer would leave it waiting for launches


@dataclass(frozen=True)
class Packer:
    """On the meta device it reads nothing, and gives matrices that have only their sizes."""

    place: torch.device
    dtype: torch.dtype
    quantization: str | None = None

    def __call__(self, weight: Weight, role: Role) -> Matrix:
        if weight.is_quantized:
            return self._pack(weight, None)
        if self.quantization and role != "exact":
            # The vocabulary's matrices lose far more than the layers' at four bits.
            return self._pack(weight, "int8" if role in ("embedding", "head") else self.quantization)
        if self.place.type == "meta":
            return torch.empty(weight.shape, dtype=self.dtype, device=self.place)
        return self._send(weight.values).to(self.dtype)

    def nbytes(self, weight: Weight, role: Role) -> int:
        """That the matrix will take."""
        return replace(self, place=torch.device("meta"))(weight, role).nbytes

    def _pack(self, weight: Weight, target: str | None) -> Packed:
        # Experts whose rows are alike share a run, and so a launch.
        alike: dict[tuple[Scheme, range, bool], dict[int, Weight]] = defaultdict(dict)
        for expert in range(weight.shape[0] if len(weight.shape) == 3 else 1):
            start = 0
            for part in (weight[expert] if len(weight.shape) == 3 else weight).runs():
                scheme = quantizer.SCHEMES[target] if target else part.scheme
                scheme = float_scheme(scheme) if isinstance(scheme, str) else scheme
                rows = range(start, start := start + part.shape[0])
                alike[scheme, rows, part.column_order is not None][expert] = part
        runs = []
        for (scheme, rows, has_orders), parts in alike.items():
            runs.append(run := Run.empty(scheme, rows, weight.shape[-1], [*parts], has_orders, self.place))
            for index, part in enumerate(parts.values() if self.place.type != "meta" else ()):
                self._fill(run, index, part, target)
        weight_format = f"torch {self.quantization}.{quantizer.VERSION}" if target else "checkpoint"
        return Packed(weight.shape, self.dtype, tuple(runs), weight_format)

    def _fill(self, run: Run, index: int, part: Weight, target: str | None) -> None:
        if run.orders is not None:
            run.orders[index] = torch.tensor(part.column_order)
        for rows in part.slices(1 if self.place.type == "cpu" else max(1, _GPU_SLICE_WEIGHTS // run.columns)):
            found = part.read(rows)
            if isinstance(found, Codes):
                others = (None if array is None else self._send(array) for array in found[3:])
                run.write(index, rows, self._send(found.codes), self._send(found.scales), *others)
            elif target:
                run.write(index, rows, *quantizer.quantize(self._send(found).float(), target))
            else:
                run.arrays.scales[index, :, rows] = self._send(found).T

    def _send(self, array: NDArray[Any]) -> Tensor:
        """By way of bytes, since torch takes none of NumPy's added types."""
        name = "uint8" if array.dtype.name == "float8_e8m0fnu" else array.dtype.name
        return (
            torch.from_numpy(np.require(array, requirements=("C", "W")).view(np.uint8))
            .view(getattr(torch, name))
            .to(self.place)
        )

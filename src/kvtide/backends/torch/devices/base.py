"""All that differs between devices, behind one seam. This is the CPU's side of it; `cuda.py` has the GPU's."""

import mmap
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from kvtide.backends.torch import portable
from kvtide.backends.torch.operands import Epilogue
from kvtide.backends.torch.tiles import Tiles
from kvtide.backends.torch.weights.packed import Matrix

PROGRESS_SECONDS = 5  # between the lines that a slow start logs

Work = Callable[[], object]


class Event(Protocol):
    def query(self) -> bool:
        """Whether all work before it is done."""

    def synchronize(self) -> None:
        """Block until then."""


class Stream(Protocol):
    """Does its work in order, and at any time: the caller goes on at once. Only events order two streams."""

    def submit(self, work: Work) -> None: ...

    def record(self) -> Event: ...

    def wait(self, event: Event) -> None:
        """Hold this stream's later work, but not the caller."""

    def upload(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """A copy on the device, for this stream's later work. Only its work may give `into`."""


class InlineStream:
    """Work is done when `submit` returns, so the stream can stand for its own events."""

    def submit(self, work: Work) -> None:
        work()

    def record(self) -> Event:
        return self

    def wait(self, event: Event) -> None:
        event.synchronize()

    def upload(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        copy = torch.from_numpy(array.copy())
        return copy if into is None else into.copy_(copy)

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Device:
    def __init__(self) -> None:
        self.name = "PyTorch"
        self.place = torch.device("cpu")
        self.kernels: ModuleType = portable
        self.num_programs = 1  # that keep the device busy
        self.tiles = Tiles()
        self.is_gpu = False
        self.compute: Stream = InlineStream()
        self.copies: Stream = InlineStream()

    def use_threads(self, count: int) -> None:
        """Of the whole process: torch has one pool of them."""
        torch.set_num_threads(count)

    def synchronize(self) -> None:
        """Wait for all streams."""

    def memory(self, num_bytes: int) -> Tensor:
        """Bytes on the device, which both streams may use at once."""
        return self.host_memory(num_bytes)

    def host_memory(self, num_bytes: int) -> Tensor:
        """Bytes on the host, which the kernels can reach."""
        return torch.frombuffer(map_memory(num_bytes), dtype=torch.uint8)

    def download(self, tensor: Tensor) -> Tensor:
        """For the compute stream's work: a copy on the host, which is whole once that work is done."""
        return tensor.clone()

    def multiply(self, x: Tensor, matrix: Matrix, output: Tensor, epilogue: Epilogue) -> Tensor:
        """The kernel, with this device's tile."""
        self.kernels.multiply(x, matrix, output, epilogue, self.tiles.pick(matrix, x.shape[0]))
        return output

    def logits(self, hidden: Tensor, head: Matrix) -> Tensor:
        """In float32. Rounded to bfloat16, logits above 16 would tie when they are within an eighth."""
        return self.multiply(hidden, head, hidden.new_empty((len(hidden), len(head)), dtype=torch.float32), Epilogue())

    def capture(self, works: Sequence[Work]) -> list[Work]:
        """For each, work that does the same to the same tensors, more cheaply. They share their scratch memory."""
        return list(works)


def map_memory(num_bytes: int) -> mmap.mmap:
    return mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

"""Every call into CUDA: streams, pinned memory, graphs and the memory's size. Nothing here decides anything."""

import gc
import logging
import mmap
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvtide.backends.torch import kernels
from kvtide.backends.torch.devices.base import PROGRESS_SECONDS, Device, Event, Work, map_memory
from kvtide.backends.torch.tiles import Tiles
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import format_size

_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister
_PROGRAMS_PER_MULTIPROCESSOR = 8

logger = logging.getLogger(__name__)


class CudaStream:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def submit(self, work: Work) -> None:
        # Each thread has its own current device and stream, and Triton launches on those.
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            work()

    def record(self) -> Event:
        return cast(Event, self._stream.record_event())

    def wait(self, event: Event) -> None:
        self._stream.wait_event(cast(torch.cuda.Event, event))

    def upload(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        # From pageable memory the copy could wait for the stream. Torch reuses pinned memory only after the copy.
        if into is not None:
            return into.copy_(_pinned(array), non_blocking=True)
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            return _pinned(array).to(self._stream.device, non_blocking=True)


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        torch.cuda.set_device(index)
        properties = torch.cuda.get_device_properties(index)
        self.name = properties.name
        self.uuid = f"GPU-{properties.uuid}"
        self.place = torch.device("cuda", index)
        self.kernels = kernels
        self.num_programs = _PROGRAMS_PER_MULTIPROCESSOR * properties.multi_processor_count
        shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
        self.tiles = Tiles(shared_bytes, properties.multi_processor_count)
        self.is_gpu = True
        self.compute = CudaStream(torch.cuda.default_stream(index))
        # Torch's own streams do not wait for the default one. A step may be waiting for a copy, so copies go first.
        self.copies = CudaStream(torch.cuda.Stream(index, priority=-1))
        self._capturing = torch.cuda.Stream(index)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.place)

    def memory(self, num_bytes: int) -> Tensor:
        memory = torch.zeros(num_bytes, dtype=torch.uint8, device=self.place)
        torch.cuda.synchronize(self.place)
        return memory

    def host_memory(self, num_bytes: int) -> Tensor:
        """Pinned in place, since torch's allocator would round the size up to a power of two."""
        mapping = map_memory(num_bytes)
        array = np.frombuffer(mapping, np.uint8)
        with torch.cuda.device(self.place):
            status = int(torch.cuda.cudart().cudaHostRegister(array.ctypes.data, num_bytes, _PORTABLE_AND_MAPPED))
        if status:
            raise KvtideError(
                f"cannot pin {format_size(num_bytes)} of host memory (CUDA error {status}); "
                "lower the memory tier's size= or --kv-overflow-bytes"
            )
        weakref.finalize(array, _unpin, self.place, array.ctypes.data, mapping).atexit = False
        return torch.from_numpy(array)

    def download(self, tensor: Tensor) -> Tensor:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return host.copy_(tensor, non_blocking=True)

    def capture(self, works: Sequence[Work]) -> list[Work]:
        graphs, memory = [torch.cuda.CUDAGraph() for _ in works], torch.cuda.graph_pool_handle()
        with torch.cuda.device(self.place), _no_collection():
            logged = time.monotonic()
            for done, (graph, work) in enumerate(zip(graphs, works, strict=True)):
                if time.monotonic() > logged + PROGRESS_SECONDS:
                    logger.warning("Capturing graphs: %d of %d are done", done, len(works))
                    logged = time.monotonic()
                torch.cuda.synchronize()
                with torch.cuda.stream(self._capturing):
                    work()  # a capture cannot load a kernel
                with torch.cuda.graph(graph, memory, self._capturing, capture_error_mode="thread_local"):
                    work()
        return [graph.replay for graph in graphs]

    def free_and_total_bytes(self) -> tuple[int, int]:
        gc.collect()  # a closed engine may still hold its pool
        torch.cuda.synchronize(self.place)
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.place)

    def peak_bytes(self, work: Work) -> int:
        """The most that `work` takes beyond what is held now."""
        self.free_and_total_bytes()
        torch.cuda.reset_peak_memory_stats(self.place)
        held = torch.cuda.memory_reserved(self.place)
        work()
        return torch.cuda.max_memory_reserved(self.place) - held


def _pinned(array: NDArray[Any]) -> Tensor:
    pinned = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu", pin_memory=True)
    pinned.numpy()[...] = array
    return pinned


@contextmanager
def _no_collection() -> Iterator[None]:
    """To free an old backend's graphs or pinned memory would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _unpin(place: torch.device, address: int, mapping: mmap.mmap) -> None:
    """Holds `mapping`, so that it outlives the last copy and its registration."""
    torch.cuda.synchronize(place)
    torch.cuda.cudart().cudaHostUnregister(address)

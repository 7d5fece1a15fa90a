"""A GPU that is not here. Its tensors have shapes but no contents, so a host that waited for a value would fail."""

from collections import Counter

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

from kvtide.backends.torch import kernels
from kvtide.backends.torch.backend import Options, TorchBackend
from kvtide.backends.torch.devices.base import Device, InlineStream
from kvtide.backends.torch.model import Model
from kvtide.backends.torch.startup.compiler import Compiler
from kvtide.backends.torch.tiles import Tiles
from kvtide.models.weights import load_weights
from tests.gpu.check.rig import RandomCheckpoint, make_pages, make_step

# That a program may have, on the least of the cards that run each architecture's code.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


class AbsentDriver:
    def __init__(self, capability=0):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def set_current_device(self, device):
        pass

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class HollowStream(InlineStream):
    def upload(self, array, into=None):
        return super().upload(array, into).to("meta")


class HollowDevice(Device):
    def __init__(self, capability):
        super().__init__()
        self.place, self.kernels, self.num_programs, self.is_gpu = torch.device("meta"), kernels, 1056, True
        self.compute = self.copies = HollowStream()
        self.tiles = Tiles(SHARED_BYTES[capability], 132)

    def memory(self, num_bytes):
        return torch.empty(num_bytes, dtype=torch.uint8, device="meta")

    def download(self, tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype)


class Recorder(Compiler):
    """Compiles nothing. Its `binaries` are what each variant was first launched with."""

    def job(self, variant, args, options):
        return lambda: (args, options)


def hollow_model(config, device, page_format="float16"):
    def hollow(matrix, role):
        return torch.empty(matrix.shape, dtype=torch.bfloat16, device="meta")

    weights = load_weights(RandomCheckpoint(is_hollow=True), config, hollow)
    return Model(config, weights, device, make_pages(config, page_format))


class _CountingOperations(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.__name__.partition(".")[0]
        is_on_device = any(isinstance(each, torch.Tensor) and each.is_meta for each in (*args, result))
        # Zeros stand for `empty` while launches are collected.
        self._counts[name] += is_on_device and not (
            func.is_view or "empty" in name or "zeros" in name or "view" in name
        )
        return result


def count_launches(config, device, context=2048):
    """Of one token's greedy step as a graph runs it: Triton's, and torch's operations and copies on the device."""
    counts, recorder, model = Counter(), Recorder(), hollow_model(config, device)
    with recorder.collecting(lambda variant: counts.update([variant.name])):
        backend = TorchBackend(model, context // 32, Options(graph_tokens=1))
        step = make_step([np.zeros(context)], [context - 1], [range(context)], num_logprobs=-1)
        counts.clear()
        with _CountingOperations(counts):
            backend.submit(step)
    recorder.close()
    return +counts

"""A device without a GPU on which kernels are chosen as on Hopper, and `portable/` then does their work."""

from functools import partial
from types import SimpleNamespace

from triton.runtime import driver
from triton.runtime.jit import JITFunction, KernelInterface

from kvtide.backends.torch import kernels, portable
from kvtide.backends.torch.startup.comparison import run_on_copies
from kvtide.backends.torch.startup.compiler import Compiler
from tests.gpu.hollow import AbsentDriver
from tests.gpu.late import LateDevice

_LAUNCHER = KernelInterface.__getitem__


class Uncompiled(Compiler):
    def job(self, variant, args, options):
        return lambda: SimpleNamespace(kernel=repr(variant).encode())


def understudy(monkeypatch):
    """Its `launched` has the variants that would have run."""
    device = LateDevice(late=())
    device.launched, device.num_programs = set(), 1056

    def launch(kernel, *args, grid, warmup, **options):
        if not warmup:
            device.launched.add(Compiler.variant_of(kernel, args, options))

    def call(name, *args, **options):
        if KernelInterface.__getitem__ is not _LAUNCHER:  # the start is only collecting
            return getattr(kernels, name)(*args, **options)
        run_on_copies(getattr(kernels, name), (args, options), to_host=True)
        return getattr(portable, name)(*args, **options)

    monkeypatch.setattr(driver, "_active", AbsentDriver(90))
    monkeypatch.setattr(JITFunction, "run", launch)
    device.kernels = SimpleNamespace(__all__=kernels.__all__, **{name: partial(call, name) for name in kernels.__all__})
    return device

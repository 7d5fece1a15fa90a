"""A device without a GPU, on which kernels are chosen as on a small Hopper and then not run."""

from functools import partial
from types import SimpleNamespace

from triton.runtime import driver
from triton.runtime.jit import JITFunction

from kvtide.backends.torch import kernels
from kvtide.backends.torch.startup.compiler import Compiler, ZeroedMemory
from tests.gpu.hollow import AbsentDriver
from tests.gpu.late import LateDevice


class Uncompiled(Compiler):
    def job(self, variant, args, options):
        return lambda: SimpleNamespace(kernel=repr(variant).encode())


def understudy(monkeypatch):
    """Its `launched` has the variants that would have run."""
    device = LateDevice(late=())
    device.launched, device.num_programs = set(), 16

    def launch(kernel, *args, grid, warmup, **options):
        if not warmup:
            device.launched.add(Compiler.variant_of(kernel, args, options))

    def call(name, *args, **options):
        with ZeroedMemory():
            return getattr(kernels, name)(*args, **options)

    monkeypatch.setattr(driver, "_active", AbsentDriver(90))
    monkeypatch.setattr(JITFunction, "run", launch)
    device.kernels = SimpleNamespace(__all__=kernels.__all__, **{name: partial(call, name) for name in kernels.__all__})
    return device

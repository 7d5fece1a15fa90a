"""Finds the kernels that some work would launch, and compiles them on all cores. Triton keeps the results on disk."""

import hashlib
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from subprocess import CalledProcessError
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from torch.overrides import TorchFunctionMode
from triton.runtime import OutOfResources, driver
from triton.runtime.jit import KernelInterface

from kvtide.backends.torch.assembler import explain_toolchain
from kvtide.backends.torch.devices.base import PROGRESS_SECONDS, Work
from kvtide.support import host
from kvtide.support.errors import KvtideError

_ZEROED: dict[object, Callable[..., Tensor]] = {
    torch.empty: torch.zeros,
    torch.empty_like: torch.zeros_like,
    Tensor.new_empty: Tensor.new_zeros,
}
_patching = threading.RLock()

logger = logging.getLogger(__name__)


class Variant(NamedTuple):
    """One binary. Triton compiles a kernel for its constants, its types, and which arguments are 1 or divide by 16."""

    kernel: Any
    specialization: tuple[Any, ...]
    options: str

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)


class ZeroedMemory(TorchFunctionMode):
    """Within it `empty` gives zeros, so that an output which no kernel wrote is harmless even as an index."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _ZEROED.get(func, func)(*args, **kwargs or {})


class Compiler:
    """Threads are enough: Triton's passes, LLVM, ptxas and the C compiler run without Python's lock."""

    def __init__(self) -> None:
        self.binaries: dict[Variant, Future[Any]] = {}
        self._threads = ThreadPoolExecutor(host.usable_threads(), "kvtide-compiler")

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    @contextmanager
    def collecting(self, note: Callable[[Variant], object] = id) -> Iterator[None]:
        """This thread's launches are skipped. Each is noted, and its variant begins to compile."""
        thread, launcher = threading.current_thread(), KernelInterface.__getitem__

        def collect(kernel: Any, grid: Any, *args: Any, **options: Any) -> None:
            note(variant := self.variant_of(kernel, args, options))
            if variant not in self.binaries:
                self.binaries[variant] = self._threads.submit(self.job(variant, args, options))

        def choose(kernel: Any, grid: Any) -> Any:
            return partial(collect, kernel, grid) if threading.current_thread() is thread else launcher(kernel, grid)

        # Triton's own hook for this fails on constants that are not JSON.
        with _patching, patch.object(KernelInterface, "__getitem__", choose), ZeroedMemory():
            yield

    def wait(self, what: str) -> None:
        """Silent if all were on disk."""
        total = len(self.binaries)
        while pending := wait(self.binaries.values(), PROGRESS_SECONDS).not_done:
            logger.warning("Compiling %s, this once: %d of %d are done", what, total - len(pending), total)

    def digest(self, variant: Variant) -> str:
        """Of the machine code. Refuses a variant that did not compile or load."""
        if error := self.binaries[variant].exception():
            raise KvtideError(f"the GPU kernel {variant.name} {_explain(error)}") from error
        return hashlib.sha256(self.binaries[variant].result().kernel).hexdigest()

    @staticmethod
    def variant_of(kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Variant:
        *_, bind = kernel.device_caches[driver.active.get_current_device()]
        _, specialization, rest = bind(*args, **options)
        return Variant(kernel, tuple(specialization), str(rest))

    def job(self, variant: Variant, args: tuple[Any, ...], options: dict[str, Any]) -> Callable[[], Any]:
        index = driver.active.get_current_device()

        def build() -> Any:
            driver.active.set_current_device(index)
            binary = variant.kernel.run(*args, grid=None, warmup=True, **options)
            binary[1, 1, 1]  # loads it, and builds its launcher
            return binary

        return build


def precompile(work: Work, what: str) -> None:
    """Run `work` without its launches, and compile those. One that fails to compile does so again when launched."""
    compiler = Compiler()
    try:
        with compiler.collecting():
            work()
        compiler.wait(what)
    finally:
        compiler.close()


def _explain(error: BaseException) -> str:
    cache = triton.knobs.cache.dir
    if isinstance(error, OutOfResources):
        lack = f"{error.required:,} of {error.name}, but this card has {error.limit:,}"
        return f"needs {lack}; use another card or --backend cpu"
    if isinstance(error, OSError | CalledProcessError) or "C compiler" in str(error):
        return explain_toolchain(error)
    if "out of memory" in str(error):
        return "cannot be loaded, since the GPU's memory is full; stop what else uses it, or use a smaller model"
    return (
        f"failed to compile or load with Triton {triton.__version__} ({_cause(error)}); "
        f"delete {cache} in case it is damaged, or try another release of Triton, or use --backend cpu"
    )


def _cause(error: BaseException) -> str:
    """Triton wraps it in an excerpt of each calling kernel's source, or in the assembler's whole output."""
    while error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(getattr(error, "error_message", None) or error).splitlines() if line.strip()]
    of_assembler = [line for line in lines if line.startswith("ptxas")]
    return next(iter(of_assembler or lines), type(error).__name__)

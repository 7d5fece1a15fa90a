"""Programmatic dependent launch: from Hopper on, a kernel starts while the one before it ends.

Such a kernel is launched with `launch_pdl=is_hopper()`, and every program calls `follow` or `wait` before it reads or
writes anything. One that left early could let a later kernel overtake an earlier one.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import cache

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

_IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


def is_hopper() -> bool:
    """Or newer: whether the current card chains launches, and has the tensor memory accelerator (TMA)."""
    return _IS_COMPILED.value and _is_hopper(triton.runtime.driver.active.get_current_device())


@cache
def _is_hopper(_device: int) -> bool:
    return bool(cuda_capability_geq(9))


@triton.jit
def follow():
    """For a short kernel: the next one may start as soon as this one runs."""
    wait()
    release()


@triton.jit
def wait():
    """Until the kernels before this one have ended, and their results can be read."""
    if _IS_COMPILED and cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def release():
    """Let the next kernel start. If that came early in a long kernel, its programs would crowd into the gaps."""
    if _IS_COMPILED and cuda_capability_geq(9):
        gdc_launch_dependents()

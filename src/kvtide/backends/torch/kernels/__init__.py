"""The Triton kernels. `portable/` has the same functions for a CPU, and says what each does."""

from triton import knobs

from kvtide.backends.torch.assembler import select_assembler
from kvtide.backends.torch.kernels.attention import attend
from kvtide.backends.torch.kernels.gather import copy, move_rows
from kvtide.backends.torch.kernels.mixture import experts, route
from kvtide.backends.torch.kernels.products import look_up, multiply
from kvtide.backends.torch.kernels.recurrence import convolve, scan
from kvtide.backends.torch.kernels.squeeze import expand, squeeze

__all__ = [
    "attend",
    "convolve",
    "copy",
    "expand",
    "experts",
    "look_up",
    "move_rows",
    "multiply",
    "route",
    "scan",
    "squeeze",
]

# Kernels are compiled at their first launch, so none can come before this.
if not knobs.runtime.interpret:
    select_assembler()

"""The Triton kernels. `portable/` has the same functions for a CPU, and says what each does."""

from triton import knobs

from kvtide.backends.torch.assembler import select_assembler
from kvtide.backends.torch.kernels.attention.launch import attend
from kvtide.backends.torch.kernels.gather import copy
from kvtide.backends.torch.kernels.products import multiply
from kvtide.backends.torch.kernels.products.mixture import experts, route
from kvtide.backends.torch.kernels.products.packed import look_up
from kvtide.backends.torch.kernels.recurrence import convolve, scan
from kvtide.backends.torch.kernels.repacking import repack
from kvtide.backends.torch.kernels.rows import add, gate, normalize, score, turns
from kvtide.backends.torch.kernels.sampling import sample, take_drawn
from kvtide.backends.torch.kernels.squeeze import expand, squeeze

__all__ = [
    "add",
    "attend",
    "convolve",
    "copy",
    "expand",
    "experts",
    "gate",
    "look_up",
    "multiply",
    "normalize",
    "repack",
    "route",
    "sample",
    "scan",
    "score",
    "squeeze",
    "take_drawn",
    "turns",
]

# Kernels are compiled at their first launch, so none can come before this.
if not knobs.runtime.interpret:
    select_assembler()

"""The kernels in plain operations, for a CPU. `kernels/` has the same functions in Triton."""

from kvtide.backends.torch.portable.attention import attend
from kvtide.backends.torch.portable.copies import copy, expand, move_rows, squeeze
from kvtide.backends.torch.portable.mixture import experts, route
from kvtide.backends.torch.portable.products import look_up, multiply
from kvtide.backends.torch.portable.recurrence import convolve, scan
from kvtide.backends.torch.portable.rows import add, gate, normalize, score, turns

__all__ = [
    "add",
    "attend",
    "convolve",
    "copy",
    "expand",
    "experts",
    "gate",
    "look_up",
    "move_rows",
    "multiply",
    "normalize",
    "route",
    "scan",
    "score",
    "squeeze",
    "turns",
]

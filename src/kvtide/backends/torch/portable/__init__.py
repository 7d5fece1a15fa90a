"""The kernels in plain operations, for a CPU. `kernels/` has the same functions in Triton."""

from kvtide.backends.torch.portable.attention import attend
from kvtide.backends.torch.portable.copies import copy, expand, repack, squeeze
from kvtide.backends.torch.portable.mixture import experts, route
from kvtide.backends.torch.portable.products import look_up, multiply
from kvtide.backends.torch.portable.recurrence import convolve, scan
from kvtide.backends.torch.portable.rows import add, gate, normalize, score, turns
from kvtide.backends.torch.portable.sampling import sample, take_drawn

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

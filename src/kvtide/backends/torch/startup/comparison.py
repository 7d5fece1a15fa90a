"""Runs a call through the kernels, and through `portable/` on copies of its operands, and compares what came of it.

Floats must be close, and integers equal, unless the call codes numbers in them.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Of errors relative to a number's size plus the usual size in its row, so that an outlier hides nothing.
ROW_ERROR = 0.04  # their root mean square: ten times what bfloat16 rounds by
WORST_ERROR = 0.5
WRONG_BYTES = 0.02  # of those written: a number half way between two codes may get either
_OUTLIER = 16  # times the mean
_FLOOR = 1e-4  # a sure token's logprob is next to 0, by cancellation
_NUMBERS_AT_ONCE = 2**22


def find_difference(kernel: Callable[..., Any], twin: Callable[..., Any], args: Any, options: Any) -> tuple[Any, str]:
    """The kernel's result, and how it differs from the twin's, or else ""."""
    try:
        copies, expected = run_on_copies(twin, (args, options), to_host=False)
    except (TypeError, RuntimeError):  # it reads its operands with NumPy, or the card has no room for them
        copies = None
    if copies is None:
        copies, expected = run_on_copies(twin, (args, options), to_host=True)
    # An operand that the twin leaves alone is an input, or the kernel's scratch.
    written = [
        (own, other.to(own.device), own.clone())
        for own, other in zip(_tensors((args, options)), _tensors(copies), strict=True)
        if not torch.equal(_bits(own.to(other.device)), _bits(other))
    ]
    del copies
    result = kernel(*args, **options)
    found, wanted = _tensors(result), _tensors(expected)
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in wanted]:
        return result, "its results have other shapes or types"
    rounds = getattr(twin, "rounds_bytes", False) or any(x.is_floating_point() for x in found)
    before = {id(own): old for own, _, old in written}
    results = [(own, other.to(own.device), before.get(id(own))) for own, other in zip(found, wanted, strict=True)]
    for own, other, old in [*results, *written]:
        if own.is_floating_point():
            difference = _compare_floats(own, other, old)
        elif rounds and old is not None:
            difference = _compare_coded(own, other, old)
        else:
            difference = f"{count:,} integers differ" if (count := int((own != other).count_nonzero())) else ""
        if difference:
            return result, difference
    return result, ""


def run_on_copies(twin: Callable[..., Any], operands: Any, *, to_host: bool) -> tuple[Any, Any]:
    """The copies, and the result. Views of one storage stay so."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copied(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if (key := storage.data_ptr()) not in storages:
            storages[key] = storage.cpu() if to_host and not tensor.is_cpu else storage.clone()
        view = torch.empty(0, dtype=tensor.dtype, device=storages[key].device)
        return view.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())

    args, options = copies = _mapped(copied, operands)
    return copies, twin(*args, **options)


def _mapped(change: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([_mapped(change, part) for part in tree])
    if isinstance(tree, dict):
        return {name: _mapped(change, part) for name, part in tree.items()}
    if type(tree).__module__.startswith("kvtide.backends.torch") and hasattr(tree, "__dict__"):
        tree = copy.copy(tree)
        vars(tree).update(_mapped(change, vars(tree)))
    return tree


def _tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _mapped(found.append, tree)
    return found


def _bits(tensor: Tensor) -> Tensor:
    """So that NaN equals itself."""
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


def _compare_floats(own: Tensor, other: Tensor, old: Tensor | None) -> str:
    """Where the reference is NaN, anything is right. A sum in place may err as its largest term does."""
    if not own.numel():
        return ""
    size = max(1, _NUMBERS_AT_ONCE * len(own) // own.numel()) if own.dim() > 1 else own.numel()
    worst = worst_row = 0.0
    for pieces in zip(*(_rows(x).split(size) for x in (own, other, other if old is None else old)), strict=True):
        found, wanted, former = (x.float() for x in pieces)
        sizes = wanted.abs().nan_to_num_(0, 0)
        usual = sizes.clamp(max=_OUTLIER * sizes.mean(dim=1, keepdim=True)).mean(dim=1, keepdim=True)
        scale = usual + usual.mean() / _OUTLIER + _FLOOR
        errors = (found - wanted).abs_() / (torch.maximum(sizes, former.abs().nan_to_num_(0, 0)) + scale)
        errors = errors.nan_to_num_(torch.inf, torch.inf).masked_fill_((found == wanted) | wanted.isnan(), 0)
        worst, worst_row = max(worst, float(errors.max())), max(worst_row, float(errors.square().mean(1).max()) ** 0.5)
    is_wrong = worst > WORST_ERROR or worst_row > ROW_ERROR
    return f"a row is off by {worst_row:.0%}, and a number by {worst:.0%}" if is_wrong else ""


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(1) if tensor.dim() > 1 else tensor.reshape(1, -1)


def _compare_coded(own: Tensor, other: Tensor, old: Tensor) -> str:
    """The pool has no type: its words hold codes, or two numbers of float16, or one of float32."""
    words = [x.contiguous().view(-1).view(torch.int32) for x in (own, other, old)]
    is_written = (words[0] != words[2]) | (words[1] != words[2])
    found, wanted = (x[is_written] for x in words[:2])
    is_right = found.view(torch.uint8) == wanted.view(torch.uint8)
    for dtype in (torch.float16, torch.float32):
        is_close = found.view(dtype).float().isclose(wanted.view(dtype).float(), rtol=2**-6, atol=0)
        is_right |= is_close.repeat_interleave(dtype.itemsize)
    share = 1 - float(is_right.float().mean())
    return f"{share:.1%} of the bytes that it stores differ" if share > WRONG_BYTES else ""

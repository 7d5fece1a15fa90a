"""Runs a call through the kernels, and through `portable/` on copies of its operands, and compares what came of it.

Floats must be close, and integers equal, unless the call codes numbers in them. Some models magnify any rounding:
with huge keys, the last bit of one can move a query's attention. So floats may also differ as much as the twin's own do
when its input is nudged by a rounding error.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Of errors relative to a number's size plus the usual size in its row, so that an outlier hides nothing.
ROW_ERROR = 0.04  # their root mean square: ten times what bfloat16 rounds by
NUMBER_ERROR = 0.5
WRONG_BYTES = 0.02  # of those written: a number half way between two codes may get either
_NUDGE = 2**-10
_OUTLIER = 16  # times the mean
_FLOOR = 1e-4  # a sure token's logprob is next to 0, by cancellation
_NUMBERS_AT_ONCE = 2**22


class _Errors(NamedTuple):
    row: float = ROW_ERROR
    number: float = NUMBER_ERROR

    def exceed(self, other: "_Errors") -> bool:
        is_larger = self.row > max(other.row, ROW_ERROR) or self.number > max(other.number, NUMBER_ERROR)
        return is_larger or self.number == torch.inf


def find_difference(kernel: Callable[..., Any], twin: Callable[..., Any], args: Any, options: Any) -> tuple[Any, str]:
    """The kernel's result, and how it differs from the twin's, or else ""."""
    operands = args, options
    copies, expected = _run_twin(twin, operands)
    # An operand that the twin leaves alone is an input, or the kernel's scratch.
    before = {
        id(own): own.clone()
        for own, other in zip(_tensors(operands), _tensors(copies), strict=True)
        if not torch.equal(_bits(own.to(other.device)), _bits(other))
    }
    is_written = [id(own) in before for own in _tensors(operands)]

    def outcome(operands: Any, result: Any) -> list[Tensor]:
        return [*_tensors(result), *compress(_tensors(operands), is_written)]

    wanted = outcome(copies, expected)
    del copies
    result = kernel(*args, **options)
    found = outcome(operands, result)
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in wanted]:
        return result, "its results have other shapes or types"

    @cache
    def nudged() -> list[Tensor]:
        (first, *rest), options = _mapped(lambda x: before.get(id(x), x), operands)
        return outcome(*_run_twin(twin, ((_nudge(first), *rest), options)))

    rounds = getattr(twin, "rounds_bytes", False) or any(x.is_floating_point() for x in _tensors(result))
    for index, own in enumerate(found):
        other, old = wanted[index].to(own.device), before.get(id(own))
        if own.is_floating_point():
            errors = _errors(own, other, old)
            if errors.exceed(_Errors()) and errors.exceed(_errors(nudged()[index].to(own.device), other, old)):
                return result, f"a row is off by {errors.row:.0%}, and a number by {errors.number:.0%}"
        elif rounds and old is not None:
            if (share := _wrong_bytes(own, other, old)) > WRONG_BYTES:
                return result, f"{share:.1%} of the bytes that it stores differ"
        elif count := int((own != other).count_nonzero()):
            return result, f"{count:,} integers differ"
    return result, ""


def _run_twin(twin: Callable[..., Any], operands: Any) -> tuple[Any, Any]:
    with suppress(TypeError, RuntimeError):  # it reads its operands with NumPy, or the card has no room for them
        return _run_on_copies(twin, operands, to_host=False)
    return _run_on_copies(twin, operands, to_host=True)


def _nudge(x: Any) -> Any:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return x
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x.device)
    return (x * (1 + _NUDGE * noise)).to(x.dtype)


def _run_on_copies(twin: Callable[..., Any], operands: Any, *, to_host: bool) -> tuple[Any, Any]:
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


def _errors(own: Tensor, other: Tensor, old: Tensor | None) -> _Errors:
    """Where the reference is NaN, anything is right. A sum in place may err as its largest term does."""
    if not own.numel():
        return _Errors(0, 0)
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
    return _Errors(worst_row, worst)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(1) if tensor.dim() > 1 else tensor.reshape(1, -1)


def _wrong_bytes(own: Tensor, other: Tensor, old: Tensor) -> float:
    """The pool has no type: its words hold codes, or two numbers of float16, or one of float32."""
    words = [x.contiguous().view(-1).view(torch.int32) for x in (own, other, old)]
    is_written = (words[0] != words[2]) | (words[1] != words[2])
    found, wanted = (x[is_written] for x in words[:2])
    is_right = found.view(torch.uint8) == wanted.view(torch.uint8)
    for dtype in (torch.float16, torch.float32):
        is_close = found.view(dtype).float().isclose(wanted.view(dtype).float(), rtol=2**-6, atol=0)
        is_right |= is_close.repeat_interleave(dtype.itemsize)
    return 1 - float(is_right.float().mean())

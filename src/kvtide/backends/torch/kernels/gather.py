"""Copies of scattered blocks and pages. Either side may be pinned host memory, which a GPU reaches directly."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

SPAN = tl.constexpr(4096)  # words that a program has in flight
# These keep half a MiB in flight, which fills a PCIe link, and leave most of the device to the step beside them.
_PROGRAMS_OVER_THE_BUS = 32
_PROGRAMS_ON_THE_DEVICE = 1024


def copy(source: Tensor, sources: Tensor, target: Tensor, targets: Tensor) -> None:
    source, target = source.view(torch.int32), target.view(torch.int32)
    width = source.shape[1]
    limit = _PROGRAMS_ON_THE_DEVICE if source.device == target.device else _PROGRAMS_OVER_THE_BUS
    num_spans = len(sources) * triton.cdiv(width, SPAN.value)
    strides = source.stride(0), target.stride(0)
    _copy[(min(num_spans, limit),)](source, sources, target, targets, *strides, width, num_spans, num_warps=8)


@triton.jit(do_not_specialize=["num_spans"])
def _copy(source, sources, target, targets, source_stride, target_stride, width, num_spans):
    spans_per_row = tl.cdiv(width, SPAN)
    for span in range(tl.program_id(0), num_spans, tl.num_programs(0)):
        row, columns = span // spans_per_row, span % spans_per_row * SPAN + tl.arange(0, SPAN)
        words = tl.load(source + tl.load(sources + row) * source_stride + columns, mask=columns < width)
        tl.store(target + tl.load(targets + row) * target_stride + columns, words, mask=columns < width)

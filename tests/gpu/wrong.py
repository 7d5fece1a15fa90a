"""A kernel with a fault, for the check at the start to find."""

import triton
import triton.language as tl


def copy_too_little(source, sources, target, targets):
    grid = len(sources), triton.cdiv(source.shape[1], 1024)
    _copy_too_little[grid](source, sources, target, targets, source.stride(0), target.stride(0), source.shape[1])


@triton.jit
def _copy_too_little(source, sources, target, targets, source_stride, target_stride, width):
    row, columns = tl.program_id(0), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    found = tl.load(source + tl.load(sources + row) * source_stride + columns, mask=columns < width)
    tl.store(target + tl.load(targets + row) * target_stride + columns, found, mask=columns < width - 4)

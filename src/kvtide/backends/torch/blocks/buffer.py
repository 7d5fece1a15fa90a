"""Room for blocks outside the pool: in pinned host memory, or squeezed on the device."""

import math
import threading
from collections import deque
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvtide.backends.torch.devices.base import Device, Work
from kvtide.backends.torch.portable.copies import squeezed_channel_bytes
from kvtide.contract.layout import CacheLayout


class Form(NamedTuple):
    """How a buffer keeps what lies at the start of a block."""

    num_bytes: int  # in the block
    kept_bytes: int
    num_layers: int = 1  # in which it comes back. With several, it fits one slot
    head_dim: int | None = None  # if it is squeezed


def form_of(layout: CacheLayout, part: int, bits: int | None) -> Form:
    """State is never squeezed. Only the first group's blocks, which are most of a long prefix, come back by layer."""
    num_bytes = 2 * math.prod(layout.shape_of(part))
    if part >= len(layout.groups):
        return Form(num_bytes, num_bytes)
    own = layout.groups[part].layout
    form = Form(num_bytes, num_bytes, 1 if part else own.num_layers)
    if not bits:
        return form
    num_channels = 2 * own.num_layers * own.num_kv_heads * own.head_dim
    return form._replace(kept_bytes=num_channels * squeezed_channel_bytes(bits), head_dim=own.head_dim)


def slot_bytes(layout: CacheLayout, bits: int | None) -> int:
    if not bits:
        return layout.block_bytes
    return max(form_of(layout, group, bits).kept_bytes for group in range(len(layout.groups)))


class BlockBuffer:
    """A slot holds a block of any group. With `bits`, 16-bit pages are kept in that many, and state takes several."""

    def __init__(
        self,
        device: Device,
        layout: CacheLayout,
        num_slots: int,
        *,
        is_on_device: bool = False,
        bits: int | None = None,
        gap: int = 0,
    ) -> None:
        """`gap` is the bytes before each slot."""
        allocate = device.memory if is_on_device else device.host_memory
        self._kernels, self._bits, self._lock = device.kernels, bits, threading.Lock()
        self.forms = [form_of(layout, part, bits) for part in range(len(layout.groups) + layout.state.num_blocks)]
        self.slot_bytes = slot_bytes(layout, bits)
        self.memory = allocate(num_slots * (gap + self.slot_bytes)).view(num_slots, -1)
        self.slots = self.memory[:, gap:]
        self.vacant = deque(range(num_slots))  # a finalizer may add to it at any time, so without the lock

    def take(self, form: Form) -> "Lease | None":
        count = -(-form.kept_bytes // self.slot_bytes)
        with self._lock:
            return Lease(self, form, [self.vacant.pop() for _ in range(count)]) if count <= len(self.vacant) else None

    def put(self, form: Form, region: Tensor, blocks: Tensor, slots: list[Tensor]) -> list[Work]:
        """The copies of these rows of `region`. `slots` has the first slot of each, then the second, and so on."""
        kernels, pieces = self._kernels, self._pieces(form, region, slots)
        copy = partial(kernels.squeeze, head_dim=form.head_dim, bits=self._bits) if form.head_dim else kernels.copy
        return [partial(copy, wide, blocks, kept, own) for wide, kept, own in pieces]

    def fetch(self, form: Form, region: Tensor, blocks: Tensor, slots: list[Tensor], layer: int) -> list[Work]:
        """The inverse of `put`, for one of the form's layers."""
        kernels, pieces = self._kernels, self._pieces(form, region, slots)
        copy = partial(kernels.expand, head_dim=form.head_dim, bits=self._bits) if form.head_dim else kernels.copy

        def part(rows: Tensor) -> Tensor:
            return rows.view(len(rows), form.num_layers, -1)[:, layer]

        return [partial(copy, part(kept), own, part(wide), blocks) for wide, kept, own in pieces]

    def _pieces(self, form: Form, region: Tensor, slots: list[Tensor]) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Columns of the region, the columns of a slot that they take, and which slots."""
        wide = region[:, : form.num_bytes]
        if len(slots) == 1:
            return [(wide, self.slots[:, : form.kept_bytes], slots[0])]
        runs = torch.split(wide, self.slot_bytes, dim=1)
        return [(run, self.slots[:, : run.shape[1]], own) for run, own in zip(runs, slots, strict=True)]


class Lease:
    """The slots of one block. They are vacant again once nothing refers to this."""

    __slots__ = ("buffer", "form", "slots")

    def __init__(self, buffer: BlockBuffer, form: Form, slots: list[int]) -> None:
        self.buffer, self.form, self.slots = buffer, form, slots

    def __del__(self) -> None:
        self.buffer.vacant.extend(self.slots)

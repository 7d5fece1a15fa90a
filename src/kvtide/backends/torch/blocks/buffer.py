"""Room for blocks outside the pool: in pinned host memory, or squeezed on the device."""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvtide.backends.torch.devices.base import Device
from kvtide.backends.torch.heads import Shape
from kvtide.backends.torch.portable import squeezed_channel_bytes

Copy = Callable[[Tensor, Tensor, Tensor, Tensor], None]  # as `portable.copy`


def slot_bytes(shape: Shape, bits: int | None) -> int:
    page_bytes = 2 * shape.head_dim * squeezed_channel_bytes(bits) if bits else shape.page_bytes
    return shape.num_layers * shape.num_kv_heads * page_bytes


class BlockBuffer:
    """Slots of one block each, layer-major like the pool's. With `bits`, 16-bit pages are kept in that many."""

    def __init__(
        self, device: Device, shape: Shape, num_slots: int, *, is_on_device: bool = False, bits: int | None = None
    ) -> None:
        allocate, kernels = device.memory if is_on_device else device.host_memory, device.kernels
        self.slots = allocate(num_slots * slot_bytes(shape, bits)).view(num_slots, -1)
        self.put: Copy = partial(kernels.squeeze, shape=shape, bits=bits) if bits else kernels.copy
        self.fetch: Copy = partial(kernels.expand, shape=shape, bits=bits) if bits else kernels.copy
        self.vacant = deque(range(num_slots))  # its ends are safe from any thread, and from a finalizer

    def take(self) -> "Slot | None":
        try:
            return Slot(self, self.vacant.pop())
        except IndexError:
            return None


class Slot:
    """Vacant again once nothing refers to it."""

    __slots__ = ("buffer", "index")

    def __init__(self, buffer: BlockBuffer, index: int) -> None:
        self.buffer, self.index = buffer, index

    def __del__(self) -> None:
        self.buffer.vacant.append(self.index)

    @property
    def host_bytes(self) -> NDArray[np.uint8]:
        return self.buffer.slots[self.index].numpy()

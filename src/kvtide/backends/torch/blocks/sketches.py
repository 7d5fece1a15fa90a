"""The sketches of the first group's blocks, on the device, and which of them are up to date."""

import numpy as np
import torch
from torch import Tensor

from kvtide.backends.torch.devices.base import Device
from kvtide.backends.torch.operands import SKETCH_WORDS, Heads
from kvtide.contract.pages import Integers
from kvtide.contract.step import Ints


class SketchStore:
    """A block is sketched in the first step that may skip it, so prompts and plain requests do no work for this."""

    def __init__(self, device: Device, heads: Heads, num_blocks: int) -> None:
        shape = heads.shape
        sizes = heads.pages.layout.num_layers, shape.num_kv_heads, shape.halves, SKETCH_WORDS, shape.head_dim
        memory = device.memory(4 * num_blocks * int(np.prod(sizes)))
        self.words: Tensor = memory.view(torch.int32).view(num_blocks, *sizes)
        self.is_current = np.zeros(num_blocks, bool)

    def stale(self, tables: Ints, entries: Ints, written: Integers) -> Ints:
        """Among these entries, one for each block that lacks its sketch, or will once `written` are."""
        self.is_current[written] = False
        entries = entries[~self.is_current[tables[entries]]]
        firsts: Ints = entries[np.unique(tables[entries], return_index=True)[1]]
        return firsts

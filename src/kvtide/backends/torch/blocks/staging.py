"""Pinned memory for blocks on their way between the pool and whatever the host reads and writes itself."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from kvtide.backends.torch.blocks.buffer import BlockBuffer, Form, Lease
from kvtide.backends.torch.devices.base import Device, Event
from kvtide.contract.blocks import HEADROOM
from kvtide.contract.layout import CacheLayout
from kvtide.contract.pages import Halves

STAGING_BYTES = 384 * 2**20  # for the batches of all readers, those that wait to be sent, and those on the bus
_GAP = 256  # holds the headroom, and keeps each block aligned to the bus's largest reads


class Staging:
    """Any thread may use it. A slot is vacant once nothing refers to its lease and no copy reads it."""

    def __init__(self, device: Device, layout: CacheLayout, most: int, send: Callable[[], None]) -> None:
        """`send` starts the copies that have been put off."""
        num_slots = max(2, min(STAGING_BYTES // layout.block_bytes, most))
        self.buffer = BlockBuffer(device, layout, num_slots, gap=_GAP)
        self._host = self.buffer.memory.numpy()  # each operation of torch's would let go of the GIL, and queue for it
        self._address = self._host.ctypes.data + _GAP
        self._whole = Form(layout.block_bytes, layout.block_bytes)
        self._send, self._lock = send, threading.Lock()
        self._lendable = num_slots * 3 // 4  # a borrower may hang in a tier, so some slots are never lent
        self._lent: dict[int, Lease] = {}  # by the address of its block
        self._in_flight: deque[tuple[Event, list[Lease]]] = deque()

    def take(self) -> Lease:
        while not (lease := self.buffer.take(self._whole)):
            if not self._free_oldest():
                self._send()
                time.sleep(0)  # other threads may be filling all slots
        return lease

    def halves(self, lease: Lease) -> Halves:
        return self._host[lease.slots[0], _GAP:].view(np.float16)

    def holding(self, contents: Halves) -> Lease:
        """A slot that begins with these: the lent one in which they lie, or one with a copy."""
        lease = self._lent.get(contents.ctypes.data) if contents.flags.c_contiguous else None
        if not lease:
            lease = self.take()
            self.halves(lease)[: contents.size].reshape(contents.shape)[:] = contents
        return lease

    @contextmanager
    def lend(self, count: int) -> Iterator[list[memoryview]]:
        """As `BlockStore.staging`."""
        with self._lock:
            count = min(count, self._lendable)
            self._lendable -= count
        leases = {}
        try:
            for _ in range(count):
                lease = self.take()
                leases[self._address + lease.slots[0] * self._host.shape[1]] = lease
            self._lent.update(leases)
            yield [self._host[lease.slots[0], _GAP - HEADROOM :].data for lease in leases.values()]
        finally:
            with self._lock:
                self._lendable += count
                for address in leases:
                    self._lent.pop(address, None)

    def keep_until(self, end: Event, leases: list[Lease]) -> None:
        """A copy reads these slots."""
        self._in_flight.append((end, leases))

    def _free_oldest(self) -> bool:
        try:
            end, _ = self._in_flight.popleft()
        except IndexError:
            return False
        end.synchronize()
        return True

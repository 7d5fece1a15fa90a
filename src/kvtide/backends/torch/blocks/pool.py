"""The pool on the device, and the order of all that touches it.

Steps and moves run on the compute stream. Blocks leave and arrive on the copy stream, in batches that are sent before
the next computation. No caller waits for a copy unless it needs the bytes. For each block:

    this             waits for
    a departure      the last computation that wrote the block
    an arrival       the last computation that used it
    a computation    its arrival, layer by layer if it can; and its departure, if it writes the block

Copies are in order among themselves, as are computations.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvtide.backends.torch.blocks.buffer import BlockBuffer, Slot
from kvtide.backends.torch.blocks.fences import Fence
from kvtide.backends.torch.devices.base import Device, Event, Work
from kvtide.backends.torch.heads import Heads
from kvtide.backends.torch.model import AroundLayer
from kvtide.contract.blocks import SavedBlock, Saver
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.pages import Integers
from kvtide.contract.step import Longs

STAGING_BYTES = 256 * 2**20  # pinned, for blocks on their way from and to tiers that the host reads
DEPARTURES_AT_ONCE = 16
MOVES_AT_ONCE = 2**15


class Pool:
    """The device holds `num_blocks`, and then buffers for two layers of the overflow.

    To callers, the blocks from `num_blocks` on are those of the overflow, in pinned host memory.
    """

    def __init__(self, device: Device, heads: Heads, num_blocks: int, num_overflow: int) -> None:
        self.device, self.heads, self.layout = device, heads, heads.pages.layout
        self.num_blocks = num_blocks
        self.savers: dict[int, Saver] = {}
        layout = self.layout
        self.block_pages = layout.num_layers * layout.num_kv_heads
        self.first_buffered = num_blocks * self.block_pages
        num_pages = self.first_buffered + 2 * num_overflow * layout.num_kv_heads
        self.pages = device.memory(num_pages * layout.page_bytes).view(num_pages, -1)
        self.storage = self.pages[: self.first_buffered].view(num_blocks, -1)
        self.overflow = self.storage[:0]
        if num_overflow:
            self.overflow = device.host_memory(num_overflow * layout.block_bytes).view(num_overflow, -1)
        num_staged = min(max(2, STAGING_BYTES // layout.block_bytes), num_blocks + num_overflow)
        self._staging = BlockBuffer(device, heads.shape, num_staged)

        self.lock = threading.RLock()
        self.computing, self.copying = Fence(device.compute), Fence(device.copies)
        self._used, self._written, self._arrived, self._departed = np.zeros((4, num_blocks + num_overflow), np.int64)
        self._departures: list[tuple[int, Slot]] = []
        self._arrivals: dict[int, Slot] = {}
        self._in_flight: deque[tuple[int, list[Slot]]] = deque()  # staged slots, which the host must not refill yet

    # For the engine's thread.

    def compute(self, work: Work, reads: Integers, writes: Integers) -> Event:
        """Submit work that uses these blocks, and return its end."""
        return self.compute_by_layer(lambda _: work(), reads, writes, may_stream=False)

    def compute_by_layer(
        self, work: Callable[[AroundLayer | None], object], reads: Integers, writes: Integers, *, may_stream: bool
    ) -> Event:
        """If blocks are still arriving, `work` must touch each layer's pages only within what it is given."""
        with self.lock:
            self._send()
            self.copying.hold(self.computing, self._departed[writes].max(initial=0))
            last = max(self._arrived[reads].max(initial=0), self._arrived[writes].max(initial=0))
            is_streaming = may_stream and self.copying.pending(last) is not None
            if not is_streaming:
                self.copying.hold(self.computing, last)
        self.device.compute.submit(partial(work, partial(self._await_layer, last) if is_streaming else None))
        with self.lock:
            self._used[reads] = self._used[writes] = self._written[writes] = self.computing.mark()
        return self.device.compute.record()

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        for wave in self._waves(copies):
            sources, targets = np.array(wave, np.int64).T
            (source, first_source), (target, first_target) = self._region(sources[0]), self._region(targets[0])
            rows = (
                self.device.compute.upload(sources - first_source),
                self.device.compute.upload(targets - first_target),
            )
            self.compute(partial(self.device.kernels.copy, source, rows[0], target, rows[1]), sources, targets)

    def move_rows(self, sources: Longs, targets: Longs) -> None:
        for start in range(0, len(sources), MOVES_AT_ONCE):
            addresses = [each[start : start + MOVES_AT_ONCE] for each in (sources, targets)]
            reads, writes = (each // (BLOCK_TOKENS * self.block_pages) for each in addresses)
            uploaded = map(self.device.compute.upload, addresses)
            self.compute(partial(self.device.kernels.move_rows, self.pages, *uploaded, self.heads), reads, writes)

    # For any thread.

    def save_block(self, buffer: BlockBuffer, block: int) -> SavedBlock | None:
        """A Saver, once it is given its buffer."""
        if not (slot := buffer.take()):
            return None
        self._depart(block, slot)
        return SavedBlock(buffer.slots.shape[1], partial(self._arrive, slot=slot))

    def read_block(self, block: int) -> NDArray[np.float16]:
        slot = self._take_staged()
        with self.lock:
            self._depart(block, slot)
            self._send_departures()  # arrivals stay, to go layer by layer with those that are still to come
            event = self.copying.pending(self._departed[block])
        if event:
            event.synchronize()
        return slot.host_bytes.view(np.float16).reshape(self.layout.shape).copy()

    def write_block(self, block: int, contents: NDArray[np.float16]) -> None:
        slot = self._take_staged()
        slot.host_bytes.view(np.float16).reshape(self.layout.shape)[:] = contents
        self._arrive(block, slot)

    def drain(self) -> None:
        """Wait for all that was asked for."""
        with self.lock:
            self._send()
        self.device.copies.record().synchronize()
        self.device.compute.record().synchronize()

    def _depart(self, block: int, slot: Slot) -> None:
        """Have the slot get what the block holds now."""
        with self.lock:
            if block in self._arrivals:
                self._send()
            self._departures.append((block, slot))
            if len(self._departures) == DEPARTURES_AT_ONCE:
                self._send_departures()

    def _arrive(self, block: int, slot: Slot) -> None:
        with self.lock:
            self._arrivals[block] = slot

    def _send(self) -> None:
        self._send_departures()  # first: an arrival may overwrite a block that departs, or come from its slot
        if not self._arrivals:
            return
        arrivals, self._arrivals = self._arrivals, {}
        blocks = list(arrivals)
        self.computing.hold(self.copying, self._used[blocks].max())
        batches = self._batches(list(arrivals.items()))
        for layer in range(self.layout.num_layers):
            for buffer, slots, region, rows in batches:
                source, target = self.layer_of(buffer.slots, layer), self.layer_of(region, layer)
                self.device.copies.submit(partial(buffer.fetch, source, slots, target, rows))
            mark = self.copying.mark()
        self._arrived[blocks] = mark
        # Other slots are refilled only by departures, which the stream keeps behind these copies.
        if staged := [slot for slot in arrivals.values() if slot.buffer is self._staging]:
            self._in_flight.append((mark, staged))

    def _send_departures(self) -> None:
        if self._departures:
            departures, self._departures = self._departures, []
            blocks = [block for block, _ in departures]
            self.computing.hold(self.copying, self._written[blocks].max())
            for buffer, slots, region, rows in self._batches(departures):
                self.device.copies.submit(partial(buffer.put, region, rows, buffer.slots, slots))
            self._departed[blocks] = self.copying.mark()

    def _batches(self, pairs: list[tuple[int, Slot]]) -> list[tuple[BlockBuffer, Tensor, Tensor, Tensor]]:
        groups = defaultdict(list)
        for block, slot in pairs:
            groups[slot.buffer, block >= self.num_blocks].append((block, slot.index))
        batches = []
        for (buffer, _), group in groups.items():
            blocks, slots = np.array(group, np.int64).T
            region, first = self._region(blocks[0])
            batches.append(
                (buffer, self.device.copies.upload(slots), region, self.device.copies.upload(blocks - first))
            )
        return batches

    def layer_of(self, blocks: Tensor, layer: int) -> Tensor:
        width = blocks.shape[1] // self.layout.num_layers
        return blocks[:, layer * width : (layer + 1) * width]

    @contextmanager
    def _await_layer(self, last: int, layer: int) -> Iterator[None]:
        with self.lock:  # a batch's layers have consecutive marks
            self.copying.hold(self.computing, last - (self.layout.num_layers - 1 - layer))
        yield

    def _region(self, block: int) -> tuple[Tensor, int]:
        return (self.storage, 0) if block < self.num_blocks else (self.overflow, self.num_blocks)

    def _waves(self, copies: Sequence[tuple[int, int]]) -> Iterator[list[tuple[int, int]]]:
        """Runs of copies that can go at once: between the same two regions, and none in another's way."""
        wave: list[tuple[int, int]] = []
        read: set[int] = set()
        written: set[int] = set()
        for source, target in copies:
            is_alike = not wave or [end >= self.num_blocks for end in wave[0]] == [
                end >= self.num_blocks for end in (source, target)
            ]
            if source in written or target in written or target in read or not is_alike:
                yield wave
                wave, read, written = [], set(), set()
            wave.append((source, target))
            read.add(source)
            written.add(target)
        if wave:
            yield wave

    def _take_staged(self) -> Slot:
        while True:
            with self.lock:
                while self._in_flight and not self.copying.pending(self._in_flight[0][0]):
                    self._in_flight.popleft()
                if slot := self._staging.take():
                    return slot
                self._send()
                event = self.copying.pending(self._in_flight[0][0]) if self._in_flight else None
            if event:
                event.synchronize()
            else:
                time.sleep(0)  # other threads are filling all slots

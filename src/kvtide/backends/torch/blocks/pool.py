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
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import OutOfMemoryError, Tensor, from_numpy

from kvtide.backends.overflow_file import OverflowFile
from kvtide.backends.torch.blocks.buffer import BlockBuffer, Form, Lease
from kvtide.backends.torch.blocks.fences import Fence
from kvtide.backends.torch.blocks.file import FileBlocks
from kvtide.backends.torch.blocks.sketches import SketchStore
from kvtide.backends.torch.blocks.staging import Staging
from kvtide.backends.torch.devices.base import Device, Event, Stream, Work
from kvtide.backends.torch.model import AroundLayer
from kvtide.backends.torch.operands import Heads
from kvtide.contract.blocks import Repacking, SavedBlock, Saver
from kvtide.contract.layout import CacheLayout
from kvtide.contract.pages import Halves, Integers

STAGED_BYTES_AT_ONCE = 64 * 2**20  # enough to make a launch's cost small, and little to wait for after the last
DEPARTURES_AT_ONCE = 16


class Uses(NamedTuple):
    """The blocks that some work touches."""

    whole: Integers  # at any time
    by_layer: Integers  # of the first group: each layer's pages only within the AroundLayer that the work is given
    written: Integers  # among those


class _Copies(NamedTuple):
    """Of blocks in one form, between one buffer and one region."""

    buffer: BlockBuffer
    form: Form
    places: tuple[Tensor, Tensor, list[Tensor]]  # as `BlockBuffer.put` takes them


class Pool:
    """The device holds `num_blocks`, and then buffers for two layers of the overflow.

    To callers, the blocks from `num_blocks` on are those of the overflow, in pinned host memory or in a file. The host
    itself reads and writes a file's blocks, at once, and so nothing of theirs is ever on its way.
    """

    def __init__(
        self,
        device: Device,
        layout: CacheLayout,
        heads: Heads,
        num_blocks: int,
        num_overflow: int,
        file: OverflowFile | None = None,
    ) -> None:
        """`heads` are the first group's, and so are the pages and layers here."""
        self.device, self.layout, self._heads = device, layout, heads
        self.num_blocks, self.num_layers = num_blocks, heads.pages.layout.num_layers
        self.num_overflow = num_overflow
        self.savers: dict[int, Saver] = {}
        self.sketches: SketchStore | None = None  # of the overflow's blocks too
        block = layout.block
        self.block_pages = block.num_layers * block.num_kv_heads
        self.first_buffered = num_blocks * self.block_pages
        num_pages = self.first_buffered + 2 * num_overflow * block.num_kv_heads
        self.pages = device.memory(num_pages * block.page_bytes).view(num_pages, -1)
        self.storage = self.pages[: self.first_buffered].view(num_blocks, -1)
        self.overflow = self.storage[:0]
        self.file = FileBlocks(device, file, layout.block_bytes) if file else None
        if num_overflow and not file:
            self.overflow = device.host_memory(num_overflow * layout.block_bytes).view(num_overflow, -1)
        send = partial(Pool._send_staged, weakref.proxy(self))  # a cycle would keep a discarded pool's memory
        self._staging = Staging(device, layout, num_blocks + num_overflow, send)

        self.lock = threading.RLock()
        self.computing, self.copying = Fence(device.compute), Fence(device.copies)
        self._used, self._written, self._arrived, self._departed = np.zeros((4, num_blocks + num_overflow), np.int64)
        self._arrived_whole = np.zeros_like(self._arrived)  # as `_arrived`, for those that did not come by layer
        self._departures: list[tuple[int, Lease]] = []
        self._arrivals: dict[int, Lease] = {}
        self._staged: dict[int, Lease] = {}  # arrivals that go whole, and soon: readers need their slots back

    # For the engine's thread.

    def compute(self, work: Work, reads: Integers, writes: Integers) -> Event:
        """Submit work that uses these blocks, and return its end."""
        return self.compute_by_layer(lambda _: work(), Uses(np.concatenate([reads, writes]), reads[:0], writes))

    def compute_by_layer(self, work: Callable[[AroundLayer | None], object], uses: Uses) -> Event:
        """`work` is given None unless some of `uses.by_layer` are still arriving."""
        whole, by_layer, written = uses
        with self.lock:
            self._send()
            marks = self._departed[written], self._arrived[whole], self._arrived_whole[by_layer]
            first, last = max(each.max(initial=0) for each in marks), self._arrived[by_layer].max(initial=0)
            self.copying.hold(self.computing, first)
            is_streaming = last > first and self.copying.pending(last) is not None
        self.device.compute.submit(partial(work, partial(self._await_layer, last) if is_streaming else None))
        with self.lock:
            self._used[whole] = self._used[by_layer] = self._written[written] = self.computing.mark()
            self._outdate_sketches(written)
        return self.device.compute.record()

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        for wave in self._waves(copies):
            if self._is_in_file(max(wave[0])):
                for source_block, target_block in wave:
                    self.write_block(target_block, self.read_block(source_block))
                continue
            sources, targets = np.array(wave, np.int64).T
            (source, first_source), (target, first_target) = self._region(sources[0]), self._region(targets[0])
            rows = [
                self._upload(self.device.compute, each) for each in (sources - first_source, targets - first_target)
            ]
            self.compute(partial(self.device.kernels.copy, source, rows[0], target, rows[1]), sources, targets)

    def repack(self, repacking: Repacking) -> None:
        whole = self._upload(self.device.compute, np.concatenate(repacking, axis=None))
        sent = whole.split([each.size for each in repacking])
        arrays = (part.view(like.shape) for part, like in zip(sent, repacking, strict=True))
        reads, writes = (np.unique(pages // self.block_pages) for pages in (repacking.sources, repacking.targets))
        self.compute(partial(self.device.kernels.repack, self.pages, *arrays, self._heads), reads, writes)

    # For any thread.

    def save_block(self, buffer: BlockBuffer, block: int, part: int) -> SavedBlock | None:
        """A Saver, once it is given its buffer."""
        if not (lease := buffer.take(buffer.forms[part])):
            return None
        (self._save_from_file if self._is_in_file(block) else self._depart)(block, lease)
        return SavedBlock(len(lease.slots) * buffer.slot_bytes, partial(self._restore, lease=lease))

    def read_block(self, block: int) -> NDArray[np.float16]:
        if self._is_in_file(block):
            return self._read_file(block, np.empty(self.layout.block.shape, np.float16))
        lease = self._staging.take()
        with self.lock:
            self._depart(block, lease)
            self._send_departures()  # arrivals stay, to go layer by layer with those that are still to come
            event = self.copying.pending(self._departed[block])
        if event:
            event.synchronize()
        return self._staging.halves(lease).reshape(self.layout.block.shape).copy()

    def write_block(self, block: int, contents: NDArray[np.float16]) -> None:
        size, block_bytes = contents.nbytes, self._staging.buffer.slot_bytes
        if size > block_bytes:
            raise ValueError(f"a block holds {block_bytes} bytes, not {size}")
        if self._is_in_file(block):
            self._write_file(block, contents)
            return
        lease = self._staging.holding(contents)
        lease.form = Form(size, size)
        self._arrive(block, lease)
        if len(self._staged) * block_bytes >= STAGED_BYTES_AT_ONCE:
            self._send_staged()

    def staging(self, count: int) -> AbstractContextManager[Sequence[memoryview]]:
        return self._staging.lend(count)

    def drain(self) -> None:
        """Wait for all that was asked for."""
        with self.lock:
            self._send()
        self.device.copies.record().synchronize()
        self.device.compute.record().synchronize()

    def _restore(self, block: int, lease: Lease) -> None:
        (self._restore_to_file if self._is_in_file(block) else self._arrive)(block, lease)

    def _is_in_file(self, block: int) -> bool:
        return self.file is not None and block >= self.num_blocks

    def _read_file(self, block: int, into: Halves) -> Halves:
        assert self.file
        self._await_computation(self._written[block])
        self.file.read(np.array([block - self.num_blocks]), into.reshape(1, -1).view(np.uint8))
        return into

    def _write_file(self, block: int, contents: Halves) -> None:
        assert self.file
        self._await_computation(self._used[block])
        row = np.ascontiguousarray(contents).reshape(1, -1).view(np.uint8)
        self.file.write(np.array([block - self.num_blocks]), row, self.layout.block_bytes)
        self._outdate_sketches(block)

    def _save_from_file(self, block: int, lease: Lease) -> None:
        staged = self._staging.take()
        self._read_file(block, self._staging.halves(staged))
        with self.lock:
            self._submit(lease.buffer.put(lease.form, *self._places(staged, lease)))
            self._staging.keep_until(self.device.copies.record(), [staged])

    def _restore_to_file(self, block: int, lease: Lease) -> None:
        staged = self._staging.take()
        with self.lock:
            self._send_departures()  # one of them may still have to fill the lease
            self._submit(lease.buffer.fetch(lease.form._replace(num_layers=1), *self._places(staged, lease), 0))
            end = self.device.copies.record()
        end.synchronize()
        self._write_file(block, self._staging.halves(staged)[: lease.form.num_bytes // 2])

    def _places(self, staged: Lease, lease: Lease) -> tuple[Tensor, Tensor, list[Tensor]]:
        """With a staged slot where a block of the pool would be."""
        block, *slots = (self._upload(self.device.copies, np.array([at])) for at in (*staged.slots, *lease.slots))
        return staged.buffer.slots, block, slots

    def _upload(self, stream: Stream, indices: Integers) -> Tensor:
        """A copy has no request of its own to fail. So on a full device, its kernel reads them from the host."""
        try:
            return stream.upload(indices)
        except OutOfMemoryError:
            given = from_numpy(indices)
            return self.device.host_memory(given.nbytes).view(given.dtype).copy_(given)

    def _await_computation(self, mark: int) -> None:
        with self.lock:
            event = self.computing.pending(mark)
        if event:
            event.synchronize()

    def _depart(self, block: int, lease: Lease) -> None:
        """Have the lease's slots get what the block holds now."""
        with self.lock:
            if block in self._arrivals or block in self._staged:
                self._send()
            self._departures.append((block, lease))
            if len(self._departures) == DEPARTURES_AT_ONCE:
                self._send_departures()

    def _arrive(self, block: int, lease: Lease) -> None:
        with self.lock:
            if block in self._arrivals or block in self._staged:  # the earlier one may fill more of it
                self._send()
            (self._staged if lease.buffer is self._staging.buffer else self._arrivals)[block] = lease
            self._outdate_sketches(block)

    def _outdate_sketches(self, blocks: Integers | int) -> None:
        if self.sketches:
            self.sketches.is_current[blocks] = False

    def _send(self) -> None:
        self._send_staged()
        arrivals, self._arrivals = list(self._arrivals.items()), {}
        self._send_arrivals(arrivals)

    def _send_staged(self) -> None:
        with self.lock:
            arrivals, self._staged = list(self._staged.items()), {}
            self._send_arrivals(arrivals)
            # Other slots are refilled only by departures, which the stream keeps behind these copies.
            if arrivals and (end := self.copying.pending(self._arrived[arrivals[0][0]])):
                self._staging.keep_until(end, [lease for _, lease in arrivals])

    def _send_arrivals(self, arrivals: list[tuple[int, Lease]]) -> None:
        self._send_departures()  # first: an arrival may overwrite a block that departs, or come from its slot
        if not arrivals:
            return
        self.computing.hold(self.copying, self._used[[block for block, _ in arrivals]].max())
        # Those that come whole go first, since a step cannot start without them.
        for num_layers in sorted({lease.form.num_layers for _, lease in arrivals}):
            own = [(block, lease) for block, lease in arrivals if lease.form.num_layers == num_layers]
            batches, blocks = self._batches(own), [block for block, _ in own]
            for layer in range(num_layers):
                for buffer, form, places in batches:
                    self._submit(buffer.fetch(form, *places, layer))
                self._arrived[blocks] = mark = self.copying.mark()
            if num_layers == 1:
                self._arrived_whole[blocks] = mark

    def _send_departures(self) -> None:
        if self._departures:
            departures, self._departures = self._departures, []
            blocks = [block for block, _ in departures]
            self.computing.hold(self.copying, self._written[blocks].max())
            for buffer, form, places in self._batches(departures):
                self._submit(buffer.put(form, *places))
            self._departed[blocks] = self.copying.mark()

    def _submit(self, copies: list[Work]) -> None:
        for copy in copies:
            self.device.copies.submit(copy)

    def _batches(self, pairs: list[tuple[int, Lease]]) -> list[_Copies]:
        alike = defaultdict(list)
        for block, lease in pairs:
            alike[lease.buffer, lease.form, block >= self.num_blocks].append((block, *lease.slots))
        batches, upload = [], partial(self._upload, self.device.copies)
        for (buffer, form, _), rows in alike.items():
            blocks, *slots = np.array(rows, np.int64).T
            region, first = self._region(blocks[0])
            batches.append(_Copies(buffer, form, (region, upload(blocks - first), [*map(upload, slots)])))
        return batches

    def layer_of(self, blocks: Tensor, layer: int) -> Tensor:
        return blocks.view(len(blocks), self.layout.block.num_layers, -1)[:, layer]

    @contextmanager
    def _await_layer(self, last: int, layer: int) -> Iterator[None]:
        with self.lock:  # a batch's layers have consecutive marks
            self.copying.hold(self.computing, last - (self.num_layers - 1 - layer))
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

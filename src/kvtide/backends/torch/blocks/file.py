"""The overflow in a file, which a device cannot reach: threads of the host copy its rows by way of pinned memory."""

import os
import resource
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvtide.backends.overflow_file import OverflowFile
from kvtide.backends.torch.devices.base import Device, Stream
from kvtide.contract.step import Longs
from kvtide.support import host

PIECE_BYTES = 32 * 2**20  # two are pinned: the threads fill one while the device reads the other
_TASK_BYTES = 2**21  # less is not worth waking a thread for
_COLD_SECONDS = 1.0

Bytes = NDArray[np.uint8]


class FileBlocks:
    """Rows are of any width that divides a block: pages, layers or blocks. No call uses the file after it ends."""

    def __init__(self, device: Device, file: OverflowFile, block_bytes: int) -> None:
        self._device, self._file = device, file
        self._bytes = np.frombuffer(file.map_behind(0), np.uint8)
        self._num_threads = host.usable_threads()
        self._threads = ThreadPoolExecutor(self._num_threads, "kvtide-overflow")
        size = max(block_bytes, min(PIECE_BYTES, len(self._bytes) // 8)) // block_bytes * block_bytes
        self._pieces = deque((piece, device.copies.record()) for piece in device.host_memory(2 * size).view(2, -1))
        self._piece_bytes = size
        self._cold_until = 0.0

    def read(self, rows: Longs, into: Bytes) -> None:
        """Any thread may call this."""
        faults = _count_disk_faults()
        self._share(self._read, rows, into)
        if _count_disk_faults() > faults:
            self._cold_until = time.monotonic() + _COLD_SECONDS

    def write(self, rows: Longs, contents: Bytes, width: int) -> None:
        """Fill each row from its start. Any thread may call this."""
        self._share(self._write, rows * width, contents)

    def fetch(self, stream: Stream, rows: Longs, target: Tensor, targets: Longs) -> None:
        """Have the stream copy these rows to those of `target`."""
        width = target.shape[1]
        count = self._piece_bytes // width
        for start in range(0, len(rows), count):
            own, (piece, last_use) = rows[start : start + count], self._pieces[0]
            last_use.synchronize()
            source = piece.view(-1, width)
            self.read(own, source.numpy()[: len(own)])
            sources, places = stream.upload(np.arange(len(own))), stream.upload(targets[start : start + count])
            stream.submit(partial(self._device.kernels.copy, source, sources, target, places))
            self._pieces[0] = piece, stream.record()
            self._pieces.rotate()

    def _share(self, work: Callable[[Longs, Bytes], None], places: Longs, rows: Bytes) -> None:
        count = min(self._num_threads, len(rows), rows.nbytes // _TASK_BYTES)
        if count <= 1:
            work(places, rows)
        else:
            list(self._threads.map(work, np.array_split(places, count), np.array_split(rows, count)))

    def _read(self, rows: Longs, into: Bytes) -> None:
        width = into.shape[1]
        # A fault reads only its own 4 KiB. Asking ahead keeps the disk busy, but would slow a file that is cached.
        if time.monotonic() < self._cold_until:
            for row in rows.tolist():
                os.posix_fadvise(self._file.descriptor, row * width, width, os.POSIX_FADV_WILLNEED)
        np.take(self._bytes.reshape(-1, width), rows, axis=0, out=into, mode="clip")  # "raise" would copy twice

    def _write(self, offsets: Longs, contents: Bytes) -> None:
        # Not through the mapping, where each page would fault, and be read first.
        for offset, row in zip(offsets.tolist(), contents, strict=True):
            done = 0
            while done < len(row):
                done += os.pwrite(self._file.descriptor, row[done:].data, offset + done)


def _count_disk_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt

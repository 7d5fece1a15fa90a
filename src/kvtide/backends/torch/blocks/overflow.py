"""Steps whose first group has blocks in host memory. Those are streamed through two buffers, a layer each:

copies    fetch 0 | fetch 1 | return 0, fetch 2 | return 1, fetch 3 | ...
compute           | layer 0 | layer 1           | layer 2           | ...

A block that only tokens under a read budget may read is left out. The layer itself fetches the pages that they choose.

With a file, the host fills each fetch and stores each return itself, a layer behind the device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvtide.backends.torch.batch import ragged, rows_of, starts_of, visible_blocks
from kvtide.backends.torch.blocks.fences import Fence
from kvtide.backends.torch.blocks.file import FileBlocks
from kvtide.backends.torch.blocks.pool import Pool
from kvtide.backends.torch.devices.base import Event
from kvtide.backends.torch.operands import FarPages
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import Longs, PageLists, Step


class _Places(NamedTuple):
    """Some of the overflow's blocks, and where each is in a buffer."""

    blocks: Longs
    places: Longs


class _PinnedLayers:
    """The device copies them by itself."""

    def __init__(self, pool: Pool, fetched: _Places, returned: _Places) -> None:
        self._pool, self._copy, upload = pool, pool.device.kernels.copy, pool.device.copies.upload
        self._fetched, self._returned = (
            [*map(upload, one)] if len(one.blocks) else None for one in (fetched, returned)
        )

    def fetch(self, layer: int, buffer: Tensor) -> None:
        if self._fetched:
            blocks, places = self._fetched
            self._pool.device.copies.submit(partial(self._copy, self._layer(layer), blocks, buffer, places))

    def give_back(self, layer: int, buffer: Tensor) -> None:
        if self._returned:
            blocks, places = self._returned
            self._pool.device.copies.submit(partial(self._copy, buffer, places, self._layer(layer), blocks))

    def finish(self) -> None:
        """The stream keeps these copies in order."""

    def far_pages(self, layer: int, first_page: int, left: Longs, uploaded: Tensor) -> FarPages:
        return FarPages(self._layer(layer), first_page, uploaded)

    def _layer(self, layer: int) -> Tensor:
        return self._pool.layer_of(self._pool.overflow, layer)


class _FileLayers:
    def __init__(self, pool: Pool, file: FileBlocks, fetched: _Places, returned: _Places) -> None:
        self._pool, self._file, self._fetched, self._returned = pool, file, fetched, returned
        self._returned_places = pool.device.compute.upload(returned.places) if len(returned.places) else None
        self._unwritten: tuple[int, Tensor, Event] | None = None  # a layer, its rows, and their arrival at the host

    def fetch(self, layer: int, buffer: Tensor) -> None:
        blocks, places = self._fetched
        self._file.fetch(self._pool.device.copies, self._rows(blocks, layer), buffer, places)

    def give_back(self, layer: int, buffer: Tensor) -> None:
        """Within the compute stream's work."""
        if self._returned_places is not None:
            device = self._pool.device
            rows, end = device.download(buffer.index_select(0, self._returned_places)), device.compute.record()
            device.copies.wait(end)  # the next fetch overwrites this buffer
            self.finish()
            self._unwritten = layer, rows, end

    def finish(self) -> None:
        """Have the file hold all that was given back."""
        if self._unwritten:
            (layer, rows, end), self._unwritten = self._unwritten, None
            end.synchronize()
            self._file.write(self._rows(self._returned.blocks, layer), rows.numpy(), rows.shape[1])

    def far_pages(self, layer: int, first_page: int, left: Longs, uploaded: Tensor) -> FarPages:
        pool, num_kv_heads = self._pool, self._pool.layout.block.num_kv_heads
        device = pool.device
        is_chosen = torch.zeros(len(left) * num_kv_heads, dtype=torch.int32, device=device.place)

        def bring() -> None:
            chosen = device.download(is_chosen)
            device.compute.record().synchronize()
            pages = np.flatnonzero(chosen.numpy())
            places, heads = np.divmod(pages, num_kv_heads)
            rows = self._rows(left[places], layer) * num_kv_heads + heads
            self._file.fetch(device.compute, rows, pool.pages, first_page + pages)
            is_chosen.zero_()

        return FarPages(is_chosen, first_page, uploaded, bring)

    def _rows(self, blocks: Longs, layer: int) -> Longs:
        return blocks * self._pool.layout.block.num_layers + layer


class LayerStreamer:
    """One step's use of the buffers. In `step`, the sequences that use them have page lists that point there."""

    def __init__(self, pool: Pool, step: Step, is_optional: NDArray[np.bool_] | None = None) -> None:
        """`is_optional` is as in `Reading`."""
        self._pool = pool
        num_layers, num_kv_heads = pool.num_layers, pool.layout.block.num_kv_heads
        tables, widths = step.block_tables, -(-step.row_counts // BLOCK_TOKENS)
        is_far = tables >= pool.num_blocks
        visible, _ = visible_blocks(rows_of(step)[0], step.token_counts, pool.layout.groups[0].window)
        far = np.unique(visible[visible >= pool.num_blocks]).astype(np.int64)
        written = np.intersect1d(far, step.slots // BLOCK_TOKENS)
        is_needed = np.ones(len(far), bool) if is_optional is None else np.isin(far, tables[~is_optional])
        fetched = _Places(far[is_needed] - pool.num_blocks, np.flatnonzero(is_needed))
        returned = _Places(written - pool.num_blocks, np.searchsorted(far, written))
        self._layers = (
            _FileLayers(pool, pool.file, fetched, returned) if pool.file else _PinnedLayers(pool, fetched, returned)
        )
        left = np.where(is_needed, -1, far - pool.num_blocks)
        self._left = None if is_needed.all() else (left, pool.device.compute.upload(left))
        self._buffers = pool.pages[pool.first_buffered :].view(2, pool.num_overflow, -1)
        self._held: dict[int, tuple[int, int]] = {}  # by buffer: its layer, and the mark of that layer's arrival
        self._num_done = 0  # layers that have stored their rows

        layers, heads = np.ogrid[:num_layers, :num_kv_heads]
        in_pool = (layers * num_kv_heads + heads)[..., None]
        in_buffer = (pool.first_buffered + layers % 2 * pool.num_overflow * num_kv_heads + heads)[..., None]
        owners, starts = ragged(widths)[0], starts_of(widths)
        is_streamed = np.bincount(owners[is_far], minlength=len(widths)) > 0
        lists = list(step.page_lists)
        # Few: each is longer than the pool, or shares one that is.
        for sequence in np.flatnonzero(is_streamed).tolist():
            table = tables[starts[sequence] : starts[sequence] + widths[sequence]]
            buffered = in_buffer + np.searchsorted(far, table) * num_kv_heads
            pages = np.where(table < pool.num_blocks, in_pool + table * pool.block_pages, buffered).astype(np.int32)
            lists.append(PageLists(sequence, pages, np.full(pages.shape[:2], step.row_counts[sequence], np.int32)))
        self.step = step._replace(
            row_counts=step.row_counts * ~is_streamed,
            block_tables=tables[~is_streamed[owners]],
            page_lists=sorted(lists, key=lambda each: each.sequence),
        )

    def far_pages(self, layer: int) -> FarPages | None:
        if self._left is None:
            return None
        pool = self._pool
        first_page = pool.first_buffered + layer % 2 * pool.num_overflow * pool.layout.block.num_kv_heads
        return self._layers.far_pages(layer, first_page, *self._left)

    @contextmanager
    def around_layer(self, layer: int) -> Iterator[None]:
        """Layers come in order. One comes again for each that only reads its keys."""
        pool, last = self._pool, self._pool.num_layers - 1
        if not self._held:
            self._order(pool.computing, pool.copying)  # a block may just have been copied there
            for first in range(min(2, last + 1)):
                self._fetch(first)
        if self._held[layer % 2][0] != layer:
            self._layers.finish()
            self._fetch(layer)
        with pool.lock:
            pool.copying.hold(pool.computing, self._held[layer % 2][1])
        yield
        self._order(pool.computing, pool.copying)
        if layer >= self._num_done:
            self._num_done += 1
            self._layers.give_back(layer, self._buffers[layer % 2])
            if layer + 2 <= last:
                self._fetch(layer + 2)
            if layer == last:  # so that the step's end stands for these copies too
                self._layers.finish()
                self._order(pool.copying, pool.computing)

    def _order(self, earlier: Fence, later: Fence) -> None:
        with self._pool.lock:
            earlier.hold(later, earlier.mark())

    def _fetch(self, layer: int) -> None:
        self._layers.fetch(layer, self._buffers[layer % 2])
        with self._pool.lock:
            self._held[layer % 2] = layer, self._pool.copying.mark()

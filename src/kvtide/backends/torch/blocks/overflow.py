"""Steps whose first group has blocks in host memory. Those are streamed through two buffers, a layer each:

copies    fetch 0 | fetch 1 | return 0, fetch 2 | return 1, fetch 3 | ...
compute           | layer 0 | layer 1           | layer 2           | ...

A block that only tokens under a read budget may read is left out. The layer itself fetches the pages that they choose.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvtide.backends.torch.batch import ragged, rows_of, starts_of, visible_blocks
from kvtide.backends.torch.blocks.pool import Pool
from kvtide.backends.torch.operands import FarPages
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import PageLists, Step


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
        upload = pool.device.copies.upload
        is_needed = np.ones(len(far), bool) if is_optional is None else np.isin(far, tables[~is_optional])
        places = np.flatnonzero(is_needed)
        self._fetched = (upload(far[places] - pool.num_blocks), upload(places)) if len(places) else None
        self._left = (
            None if is_needed.all() else pool.device.compute.upload(np.where(is_needed, -1, far - pool.num_blocks))
        )
        self._returned = (
            (upload(np.searchsorted(far, written)), upload(written - pool.num_blocks)) if written.size else None
        )
        self._buffers = pool.pages[pool.first_buffered :].view(2, len(pool.overflow), -1)
        self._held: dict[int, tuple[int, int]] = {}  # by buffer: its layer, and the mark of that layer's arrival
        self._num_done = 0  # layers that have stored their rows

        layers, heads = np.ogrid[:num_layers, :num_kv_heads]
        in_pool = (layers * num_kv_heads + heads)[..., None]
        in_buffer = (pool.first_buffered + layers % 2 * len(pool.overflow) * num_kv_heads + heads)[..., None]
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
        first_page = pool.first_buffered + layer % 2 * len(pool.overflow) * pool.layout.block.num_kv_heads
        return FarPages(pool.layer_of(pool.overflow, layer), first_page, self._left)

    @contextmanager
    def around_layer(self, layer: int) -> Iterator[None]:
        """Layers come in order. One comes again for each that only reads its keys."""
        pool, last = self._pool, self._pool.num_layers - 1
        with pool.lock:
            if not self._held:
                pool.computing.hold(pool.copying, pool.computing.mark())  # a block may just have been copied there
                for first in range(min(2, last + 1)):
                    self._fetch(first)
            if self._held[layer % 2][0] != layer:
                self._fetch(layer)
            pool.copying.hold(pool.computing, self._held[layer % 2][1])
        yield
        with pool.lock:
            pool.computing.hold(pool.copying, pool.computing.mark())
            if layer < self._num_done:
                return
            self._num_done += 1
            if self._returned:
                (sources, targets), target = self._returned, pool.layer_of(pool.overflow, layer)
                copy = partial(pool.device.kernels.copy, self._buffers[layer % 2], sources, target, targets)
                pool.device.copies.submit(copy)
            if layer + 2 <= last:
                self._fetch(layer + 2)
            if layer == last:  # so that the step's end stands for these copies too
                pool.copying.hold(pool.computing, pool.copying.mark())

    def _fetch(self, layer: int) -> None:
        pool = self._pool
        if self._fetched:
            (sources, targets), source = self._fetched, pool.layer_of(pool.overflow, layer)
            copy = partial(pool.device.kernels.copy, source, sources, self._buffers[layer % 2], targets)
            pool.device.copies.submit(copy)
        self._held[layer % 2] = layer, pool.copying.mark()

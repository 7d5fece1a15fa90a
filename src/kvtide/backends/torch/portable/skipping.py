"""Sketches and the choice of pages, by way of sketches.py. The words are those of the kernels: see `Skipping`."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from kvtide.backends.torch.operands import FarPages, Site
from kvtide.contract import sketches
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import Floats, Ints, Longs

_SHIFTS = 2 * np.arange(BLOCK_TOKENS // 2, dtype=np.uint32)[:, None]

ReadKeys = Callable[[Longs], Floats]  # from [KV heads, pages] of a sequence to [KV heads, their rows, width]


def sketch(site: Site, read: ReadKeys, pages: Longs, blocks: Ints) -> None:
    """These pages of a sequence, which are those blocks'."""
    shape = site.heads.shape
    keys = read(np.tile(pages, (shape.num_kv_heads, 1)))
    halves = keys.reshape(shape.num_kv_heads, -1, BLOCK_TOKENS, shape.halves, shape.head_dim).transpose(1, 0, 3, 2, 4)
    means, steps, codes = sketches.sketch(halves.reshape(-1, BLOCK_TOKENS, shape.head_dim))
    packed = (codes.reshape(len(codes), 2, -1, shape.head_dim) << _SHIFTS).sum(axis=2, dtype=np.uint32)
    moments = np.stack([means, steps], axis=-1).view(np.uint32)[..., 0]
    words = _words(site)
    words[blocks] = np.concatenate([packed, moments], axis=1).reshape(len(blocks), *words.shape[1:])


def choose(site: Site, read: ReadKeys, queries: Floats, reader: np.void, tables: Ints) -> Longs:
    """The pages of its sequence that each KV head reads. `queries` are [KV heads, queries of each, width]."""
    row, shape = int(reader["row"]), site.heads.shape
    candidates = sketches.candidates(row)
    always = np.tile(np.r_[0, candidates.stop : row // BLOCK_TOKENS + 1], (shape.num_kv_heads, 1))
    queries = queries * np.float32(site.scale)
    certain = queries @ read(always)[:, : sketches.LATEST_PAGES * BLOCK_TOKENS + row % BLOCK_TOKENS + 1].swapaxes(1, 2)
    if site.sinks is not None:
        certain = np.concatenate([certain, site.sinks.numpy().reshape(shape.num_kv_heads, -1, 1)], axis=2)
    sketched = _unpack(_words(site)[tables[reader["first_block"] :][candidates]])
    expected = np.stack([*map(sketches.shares, queries, sketched, certain)])
    chosen = np.nonzero(sketches.choose(expected, int(reader["budget"])))[1].reshape(shape.num_kv_heads, -1)
    return np.concatenate([always[:, :1], candidates.start + chosen, always[:, 1:]], axis=1)


def fetch(site: Site, far: FarPages, pages: Longs) -> None:
    """Bring those of the pool's pages that are still in host memory to their places in the layer's buffer."""
    page_bytes = site.heads.pages.layout.page_bytes
    pages = pages[pages >= far.first_page]
    places, heads = np.divmod(pages - far.first_page, site.heads.shape.num_kv_heads)
    blocks = far.blocks.numpy()[places]
    if far.bring:
        far.pages.numpy()[pages[blocks >= 0] - far.first_page] = 1
        far.bring()
        return
    host = far.pages.unflatten(1, (-1, page_bytes)).numpy()
    site.pool.view(-1, page_bytes).numpy()[pages[blocks >= 0]] = host[blocks[blocks >= 0], heads[blocks >= 0]]


def _words(site: Site) -> NDArray[np.uint32]:
    assert site.skipping
    return site.skipping.sketches.numpy()[:, site.layer].view(np.uint32)


def _unpack(words: NDArray[np.uint32]) -> Floats:
    """[KV heads, pages, BLOCK_TOKENS, width]"""
    codes = (words[..., :2, None, :] >> _SHIFTS & 3).astype(np.uint8).reshape(*words.shape[:3], BLOCK_TOKENS, -1)
    means, steps = ((words[..., 2:, :] >> shift).astype(np.uint16).view(np.float16) for shift in (0, 16))
    keys = sketches.Sketches(means, steps, codes).keys.transpose(1, 0, 3, 2, 4)
    return keys.reshape(*keys.shape[:3], -1)
